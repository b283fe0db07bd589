"""The latest window of each group, with the times that follow it: what a forecast starts from."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from axonal.codecs.date import CALENDAR
from axonal.codecs.window import OBSERVED, WindowCodec
from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, take
from axonal.data.series import frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import padding, series_rows, timeline, windows
from axonal.data.series.table.carrying import carried
from axonal.data.series.table.series_rows import SeriesOptions, SeriesRows
from axonal.data.series.table.windows import Loaded
from axonal.data.series.windowing import Window, covered
from axonal.data.sources.indexed import unseen_lines
from axonal.data.table.infer.convert import Converter
from axonal.data.table.load.encoder import TableEncoder
from axonal.data.table.load.loader import ColumnLoader, columns_of
from axonal.data.table.load.report import ReadReport
from axonal.data.table.load.request import TableRequest
from axonal.data.table.read.fragments import fold_name
from axonal.data.table.read.sources import TableSource, first_fragment

_NO_FORECAST = "Gave no forecast for"
_LONGEST_HOLIDAY = 10  # Steps.


class Latest(NamedTuple):
    """The window that ends each group.

    Attributes:
        x: The inputs of the groups that are `usable`, since their window is whole.
        keys: For every group, as in `Dataset.keys`.
    """

    x: Any
    usable: Array
    keys: pa.Table


def latest(
    history: TableSource,
    future: TableSource | None,
    request: TableRequest,
    window: Window,
    series: SeriesOptions,
) -> Latest:
    """What a forecast starts from, and the times that it is for."""
    assert request.trained
    assert request.trained.windows
    codec, features = request.trained.windows, request.spec.x
    known = {name: features[name] for name in codec.future}
    if known and future is None:
        names = listing(repr(key) for key in (series.group, series.time) if key)
        raise ConfigError(
            f"this model reads {listing(map(repr, columns_of(known)))} at the times that it "
            f"forecasts.\nPass them as future=, in a table with {names or 'a row for each step'}."
        )
    past = replace(request, spec=Batch(windows.without(features, known)))
    rows, converter, report = _read(history, past, series)
    windows.check_times(history, rows)
    rows = series_rows.filled(rows, report, is_masked=codec.padded)
    window = windows.with_roles(window, features, codec)
    origins = np.cumsum(rows.sizes)[rows.sizes > 0] - 1
    inputs = _padded_inputs if codec.padded else _whole_inputs
    x, usable = inputs(Loaded(rows, past, codec, converter, report), window, origins)
    ahead = np.array(window.horizon, ndmin=1)
    step = _step(rows, codec)
    times, clocks, is_known = _continued(rows, origins, ahead, step, codec)
    is_listed = isinstance(window.horizon, tuple)
    if future is not None:
        coming = _Future(future, replace(request, spec=Batch(known)), rows, report)
        due = times[usable] if series.frequency and is_known[usable].all() else None
        places = coming.places(origins[usable], ahead, due)
        x = x | coming.values(places, listed=is_listed) if known else x
        if series.time:
            times, clocks = (np.array(t, np.result_type(t, coming.dtype)) for t in (times, clocks))
            times[usable], clocks[usable] = coming.times(places, origins[usable], step, ahead.min())
            is_known = is_known | usable
    if not is_known[usable].all():
        _note_unknown_times(rows, origins[usable & ~is_known], codec, report)
    _note_stale(rows, origins[usable & is_known], times[usable & is_known], report)
    keys, starts = rows.keys, rows.times[origins]
    if keys.in_utc and not keys.zone and step and step.unit != "ns":
        # Offsets do not say when the clocks will change, so only the local times are known.
        keys, starts, times = replace(keys, in_utc=False), rows.clocks[origins], clocks
    targets: Array = np.ma.array(times, mask=np.broadcast_to(~is_known[:, None], times.shape))
    targets, clocks = (t if is_listed else t[:, 0] for t in (targets, clocks))
    if parts := codec.calendar:
        x[CALENDAR] = windows.calendar_of(clocks[usable], parts, series.time)
    report.finish()
    return Latest(x, usable, keys.table(origins, starts, targets))


def _whole_inputs(loaded: Loaded, window: Window, origins: Array) -> tuple[Any, Array]:
    """The inputs of the groups whose latest window is whole, and which groups those are."""
    rows, request, codec, converter, report = loaded
    ids = _starts(rows, request, window, report)
    raw, _ = carried(rows, codec)
    encoder = _encoder(request, converter, rows, raw, covered(ids, window.length), report)
    x = replace(window, horizon=None)(encoder.arrays(), ids).x
    return x, np.isin(origins, ids + window.length - 1)


def _padded_inputs(loaded: Loaded, window: Window, origins: Array) -> tuple[Any, Array]:
    """The same for padded windows, which need only one observed value."""
    rows, request, codec, converter, report = loaded
    length = window.length
    windows.tell_of_gaps(rows, report)
    raw, _ = carried(rows, codec)
    places, is_row = padding.latest_places(rows, origins, length)
    _refuse_missing(rows, request, places, 'Correct it, or leave out missing="raise".')
    flags = padding.flags(rows, raw, places, is_row)
    usable = np.asarray(flags[OBSERVED].reshape(-1, length).any(1))
    lost = [rows.keys.group_names[group] for group in rows.keys.groups[origins[~usable]]]
    what = f"groups with no value in their latest {length} rows:"
    report.add("dropped_windows", len(lost), what, lost, _NO_FORECAST)
    if not usable.any():
        raise DataError(f"no series has a value of its target in its latest {length} rows.")
    target = padding.target_name(rows)
    encoder = _encoder(request, converter, rows, raw, np.unique(places), report, target)
    arrays = take(encoder.arrays(), places)
    ids = length * np.flatnonzero(usable)
    return replace(window, horizon=None)(Batch(arrays.x | flags), ids).x, usable


def _step(rows: SeriesRows, codec: WindowCodec) -> Frequency | None:
    """The stated step, the training's, or else the usual one of these rows."""
    if not rows.series.time:
        return Frequency(1, "number")
    step = rows.series.frequency or (Frequency.of(codec.step) if codec.step else rows.step())
    if step and not step.fits(rows.times):
        raise DataError(
            f"the training's times had a step of {step.to_json()!r}, which does not fit those in "
            f"{rows.series.time!r}.\nWrite the times as the training's were."
        )
    return step


