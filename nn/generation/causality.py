"""Which calls of a graph look back in time, and the proof that none looks ahead."""

import dataclasses
from typing import NoReturn

from axonal.core.errors import AxonalError, ConfigError, listing
from axonal.nn.generation.caches import step_of
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.layer import Pointwise
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.attention_pairs import kind_of
from axonal.nn.layers.combining import is_built_in
from axonal.nn.layers.convolution import Conv, DepthwiseConv
from axonal.nn.layers.recurrent import Recurrent
from axonal.nn.layers.shape import Select
from axonal.nn.node import Call, Input, Node, aliases

MIXES_POSITIONS = (
    "its result at a position depends on other positions, or on the position's number.\n"
    "Only causal attention, recurrent layers, causal convolutions and the built-in layers of "
    "positions can go on from a cache."
)
_ON_IDS = (
    "no trial can show that it takes each id alone.\nIf it does, say so with mixed_axes=(), or "
    "make it an nn.Pointwise."
)


@dataclasses.dataclass(frozen=True)
class CausalGraph:
    """A graph from ids to scores for the next id.

    Attributes:
        time: The name of the ids' axis.
        cached: The calls that need more than their own position.
        tail: The calls that no cached one depends on, which only the last position needs.
        unverified: The calls that must be probed, as they may mix positions without saying so.
        encoded: The inputs that an encoder has made, which stay the same at every step.
    """

    graph: Graph
    ids: Input
    time: str
    cached: tuple[Call, ...]
    tail: frozenset[Call]
    unverified: tuple[Call, ...]
    encoded: frozenset[Input]

    @classmethod
    def of(cls, graph: Graph, encoded: frozenset[Input] = frozenset()) -> "CausalGraph":
        """The analysis of a graph, or an error that names the layer which is not causal."""
        if len(graph.outputs) > 1:
            raise ConfigError(
                f"generate needs one output, but this model has {listing(graph.outputs)}.\n"
                "Take the one with the scores, as with model.up_to(name)."
            )
        graph = of_any_length(graph, _ids(graph, encoded), "time")
        ids = _ids(graph, encoded)
        (output,) = graph.outputs.values()
        time = str(ids.shape[1])
        cached, unverified = [], []
        summaries: set[Node] = set()  # They stand for all positions so far.
        for call in graph.calls:
            sequences = [node for node in call.inputs if time in node.shape]
            if summaries.intersection(call.inputs):
                if sequences:
                    refuse(graph, call, "it gives each position a summary of all of them.")
                summaries.update(call.outputs)
            elif sequences:
                summaries.update(node for node in call.outputs if time not in node.shape)
                if scores_pairs(call, time):
                    cached.append(call)
                    unverified += [] if step_of(call.layer) else [call]
                elif _needs_cache(graph, call, time):
                    cached.append(call)
                elif _needs_probe(graph, call, time):
                    unverified.append(call)
        if output.dtype is not None or output.shape[1:-1] not in ((), (time,)):
            raise ConfigError(
                "generate needs scores for the next id, of shape (batch, time, ids) or (batch, "
                f"ids), but this model gives {output.shape} {output.dtype or 'float'}."
            )
        body = walk(node for call in cached for node in call.outputs)[1]
        tail = frozenset(graph.calls).difference(body)
        return cls(graph, ids, time, tuple(cached), tail, tuple(unverified), encoded)


def refuse(graph: Graph, call: Call, problem: str) -> NoReturn:
    error = ConfigError(
        f"generate needs layers that are causal and can be cached, and {graph.name(call)!r} is "
        f"not: {problem}"
    )
    error.layer = graph.name(call)
    raise error from None


def scores_pairs(call: Call, time: str) -> bool:
    """Whether a call makes `(..., queries, keys)` of a sequence, as for attention's bias."""
    is_pairwise = [node.shape[-2:] == (time, time) for node in call.outputs] == [True]
    return is_pairwise and all(node.shape.count(time) < 2 for node in call.inputs)


