"""Which other positions of a sequence a model's output can see."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from axonal.core.errors import ConfigError
from axonal.nn.execution import compiler
from axonal.nn.generation.encoder import Halves
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.positions import Positions
from axonal.nn.node import Node
from axonal.nn.precision import Precision, is_float
from axonal.nn.weights import abstract

_TOLERANCE = 1e-5


class Sight(NamedTuple):
    """What an output's position depends on.

    Attributes:
        looks_back: Whether earlier positions are among that.
        looks_ahead_in: The first layer that brings in later ones, if any does.
    """

    looks_back: bool
    looks_ahead_in: str | None


def sight(
    graph: Graph, output: Node, inputs: Mapping[str, HostArray], sequences: Collection[str]
) -> Sight:
    """How an output `(batch, time, ...)` sees the inputs named in `sequences`.

    A graph that `generate` can prove causal needs no run. Any other is run on `inputs` with some
    positions changed. Its weights are random, since those that start at 0 would hide a path.
    """
    try:
        encoder, causal = Halves.of(graph)
        if not (causal.unverified or (encoder and encoder.inputs.keys() & sequences)):
            return Sight(any(not isinstance(c.layer, Positions) for c in causal.cached), None)
    except ConfigError:
        pass
    length = inputs[next(iter(sequences))].shape[1]
    nodes = [node for call in walk([output])[1] for node in call.outputs]
    precision = Precision.of("float32")

    @jax.jit
    def run(weights: Any, x: Any) -> list[jax.Array]:
        result = compiler.run(
            graph, precision, weights, x, lowering=compiler.plain(graph, [output])
        )
        return [result.values[node] for node in nodes]

    def changed_by(moved: slice, watched: slice) -> list[Node]:
        """The nodes that change at some positions when the inputs do at others."""
        others = {name: _with_others(inputs[name], moved) for name in sequences}
        return [
            node
            for node, old, new in zip(nodes, usual, run(weights, {**inputs, **others}), strict=True)
            if old.shape[1:2] == (length,) and _differ(old[:, watched], np.asarray(new)[:, watched])
        ]

    with precision.scope():
        rng = np.random.default_rng(0)
        weights = jax.device_put(jax.tree.map(lambda s: _drawn(s, rng), abstract(graph, precision)))
        usual = list(map(np.asarray, run(weights, dict(inputs))))
        # A stride or a window may hide one cut, but not several neighbours.
        cuts = sorted({1, 2, length // 2, length // 2 + 1, length - 1} & set(range(1, length)))
        for cut in cuts:
            if output in (changed := changed_by(slice(cut, None), slice(cut))):
                return Sight(True, graph.source(changed[0]))
        return Sight(any(output in changed_by(slice(c), slice(c, None)) for c in cuts), None)


def _drawn(spec: jax.ShapeDtypeStruct, rng: np.random.Generator) -> HostArray:
    """Weights that keep values moderate. A vector may be a variance, and so is positive."""
    if not is_float(spec.dtype):
        return np.ones(spec.shape, spec.dtype)
    values = rng.random(spec.shape, np.float32)
    if spec.ndim < 2:
        return np.asarray(0.5 + values)
    return np.asarray((values - 0.5) * 3 * float(spec.size / spec.shape[-1]) ** -0.5)


def _with_others(x: HostArray, positions: slice) -> HostArray:
    """A sequence with other values at some positions, from within the range that it has."""
    low, high, changed = x.min((0, 1)), x.max((0, 1)), x.copy()
    low = np.where(low == high, low == 0, low)  # A constant becomes 0, or else 1.
    changed[:, positions] = np.where(x == high, low, high)[:, positions]
    return changed


def _differ(old: HostArray, new: HostArray) -> bool:
    old, new = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (old, new))
    return bool(np.abs(old - new).max() > _TOLERANCE * np.abs(old).max())