def _continued(
    rows: SeriesRows, origins: Array, ahead: Array, step: Frequency | None, codec: WindowCodec
) -> tuple[Array, Array, Array]:
    """The times and clocks to come, `(groups, horizons)`, and the groups that have them."""
    if step is None:
        times = np.repeat(rows.times[origins, None], len(ahead), 1)
        return times, times, np.zeros(len(origins), bool)
    times, clocks, is_known = rows.later(origins[:, None], ahead, step)
    if codec.hours:  # The series rests in other hours, as an office does at night.
        is_known = is_known & np.isin(frequency.hour_of_week(clocks), codec.hours)
    return times, clocks, np.asarray(is_known.all(1))


def observations(source: TableSource, request: TableRequest, series: SeriesOptions) -> pa.Table:
    """The request's one column of numbers, after the group and the time of each row."""
    rows = _read(source, request, series)[0]
    for name in rows.loader.words:
        raise ConfigError(f"{name!r} holds text. Join it by the group and the time instead.")
    keys = rows.keys.table(np.arange(len(rows.order)), rows.times, None)
    return keys.append_column("value", [rows.raw.x[rows.order]])


def _read(
    source: TableSource, request: TableRequest, series: SeriesOptions
) -> tuple[SeriesRows, Converter, ReadReport]:
    """A table's rows. Whether a missing value matters is known only once they are in order."""
    converter, columns = request.converter(source.options, series.kinds), columns_of(*request.spec)
    fragments = converter.read(source, columns_of(list(series.kinds), columns))
    report, strict = ReadReport(converter.survey, request.quiet), request.missing == "raise"
    loader = ColumnLoader(request.spec, frozenset(columns))
    rows = series_rows.load(fragments, loader, series, converter.survey, report, strict=strict)
    return rows, converter, report


def _encoder(
    request: TableRequest,
    converter: Converter,
    rows: SeriesRows,
    raw: Batch,
    used: Array,
    report: ReadReport,
    masked: str | None = None,
) -> TableEncoder:
    encoder = request.encoder(converter, rows.loader, raw, used, rows.order)
    lacking = {name: int(np.isin(rows.order[used], at).sum()) for name, at in rows.lacking.items()}
    report.add_filled(lacking, request.filled, masked)
    report.lines += unseen_lines(encoder.unseen(used)) if request.warns_unseen else []
    return encoder


