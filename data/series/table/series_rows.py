"""A table's rows as series: loaded with their times and groups, ordered, and on a regular step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.codecs.window import WindowCodec
from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch
from axonal.data.series import date_rules, frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import timeline
from axonal.data.series.windowing import SeriesKeys
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.loader import ColumnLoader, refuse_missing
from axonal.data.table.load.report import ReadReport
from axonal.data.table.read.fragments import Fragment

_STRICT_SHARE = 0.9


@dataclass(frozen=True)
class SeriesOptions:
    """How rows form series.

    Attributes:
        time: The column, or False if the rows are in order as they stand.
        trained: The windows that a model was trained on, if these rows are for one.
    """

    time: str | Literal[False] | None
    group: str | None
    stride: int = 1
    duplicates: str = "raise"
    gaps: str = "warn"
    frequency: Frequency | None = None
    trained: WindowCodec | None = None

    @property
    def kinds(self) -> dict[str, str]:
        """The time and group columns, with their kinds for the survey."""
        return {key: kind for key, kind in ((self.time, "time"), (self.group, "text")) if key}


@dataclass(frozen=True)
class SeriesRows:
    """A loaded table, sorted by group and time. A *place* is a position in that order.

    Attributes:
        lacking: For each column, the loaded rows at which its value is missing.
        order: The loaded row behind each place.
        times: The time of each place; in UTC, if it has a zone. Without a column, its position.
        clocks: The same moments in local time.
        is_filler: The places that fill a gap, and repeat the row before them.
        is_zoned: Whether the times have a zone or offsets, be they those of UTC.
        start: The first fragment, which knows the columns that were not read.
    """

    series: SeriesOptions
    loader: ColumnLoader
    raw: Batch
    lacking: dict[str, Array]
    order: Array
    times: Array
    clocks: Array
    keys: SeriesKeys
    is_filler: Array
    start: Fragment
    is_zoned: bool = False

    @property
    def within(self) -> Array:
        """Whether each place and the next are of one group."""
        return np.asarray(np.diff(self.keys.groups) == 0)

    @property
    def sizes(self) -> Array:
        """The number of places in each group."""
        return np.bincount(self.keys.groups, minlength=len(self.keys.group_names))

    @property
    def group_sizes(self) -> Array:
        """The size of each place's group."""
        return np.asarray(self.sizes[self.keys.groups])

    @property
    def positions(self) -> Array:
        """Each place's number within its group."""
        sizes = self.sizes
        return np.asarray(np.arange(len(self.order)) - np.repeat(np.cumsum(sizes) - sizes, sizes))

    @property
    def offsets(self) -> list[int]:
        """The minutes by which the clocks were ahead of UTC; none if the times have no zone."""
        ahead = (self.clocks - self.times).astype("m8[m]") if self.is_zoned else np.empty(0)
        minutes: list[int] = np.unique(ahead.astype(int)).tolist()
        return minutes

    def report_short_groups(self, least: int, report: ReadReport, verb: str = "Left out") -> None:
        """Count the groups with fewer places than this."""
        short = list(compress(self.keys.group_names, self.sizes < least))
        report.add("short_groups", len(short), f"groups of fewer than {least} rows:", short, verb)

    def at(self, places: Array) -> "SeriesRows":
        """These places alone."""
        parts = {name: getattr(self, name)[places] for name in ("order", "times", "clocks")}
        keys = replace(self.keys, groups=self.keys.groups[places])
        return replace(self, **parts, keys=keys, is_filler=self.is_filler[places])

    def shown(self, place: int) -> str:
        """A place's time, for messages."""
        time = self.clocks[place]
        return str(np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else time)

    def of_group(self, place: int) -> str:
        """Words that name a place's group, if there are groups."""
        title = self.keys.group_names[self.keys.groups[place]]
        return f" for {title!r:.40}" if self.series.group else ""

    def step(self) -> Frequency | None:
        """The stated step between rows, or else their usual one if they have one."""
        if self.series.frequency or not self.series.time or timeline.spells_dates(self.times):
            return self.series.frequency
        return frequency.usual(self.times, self.clocks, self.within)

    def is_strict(self) -> bool:
        """Whether the series, or the training's, takes its usual step nearly without exception."""
        if self.series.trained:
            return self.series.trained.is_strict
        step = self.step()
        if not step or step.unit == "weekdays" or frequency.open_hours(step, self.clocks):
            return False  # Such a series rests, and then mostly on holidays too.
        return frequency.share(step, self.times, self.clocks, self.within) >= _STRICT_SHARE

    def later(self, places: Array, steps: Array, step: Frequency) -> tuple[Array, Array, Array]:
        """The times so many steps after some places, their clocks, and which can be trusted."""
        history = self.times, self.clocks, self.keys.groups
        ahead, is_trusted = date_rules.continued(step, *history, places, steps)
        return *self._from_clocks(places, steps, step, ahead), is_trusted

    def _from_clocks(
        self, places: Array, steps: Array, step: Frequency, ahead: Array
    ) -> tuple[Array, Array]:
        times, clocks, zone = self.times[places], self.clocks[places], self.keys.zone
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
    fragments: Iterator[Fragment],
    loader: ColumnLoader,
    series: SeriesOptions,
    survey: Survey,
    report: ReadReport,
    *,
    strict: bool,
) -> SeriesRows:
    """The rows by group and time, one for each time. If `strict`, none may lack either."""
    time, group = series.time, series.group
    columns: dict[str, list[pa.Array]] = {key: [] for key in series.kinds}
    local: list[pa.Array] = []
    start = next(fragments)

    def noting_keys() -> Iterator[Fragment]:
        for fragment in chain([start], fragments):
            local.extend(clock for name, clock in fragment.local.items() if name == time)
            for key, parts in columns.items():
                parts.append(fragment.columns[key])
                if strict and (gaps := np.flatnonzero(_is_null(parts[-1]))).size:
                    refuse_missing(fragment, key, gaps)
            yield fragment

    raw, lacking = loader.load(noting_keys(), on_disk=False)
    total = loader.starts[-1]
    times, groups, group_names = np.arange(total), np.zeros(total, int), [""]
    zone, numbered = None, False
    if group:
        column = pa.concat_arrays(columns[group])
        names = column.unique().drop_null().sort()
        groups, group_names = pc.index_in(column, names).fill_null(-1).to_numpy(), names.to_pylist()
        numbered = _numbered(group, names, survey, start)
    if time:
        column = pa.concat_arrays(columns[time])
        if column.type == pa.string() or pa.types.is_nested(column.type):
            raise ConfigError(f"the time column {time!r} must hold dates or numbers.")
        groups, times = np.where(_is_null(column), -1, groups), _values(column)
        zone = getattr(column.type, "tz", None)
        if time not in survey.options.types:
            timeline.refuse_year_last(time, times[groups >= 0])
    clocks = _values(pa.concat_arrays(local)) if local else times
    in_utc = zone is not None or not np.array_equal(clocks, times)
    keys = SeriesKeys(time or None, group, groups, group_names, numbered, zone, in_utc)
    everything, none = np.arange(len(times)), np.zeros(len(times), bool)
    rows = SeriesRows(series, loader, raw, lacking, everything, times, clocks, keys, none, start)
    report.add("dropped_rows", int((groups < 0).sum()), "rows that lack a value in", series.kinds)
    known = np.flatnonzero(groups >= 0)
    rows = _without_duplicates(rows.at(known[np.lexsort((times[known], groups[known]))]), report)
    if not time:
        return replace(rows, times=rows.positions, clocks=rows.positions)
    return _on_trained_clock(replace(rows, is_zoned=True in survey.columns[time].times.are_zoned))


