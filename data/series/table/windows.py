"""A table as the windows of each of its groups, in order of time."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from axonal.codecs.encoding import CALENDAR, Encoding
from axonal.core.errors import ConfigError, DataError, listing, warn
from axonal.data.batch import Array, Batch, count, take
from axonal.data.series import frequency, seasons
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import series_rows, timeline
from axonal.data.series.table.series_rows import Rows, Series
from axonal.data.series.windowing import Window, Windows, covered
from axonal.data.table.load.encoder import Encoder
from axonal.data.table.load.inputs import Inputs
from axonal.data.table.load.loader import listed, marked, named
from axonal.data.table.load.report import Report
from axonal.data.table.load.request import Request
from axonal.data.table.read.fragments import fold
from axonal.data.table.read.sources import Source, first_fragment

_FEWEST_STEPS = 4  # Fewer say too little of a series' step.


def keys_as_trained(
    source: Source, encoding: Encoding, time: str | Literal[False] | None, group: str | None
) -> tuple[str | Literal[False] | None, str | None]:
    """The time and group columns that were given, or else the encoding's if the source has them."""
    form = encoding["windows"] or {}
    if (time is not None or not form.get("time")) and (group or not form.get("group")):
        return form.get("time") if time is None else time, group
    past = named(Batch(without(encoding["features"], form.get("future", ()))))
    present = set(map(fold, first_fragment(source, past).names))
    if group is None and form["group"] and fold(form["group"]) in present:
        group = form["group"]
    elif group is None and form["group"]:
        warn(
            f"The training's series were told apart by {form['group']!r}, which {source.name} "
            "lacks, so its rows are taken as one series.\nAdd that column, or name it with group=."
        )
    needed = form.get("frequency") or form.get("calendar")
    if time is None and form["time"] and fold(form["time"]) not in present and not needed:
        warn(
            f"The training's rows were ordered by {form['time']!r}, which {source.name} lacks, so "
            "its rows are taken as they come.\nName its time column with time=, or pass time=False."
        )
        return False, group
    return form["time"] if time is None else time, group


def without(features: Any, inputs: Any) -> Any:
    """A selection less some of its inputs."""
    return {k: v for k, v in features.items() if k not in inputs} if inputs else features


def windows(
    source: Source,
    request: Request,
    window: Window,
    series: Series,
    inputs: Inputs | None = None,
    calendar: object = None,
) -> Windows:
    """The windows that lie within one group, and have every value that they need.

    Without `inputs`, the request's encoding has arranged them.
    """
    converter = request.converter(source.options, series.kinds)
    fragments = converter.read(source, list(dict.fromkeys([*series.kinds, *named(request.spec)])))
    form = dict((request.encoding and request.encoding["windows"]) or {})
    if inputs:
        features, form = inputs.arranged(converter.survey, "past")
        request = _with_features(request, features, inputs, window)
    report, strict = Report(converter.survey, request.quiet), request.missing == "raise"
    rows = series_rows.load(
        fragments, request.loader(), series, converter.survey, report, strict=strict
    )
    report.lines += doubts(source, rows, form)
    rows = series_rows.filled(rows, report)
    if inputs:
        form |= _noted(rows, calendar)
    window = with_roles(window, request.spec.x, form, series.group)
    ids = _starts(rows, window)
    ids = _complete(ids, rows, request, window, report)
    ids = ids[~broken_by_gaps(ids, rows, window.span, report)]
    if not len(ids):
        raise DataError(f"every window spans a gap in {series.time!r}. Use a shorter window.")
    short = rows.short(window.span)
    report.add("short_groups", len(short), f"groups of fewer than {window.span} rows:", short)
    form |= {"time": series.time, "group": series.group, **window.options()}
    raw, used = take(rows.raw, rows.order), covered(ids, window.span)
    encoder = request.encoder(converter, rows.loader, raw, used, rows.order, form)
    encoder = _with_calendar(encoder, rows, form.get("calendar"))
    arrays = encoder.arrays()
    report.add_values(encoder, request.filled)
    return Windows(
        arrays,
        ids,
        gather=window,
        origin=encoder,
        counts=report.told(),
        stride=series.stride,
        times=rows.times,
        clocks=rows.clocks if rows.keys.in_utc else None,
        labels=rows.keys,
    )


