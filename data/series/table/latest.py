"""The latest window of each group, with the times that follow it: what a forecast starts from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from axonal.codecs.encoding import CALENDAR
from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, take
from axonal.data.series import frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import series_rows, timeline, windows
from axonal.data.series.table.series_rows import Rows, Series
from axonal.data.series.windowing import Window, covered
from axonal.data.table.infer.convert import Converter
from axonal.data.table.load.encoder import Encoder
from axonal.data.table.load.loader import Loader, named
from axonal.data.table.load.report import Report
from axonal.data.table.load.request import Request
from axonal.data.table.read.fragments import fold
from axonal.data.table.read.sources import Source, first_fragment


@dataclass(frozen=True)
class Latest:
    """The model's inputs, with a row for each group, and their keys as in `Dataset.keys`."""

    x: Any
    keys: Any


def latest(
    history: Source, future: Source | None, request: Request, window: Window, series: Series
) -> Latest:
    """The windows that end with each group's last row. `request` has the encoding."""
    assert request.encoding
    form, features = request.encoding["windows"], request.spec.x
    known = {name: features[name] for name in form.get("future", ())}
    if known and future is None:
        keys = listing(repr(key) for key in (series.group, series.time) if key)
        raise ConfigError(
            f"this model reads {listing(map(repr, named(Batch(known))))} at the times that it "
            f"forecasts.\nPass them as future=, in a table with {keys or 'a row for each step'}."
        )
    past = replace(request, spec=Batch(windows.without(features, known)))
    rows, converter, report = _read(history, past, series)
    report.lines += windows.doubts(history, rows, form)
    rows = series_rows.filled(rows, report)
    window = windows.with_roles(window, features, form, series.group)
    ids = _starts(rows, past, window, report)
    encoder = _encoder(past, converter, rows, covered(ids, window.length), report)
    x = replace(window, horizon=None)(encoder.arrays(), ids).x
    origins, ahead = ids + window.length - 1, np.array(window.horizon, ndmin=1)
    step = series.frequency or (Frequency.of(form["step"]) if "step" in form else rows.step())
    step = Frequency(1, "number") if not series.time else step
    if step and not step.fits(rows.times):
        raise DataError(
            f"the training's times had a step of {step.to_json()!r}, which does not fit those in "
            f"{series.time!r}.\nWrite the times as the training's were."
        )
    times = rows.later(origins[:, None], ahead, step) if step else None
    if (
        times
        and "hours" in form
        and not np.isin(frequency.hour_of_week(times[1]), form["hours"]).all()
    ):
        times = None  # The series rests then, as an office does at night.
    if future is not None:
        coming = _Future(future, replace(request, spec=Batch(known)), rows, report)
        places = coming.places(origins, ahead, times[0] if times and series.frequency else None)
        times = coming.times(places, origins, step) if series.time else times
        x = x | coming.values(places, listed=isinstance(window.horizon, tuple)) if known else x
    times = times or _unknown_times(rows, (len(ids), len(ahead)), form, report)
    targets, clocks = times if isinstance(window.horizon, tuple) else (t[:, 0] for t in times)
    if parts := form.get("calendar"):
        x[CALENDAR] = windows.calendar_of(clocks, parts, series.time)
    _note_stale(rows, origins, times[0], report)
    report.told()
    return Latest(x, rows.keys.table(origins, rows.times[origins], targets))


def observations(source: Source, request: Request, series: Series) -> Any:
    """The request's one column of numbers, after the group and the time of each row."""
    rows = _read(source, request, series)[0]
    for name in rows.loader.words:
        raise ConfigError(f"{name!r} holds text. Join it by the group and the time instead.")
    keys = rows.keys.table(np.arange(len(rows.order)), rows.times, None)
    return keys.append_column("value", [rows.raw.x[rows.order]])


