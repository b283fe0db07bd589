"""A table's rows as series: loaded with their times and groups, ordered, and on a regular step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import ConfigError, DataError
from axonal.data.batch import Array, Batch
from axonal.data.series import frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import timeline
from axonal.data.series.windowing import Keys
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.loader import Loader, refuse_missing
from axonal.data.table.load.report import Report
from axonal.data.table.read.fragments import Fragment


@dataclass(frozen=True)
class Series:
    """How rows form series. A `time` of False says that the rows are in order as they stand."""

    time: str | Literal[False] | None
    group: str | None
    stride: int = 1
    duplicates: str = "raise"
    gaps: str = "warn"
    frequency: Frequency | None = None

    @property
    def kinds(self) -> dict[str, str]:
        """The time and group columns, with their kinds for the survey."""
        return {key: kind for key, kind in ((self.time, "time"), (self.group, "text")) if key}


@dataclass(frozen=True)
class Rows:
    """A loaded table, with the place in its series of each row that has one.

    Attributes:
        order: The loaded row behind each place, by group and time.
        times: The time of each place; in UTC, if it has a zone. Without a column, its position.
        clocks: What the clock showed there.
        invented: The places that fill a gap, and repeat the row before them.
        start: The first fragment, which knows the columns that were not read.
    """

    series: Series
    loader: Loader
    raw: Batch
    lacking: dict[str, Array]
    order: Array
    times: Array
    clocks: Array
    keys: Keys
    invented: Array
    start: Fragment

    @property
    def within(self) -> Array:
        """Whether each place and the next are of one group."""
        return np.asarray(np.diff(self.keys.groups) == 0)

    @property
    def sizes(self) -> Array:
        """The number of places in each group."""
        return np.bincount(self.keys.groups, minlength=len(self.keys.titles))

    @property
    def positions(self) -> Array:
        """Each place's number within its group."""
        sizes = self.sizes
        return np.asarray(np.arange(len(self.order)) - np.repeat(np.cumsum(sizes) - sizes, sizes))

    @property
    def offsets(self) -> list[int]:
        """The minutes by which the clocks were ahead of UTC; none if the times have no zone."""
        ahead = (self.clocks - self.times).astype("m8[m]") if self.keys.in_utc else np.empty(0)
        minutes: list[int] = np.unique(ahead.astype(int)).tolist()
        return minutes

    def short(self, least: int) -> list[str]:
        """The groups with fewer places than this."""
        return [t for t, size in zip(self.keys.titles, self.sizes, strict=True) if size < least]

    def at(self, places: Array) -> "Rows":
        """These places alone."""
        parts = {name: getattr(self, name)[places] for name in ("order", "times", "clocks")}
        keys = replace(self.keys, groups=self.keys.groups[places])
        return replace(self, **parts, keys=keys, invented=self.invented[places])

    def shown(self, place: int) -> str:
        """A place's time, for messages."""
        time = self.clocks[place]
        return str(np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else time)

    def of_group(self, place: int) -> str:
        """Words that name a place's group, if there are groups."""
        title = self.keys.titles[self.keys.groups[place]]
        return f" for {title!r:.40}" if self.series.group else ""

    def step(self) -> Frequency | None:
        """The stated step between rows, or else their usual one if they have one."""
        if self.series.frequency or not self.series.time or timeline.spells_dates(self.times):
            return self.series.frequency
        return frequency.usual(self.times, self.clocks, self.within)

    def later(self, places: Array, steps: Array, step: Frequency) -> tuple[Array, Array]:
        """The times so many steps after some places, and what the clock will show."""
        times, clocks, zone = self.times[places], self.clocks[places], self.keys.zone
        ahead = step.after(clocks, steps, frequency.day_of_month(self.clocks))
        moved = times + (ahead - clocks)
        if zone is None:
            return moved, ahead
        if step.unit == "ns":
            zoned = self.keys.column(moved.ravel())
            return moved, pc.local_timestamp(zoned).to_numpy().reshape(moved.shape)
        choices = {"ambiguous": "earliest", "nonexistent": "latest"}
        zoned = pc.assume_timezone(pa.array(ahead.ravel()), zone, **choices)
        return np.where(steps == 0, times, zoned.to_numpy().reshape(moved.shape)), ahead


