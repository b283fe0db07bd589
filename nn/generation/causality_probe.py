"""Tests whether a layer gives the same results on a whole sequence as on its single positions."""

from typing import Any

import jax
import numpy as np

from axonal.core.errors import AxonalError
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Group
from axonal.nn.generation.causality import MIXES_POSITIONS, CausalGraph, refuse
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

_TOLERANCE = 2e-5


def probe_unverified(
    causal: CausalGraph, precision: Precision, weights: Weights, length: int
) -> None:
    """Refuse a graph with a layer that mixes or counts positions, among the first `length`."""
    # Half precision would hide a small table of positions in its rounding.
    exact = Precision.of(precision.full.name)
    length = max(8, 1 << (length - 1).bit_length())  # So that few sizes compile.
    for call in causal.unverified:
        try:
            positionwise = _is_positionwise(causal, call, exact, weights, length)
        except AxonalError:
            positionwise = False
        if not positionwise:
            refuse(causal.graph, call, MIXES_POSITIONS)


def _is_positionwise(
    causal: CausalGraph, call: Call, precision: Precision, weights: Weights, length: int
) -> bool:
    rng = np.random.default_rng(0)
    sizes = {None: 2, causal.time: length}
    values: dict[Node, HostArray] = {}
    for node in call.inputs:
        drawn: HostArray = 0.25 + 2 * rng.random(concrete(node.shape, sizes), np.float32)
        drawn = drawn if node.dtype is None else drawn > 1
        values[node] = drawn.astype(compiler.entry_dtype(node, precision))
        values |= dict.fromkeys(node.masks.values(), np.ones((2, length), bool))

    def run(inputs: dict[Node, HostArray]) -> list[HostArray]:
        placed = dict(zip(inputs, jax.device_put(list(inputs.values())), strict=True))
        outputs = compiler.run_group(causal.graph, precision, weights, Group((call,)), placed)
        return list(map(np.asarray, outputs))

    def at_position(node: Node, x: HostArray, position: int) -> HostArray:
        slices: dict[Any, slice] = {None: slice(1), causal.time: slice(position, position + 1)}
        return x[tuple(slices.get(axis, slice(None)) for axis in node.shape)]

    whole = run(values)
    # The first positions show a layer that looks ahead, and the last one that looks back.
    for position in 0, 1, 2, length // 2, length - 3, length - 2, length - 1:
        parts = run({node: at_position(node, x, position) for node, x in values.items()})
        for node, y, part in zip(call.outputs, whole, parts, strict=True):
            expected = at_position(node, y, position).astype(np.float64)
            bound = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            same_shape = expected.shape == part.shape
            if not (same_shape and np.allclose(expected, part, 0, bound, equal_nan=True)):
                return False
    return True
