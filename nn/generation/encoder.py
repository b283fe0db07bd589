"""An encoder-decoder as two graphs, so that the encoder runs once for all of the new ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axonal.core.errors import ConfigError, DataError, ShapeError, listing
from axonal.nn import host_arrays
from axonal.nn.execution.length_padding import rounded_length
from axonal.nn.generation.causality import CausalGraph, of_any_length
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Input, Node

Source = Mapping[str, HostArray]
"""One example's inputs to the encoder, without the batch axis."""


class Halves(NamedTuple):
    """A graph that writes ids.

    Attributes:
        encoder: All that depends on the other inputs and not on those ids; None if there are none.
            Its outputs have the names of the decoder's inputs that take them.
    """

    encoder: Graph | None
    decoder: CausalGraph

    @classmethod
    def of(cls, graph: Graph) -> "Halves":
        """The two parts of a graph, or an error that says why it cannot write."""
        required = [n for n in graph.inputs.values() if n.default is None and n not in graph.masks]
        candidates = [node for node in required if _may_be_ids(node)]
        if len(required) < 2 or not candidates or len(graph.outputs) > 1:
            return cls(None, CausalGraph.of(graph))
        (output,) = graph.outputs.values()
        # The decoder's ids are those whose positions the output has, or else those that are causal.
        errors = []
        for ids in sorted(candidates, key=lambda node: node.shape[1] not in output.shape[1:-1]):
            try:
                return cls._divided(graph, ids)
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    @classmethod
    def _divided(cls, graph: Graph, ids: Input) -> "Halves":
        graph = of_any_length(graph, ids, f"{ids.name}_time")
        ids = graph.inputs[ids.name]
        encoded = _encoder_nodes(graph, ids)
        read = (n for call in graph.calls if not encoded & {*call.outputs} for n in call.inputs)
        taken: dict[Node, Input] = {}

        def as_input(node: Node) -> Input:
            if node not in taken:
                masks = list(map(as_input, node.masks.values()))
                taken[node] = Input(f"encoded_{len(taken)}", node.shape, node.dtype, mask=masks)
            return taken[node]

        for node in read:
            if node in encoded:
                as_input(node)

        def connect(call: Call, inputs: tuple[Node, ...]) -> Any:
            if encoded & {*call.outputs}:
                return tuple(taken.get(node, node) for node in call.outputs)
            return building.connect(call.layer, inputs)

        decoder = Graph(surgery.rebuild(graph, dict(taken), connect), graph.names)
        encoder = Graph({new.name: node for node, new in taken.items()}, graph.names)
        return cls(encoder, CausalGraph.of(decoder, frozenset(taken.values())))


def _may_be_ids(node: Input) -> bool:
    return len(node.shape) == 2 and node.dtype is not None and node.dtype.kind in "iu"


def _encoder_nodes(graph: Graph, ids: Input) -> set[Node]:
    """The nodes that depend on the encoder's inputs, and on none of the decoder's."""
    decoded: set[Node] = {node for node in graph.inputs.values() if ids.shape[1] in node.shape}
    for name, node in graph.inputs.items():
        if node in decoded and node.default is None and node not in (ids, *graph.masks):
            raise ConfigError(
                f"generate cannot lengthen {ids.name!r}, since {name!r} has its axis, "
                f"{ids.shape[1]!r}, too.\nGive the two axes different names."
            )
    encoded = set[Node](graph.inputs.values()) - decoded
    for call in graph.calls:
        if decoded.intersection(call.inputs):
            decoded.update(call.outputs)
        elif encoded.intersection(call.inputs):
            encoded.update(call.outputs)
    return encoded


def checked_sources(encoder: Graph, prompts: Sequence[Any]) -> list[Source]:
    """Each prompt as the encoder's inputs by name. An only input needs no name."""
    inputs = {name: n for name, n in encoder.inputs.items() if n not in encoder.masks}
    required = [name for name, node in inputs.items() if node.default is None]
    sources: list[Source] = []
    for number, prompt in enumerate(prompts):
        given = prompt if isinstance(prompt, Mapping) else {required[0]: prompt}
        is_like_first = not sources or given.keys() == sources[0].keys()
        if not (is_like_first and {*required} <= given.keys() <= inputs.keys()):
            raise DataError(f"prompt {number} must be a dict of the inputs {listing(required)}.")
        source = {n: host_arrays.as_numbers(x, f"prompt {number}") for n, x in given.items()}
        for name, x in source.items():
            if x.ndim != len(inputs[name].shape) - 1 or not x.size:
                raise ShapeError(
                    f"prompt {number} has shape {x.shape}, and one example of the input {name!r} "
                    f"has {inputs[name].shape[1:]}.\nPass a list with an array for each prompt."
                )
        sources.append(source)
    return sources


def unpadded_shapes(encoder: Graph, source: Source) -> list[int]:
    """A source's sizes on the axes that have no mask. Only sources alike in those share a batch."""
    masked = {axis for node in encoder.inputs.values() for axis in node.masks}
    return [
        size
        for name, x in source.items()
        for axis, size in zip(encoder.inputs[name].shape[1:], x.shape, strict=True)
        if axis not in masked
    ]


def as_batch(encoder: Graph, sources: Sequence[Source]) -> dict[str, HostArray]:
    """Some sources as one padded batch, with its masks."""
    batch = {}
    for name in sources[0]:
        arrays, node = [source[name] for source in sources], encoder.inputs[name]
        shapes = np.array([x.shape for x in arrays], int)
        batch[name] = np.stack([_padded(x, shapes.max(0, initial=0)) for x in arrays])
        for axis, mask in node.masks.items():
            lengths = shapes[:, node.axis(axis) - 1]
            batch[encoder.source(mask)] = np.arange(lengths.max()) < lengths[:, None]
    return batch


def in_few_shapes(encoder: Graph, outputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """The encoder's outputs with more padding, so that few shapes of the decoder compile."""
    nodes = encoder.outputs.values()
    masks = {mask for node in nodes for mask in node.masks.values()}
    unmasked = {a for node in nodes if node not in masks for a in node.shape if a not in node.masks}
    padded = {}
    for name, x in outputs.items():
        axes = zip(encoder.outputs[name].shape, x.shape, strict=True)
        padded[name] = _padded(x, [n if a in unmasked else rounded_length(n) for a, n in axes])
    return padded


def _padded(x: HostArray, shape: Any) -> HostArray:
    result = np.zeros(tuple(shape), x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result