def with_roles(window: Window, features: Any, form: dict[str, Any], group: str | None) -> Window:
    """The window, knowing which inputs come once and which are read at the target's times."""
    inputs = features if isinstance(features, dict) else {}
    future = (*form.get("future", ()), *[CALENDAR] * bool(form.get("calendar")))
    groups = (name for name, names in inputs.items() if listed(names) == [group])
    constant = [name for name in (*groups, *form.get("static", ())) if name not in future]
    return replace(window, constant=tuple(dict.fromkeys(constant)), future=future)


def doubts(source: Source, rows: Rows, form: dict[str, Any]) -> list[str]:
    """Warnings about rows that follow no time, or another step or clock than the training's."""
    if rows.series.time is None:
        groups = np.full(count(rows.raw), -1)
        groups[rows.order] = rows.keys.groups
        column = timeline.unordered_column(source, rows.start, groups)
        doubt = (
            f"The rows are not in the order of {column!r}, and windows take them as they come.\n"
            f"Pass time={column!r} to order them (with group= for several series), or time=False "
            "to keep their order."
        )
        return [doubt] * bool(column)
    trained_offsets, as_trained = form.get("offsets"), rows.keys.zone == form.get("zone", "")
    if trained_offsets and not as_trained and set(trained_offsets).isdisjoint(rows.offsets):
        hours = listing(f"UTC{minutes / 60:+g}" for minutes in trained_offsets)
        return [
            f"The model learnt its calendar at {hours}, and takes the times in "
            f"{rows.series.time!r} as that clock's.\nGive them the training's zone or offsets."
        ]
    if "step" not in form or rows.within.sum() < _FEWEST_STEPS or not (own := rows.step()):
        return []
    trained = Frequency.of(form["step"])
    if not trained.fits(rows.times):
        return []
    if frequency.share(trained, rows.times, rows.clocks, rows.within) >= 0.5:
        return []
    return [
        f"These rows have a step of {own.to_json()!r} in {rows.series.time!r}, but the training's "
        f"had {form['step']!r}.\nResample them to that step, or train on rows like these."
    ]


def _with_features(request: Request, features: Any, inputs: Inputs, window: Window) -> Request:
    """The request with its inputs arranged. The target is by default the plain features."""
    target = request.spec.y
    if target is None and window.horizon is not None:
        target = features.get("past") if isinstance(features, dict) else features
        if target is None or isinstance(inputs.features, dict):
            raise ConfigError("windows with several inputs need target=, or horizon=None for none.")
    if leaked := set(named(Batch(inputs.future))) & set(named(Batch(None, target))):
        raise ConfigError(
            f"the target {listing(map(repr, sorted(leaked)))} is also in future=, so the model "
            "would be handed the answer.\nThose are the columns that are known in advance."
        )
    return replace(request, spec=Batch(features, target))


def _noted(rows: Rows, calendar: object) -> dict[str, Any]:
    """What an encoding keeps of the course of time, where that is not the default."""
    series, step = rows.series, rows.step()
    form = {
        "frequency" if series.frequency else "step": step and step.to_json(),
        "gaps": series.gaps if series.gaps != "warn" else None,
        "duplicates": series.duplicates if series.duplicates != "raise" else None,
        "hours": not series.frequency and frequency.open_hours(step, rows.clocks),
        "calendar": calendar and seasons.checked(calendar, step),
        "offsets": calendar and rows.offsets,
        "zone": calendar and rows.keys.zone,
    }
    return {key: value for key, value in form.items() if value}


def calendar_of(clocks: Array, parts: list[str], time: object) -> Array:
    """The calendar features of some times."""
    if clocks.dtype.kind != "M":
        raise ConfigError(f"calendar features need dates, but {time!r} holds numbers.")
    return np.asarray(seasons.features(clocks.astype("M8[s]").astype(np.int64), parts))


