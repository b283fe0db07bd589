"""Sliding windows over series, gathered per batch and never materialised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np

from axonal.core.errors import ConfigError, DataError, brief, lookup
from axonal.core.extras import require
from axonal.core.options import whole
from axonal.data.batch import Array, Batch, count, each, place
from axonal.data.folds import FoldIds, WindowTimes, walk_forward
from axonal.data.series.frequency import Frequency
from axonal.data.source import Batching, Folding, Splitting
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import Ids, expand
from axonal.identity.digests import array_digest, digest


@dataclass(frozen=True)
class Window:
    """The form of a window. Called as `(series, first rows) -> Batch`, in NumPy or JAX.

    Attributes:
        length: The rows of input.
        horizon: The steps from the last of them to the target, or to each of several.
        constant: The inputs that are given once per window, from its last row.
        per_step: Whether every row of input has a target, `horizon` steps after it.
        future: The inputs that are read at the targets' rows.
    """

    length: int
    horizon: int | tuple[int, ...] | None
    constant: tuple[str, ...] = ()
    per_step: bool = False
    future: tuple[str, ...] = ()

    @classmethod
    def checked(cls, length: Any, horizon: Any, per_step: bool) -> "Window":
        """A window from a user's options."""
        if isinstance(horizon, range | list | tuple | np.ndarray):
            horizon = tuple(whole("each step of horizon", step, 0) for step in horizon)
            if not horizon:
                raise ConfigError("horizon lists no steps. For no targets, pass horizon=None.")
        elif horizon is not None:
            horizon = whole("horizon", horizon, 0)
        if per_step and not isinstance(horizon, int):
            raise ConfigError("per_step=True gives each row one target, so horizon is one number.")
        return cls(whole("the window length", length), horizon, per_step=bool(per_step))

    def options(self) -> dict[str, Any]:
        """The options of `windows` that give this form, as JSON."""
        horizon = list(self.horizon) if isinstance(self.horizon, tuple) else self.horizon
        return {"length": self.length, "horizon": horizon, "per_step": self.per_step}

    @property
    def ahead(self) -> Array:
        """The rows of the targets, counted from the window's first."""
        origin = np.arange(self.length) if self.per_step else self.length - 1
        return np.asarray(np.add(self.horizon or 0, origin), np.int32)

    @property
    def reads_target(self) -> bool:
        """Whether a target lies in the very row that the inputs end with."""
        return self.horizon is not None and 0 in np.atleast_1d(self.horizon)

    @property
    def span(self) -> int:
        """The rows from a window's first input to its last target."""
        return int(self.ahead.max()) + 1

    @property
    def origin(self) -> int:
        """The row from which the first target is forecast, counted from the window's first."""
        return 0 if self.per_step else self.length - 1

    def rows_in_time(self, times: Array) -> WindowTimes:
        """When a window is forecast from, and when its targets lie, given each row's time."""
        return WindowTimes(times, self.origin, int(self.ahead.min()), int(self.ahead.max()))

    def offsets(self, name: str | None) -> Array:
        """The rows that an input reads, counted from the window's first."""
        if name in self.future:
            return self.ahead
        steps = np.arange(self.length, dtype=np.int32)
        return np.asarray(steps[-1]) if name in self.constant else steps

    def __call__(self, series: Batch, ids: Any) -> Batch:
        def rows(offsets: Array) -> Any:
            if not offsets.ndim:
                return ids + int(offsets)
            return ids[..., None] + offsets[(None,) * ids.ndim]

        if isinstance(series.x, dict):
            x = {name: array[rows(self.offsets(name))] for name, array in series.x.items()}
        else:
            x = series.x[rows(self.offsets(None))]
        targets = rows(self.ahead)
        return each(lambda a: a[targets], series._replace(x=None))._replace(x=x)


@dataclass(frozen=True, eq=False)
class SeriesKeys:
    """What tells a table's rows apart, to label windows and forecasts with.

    Attributes:
        time: The name of the time column, and `group` that of the group column.
        groups: Each row's position among the `group_names`.
        numbered: Whether the source has the titles as whole numbers.
        in_utc: Whether the times had a zone or offsets, and so are kept in UTC.
    """

    time: str | None = None
    group: str | None = None
    groups: Array = field(default_factory=lambda: np.empty(0, int))
    group_names: Sequence[str] = ()
    numbered: bool = False
    zone: str | None = None
    in_utc: bool = False

    def column(self, times: Array) -> Any:
        """Times as an Arrow array, in their zone. With two axes, each row is a list."""
        pa = require("pyarrow", "tables")
        flat = pa.array(times.ravel())  # A masked time becomes a null.
        if zone := self.zone or ("UTC" if self.in_utc else None):
            flat = flat.cast(pa.timestamp(flat.type.unit, zone))
        return flat if times.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, times.shape[1])

    def table(self, rows: Array, origins: Array, targets: Array | None) -> Any:
        """The group of some rows, the `origin` of their windows, and the times of their targets."""
        pa, columns = require("pyarrow", "tables"), {}
        if self.group:
            group_names = pa.array(self.group_names, pa.string())
            group_names = group_names.cast(pa.int64()) if self.numbered else group_names
            columns[self.group] = group_names.take(self.groups[rows])
        time = self.time or "time" + "_" * (self.group == "time")
        columns["origin" + "_" * ("origin" in (self.group, time))] = self.column(origins)
        return pa.table(columns | ({} if targets is None else {time: self.column(targets)}))


