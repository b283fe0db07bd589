"""Moments of data by group and feature, and the statistics that a scaler stores for them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.core.errors import DataError
from axonal.nn import host_arrays
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.scaling import FLOAT32_EPS, OFFSET_BITS

_TAIL = 0.05


def varies(mean: HostArray, std: HostArray) -> HostArray:
    """Whether a spread is more than the rounding of a constant in float64."""
    return np.greater(std, np.abs(mean) * 1e-13)


def offset_for(centre: Any, spread: Any, is_rounded: Any) -> HostArray:
    """The leading digits of a centre where rounding to float32 would show in the spread, else 0.

    An offset is for float32 under any policy, since the weights may be cast to it.
    """
    is_lost = (np.abs(centre) * FLOAT32_EPS > spread / 1000) & varies(centre, spread) & is_rounded
    fraction, exponent = np.frexp(centre)
    leading = np.ldexp(np.round(fraction * 2**OFFSET_BITS), exponent - OFFSET_BITS)
    return np.where(is_lost, leading, 0)


@dataclasses.dataclass
class GroupMoments:
    """Count, mean and centred sum of squares by group and feature, merged batch by batch.

    `rows` counts each group's rows, also those that are masked or have no weight. `rounded` counts
    each feature's values that float32 cannot hold.
    """

    count: Any = 0.0
    mean: Any = 0.0
    squares: Any = 0.0
    rows: Any = 0
    rounded: Any = 0

    def add(self, x: HostArray, real: HostArray, groups: HostArray, size: int) -> None:
        def total(array: HostArray) -> HostArray:
            sums = np.zeros((size, x.shape[-1]))
            np.add.at(sums, groups, array.sum(1, np.float64))
            return sums

        count = total(real)
        mean = total(x) / np.maximum(count, 1)
        squares = total(np.square((x - mean[groups, None]) * real))
        rounded = np.count_nonzero(x != host_arrays.narrow(x, np.dtype(np.float32)), (0, 1))
        self.merge(count, mean, squares, np.bincount(groups, minlength=size), rounded)

    def merge(
        self,
        count: HostArray,
        mean: HostArray,
        squares: HostArray,
        rows: HostArray,
        rounded: HostArray,
    ) -> None:
        self.rows += rows
        self.rounded += rounded
        share, gap = count / np.maximum(self.count + count, 1), mean - self.mean
        self.squares += squares + gap**2 * self.count * share
        self.mean += gap * share
        self.count += count

    def of_all_hosts(self, gather: Callable[[Any], list[Any]]) -> "GroupMoments":
        whole = GroupMoments()
        for part in gather(dataclasses.astuple(self)):
            whole.merge(*map(np.asarray, part))
        return whole

    def pooled(self) -> tuple[HostArray, HostArray]:
        """Each feature's mean and variance over all groups."""
        count = self.count.sum(0)
        mean = (self.count * self.mean).sum(0) / count
        return mean, (self.squares + self.count * (self.mean - mean) ** 2).sum(0) / count

    def finish(self, name: str, state: Mapping[str, jax.Array], renews: bool) -> dict[str, Any]:
        if not np.all(np.sum(self.count, 0)):
            raise DataError(f"{name!r} cannot be fitted: the dataset has no rows that count.")
        pooled, spread = self.pooled()
        unseen = self.count == 0
        mean = np.where(unseen, pooled, self.mean)
        std = np.sqrt(np.where(unseen, spread, self.squares / np.maximum(self.count, 1)))
        offset = offset_for(mean, std, self.rounded > 0)
        # A constant feature is not scaled up, which would make much of its rounding noise.
        rounding = np.abs(mean) * np.finfo(state["mean"].dtype).eps
        std = np.where((offset != 0) | (std > rounding * 4), std, np.maximum(1, 1000 * rounding))
        # Group 0 is a table's id for unseen text, and so takes the statistics of all groups.
        is_absent = ((self.rows == 0) & (np.arange(len(std)) > 0))[:, None]
        new = {"offset": offset, "mean": mean - offset, "std": np.where(is_absent, 0, std)}
        old = {key: np.asarray(state[key]).reshape(std.shape) for key in new}
        stays = bool(state["fitted"]) & (old["std"] != 0) & (is_absent | (not renews))
        fitted = {key: np.where(stays, old[key], new[key]) for key in new}
        fitted["fitted"] = np.array(True)
        return {key: fitted[key].reshape(x.shape).astype(x.dtype) for key, x in state.items()}


class WinsorizedMoments(GroupMoments):
    """The moments of one group, after each feature's tails are clipped. It keeps all values."""

    def __init__(self) -> None:
        self._batches: list[HostArray] = []

    def add(self, x: HostArray, real: HostArray, groups: HostArray, size: int) -> None:
        self._batches.append(np.where(real, x, np.nan).reshape(-1, x.shape[-1]))

    def of_all_hosts(self, gather: Callable[[Any], list[Any]]) -> GroupMoments:
        own = GroupMoments()
        if self._batches:
            x = np.stack([_winsorized(column) for column in np.concatenate(self._batches).T], -1)
            own.add(np.nan_to_num(x)[None], np.isfinite(x)[None], np.zeros(1, int), 1)
        return own.of_all_hosts(gather)


def _winsorized(values: HostArray) -> HostArray:
    """The values with their tails clipped, unless they vary only there."""
    if np.isnan(values).all():
        return values
    low, high = np.nanquantile(values, [_TAIL, 1 - _TAIL], method="nearest")
    return np.clip(values, low, high) if low < high else values
