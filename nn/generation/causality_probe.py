"""Trying the layers that may not keep positions apart: on a sequence, and on single positions."""

from typing import Any

import jax
import numpy as np

from axonal.core.errors import AxonalError
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Group
from axonal.nn.generation.causality import MIXES, CausalGraph, refuse
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

_TOLERANCE = 2e-5


def try_doubtful(causal: CausalGraph, precision: Precision, weights: Weights, length: int) -> None:
    """Refuse a graph with a layer that mixes or counts positions, within so many of them."""
    # Half precision would hide a small table of positions in its rounding.
    exact = Precision.of(precision.full.name)
    for call in causal.doubtful:
        try:
            apart = _keeps_apart(
                causal, call, exact, weights, max(8, 1 << (length - 1).bit_length())
            )
        except AxonalError:
            apart = False
        if not apart:
            refuse(causal.graph, call, MIXES)


def _keeps_apart(
    causal: CausalGraph, call: Call, precision: Precision, weights: Weights, length: int
) -> bool:
    rng, sizes = np.random.default_rng(0), {None: 2, causal.time: length}
    values: dict[Node, HostArray] = {}
    for node in call.inputs:
        drawn: HostArray = 0.25 + 2 * rng.random(concrete(node.shape, sizes), np.float32)
        drawn = drawn if node.dtype is None else drawn > 1
        values[node] = drawn.astype(compiler.entry_dtype(node, precision))
        values |= dict.fromkeys(node.masks.values(), np.ones((2, length), bool))

    def run(given: dict[Node, HostArray]) -> list[HostArray]:
        placed = dict(zip(given, jax.device_put(list(given.values())), strict=True))
        found = compiler.run_group(causal.graph, precision, weights, Group((call,)), placed)
        return list(map(np.asarray, found))

    def one(node: Node, x: HostArray, position: int) -> HostArray:
        wanted: dict[Any, slice] = {None: slice(1), causal.time: slice(position, position + 1)}
        return x[tuple(wanted.get(axis, slice(None)) for axis in node.shape)]

    whole = run(values)
    # The first positions show a layer that looks ahead, and the last one that looks back.
    for position in 0, 1, 2, length // 2, length - 3, length - 2, length - 1:
        parts = run({node: one(node, x, position) for node, x in values.items()})
        for node, y, part in zip(call.outputs, whole, parts, strict=True):
            own = one(node, y, position).astype(np.float64)
            bound = _TOLERANCE * np.abs(own[np.isfinite(own)]).max(initial=0)
            if own.shape != part.shape or not np.allclose(own, part, 0, bound, equal_nan=True):
                return False
    return True
