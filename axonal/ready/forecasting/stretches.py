"""Dividing series in time, and choosing the windows of each part."""

import enum
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from axonal.data import Dataset
from axonal.data.series.table.panel import PaddedWindows, Series
from axonal.nn.host_arrays import HostArray

_HORIZONS_IN_ALL, _FEWEST_HORIZONS = 400, 4  # In a stretch: of all series together, and of each.
_LARGEST_SHARE = 0.2
_RUNNING_SHARE = {True: 0.25, False: 0.75}  # Numbers may count from each series' own start.


class Stretch(enum.IntEnum):
    """The parts of the time, in order."""

    TRAINING = 0
    STOPPING = 1
    BACKTEST = 2


@dataclass(frozen=True)
class Timeline:
    """Padded windows, whose targets are divided among the stretches."""

    windows: PaddedWindows
    length: int
    horizon: int
    seed: int

    @cached_property
    def series(self) -> Series:
        return self.windows.series

    @cached_property
    def _stretches(self) -> HostArray:
        return stretch_of_rows(self.series, self.horizon)

    def within(self, stretch: Stretch, most: int) -> "Sample":
        """Windows to score a model on. All of their targets lie after what that model saw."""
        return self._sample(self._stretches == stretch, most)

    def through(self, stretch: Stretch, most: int) -> "Sample":
        """Windows to train on. No target after this stretch counts."""
        return self._sample(self._stretches <= stretch, most)

    def _sample(self, is_inside: HostArray, most: int) -> "Sample":
        counts, ids = is_inside & self.series.observed, self.windows.ids
        first, before = ids + self.length, np.cumsum(np.r_[0, counts])
        ids = ids[is_inside[first] & (before[first + self.horizon] > before[first])]
        if len(ids) > most:  # Long series give up windows first.
            groups = self.series.groups[ids]
            keys = np.random.default_rng(self.seed).random(len(ids)) * np.bincount(groups)[groups]
            ids = np.sort(ids[np.argpartition(keys, most)[:most]])
        return Sample(self, ids, counts)


@dataclass(frozen=True)
class Sample:
    """Some windows by their first rows, and the rows whose targets count."""

    timeline: Timeline
    ids: HostArray
    counts: HostArray

    @property
    def dataset(self) -> Dataset:
        return self.timeline.windows.dataset(self.ids, self.counts)

    @property
    def past_rows(self) -> HostArray:
        """`(windows, length)`"""
        return np.asarray(np.add.outer(self.ids, np.arange(self.timeline.length)))

    @property
    def target_rows(self) -> HostArray:
        """`(windows, horizon)`"""
        steps = self.timeline.length + np.arange(self.timeline.horizon)
        return np.asarray(np.add.outer(self.ids, steps))


def stretch_of_rows(series: Series, horizon: int) -> HostArray:
    """The stretch of each row. The last two take up to a fifth of the time each.

    Series that run side by side are cut at the same times, so that none tells of another's future.
    Where most end long before the last one, each is cut near its own end.
    """
    _, observed, groups, times = series
    sizes = series.sizes
    wanted = horizon * max(_FEWEST_HORIZONS, math.ceil(_HORIZONS_IN_ALL / np.count_nonzero(sizes)))
    room = np.maximum(_LARGEST_SHARE * sizes, np.minimum(horizon, sizes // 4)).astype(int)
    steps = np.minimum(wanted, room)[groups]
    later = np.cumsum(sizes)[groups] - np.cumsum(observed)  # The observed values after each row.
    own = (later < 2 * steps).astype(int) + (later < steps)

    ends_last = np.unique(groups[observed & (times == times[observed].max())])
    is_reference = observed & (groups == ends_last[sizes[ends_last].argmax()])
    if not (is_reference & (own == Stretch.BACKTEST)).any():
        return np.asarray(own)
    cuts = [times[is_reference & (own == s)].min() for s in (Stretch.STOPPING, Stretch.BACKTEST)]
    shared = (times >= cuts[0]).astype(int) + (times >= cuts[1])
    running = len(np.unique(groups[observed & (shared == Stretch.BACKTEST)]))
    runs_together = running >= _RUNNING_SHARE[times.dtype.kind == "M"] * np.count_nonzero(sizes)
    return np.asarray(shared if runs_together else own)