@dataclass(frozen=True, eq=False)
class Windows(Indexed):
    """Windows whose ids are their first rows.

    Attributes:
        times: A time for each row, if not its index. Times that have a zone are in UTC.
        clocks: For those, what the clock showed in their zone.
    """

    gather: Window = field(kw_only=True)
    stride: int = 1
    times: Array | None = None
    clocks: Array | None = None
    labels: SeriesKeys = field(default_factory=SeriesKeys)

    def checksum(self) -> str:
        window, starts = self.gather, array_digest(expand(self.ids).astype(np.int64))
        form = window.length, window.horizon, window.constant, window.per_step, window.future
        return digest(super().checksum(), starts, form)

    def signature(self, batching: Batching) -> dict[str, Any]:
        return {**super().signature(batching), **self.gather.options(), "stride": self.stride}

    def locate(self, id: int, field: str, name: str | None, index: tuple[int, ...]) -> str:
        offsets = self.gather.offsets(name) if field == "x" else self.gather.ahead
        if offsets.ndim and index:
            id, index = id + int(offsets[index[0]]), index[1:]
        else:
            id += int(offsets.min())
        if self.origin is None:
            return f"{place(id, index)} of the {'series' if field == 'x' else 'target'}"
        return super().locate(id, field, name, index)

    def keys(self) -> Any:
        window, ids = self.gather, expand(self.ids)
        origins, targets = ids + window.length - 1, np.add.outer(ids, window.ahead)
        if self.times is not None:
            origins, targets = self.times[origins], self.times[targets]
        return self.labels.table(ids, origins, None if window.horizon is None else targets)

    def rows(self, ids: Ids) -> Ids:
        return covered(expand(ids), self.gather.span)

    def targets(self) -> None:
        return None

    def set_aside(self, parts: int) -> tuple[Self, Self]:
        rest, part = self.divide(Splitting(1 - 1 / parts, None, None, None))
        if not len(rest):
            raise DataError(
                f"{self.examples} windows are too few to set some aside for early stopping.\n"
                "Use fewer folds, or leave out patience=."
            )
        return replace(self, ids=rest), replace(self, ids=part)

    def deal(self, folding: Folding) -> FoldIds:
        times = np.arange(count(self.arrays)) if self.times is None else self.times
        return walk_forward(expand(self.ids), self.gather.rows_in_time(times), folding)

    def divide(self, cut: Splitting) -> tuple[Ids, Ids]:
        if cut.stratify is not None:
            raise ConfigError("windows are split by time, since any other split leaks the future.")
        near, far = int(self.gather.ahead.min()), int(self.gather.ahead.max())
        nth = 0 if cut.fraction is None else min(cut.size(self.examples), self.examples - 1)
        if self.times is None and isinstance(self.ids, range):
            at = cut.size(0) if cut.fraction is None else self.ids[nth] + near
            after = len(range(self.ids.start, at - near, self.ids.step))
            origin = self.ids.start + after * self.ids.step + self.gather.origin
            end = min(at, origin + 1) if cut.gap is None else at - cut.gap
            before = len(range(self.ids.start, end - far, self.ids.step))
            return self.ids[:before], self.ids[after:]
        ids = expand(self.ids)
        times = np.arange(ids[-1] + far + 1) if self.times is None else self.times
        first, last = times[ids + near], times[ids + far]
        if cut.fraction is None:
            time = _time(cut.at, times, self.clocks)
        else:
            time = np.partition(first, nth)[nth]
        if cut.fraction is None and not last.min() < time <= first.max():
            raise DataError(
                f"split(at={cut.at!r}) leaves one part without windows: their targets run from "
                f"{first.min()} to {last.max()}.\nChoose a time between those."
            )
        later = ids[first >= time]
        return self.gather.rows_in_time(times).before(ids, later, time, cut.gap), later


def check_choices(duplicates: object, gaps: object, step: Frequency | None) -> None:
    """Check what is to be done with repeated and with missing times."""
    lookup("choice for duplicates", duplicates, dict.fromkeys(("raise", "first", "last")))
    lookup("choice for gaps", gaps, dict.fromkeys(("raise", "warn", "keep", "drop", "fill")))
    if gaps == "fill" and step is None:
        raise ConfigError('gaps="fill" needs the step between rows, as in frequency="day".')


def covered(ids: Array, span: int) -> Array:
    """The rows that lie within the windows that start at `ids`."""
    edges = np.bincount(ids, minlength=ids.max() + span + 1)
    edges[ids + span] -= 1
    return np.flatnonzero(np.cumsum(edges))


def _time(at: Any, times: Array, clocks: Array | None) -> Any:
    """`at` as a value that compares with `times`. Without a zone, it is read on their clock."""
    number = isinstance(at, int | float | np.integer | np.floating) and not isinstance(at, bool)
    if times.dtype.kind != "M":
        if not number:
            raise ConfigError(
                f"the times of these windows are numbers, but the split is at {at!r}.\n"
                "Pass a number, or name a column of dates with windows(time=...)."
            )
        return at
    if number:  # A row of the timeline that all groups share.
        timeline = np.unique(times)
        if whole("split(at=...)", at, 0) >= len(timeline):
            raise ConfigError(
                f"split(at={at}) means a row, but the series has {len(timeline)} times.\n"
                'For a date, pass text such as at="2024-01-31".'
            )
        return timeline[at]
    try:
        if isinstance(at, str) and re.search(r":\d\d(\.\d+)?(Z|[-+][\d:]+)$", at):
            at = datetime.fromisoformat(at)
        if zoned := getattr(at, "tzinfo", None) is not None:
            at = at.astimezone(UTC).replace(tzinfo=None)
        moment = at.to_datetime64() if hasattr(at, "to_datetime64") else np.datetime64(at)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f'cannot split at {at!r} ({brief(error)}).\nWrite the date as at="2024-01-31".'
        ) from None
    if zoned or clocks is None or not (later := clocks >= moment).any():
        return moment
    return times[later].min()