def _on_trained_clock(rows: SeriesRows) -> SeriesRows:
    """The rows on the clock by which a model learnt its calendar, if that had a zone or offsets."""
    codec = rows.series.trained
    if not (codec and codec.offsets) or (codec.zone and rows.keys.zone == codec.zone):
        return rows
    if rows.is_zoned and len(codec.offsets) == 1:
        return replace(rows, clocks=rows.times + np.timedelta64(codec.offsets[0], "m"))
    if rows.is_zoned and set(rows.offsets) <= set(codec.offsets):
        return rows
    hours = codec.zone or listing(f"UTC{minutes / 60:+g}" for minutes in codec.offsets)
    raise DataError(
        f"the model learnt its calendar at {hours}, and the times in {rows.series.time!r} do not "
        "tell what that clock showed.\nGive them the training's zone or offsets."
    )


def _numbered(group: str, names: pa.Array, survey: Survey, start: Fragment) -> bool:
    """Whether the groups' names are whole numbers in the source."""
    types = survey.columns[group].types
    written = start.delimiter is not None and group not in survey.options.types
    plain = pc.all(pc.match_substring_regex(names, r"^(0|-?[1-9]\d{0,17})$")).as_py()
    return bool(plain and (all(map(pa.types.is_integer, types)) if types else written))