def _with_calendar(encoder: Encoder, rows: Rows, parts: list[str] | None) -> Encoder:
    if not parts:
        return encoder
    return replace(encoder, derived={CALENDAR: calendar_of(rows.clocks, parts, rows.series.time)})


def _starts(rows: Rows, window: Window) -> Array:
    """The first place of each window that fits within its group."""
    sizes, position = rows.sizes, rows.positions
    fits = position + window.span <= np.repeat(sizes, sizes)
    ids = np.flatnonzero(fits & (position % rows.series.stride == 0))
    if not len(ids):
        raise DataError(
            f"the longest series has {sizes.max(initial=0)} rows, but a window of {window.length} "
            f"with horizon {window.horizon} takes {window.span}.\nUse a shorter window."
        )
    return ids


def lack_inputs(ids: Array, rows: Rows, request: Request, window: Window) -> Array:
    """Which windows lack a feature's value where they read it."""
    lacks, features = np.zeros(len(ids), bool), request.spec.x
    for name, names in features.items() if isinstance(features, dict) else [(None, features)]:
        needed = [column for column in listed(names) if column not in request.filled]
        if not set(needed) & set(rows.lacking):
            continue
        absent = marked(count(rows.raw), rows.lacking, needed)[rows.order]
        if name in window.constant or name in window.future:
            for offset in np.atleast_1d(window.offsets(name)):
                lacks |= absent[ids + offset]
        else:
            before = np.cumsum(np.r_[0, absent])
            lacks |= before[ids + window.length] > before[ids]
    return lacks


def _complete(ids: Array, rows: Rows, request: Request, window: Window, report: Report) -> Array:
    """The windows that lack no value. Leaving out a row would join those on either side."""
    targets, lacking = named(request.spec._replace(x=None)), rows.lacking
    no_target = marked(count(rows.raw), lacking, targets)[rows.order]
    lacks, invented = lack_inputs(ids, rows, request, window), np.zeros(len(ids), bool)
    for ahead in np.atleast_1d(window.ahead):
        lacks |= no_target[ids + ahead]
        invented |= rows.invented[ids + ahead] & (window.horizon is not None)
    if (lacks | invented).all():
        where = f"a value in {listing(map(repr, lacking))}" if lacks.any() else "a target's row"
        raise DataError(f"every window lacks {where}.")
    report.add("dropped_windows", int(lacks.sum()), "windows that lack a value in", lacking)
    in_gap = int((invented & ~lacks).sum())
    report.add("dropped_windows", in_gap, "windows with a target in a gap in", [rows.series.time])
    return np.asarray(ids[~(lacks | invented)])


def broken_by_gaps(ids: Array, rows: Rows, span: int, report: Report) -> Array:
    """Count the gaps that lie within windows, tell of them, and mark the windows to leave out."""
    series, gaps = rows.series, series_rows.gaps(rows)
    before = np.cumsum(np.r_[0, gaps])
    broken: Array = before[ids + span - 1] > before[ids]
    if not broken.any():
        return broken
    inside = np.intersect1d(np.flatnonzero(gaps), covered(ids[broken], span - 1))
    report.counts["gaps"] = len(inside)
    if series.gaps == "drop":
        report.add("dropped_windows", int(broken.sum()), "windows over a gap in", [series.time])
        return broken
    widest = inside[np.argmax(rows.times[inside + 1] - rows.times[inside])]
    found = (
        f"{broken.sum():,} windows span a gap in {series.time!r}, such as from "
        f"{rows.shown(widest)} to {rows.shown(widest + 1)}{rows.of_group(widest)}"
    )
    if series.gaps == "raise":
        raise DataError(
            f'{found}.\nAdd the missing rows, or pass gaps="drop" to leave those windows out,\n'
            'or gaps="fill" to repeat the row before each gap.'
        )
    if series.gaps == "warn":
        report.lines.append(
            f'{found}, and take it for one step.\nPass gaps="drop" to leave them out, or '
            'gaps="keep".'
        )
    return np.zeros(len(ids), bool)
