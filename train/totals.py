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
        values = jnp.where(weight != 0, values, 0)
        total = weight.sum(axis, keepdims=True)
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
        weights: Of the same shape, and negated where the label is negative.
    """

    scores: Any
    weights: Any


LATEST = "(latest)"
"""The key of a statistic that each batch replaces, and does not add to."""

KEPT = "(kept)"
"""The key of `Samples` that training keeps on the device for a whole epoch, as far as they fit."""

_FEWEST_KEPT = 1 << 17
MOST_SAMPLES = 1 << 24
"""Beyond this many values, a metric does without its `Samples`."""
_SAMPLES_AT_ONCE = 1 << 16

Statistics = dict[str, dict[str, Any]]
"""One batch's arrays or `Moments`, as `{log name: {statistic: value}}`."""

Logs = dict[str, Any]
"""The loss and metrics by name: numbers, or nested lists or arrays as for a confusion matrix."""

Totals = dict[str, Statistics]
"""Plain nested dicts of arrays, under `high`, `low` and `pivot`, and `samples` or `kept`."""


def _is_moments(value: object) -> bool:
    return isinstance(value, Moments)


def _without_samples(statistics: Statistics) -> Statistics:
    return {
        name: {key: value for key, value in group.items() if not isinstance(value, Samples)}
        for name, group in statistics.items()
    }


def _room_to_keep(rows: int, columns: int, dtype: DType) -> dict[str, Any]:
    """Empty `KEPT` samples: `(2, rows, columns)` scores and weights, and how many are filled."""
    values = min(max(_FEWEST_KEPT, rows * columns), MOST_SAMPLES)
    shape = 2, values // columns, columns
    return {"values": np.zeros(shape, dtype), "count": np.zeros((), np.int32)}


def zeros(
    statistics: Statistics, dtype: DType, batches: int | None = None, rows: int = 0
) -> Totals:
    """Empty totals for statistics of these shapes.

    Args:
        batches: In evaluation, the number of batches whose samples there is room for.
        rows: In training, the number of rows whose samples there is room for, at least.
    """
    kept = {
        name: _room_to_keep(rows, group[KEPT].scores.shape[1], dtype)
        for name, group in statistics.items()
        if KEPT in group
    }
    statistics = {
        name: {key: spec for key, spec in group.items() if key != KEPT}
        for name, group in statistics.items()
    }
    specs = (spec for group in statistics.values() for spec in group.values())
    per_batch = sum(spec.scores.size for spec in specs if isinstance(spec, Samples))
    batches = batches or max(1, _SAMPLES_AT_ONCE // max(per_batch, 1))

    def ring_buffer(spec: Any) -> Any:
        fits = batches * spec.size <= MOST_SAMPLES
        return np.zeros((batches * fits, *spec.shape), dtype)

    samples = {
        name: {key: jax.tree.map(ring_buffer, spec)}
        for name, group in statistics.items()
        for key, spec in group.items()
        if isinstance(spec, Samples)
    }
    statistics = _without_samples(statistics)

    def zero(spec: Any) -> Any:
        return np.zeros((3, *spec.mean.shape) if _is_moments(spec) else spec.shape, dtype)

    pivot = {
        name: {key: zero(spec.mean) for key, spec in group.items() if _is_moments(spec)}
        for name, group in statistics.items()
    }
    high, low = (jax.tree.map(zero, statistics, is_leaf=_is_moments) for _ in range(2))
    optional: Totals = {"samples": samples, "kept": kept}
    return {"high": high, "low": low, "pivot": pivot} | {k: v for k, v in optional.items() if v}


def add(totals: Totals, statistics: Statistics, index: Array | int = 0) -> Totals:
    """The totals with one more batch. Its samples go to slot `index` of a ring buffer."""

    def put(slots: Array, values: Array) -> Array:
        return slots.at[index % len(slots)].set(values.astype(slots.dtype)) if len(slots) else slots

    new: Totals = {part: {name: {} for name in statistics} for part in ("high", "low", "pivot")}
    if samples := totals.get("samples"):
        incoming = {name: {key: statistics[name][key] for key in samples[name]} for name in samples}
        new["samples"] = jax.tree.map(put, samples, incoming)
    if kept := totals.get("kept"):
        new["kept"] = {name: _appended(kept[name], statistics[name][KEPT]) for name in kept}
    for name, group in _without_samples(statistics).items():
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
            new["high"][name][key], new["low"][name][key] = _two_sum(high, low, value)
    return new


def _appended(kept: dict[str, Any], samples: Samples) -> dict[str, Any]:
    """Kept samples with a batch's. Once they are full, the last ones are overwritten."""
    values, count, rows = kept["values"], kept["count"], len(samples.scores)
    if rows <= values.shape[1]:
        new = jnp.stack(samples).astype(values.dtype)
        values = jax.lax.dynamic_update_slice_in_dim(values, new, count, 1)
    return {"values": values, "count": jnp.minimum(count + rows, values.shape[1])}


def room(totals: Totals) -> int:
    """The number of batches whose samples these totals hold; 0 if they keep none."""
    return max(map(len, jax.tree.leaves(totals.get("samples"))), default=0)


def _two_sum(high: Array, low: Array, value: Array) -> tuple[Array, Array]:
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
    parts = {part: totals[part] for part in ("high", "low", "pivot")}
    host = jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), parts)
    sums: Statistics = jax.tree.map(np.add, host["high"], host["low"])
    for name, group in host["pivot"].items():
        for key, pivot in group.items():
            weight, first, second = sums[name][key]
            gap = first / np.where(weight > 0, weight, 1)
            sums[name][key] = Moments(weight, pivot + gap, np.maximum(second - first * gap, 0))
    for name, kept in totals.get("kept", {}).items():
        sums[name][KEPT] = Samples(*np.asarray(kept["values"])[:, : np.max(kept["count"])])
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
        """Take the samples in the slots from `start` to `stop`."""
        for name, group in samples.items():
            for key, new in group.items():
                if (parts := self._parts.setdefault((name, key), [])) is None:
                    continue
                slots = (np.asarray(x)[start:stop] for x in new)
                parts.append(Samples(*(x.reshape(-1, x.shape[-1]).copy() for x in slots)))
                if not new.scores.size or sum(part.scores.size for part in parts) > MOST_SAMPLES:
                    self._parts[name, key] = None

    def joined(self, sums: Statistics) -> Statistics:
        """The sums, with the samples of each metric that did not exceed `MOST_SAMPLES`."""
        for (name, key), parts in self._parts.items():
            if parts:
                sums[name][key] = Samples(*map(np.concatenate, zip(*parts, strict=True)))
        return sums