def _ids(graph: Graph, encoded: frozenset[Input]) -> Input:
    data = [node for node in graph.inputs.values() if node not in graph.masks | encoded]
    match [node for node in data if node.default is None] or data:
        case [ids] if len(ids.shape) == 2 and ids.dtype is not None and ids.dtype.kind in "iu":
            if not any(mask.call for mask in graph.masks):
                return ids
    raise ConfigError(
        "generate needs a model on ids, as nn.Input('ids', (None, 'time'), 'int32'), with a plain "
        f"mask or none.\nThis one takes {listing(map(repr, graph.inputs.values()))}."
    )


def of_any_length(graph: Graph, ids: Input, time: str) -> Graph:
    """The same layers on ids of any length, so that each node shows where its time axis is."""
    if isinstance(ids.shape[1], str):
        return graph

    def connect(call: Call, inputs: tuple[Node, ...]) -> Node:
        try:
            return building.connect(call.layer, inputs)
        except AxonalError:
            refuse(graph, call, f"it works on exactly {ids.shape[1]} positions, all at once.")

    outputs = surgery.rebuild(graph, {ids: Input(ids.name, (None, time), ids.dtype)}, connect)
    return Graph(outputs, graph.names)


def _needs_cache(graph: Graph, call: Call, time: str) -> bool:
    """Whether a call needs a cache. One of such a kind that also looks ahead is refused."""
    layer, first = call.layer, call.inputs[0]
    # Segments that are left to their default are all one.
    has_time = [time in node.shape for node in call.inputs if not _is_one_segment(node)]
    if not step_of(call.layer) or first.shape[1] != time:
        return False
    if isinstance(layer, Attention):
        if not any(has_time[1:]):
            return False
        if not layer.causal:
            refuse(graph, call, "it attends to later positions too. It needs causal=True.")
    elif isinstance(layer, Recurrent) and layer.reverse:
        refuse(graph, call, "it reads the sequence from its end.")
    elif isinstance(layer, Conv | DepthwiseConv):
        geometry = layer.geometry(concrete(first.shape, {None: 1, time: 1 << 16}))
        if geometry.strides[0] > 1 or geometry.padding[0] != (geometry.spans[0] - 1, 0):
            refuse(graph, call, "it needs padding='causal' and a stride of 1.")
    sequences = 3 if isinstance(layer, Attention) else 1
    # A bias or a mask that was made of the positions has a row for each query.
    pairs = [node for node in call.inputs[sequences:] if node.shape[-2:] == (time, time)]
    if sum(has_time) != sequences + len(pairs) or not all(node.call for node in pairs):
        refuse(graph, call, "its bias, mask or segments cannot be continued.")
    if isinstance(layer, Attention) and len(has_time) != sum(has_time):
        refuse(graph, call, "its bias or mask must have an axis of queries and one of keys.")
    return True


def _is_one_segment(node: Node) -> bool:
    return isinstance(node, Input) and node.default is not None and kind_of(node) == "segments"


def _needs_probe(graph: Graph, call: Call, time: str) -> bool:
    """Whether a call must be probed. One that is known to mix positions is refused."""
    layer = call.layer
    if type(layer) is Select and layer.index == -1:
        return False
    # Cross-attention takes each query alone, if only the queries have these positions.
    has_time = [time in node.shape for node in call.inputs]
    if type(layer).forward is Attention.forward and has_time == [True, False, False]:
        return False
    if isinstance(layer, Pointwise) and all(n.shape.count(time) in (0, 2) for n in call.inputs):
        return False
    if any(node.shape.count(time) != 1 for node in call.outputs):
        refuse(graph, call, MIXES_POSITIONS)
    declared = layer.mixed_axes
    if declared is None:
        if not is_built_in(layer) and any(
            time in node.shape and node.dtype is not None for node in call.inputs
        ):
            refuse(graph, call, _ON_IDS)
        return True
    for node in (node for node in call.inputs if time in node.shape):
        if aliases(node, time).intersection(declared):
            refuse(graph, call, MIXES_POSITIONS)
    return not is_built_in(layer)