def _read(source: Source, request: Request, series: Series) -> tuple[Rows, Converter, Report]:
    """A table's rows. Whether a missing value matters is known only once they are in order."""
    converter, columns = request.converter(source.options, series.kinds), named(request.spec)
    fragments = converter.read(source, list(dict.fromkeys([*series.kinds, *columns])))
    report, strict = Report(converter.survey, request.quiet), request.missing == "raise"
    loader = Loader(request.spec, frozenset(columns))
    rows = series_rows.load(fragments, loader, series, converter.survey, report, strict=strict)
    return rows, converter, report


def _encoder(
    request: Request, converter: Converter, rows: Rows, used: Array, report: Report
) -> Encoder:
    encoder = request.encoder(converter, rows.loader, take(rows.raw, rows.order), used, rows.order)
    lacking = {name: np.isin(rows.order[used], at).sum() for name, at in rows.lacking.items()}
    filled = {name: int(n) for name, n in lacking.items() if n and name in request.filled}
    report.add("filled_values", sum(filled.values()), "missing values in", filled, "Filled")
    report.add_unseen(encoder.unseen(used) if request.tell_unseen else {})
    return encoder


def _starts(rows: Rows, request: Request, window: Window, report: Report) -> Array:
    """The first place of each group's latest window, where that is whole."""
    sizes, length = rows.sizes, window.length
    if not (sizes >= length).any():
        raise DataError(
            f"the longest history has {sizes.max(initial=0)} rows, but the model reads the latest "
            f"{length}.\nPass at least {length} rows{' of each group' * bool(rows.series.group)}."
        )
    short = rows.short(length)
    report.add("short_groups", len(short), f"groups of fewer than {length} rows:", short)
    ids = np.cumsum(sizes)[sizes >= length] - length
    lacks = windows.lack_inputs(ids, rows, request, window)
    if lacks.any() and request.missing == "raise":
        fix = 'Correct it, or pass missing="drop" to leave out the groups that need it.'
        _refuse_missing(rows, request, covered(ids[lacks], length), fix)
    lost = [rows.keys.titles[group] for group in rows.keys.groups[ids[lacks]]]
    report.add("dropped_windows", len(lost), "groups whose latest rows lack a value:", lost)
    ids = ids[~lacks]
    if not len(ids := ids[~windows.broken_by_gaps(ids, rows, length, report)]):
        raise DataError(f"the latest {length} rows of every series lack a value, or span a gap.")
    return np.asarray(ids)


def _refuse_missing(rows: Rows, request: Request, places: Array, fix: str) -> None:
    for name, lacking in rows.lacking.items():
        if name not in request.filled and (at := np.intersect1d(rows.order[places], lacking)).size:
            raise DataError(f"{rows.loader.where(at[-1], name)}: the value is missing.\n{fix}")


def _note_stale(rows: Rows, origins: Array, targets: Array, report: Report) -> None:
    """Tell of groups whose whole forecast lies before the end of another's history."""
    if targets.dtype.kind == "M":
        stale = rows.keys.groups[origins[targets.max(1) < rows.times.max()]]
        titles, what = [rows.keys.titles[group] for group in stale], "groups that ended early:"
        report.add("stale_groups", len(titles), what, titles, "Forecast past dates for")


def _unknown_times(
    rows: Rows, shape: tuple[int, int], form: Any, report: Report
) -> tuple[Array, Array]:
    problem = f"the times in {rows.series.time!r} have no regular step that could be continued"
    fix = "Pass future=, a table of the times to come, or train with frequency=."
    if timeline.spells_dates(rows.times):
        fix += " Read dates such as 20240131 with date_format='%Y%m%d'."
    if form.get("calendar"):
        raise DataError(f"{problem}, and the model needs their calendar.\n{fix}")
    report.lines.append(f"The forecast has no times, as {problem}.\n{fix}")
    none = np.full(shape, "NaT" if rows.times.dtype.kind == "M" else np.nan)
    none = none.astype(rows.times.dtype) if rows.times.dtype.kind == "M" else none
    return none, none


