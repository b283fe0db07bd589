"""The values that each integer input may hold, found by following it to the layers that index."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from axonal.nn.execution import compiler
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights


class Bound(NamedTuple):
    """The range `low <= value < high` that a layer needs of some elements of an input.

    Attributes:
        elements: Which elements of one example it applies to, as bools.
        unique: Whether those elements must differ within an example.
        use: Equal in the bounds of inputs that were joined into one array of indices.
    """

    input: str
    layer: str
    elements: HostArray
    low: int
    high: int
    unique: bool
    use: int


def index_bounds(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> list[Bound]:
    """The bounds on a graph's inputs, for examples of these shapes (without the batch axis).

    Each element of each input gets a tag, and the tags are run through the layers that only
    rearrange values. So two columns of one input can feed tables of different sizes.
    """
    ids = [name for name in shapes if _holds_integers(graph.inputs[name])]
    direct: set[Node] = {graph.inputs[name] for name in ids}
    for call in graph.calls:
        moves = call.layer.keeps_values and not consumed_masks(call)
        if moves and call.inputs and direct.issuperset(call.inputs):
            direct.update(call.outputs)
    uses = [
        (call, number, call.inputs[needed.position])
        for call in graph.calls
        for number, needed in enumerate(call.facts.ranges)
        if call.inputs[needed.position] in direct
    ]
    if not uses:
        return []

    one_row = {name: (1, *shape) for name, shape in shapes.items()}
    tags = {name: np.zeros(shape, np.int32) for name, shape in one_row.items()}
    total = 0
    for name in ids:
        start, total = total, total + math.prod(shapes[name])
        tags[name] = np.arange(start, total, dtype=np.int32).reshape(one_row[name])
    policy = Precision.of("float32")
    # A table's size may depend on a varying axis, so the ranges are read at these shapes.
    facts = compiler.trace(graph, policy, one_row, [use[0].outputs[0] for use in uses]).facts
    moved: dict[Node, Any] = {graph.inputs[name]: tags[name] for name in ids}
    if rearranged := [node for _, _, node in uses if node.call]:
        with policy.scope(), jax.ensure_compile_time_eval():
            moves_only = compiler.plain(graph, rearranged)
            moved |= compiler.run(graph, policy, Weights({}), tags, lowering=moves_only).values

    bounds = []
    for use, (call, number, node) in enumerate(uses):
        reached = np.zeros(total, bool)
        reached[np.asarray(moved[node])] = True
        _, low, high, unique = facts[call].ranges[number]
        for name in ids:
            if (elements := reached[tags[name][0]]).any():
                bounds.append(Bound(name, graph.name(call), elements, low, high, unique, use))
    return bounds


def consumed_masks(call: Call) -> set[Node]:
    """The masks by which a call picks positions, so that what it reads depends on the data."""
    if not (call.facts.reads_mask and call.inputs):
        return set()
    masks = call.inputs[0].masks
    if any(needed.position > 0 for needed in call.facts.ranges):  # The first input is a table.
        return set(masks.values())
    dropped = masks.keys() - call.outputs[0].masks.keys() if call.layer.keeps_values else ()
    return {masks[axis] for axis in dropped}


def _holds_integers(node: Node) -> bool:
    return node.dtype is not None and node.dtype.kind in "iu"
