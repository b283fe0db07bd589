"""Tests whether a layer gives the same results on a whole sequence as on its single positions."""

import collections
from typing import Any

import jax
import numpy as np

from axonal.core.errors import AxonalError
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Group
from axonal.nn.generation.causality import MIXES_POSITIONS, CausalGraph, refuse, scores_pairs
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

_TOLERANCE = 2e-5
_READS_VALUES = (
    "its result for a pair of positions depends on the sequence's values or on its length.\n"
    "Only a bias or a mask that the two positions alone decide can go on from a cache."
)


def probe_unverified(
    causal: CausalGraph, precision: Precision, weights: Weights, length: int
) -> None:
    """Refuse a graph with a layer that mixes or counts positions, among the first `length`."""
    # Half precision would hide a small table of positions in its rounding.
    exact = Precision.of(precision.full.name)
    length = max(8, 1 << (length - 1).bit_length())  # So that few sizes compile.
    for call in causal.unverified:
        probe = _Probe(causal, call, exact, weights)
        is_pairwise = scores_pairs(call, causal.time)
        try:
            passes = probe.reads_positions_alone() if is_pairwise else probe.is_positionwise(length)
        except AxonalError:
            passes = False
        if not passes:
            refuse(causal.graph, call, _READS_VALUES if is_pairwise else MIXES_POSITIONS)


class _Probe:
    """Runs one call on random inputs."""

    def __init__(
        self, causal: CausalGraph, call: Call, precision: Precision, weights: Weights
    ) -> None:
        self._causal, self._call, self._precision, self._weights = causal, call, precision, weights
        self._rng = np.random.default_rng(0)

    def is_positionwise(self, length: int) -> bool:
        """Whether a position by itself gives what it does within a sequence."""
        values = self._drawn(length)
        whole = self._run(values)
        # The first positions show a layer that looks ahead, and the last one that looks back.
        for position in 0, 1, 2, length // 2, length - 3, length - 2, length - 1:
            parts = self._run({node: self._at(node, x, position) for node, x in values.items()})
            for node, y, part in zip(self._call.outputs, whole, parts, strict=True):
                if not _is_close(self._at(node, y, position), part):
                    return False
        return True

    def reads_positions_alone(self) -> bool:
        """Whether a shorter sequence of other values gives a corner of the same scores."""
        (long,), (short,) = self._run(self._drawn(16)), self._run(self._drawn(8))
        return _is_close(long[..., :8, :8], short)

    def _drawn(self, length: int) -> dict[Node, HostArray]:
        sizes = collections.defaultdict[Any, int](lambda: length, {None: 2})
        values: dict[Node, HostArray] = {}
        for node in self._call.inputs:
            drawn: HostArray = 0.25 + 2 * self._rng.random(concrete(node.shape, sizes), np.float32)
            drawn = drawn if node.dtype is None else drawn > 1
            values[node] = drawn.astype(compiler.entry_dtype(node, self._precision))
            values |= dict.fromkeys(node.masks.values(), np.ones((2, length), bool))
        return values

    def _run(self, inputs: dict[Node, HostArray]) -> list[HostArray]:
        placed = dict(zip(inputs, jax.device_put(list(inputs.values())), strict=True))
        graph, group = self._causal.graph, Group((self._call,))
        outputs = compiler.run_group(graph, self._precision, self._weights, group, placed)
        return list(map(np.asarray, outputs))

    def _at(self, node: Node, x: HostArray, position: int) -> HostArray:
        slices: dict[Any, slice] = {
            None: slice(1),
            self._causal.time: slice(position, position + 1),
        }
        return x[tuple(slices.get(axis, slice(None)) for axis in node.shape)]


def _is_close(expected: HostArray, actual: HostArray) -> bool:
    expected = expected.astype(np.float64)
    bound = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    same_shape = expected.shape == actual.shape
    return same_shape and np.allclose(expected, actual, 0, bound, equal_nan=True)