def _without_duplicates(rows: SeriesRows, report: ReadReport) -> SeriesRows:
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


def gaps(rows: SeriesRows) -> Array:
    """Whether rows are missing between each place and the next."""
    if rows.series.frequency:
        return _steps(rows, rows.series.frequency) > 1
    if not rows.series.time:
        return np.zeros(len(rows.within), bool)
    if not rows.is_strict():
        return timeline.gaps(rows.times, rows.keys.groups)
    trained = rows.series.trained
    step = Frequency.of(trained.step) if trained else rows.step()
    assert step
    if not step.fits(rows.times):
        return np.zeros(len(rows.within), bool)
    is_long = rows.within & (step.steps(rows.times, rows.clocks) > 1.5)
    if step == Frequency(1, "day"):
        is_long &= ~timeline.skips_only_rest_days(rows.clocks, rows.keys.groups)
    return np.asarray(is_long)


def filled(rows: SeriesRows, report: ReadReport, *, is_masked: bool) -> SeriesRows:
    """The rows with the last one before each gap repeated across it, if that was asked for.

    `is_masked` says that the model will be told which rows those are.
    """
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
    verb, how = ("Took", "as unobserved") if is_masked else ("Filled", "with the row before")
    report.add("filled_rows", added, f"missing rows {how}, in", [series.time], verb)
    if is_masked and added:
        report.advise("If a missing row means zero, add it with that value.")
    places = np.arange(len(steps)).repeat(steps)
    since = np.arange(len(places)) - (np.cumsum(steps) - steps)[places]
    times, clocks, _ = rows.later(places, since, series.frequency)
    return replace(rows.at(places), times=times, clocks=clocks, is_filler=since > 0)


def _steps(rows: SeriesRows, step: Frequency) -> Array:
    """The steps from each place to the next, which must be whole; 1 between groups."""
    time, stated = rows.series.time, f"frequency={step.to_json()!r}"
    if not step.fits(rows.times):
        kind = "dates" if rows.times.dtype.kind == "M" else "numbers"
        raise ConfigError(
            f"{stated} does not fit the {kind} in {time!r}.\nDates take a step such as 'day', and "
            "numbers a number. For dates such as 20240131, pass date_format='%Y%m%d'."
        )
    steps = np.where(rows.within, step.steps(rows.times, rows.clocks), 1)
    if (bad := np.flatnonzero(~(steps >= 1) | (steps % 1 != 0))).size:
        raise DataError(
            f"{rows.loader.where(rows.order[bad[0] + 1], str(time))}: {rows.shown(bad[0] + 1)} "
            f"follows {rows.shown(bad[0])}{rows.of_group(bad[0])}, which does not fit {stated}.\n"
            "Correct the time, or state the frequency that the rows have."
        )
    return steps


def _is_null(array: pa.Array) -> Array:
    return np.asarray(array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))


def _values(array: pa.Array) -> Array:
    return np.asarray(array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False))
