"""Sums over an epoch, kept on the device with twice the precision of their dtype.

A plain float32 sum stops counting at 2^24 and loses small terms long before. Each total is
therefore a pair `high + low` that holds whole numbers exactly up to 2^48, and variances are summed
about a pivot near the mean.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.precision import DType


class Moments(NamedTuple):
    """A statistic that merges as a variance does, without cancellation.

    Attributes:
        weight: The sum of the weights.
        mean: The weighted mean.
        squares: The weighted sum of squared distances from that mean.
    """

    weight: Any
    mean: Any
    squares: Any

    @staticmethod
    def of(values: Array, weight: Array, axis: int | tuple[int, ...] | None = None) -> "Moments":
        """The moments of values with weights of the same shape."""
        values, total = jnp.where(weight != 0, values, 0), weight.sum(axis, keepdims=True)
        divisor = jnp.where(total > 0, total, 1)
        mean = (weight * values).sum(axis, keepdims=True) / divisor
        # A second pass takes out the rounding of the first, so constant values have no spread.
        mean += (weight * (values - mean)).sum(axis, keepdims=True) / divisor
        squares = (weight * jnp.square(values - mean)).sum(axis)
        return Moments(total.squeeze(axis), mean.squeeze(axis), squares)


class Samples(NamedTuple):
    """A statistic that is kept whole, for a metric that must sort all of an evaluation's values.

    Attributes:
        scores: `(positions, columns)`.
        weights: Of the same shape: positive for a yes, and negative for a no.
    """

    scores: Any
    weights: Any


LATEST = "(latest)"
"""The key of a statistic that each batch replaces, and does not add to."""

MOST_SAMPLES = 1 << 24
"""Beyond this many values, a metric does without its `Samples`."""
_SAMPLES_AT_ONCE = 1 << 16

Statistics = dict[str, dict[str, Any]]
"""One batch's arrays or `Moments`, as `{log name: {statistic: value}}`."""

Logs = dict[str, Any]
"""The loss and metrics by name: numbers, or nested lists or arrays as for a confusion matrix."""

Totals = dict[str, Statistics]
"""Plain nested dicts of arrays, under `high`, `low` and `pivot`, and in evaluation `samples`."""


def _is_moments(value: object) -> bool:
    return isinstance(value, Moments)


def _summed(statistics: Statistics) -> Statistics:
    return {
        name: {key: value for key, value in group.items() if not isinstance(value, Samples)}
        for name, group in statistics.items()
    }


def zeros(statistics: Statistics, dtype: DType, batches: int | None = None) -> Totals:
    """Empty totals for statistics of these shapes, with room for the samples of some `batches`."""
    kept = (spec for group in statistics.values() for spec in group.values())
    size = sum(spec.scores.size for spec in kept if isinstance(spec, Samples))
    batches = batches or max(1, _SAMPLES_AT_ONCE // max(size, 1))

    def empty(spec: Any) -> Any:
        fits = batches * spec.size <= MOST_SAMPLES
        return np.zeros((batches * fits, *spec.shape), dtype)

    samples = {
        name: {key: jax.tree.map(empty, spec)}
        for name, group in statistics.items()
        for key, spec in group.items()
        if isinstance(spec, Samples)
    }
    statistics = _summed(statistics)

    def zero(spec: Any) -> Any:
        return np.zeros((3, *spec.mean.shape) if _is_moments(spec) else spec.shape, dtype)

    pivot = {
        name: {key: zero(spec.mean) for key, spec in group.items() if _is_moments(spec)}
        for name, group in statistics.items()
    }
    high, low = (jax.tree.map(zero, statistics, is_leaf=_is_moments) for _ in range(2))
    return {"high": high, "low": low, "pivot": pivot} | ({"samples": samples} if samples else {})


def add(totals: Totals, statistics: Statistics, index: Array | int = 0) -> Totals:
    """The totals with one more batch, whose samples go to place `index`, modulo their room."""

    def put(held: Array, values: Array) -> Array:
        return held.at[index % len(held)].set(values.astype(held.dtype)) if len(held) else held

    new: Totals = {part: {name: {} for name in statistics} for part in ("high", "low", "pivot")}
    if samples := totals.get("samples"):
        own = {name: {key: statistics[name][key] for key in samples[name]} for name in samples}
        new["samples"] = jax.tree.map(put, samples, own)
    for name, group in _summed(statistics).items():
        for key, value in group.items():
            high, low = totals["high"][name][key], totals["low"][name][key]
            if key == LATEST:
                high = jnp.zeros_like(high)
            if _is_moments(value):
                pivot = jnp.where(high[0] == 0, value.mean, totals["pivot"][name][key])
                new["pivot"][name][key] = pivot
                gap = value.mean - pivot
                weight = jnp.broadcast_to(value.weight, gap.shape)
                value = jnp.stack([weight, weight * gap, value.squares + weight * gap * gap])
            new["high"][name][key], new["low"][name][key] = _add(high, low, value)
    return new


def room(totals: Totals) -> int:
    """The number of batches whose samples these totals hold; 0 if they keep none."""
    return max(map(len, jax.tree.leaves(totals.get("samples"))), default=0)


def _add(high: Array, low: Array, value: Array) -> tuple[Array, Array]:
    """Knuth's two-sum: `low` collects exactly what rounding took from `high`."""
    value = jnp.asarray(value).astype(high.dtype)
    total = high + value
    taken = total - high
    low = low + ((high - (total - taken)) + (value - taken))
    # An infinite total has no remainder, and the formula would give NaN for one.
    low = jnp.where(jnp.isfinite(total), low, 0)
    high = total + low
    return high, jnp.where(jnp.isfinite(total), low - (high - total), 0)


def read(totals: Totals) -> Statistics:
    """The sums as float64 NumPy values."""
    host = jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), totals)
    sums: Statistics = jax.tree.map(np.add, host["high"], host["low"])
    for name, group in host["pivot"].items():
        for key, pivot in group.items():
            weight, first, second = sums[name][key]
            gap = first / np.where(weight > 0, weight, 1)
            sums[name][key] = Moments(weight, pivot + gap, np.maximum(second - first * gap, 0))
    return sums


def read_each(stacked: Totals, count: int) -> Iterator[Statistics]:
    """`read` for the first few of many totals, which are stacked along a first axis."""
    sums = read(jax.tree.map(lambda leaf: np.moveaxis(leaf[:count], 0, -1), stacked))
    leaves, structure = jax.tree.flatten(sums)
    return (jax.tree.unflatten(structure, [x[..., i] for x in leaves]) for i in range(count))


class Collected:
    """The samples of an evaluation's calls, on the host."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], list[Samples] | None] = {}

    def add(self, samples: Statistics, start: int, stop: int) -> None:
        """Take the samples that these places hold."""
        for name, group in samples.items():
            for key, new in group.items():
                if (parts := self._parts.setdefault((name, key), [])) is None:
                    continue
                held = (np.asarray(x)[start:stop] for x in new)
                parts.append(Samples(*(x.reshape(-1, x.shape[-1]).copy() for x in held)))
                if not new.scores.size or sum(part.scores.size for part in parts) > MOST_SAMPLES:
                    self._parts[name, key] = None

    def joined(self, sums: Statistics) -> Statistics:
        """The sums, with the samples of each metric that has all of its own."""
        for (name, key), parts in self._parts.items():
            if parts:
                sums[name][key] = Samples(*map(np.concatenate, zip(*parts, strict=True)))
        return sums