def _starts(rows: SeriesRows, request: TableRequest, window: Window, report: ReadReport) -> Array:
    """The first place of each group's latest window, where that is whole."""
    sizes, length = rows.sizes, window.length
    if not (sizes >= length).any():
        raise DataError(
            f"the longest history has {sizes.max(initial=0)} rows, but the model reads the latest "
            f"{length}.\nPass at least {length} rows{' of each group' * bool(rows.series.group)}."
        )
    rows.report_short_groups(length, report, _NO_FORECAST)
    ids = np.cumsum(sizes)[sizes >= length] - length
    lacks = windows.lack_inputs(ids, rows, request, window)
    if lacks.any() and request.missing == "raise":
        fix = 'Correct it, or pass missing="drop" to get nulls for the groups that need it.'
        _refuse_missing(rows, request, covered(ids[lacks], length), fix)
    lost = [rows.keys.group_names[group] for group in rows.keys.groups[ids[lacks]]]
    report.add(
        "dropped_windows", len(lost), "groups whose latest rows lack a value:", lost, _NO_FORECAST
    )
    ids = ids[~lacks]
    if not len(ids := ids[~windows.broken_by_gaps(ids, rows, length, report)]):
        raise DataError(
            f"the latest {length} rows of every series lack a value, or span a gap.\n"
            'Add what is missing, or pass gaps="keep" to take a gap for one step.'
        )
    return np.asarray(ids)


def _refuse_missing(rows: SeriesRows, request: TableRequest, places: Array, fix: str) -> None:
    for name, lacking in rows.lacking.items():
        if name not in request.filled and (bad := np.intersect1d(rows.order[places], lacking)).size:
            raise DataError(f"{rows.loader.where(bad[-1], name)}: the value is missing.\n{fix}")


def _note_stale(rows: SeriesRows, origins: Array, targets: Array, report: ReadReport) -> None:
    """Tell of groups whose whole forecast lies before the end of another's history."""
    if targets.dtype.kind == "M":
        stale = rows.keys.groups[origins[targets.max(1) < rows.times.max()]]
        names = [rows.keys.group_names[group] for group in stale]
        what = "groups that ended early:"
        report.add("stale_groups", len(names), what, names, "Forecast past dates for")


def _note_unknown_times(
    rows: SeriesRows, origins: Array, codec: WindowCodec, report: ReadReport
) -> None:
    """Tell of the groups whose times cannot be continued, or raise if the model needs them."""
    groups = [f"{rows.keys.group_names[group]!r:.30}" for group in rows.keys.groups[origins]]
    whose = f" for {listing(groups)}" * bool(rows.series.group)
    problem = f"the times in {rows.series.time!r}{whose} have no regular step to continue"
    fix = "Pass future=, a table of the times to come."
    fix += " If the series never rests, train with frequency=."
    if timeline.spells_dates(rows.times):
        fix += " Read dates such as 20240131 with date_format='%Y%m%d'."
    if codec.calendar:
        raise DataError(f"{problem}, and the model needs their calendar.\n{fix}")
    report.lines.append(f"The forecast has no times, as {problem}.\n{fix}")