class _Future:
    """The table of times to come. Without the group column, its rows serve every group."""

    def __init__(self, source: Source, request: Request, history: Rows, report: Report) -> None:
        time, group = history.series.time, history.series.group
        wanted = [*([time] if time else []), *named(request.spec)]
        if not wanted:
            raise ConfigError(
                "this model has no times and no future columns, so it takes no future."
            )
        grouped = group and fold(group) in map(fold, first_fragment(source, wanted).names)
        lacking = group and not grouped
        series = Series(
            time or False, group if grouped else None, 1, "last" if lacking else "raise"
        )
        self._request = request
        self._rows, self._converter, own = _read(source, self._request, series)
        if "repeated_rows" in own.counts:
            raise DataError(f"future= repeats a time, so it needs the column {group!r}.")
        own.told()
        self._name, self._history, self._report = source.name, history, report
        if (self._rows.times.dtype.kind == "M") != (history.times.dtype.kind == "M"):
            raise DataError(f"{time!r} holds dates in one of history and future, but not in both.")
        if history.keys.in_utc != self._rows.keys.in_utc:
            raise DataError(f"{time!r} has a zone in one of history and future. Give both one.")

    def places(self, origins: Array, ahead: Array, due: Array | None) -> Array:
        """The place of each target: at its `due` time, or else so many rows after the origin."""
        rows, history = self._rows, self._history
        ends = np.cumsum(rows.sizes)
        spans = dict(zip(rows.keys.titles, zip(ends - rows.sizes, ends, strict=True), strict=True))
        places = np.empty((len(origins), len(ahead)), int)
        for i, origin in enumerate(origins):
            title = history.keys.titles[history.keys.groups[origin]] if rows.series.group else ""
            first, end = spans.get(title, (0, 0))
            times = rows.times[first:end]
            if due is not None:
                at = np.searchsorted(times, due[i])
                found = np.isin(due[i], times)
            else:
                now = history.times[origin] if rows.series.time else -1
                at = np.searchsorted(times, now, "right") + ahead - 1
                found = (at >= 0) & (at < len(times))
            if not found.all():
                raise DataError(
                    f"{self._name} lacks the row{history.of_group(origin)} that is "
                    f"{ahead[found.argmin()]} step(s) after {history.shown(origin)}.\nGive future= "
                    f"a row for each of the {ahead.max()} steps after the history."
                )
            places[i] = first + at
        return places

    def times(self, places: Array, origins: Array, step: Frequency | None) -> tuple[Array, Array]:
        """The times and clocks of these places, with a warning if they start long after."""
        rows, history, first = self._rows, self._history, places.min(1)
        if step and not history.series.frequency:
            usual = np.nanmax(step.steps(history.times, history.clocks)[history.within], initial=1)
            pairs = (
                np.stack([ours[origins], theirs[first]], 1).ravel()
                for ours, theirs in ((history.times, rows.times), (history.clocks, rows.clocks))
            )
            late = step.steps(*pairs)[::2] > max(usual, timeline.GAP) + np.ptp(places[0])
            if late.any():
                origin = origins[late.argmax()]
                self._report.lines.append(
                    f"The history{history.of_group(origin)} ends at {history.shown(origin)}, long "
                    f"before the future's {rows.shown(first[late.argmax()])}, which is forecast as "
                    "if it came next.\nBring the history up to date."
                )
        return rows.times[places], rows.clocks[places]

    def values(self, places: Array, *, listed: bool) -> dict[str, Array]:
        """The inputs at these places."""
        rows, request, used = self._rows, self._request, np.unique(places)
        _refuse_missing(rows, request, used, "The forecast needs it.")
        x = _encoder(request, self._converter, rows, used, self._report).arrays().x
        return {name: array[places if listed else places[:, 0]] for name, array in x.items()}