def load(
    fragments: Iterable[Fragment],
    loader: Loader,
    series: Series,
    survey: Survey,
    report: Report,
    *,
    strict: bool,
) -> Rows:
    """The rows by group and time, one for each time. If `strict`, none may lack either."""
    time, group = series.time, series.group
    columns: dict[str, list[Any]] = {key: [] for key in series.kinds}
    local, start = list[Any](), list[Fragment]()

    def noting_keys() -> Iterator[Fragment]:
        for fragment in fragments:
            start[:] = start or [fragment]
            local.extend(clock for name, clock in fragment.local.items() if name == time)
            for key, parts in columns.items():
                parts.append(fragment.columns[key])
                if strict and (gaps := np.flatnonzero(_null(parts[-1]))).size:
                    refuse_missing(fragment, key, gaps)
            yield fragment

    raw, lacking = loader.load(noting_keys(), on_disk=False)
    total = loader.starts[-1]
    times, groups, titles = np.arange(total), np.zeros(total, int), [""]
    zone, numbered = None, False
    if group:
        column = pa.concat_arrays(columns[group])
        names = column.unique().drop_null().sort()
        groups, titles = pc.index_in(column, names).fill_null(-1).to_numpy(), names.to_pylist()
        numbered = _numbered(group, names, survey, start[0])
    if time:
        column = pa.concat_arrays(columns[time])
        if column.type == pa.string() or pa.types.is_nested(column.type):
            raise ConfigError(f"the time column {time!r} must hold dates or numbers.")
        groups, times = np.where(_null(column), -1, groups), _values(column)
        zone = getattr(column.type, "tz", None)
    clocks = _values(pa.concat_arrays(local)) if local else times
    in_utc = zone is not None or not np.array_equal(clocks, times)
    keys = Keys(time or None, group, groups, titles, numbered, zone, in_utc)
    everything, none = np.arange(len(times)), np.zeros(len(times), bool)
    rows = Rows(series, loader, raw, lacking, everything, times, clocks, keys, none, *start)
    report.add("dropped_rows", int((groups < 0).sum()), "rows that lack a value in", series.kinds)
    known = np.flatnonzero(groups >= 0)
    rows = _once(rows.at(known[np.lexsort((times[known], groups[known]))]), report)
    if not time:
        rows = replace(rows, times=rows.positions, clocks=rows.positions)
    return rows


def _numbered(group: str, names: Any, survey: Survey, start: Fragment) -> bool:
    """Whether the groups' names are whole numbers in the source."""
    types = survey.columns[group].types
    written = start.delimiter is not None and group not in survey.options.types
    plain = pc.all(pc.match_substring_regex(names, r"^(0|-?[1-9]\d{0,17})$")).as_py()
    return bool(plain and (all(map(pa.types.is_integer, types)) if types else written))


def _once(rows: Rows, report: Report) -> Rows:
    """The rows with one for each time."""
    series, where = rows.series, rows.loader.where
    repeats = np.flatnonzero(rows.within & (rows.times[1:] == rows.times[:-1]))
    if series.time and series.duplicates == "raise" and repeats.size:
        first, second = rows.order[repeats[0] :][:2]
        raise DataError(
            f"{where(second, series.time)}: the time {rows.shown(repeats[0])} is repeated"
            f"{rows.of_group(repeats[0])}; {len(repeats):,} rows repeat one.\n"
            f"It first stands at {where(first, series.time)}.\n"
            'Keep one of each with duplicates="first" or duplicates="last"'
            + ("." if series.group else ", or tell series apart with group=.")
        )
    report.add("repeated_rows", len(repeats), "rows that repeat a value in", [series.time])
    return rows.at(np.delete(np.arange(len(rows.order)), repeats + (series.duplicates == "first")))


def gaps(rows: Rows) -> Array:
    """Whether rows are missing between each place and the next."""
    if rows.series.frequency:
        return _steps(rows, rows.series.frequency) > 1
    if rows.series.time:
        return timeline.gaps(rows.times, rows.keys.groups)
    return np.zeros(len(rows.within), bool)


def filled(rows: Rows, report: Report) -> Rows:
    """The rows with the last one before each gap repeated across it, if that was asked for."""
    series = rows.series
    if series.gaps != "fill" or series.frequency is None or not len(rows.order):
        return rows
    steps = np.r_[_steps(rows, series.frequency), 1].astype(np.int64)
    if (added := int(steps.sum()) - len(steps)) > 10 * len(steps) + 1000:
        widest = int(steps.argmax())
        raise DataError(
            f"filling the gaps would add {added:,} rows to {len(steps):,}. The widest runs from "
            f"{rows.shown(widest)} to {rows.shown(widest + 1)}{rows.of_group(widest)}.\n"
            'Check those times and the frequency, or pass gaps="drop".'
        )
    report.add(
        "filled_rows", added, "missing rows with the row before, in", [series.time], "Filled"
    )
    places = np.arange(len(steps)).repeat(steps)
    since = np.arange(len(places)) - (np.cumsum(steps) - steps)[places]
    times, clocks = rows.later(places, since, series.frequency)
    return replace(rows.at(places), times=times, clocks=clocks, invented=since > 0)


def _steps(rows: Rows, step: Frequency) -> Array:
    """The steps from each place to the next, which must be whole; 1 between groups."""
    time, stated = rows.series.time, f"frequency={step.to_json()!r}"
    if not step.fits(rows.times):
        kind = "dates" if rows.times.dtype.kind == "M" else "numbers"
        raise ConfigError(
            f"{stated} does not fit the {kind} in {time!r}.\nDates take a step such as 'day', and "
            "numbers a number. For dates such as 20240131, pass date_format='%Y%m%d'."
        )
    steps = np.where(rows.within, step.steps(rows.times, rows.clocks), 1)
    if (odd := np.flatnonzero(~(steps >= 1) | (steps % 1 != 0))).size:
        raise DataError(
            f"{rows.loader.where(rows.order[odd[0] + 1], str(time))}: {rows.shown(odd[0] + 1)} "
            f"follows {rows.shown(odd[0])}{rows.of_group(odd[0])}, which does not fit {stated}.\n"
            "Correct the time, or state the frequency that the rows have."
        )
    return steps


def _null(array: Any) -> Any:
    return array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _values(array: Any) -> Array:
    return np.asarray(array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False))