class _Future:
    """The table of times to come. Without the group column, its rows serve every group."""

    def __init__(
        self, source: TableSource, request: TableRequest, history: SeriesRows, report: ReadReport
    ) -> None:
        time, group = history.series.time, history.series.group
        wanted = [*([time] if time else []), *columns_of(*request.spec)]
        if not wanted:
            raise ConfigError(
                "this model has no times and no future columns, so it takes no future."
            )
        grouped = group and fold_name(group) in map(fold_name, first_fragment(source, wanted).names)
        serves_all_groups = group and not grouped
        series = SeriesOptions(
            time or False,
            group if grouped else None,
            duplicates="last" if serves_all_groups else "raise",
            trained=history.series.trained,
        )
        self._request = request
        self._rows, self._converter, future_report = _read(source, self._request, series)
        if "repeated_rows" in future_report.counts:
            raise DataError(f"future= repeats a time, so it needs the column {group!r}.")
        future_report.finish()
        self._name, self._history, self._report = source.name, history, report
        self.dtype = self._rows.times.dtype
        if (self._rows.times.dtype.kind == "M") != (history.times.dtype.kind == "M"):
            raise DataError(f"{time!r} holds dates in one of history and future, but not in both.")
        if history.is_zoned != self._rows.is_zoned:
            raise DataError(f"{time!r} has a zone in one of history and future. Give both one.")

    def places(self, origins: Array, ahead: Array, due: Array | None) -> Array:
        """The row of this table for each target, `(groups, horizons)`.

        Args:
            origins: `(groups,)`, the last row of each group's history.
            ahead: `(horizons,)`, the steps from there to each target.
            due: `(groups, horizons)`, the targets' times. Without them, rows are counted.
        """
        rows, history = self._rows, self._history
        ends = np.cumsum(rows.sizes)
        bounds = zip(ends - rows.sizes, ends, strict=True)
        spans = dict(zip(rows.keys.group_names, bounds, strict=True))
        places = np.empty((len(origins), len(ahead)), int)
        for i, origin in enumerate(origins):
            group_name = history.keys.group_names[history.keys.groups[origin]]
            first, end = spans.get(group_name if rows.series.group else "", (0, 0))
            times = rows.times[first:end]
            if due is not None:
                at = np.searchsorted(times, due[i])
                is_present = np.isin(due[i], times)
            else:
                now = history.times[origin] if rows.series.time else -1
                at = np.searchsorted(times, now, "right") + ahead - 1
                is_present = (at >= 0) & (at < len(times))
            if not is_present.all():
                raise DataError(
                    f"{self._name} lacks the row{history.of_group(origin)} that is "
                    f"{ahead[is_present.argmin()]} step(s) after {history.shown(origin)}.\n"
                    f"Give future= a row for each of the {ahead.max()} steps after the history."
                )
            places[i] = first + at
        return places

    def times(
        self, places: Array, origins: Array, step: Frequency | None, nearest: int
    ) -> tuple[Array, Array]:
        """The times and clocks of these places, which must not start long after the history.

        `nearest` is the shortest horizon.
        """
        rows, history, first = self._rows, self._history, places.min(1)
        if step and not history.series.frequency:
            self._refuse_other_step(step)
            taken = step.steps(history.times, history.clocks)
            usual = np.nanmax(taken[history.within & ~series_rows.gaps(history)], initial=1)
            may_rest = history.series.gaps == "keep" or not history.is_strict()
            slack = max(usual, _LONGEST_HOLIDAY) if may_rest else 1
            pairs = (
                np.stack([past[origins], coming[first]], 1).ravel()
                for past, coming in ((history.times, rows.times), (history.clocks, rows.clocks))
            )
            late = step.steps(*pairs)[::2] > slack + nearest - 0.5
            if late.any():
                origin = origins[late.argmax()]
                raise DataError(
                    f"the history{history.of_group(origin)} ends at {history.shown(origin)}, long "
                    f"before the future's {rows.shown(first[late.argmax()])}, which would be "
                    "forecast as if it came next.\nBring it up to date, or leave that group out."
                    + ("" if may_rest else ' After a holiday, pass gaps="keep".')
                )
        return rows.times[places], rows.clocks[places]

    def _refuse_other_step(self, step: Frequency) -> None:
        rows = self._rows
        taken = step.steps(rows.times, rows.clocks)[rows.within]
        is_off = (taken < 0.5) | (taken > _LONGEST_HOLIDAY)
        # One long step may be a holiday.
        if len(taken) and not (np.abs(taken - 1) < 0.5).any() and (len(taken) > 1 or is_off.all()):
            raise DataError(
                f"the times in {self._name} are not a step of {step.to_json()!r} apart, as the "
                "model's forecasts are.\nGive future= a row for each step."
            )

    def values(self, places: Array, *, listed: bool) -> dict[str, Array]:
        """The inputs at these places."""
        rows, request, used = self._rows, self._request, np.unique(places)
        _refuse_missing(rows, request, used, "The forecast needs it.")
        raw = take(rows.raw, rows.order)
        x = _encoder(request, self._converter, rows, raw, used, self._report).arrays().x
        return {name: array[places if listed else places[:, 0]] for name, array in x.items()}
