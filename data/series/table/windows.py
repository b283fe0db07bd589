"""A table as the windows of each of its groups, in order of time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from axonal.codecs.date import CALENDAR, CALENDAR_PARTS, calendar_features
from axonal.codecs.schema import Schema, columns_by_array
from axonal.codecs.window import OBSERVED, WindowCodec
from axonal.core.errors import ConfigError, DataError, listing, unknown
from axonal.data.batch import Array, Batch, count, take
from axonal.data.series import frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import padding, series_rows, timeline
from axonal.data.series.table.carrying import carried
from axonal.data.series.table.series_rows import SeriesOptions, SeriesRows
from axonal.data.series.windowing import Window, Windows, covered
from axonal.data.table.infer.convert import Converter
from axonal.data.table.load.encoder import TableEncoder
from axonal.data.table.load.inputs import InputColumns
from axonal.data.table.load.loader import as_list, columns_of, missing_mask
from axonal.data.table.load.report import ReadReport
from axonal.data.table.load.request import TableRequest
from axonal.data.table.read.fragments import fold_name
from axonal.data.table.read.sources import TableSource, among, first_fragment

_FEWEST_STEPS = 4  # Fewer say too little of a series' step.


def keys_as_trained(
    source: TableSource, trained: Schema, time: str | Literal[False] | None, group: str | None
) -> tuple[str | Literal[False] | None, str | None]:
    """The time and group columns that were given, or else the encoding's if the source has them."""
    if (codec := trained.windows) is None:
        return time, group
    if (time is not None or not codec.time) and (group or not codec.group):
        return codec.time if time is None else time, group
    past = columns_of(without(trained.features, codec.future))
    present = set(map(fold_name, first_fragment(source, past).names))
    if group is None and codec.group and fold_name(codec.group) in present:
        group = codec.group
    # With times that may not repeat, several series cannot pass for one.
    elif group is None and codec.group and not (codec.time and codec.duplicates == "raise"):
        raise DataError(
            f"the training's series were told apart by {codec.group!r}, which {source.name} "
            "lacks.\nAdd that column."
        )
    if time is None and codec.time and fold_name(codec.time) not in present:
        raise DataError(
            f"the training's rows were ordered by {codec.time!r}, which {source.name} lacks.\n"
            "Name its time column with time=, or pass time=False if the rows are in order."
        )
    return codec.time if time is None else time, group


def without(features: Any, inputs: Any) -> Any:
    """A selection less some of its inputs."""
    return {k: v for k, v in features.items() if k not in inputs} if inputs else features


class Loaded(NamedTuple):
    """A table's rows in order, with what has been settled in reading them."""

    rows: SeriesRows
    request: TableRequest
    codec: WindowCodec
    converter: Converter
    report: ReadReport


def windows(
    source: TableSource,
    request: TableRequest,
    window: Window,
    series: SeriesOptions,
    inputs: InputColumns | None = None,
    calendar: object = None,
) -> Windows:
    """The windows that lie within one group, and have every value that they need.

    Without `inputs`, the request's encoding has arranged them.
    """
    loaded = with_gaps_filled(load(source, request, window, series, inputs))
    loaded = with_time_fields(loaded, calendar) if inputs else loaded
    if loaded.codec.padded:
        return padded_windows(loaded, window, beyond_end=False)
    rows, request, codec, _, report = loaded
    window = with_roles(window, request.spec.x, codec)
    ids = _starts(rows, window)
    raw, is_early = carried(rows, codec)
    ids = _complete(ids, rows, request, window, report, is_early[ids + window.origin])
    ids = ids[~broken_by_gaps(ids, rows, window.span, report)]
    if not len(ids):
        raise DataError(
            f"every window spans a gap in {series.time!r}.\n"
            'Use a shorter window, or pass gaps="keep" to take each gap for one step.'
        )
    rows.report_short_groups(window.span, report)
    return _as_source(loaded, _encoder(loaded, raw, covered(ids, window.span)), ids, window)


def load(
    source: TableSource,
    request: TableRequest,
    window: Window,
    series: SeriesOptions,
    inputs: InputColumns | None,
) -> Loaded:
    """Read the columns that the windows need, and order their rows."""
    converter = request.converter(source.options, series.kinds)
    fragments = converter.read(source, columns_of(list(series.kinds), *request.spec))
    for name in converter.survey.free_text:
        raise ConfigError(
            f"windows take no free text. Leave out {name!r}, or give it the type 'text'."
        )
    trained = request.trained.windows if request.trained else None
    used_options = {"time": series.time, "group": series.group, **window.options()}
    codec = replace(trained, **used_options) if trained else WindowCodec(**used_options)
    if inputs:
        features, roles = inputs.arranged(source, converter.survey, "past")
        codec = replace(codec, **roles)  # type: ignore[arg-type]
        request = _with_features(source, request, features, inputs, window)
    report, strict = ReadReport(converter.survey, request.quiet), request.missing == "raise"
    rows = series_rows.load(
        fragments, request.loader(), series, converter.survey, report, strict=strict
    )
    check_times(source, rows)
    return Loaded(rows, request, codec, converter, report)


def with_gaps_filled(loaded: Loaded) -> Loaded:
    """With a row for each step in a gap, if that was asked for."""
    rows = series_rows.filled(loaded.rows, loaded.report, is_masked=loaded.codec.padded)
    return loaded._replace(rows=rows)


def with_time_fields(loaded: Loaded, calendar: object) -> Loaded:
    """With a codec that tells how the rows' times advance, and which columns are carried."""
    rows, request, codec, *_ = loaded
    fields = _time_fields(rows, calendar)
    return loaded._replace(codec=replace(codec, **fields, carried=_carried(request, rows, codec)))


def padded_windows(loaded: Loaded, window: Window, *, beyond_end: bool) -> Windows:
    """The windows that hold an observed value. A target that was not observed has the weight 0.

    Args:
        beyond_end: Whether a window's later targets may lie beyond the end of its series.
    """
    rows, request, codec, _, report = loaded
    window = with_roles(window, request.spec.x, codec)
    tell_of_gaps(rows, report)
    raw, _ = carried(rows, codec)
    horizon = window.span - window.length
    places, is_row = padding.places(rows, window.length - 1, (horizon - 1) * beyond_end)
    flags = padding.flags(rows, raw, places, is_row)
    loaded = loaded._replace(rows=rows.at(places))
    ids = np.flatnonzero(loaded.rows.positions + window.span <= loaded.rows.group_sizes)
    seen = np.cumsum(np.r_[0, flags[OBSERVED]])
    if not len(ids := ids[seen[ids + window.length] > seen[ids]]):
        raise DataError(
            f"the longest series has {rows.sizes.max(initial=0)} rows, so no window has a value "
            f"and all of its {horizon} targets among them.\nTo look beyond the rows, use forecast."
        )
    encoder = _encoder(loaded, take(raw, places), np.flatnonzero(is_row))
    weight = None if raw.y is None else flags[OBSERVED].astype(np.float32)
    encoder = replace(encoder, derived={**encoder.derived, **flags}, weight=weight)
    return _as_source(loaded, encoder, ids, window)


def tell_of_gaps(rows: SeriesRows, report: ReadReport) -> None:
    """Warn or raise, as the options say, if padded windows would take a gap for one step."""
    if rows.series.gaps == "drop":
        raise ConfigError('a forecaster drops no window. Pass gaps="fill", "keep" or "raise".')
    if rows.series.gaps != "keep" and (gaps := np.flatnonzero(series_rows.gaps(rows))).size:
        problem = f"there are {len(gaps):,} gaps in {rows.series.time!r}, {_widest(rows, gaps)}"
        if rows.series.gaps == "raise":
            raise DataError(f"{problem}.\nAdd the missing rows, or leave out gaps=.")
        report.lines.append(
            f'{problem}. Each is taken for one step.\nState the frequency=, or pass gaps="keep".'
        )


def _encoder(loaded: Loaded, raw: Batch, used: Array) -> TableEncoder:
    rows, request, codec, converter, _ = loaded
    encoder = request.encoder(converter, rows.loader, raw, used, rows.order, codec)
    if not codec.calendar:
        return encoder
    calendar = calendar_of(rows.clocks, codec.calendar, rows.series.time)
    return replace(encoder, derived={CALENDAR: calendar})


def _as_source(loaded: Loaded, encoder: TableEncoder, ids: Array, window: Window) -> Windows:
    rows, report, arrays = loaded.rows, loaded.report, encoder.arrays()
    masked = padding.target_name(rows) if loaded.codec.padded else None
    report.add_values(encoder, loaded.request.filled, masked)
    return Windows(
        arrays,
        ids,
        gather=window,
        origin=encoder,
        counts=report.finish(),
        stride=rows.series.stride,
        times=rows.times,
        clocks=rows.clocks if rows.keys.in_utc else None,
        labels=rows.keys,
    )


def with_roles(window: Window, features: Any, codec: WindowCodec) -> Window:
    """The window, knowing which inputs come once and which are read at the target's times."""
    constant = codec.constant_inputs(columns_by_array(features))
    return replace(window, constant=constant, future=codec.future_inputs)


def check_times(source: TableSource, rows: SeriesRows) -> None:
    """Refuse rows that follow no time, or another step than the training's."""
    series, codec = rows.series, rows.series.trained
    if series.time is None:
        groups = np.full(count(rows.raw), -1)
        groups[rows.order] = rows.keys.groups
        if column := timeline.unordered_column(source, rows.start, groups):
            raise DataError(
                f"the rows are not in the order of {column!r}, so a window could hold the future "
                f"of its target.\nPass time={column!r} to order them (with group= for several "
                "series), or time=False to keep their order."
            )
    if not (codec and codec.step) or series.frequency or rows.within.sum() < _FEWEST_STEPS:
        return
    trained, step = Frequency.of(codec.step), rows.step()
    if not (step and trained.fits(rows.times)):
        return
    if frequency.share(trained, rows.times, rows.clocks, rows.within) < 0.5:
        raise DataError(
            f"these rows have a step of {step.to_json()!r} in {series.time!r}, but the training's "
            f"had {codec.step!r}.\nResample them to that step, or train on rows like these."
        )


def _carried(request: TableRequest, rows: SeriesRows, codec: WindowCodec) -> Sequence[str]:
    """The past and static numbers that are filled, unless the user has chosen their fill."""
    columns = columns_of(without(request.spec.x, codec.future))
    others = {*rows.loader.words, *(request.fills or ())}
    return [name for name in columns if name in request.filled and name not in others] or ()


def _with_features(
    source: TableSource, request: TableRequest, features: Any, inputs: InputColumns, window: Window
) -> TableRequest:
    """The request with its inputs arranged. The target is by default the plain features."""
    target = request.spec.y
    if target is None and window.horizon is not None:
        target = features.get("past") if isinstance(features, dict) else features
        if target is None or isinstance(inputs.features, dict):
            raise ConfigError("windows with several inputs need target=, or horizon=None for none.")
    if leaked := among(source, columns_of(target), columns_of(inputs.future)):
        raise ConfigError(
            f"the target {listing(map(repr, sorted(leaked)))} is also in future=, so the model "
            "would be handed the answer.\nThose are the columns that are known in advance."
        )
    given = columns_of(request.spec.y) if window.reads_target else []
    # Reconstructing all of the inputs is an autoencoder's work.
    leaked = among(source, columns_of(features), given)
    if leaked and leaked != columns_of(features):
        raise ConfigError(
            f"with a horizon of 0, the target {listing(map(repr, sorted(leaked)))} is also an "
            "input, so the model would be handed the answer.\nTake it out of the features."
        )
    return replace(request, spec=Batch(features, target))


def _time_fields(rows: SeriesRows, calendar: object) -> dict[str, Any]:
    """The fields of a `WindowCodec` that the times decide, where they are not the default."""
    series, step = rows.series, rows.step()
    codec = {
        "frequency" if series.frequency else "step": step and step.to_json(),
        "gaps": series.gaps if series.gaps != "warn" else None,
        "duplicates": series.duplicates if series.duplicates != "raise" else None,
        "hours": not series.frequency and frequency.open_hours(step, rows.clocks),
        "is_strict": not series.frequency and rows.is_strict(),
        "calendar": calendar and _calendar_parts(calendar, step),
        "offsets": calendar and rows.offsets,
        "zone": calendar and rows.keys.zone,
    }
    return {key: value for key, value in codec.items() if value}


def _calendar_parts(calendar: object, step: Frequency | None) -> list[str]:
    """The calendar features that were asked for. True stands for those that suit the step."""
    if calendar is True:
        if step and step.unit == "ns":
            return ["hour", "weekday"]
        coarse = step and (step.unit == "month" or step.count % 7 == 0)
        return ["month"] if coarse else ["weekday", "month"]
    parts = [calendar] if isinstance(calendar, str) else calendar
    if not isinstance(parts, list | tuple):
        raise ConfigError(f"calendar must be True or a list such as ['weekday'], got {calendar!r}.")
    for part in parts:
        if part not in CALENDAR_PARTS:
            raise ConfigError(unknown("calendar feature", part, CALENDAR_PARTS))
    return list(parts)


def calendar_of(clocks: Array, parts: Sequence[str], time: object) -> Array:
    """The calendar features of some times."""
    if clocks.dtype.kind != "M":
        raise ConfigError(f"calendar features need dates, but {time!r} holds numbers.")
    return np.asarray(calendar_features(clocks.astype("M8[s]").astype(np.int64), parts))


def _starts(rows: SeriesRows, window: Window) -> Array:
    """The first place of each window that fits within its group."""
    sizes, position = rows.sizes, rows.positions
    fits = position + window.span <= rows.group_sizes
    ids = np.flatnonzero(fits & (position % rows.series.stride == 0))
    if not len(ids):
        raise DataError(
            f"the longest series has {sizes.max(initial=0)} rows, but a window of {window.length} "
            f"with horizon {window.horizon} takes {window.span}.\nUse a shorter window."
        )
    return ids


def lack_inputs(ids: Array, rows: SeriesRows, request: TableRequest, window: Window) -> Array:
    """Which windows lack a feature's value where they read it."""
    lacks, features = np.zeros(len(ids), bool), request.spec.x
    for name, names in features.items() if isinstance(features, dict) else [(None, features)]:
        needed = [column for column in as_list(names) if column not in request.filled]
        if not set(needed) & set(rows.lacking):
            continue
        absent = missing_mask(count(rows.raw), rows.lacking, needed)[rows.order]
        if name in window.constant or name in window.future:
            for offset in np.atleast_1d(window.offsets(name)):
                lacks |= absent[ids + offset]
        else:
            before = np.cumsum(np.r_[0, absent])
            lacks |= before[ids + window.length] > before[ids]
    return lacks


def _complete(
    ids: Array,
    rows: SeriesRows,
    request: TableRequest,
    window: Window,
    report: ReadReport,
    is_early: Array,
) -> Array:
    """The windows that lack no value. Leaving out a row would join those on either side.

    `is_early` marks those that end before their group has a value to carry.
    """
    targets, lacking = columns_of(request.spec.y, request.spec.weight), rows.lacking
    no_target = missing_mask(count(rows.raw), lacking, targets)[rows.order]
    lacks = lack_inputs(ids, rows, request, window) | is_early
    is_filler = np.zeros(len(ids), bool)
    for ahead in np.atleast_1d(window.ahead):
        lacks |= no_target[ids + ahead]
        is_filler |= rows.is_filler[ids + ahead] & (window.horizon is not None)
    if (lacks | is_filler).all():
        where = f"a value in {listing(map(repr, lacking))}" if lacks.any() else "a target's row"
        raise DataError(f"every window lacks {where}.")
    report.add("dropped_windows", int(lacks.sum()), "windows that lack a value in", lacking)
    in_gap = int((is_filler & ~lacks).sum())
    report.add("dropped_windows", in_gap, "windows with a target in a gap in", [rows.series.time])
    return np.asarray(ids[~(lacks | is_filler)])


def broken_by_gaps(ids: Array, rows: SeriesRows, span: int, report: ReadReport) -> Array:
    """Count the gaps that lie within windows, tell of them, and mark the windows to leave out."""
    series, gaps = rows.series, series_rows.gaps(rows)
    before = np.cumsum(np.r_[0, gaps])
    broken: Array = before[ids + span - 1] > before[ids]
    if not broken.any():
        return broken
    inside = np.intersect1d(np.flatnonzero(gaps), covered(ids[broken], span - 1))
    report.counts["gaps"] = len(inside)
    if series.gaps == "drop":
        what = "windows over a gap in"
        report.add("dropped_windows", int(broken.sum()), what, [series.time])
        report.advise('To take each gap for one step, pass gaps="keep".')
        return broken
    problem = f"{broken.sum():,} windows span a gap in {series.time!r}, {_widest(rows, inside)}"
    if series.gaps == "raise":
        raise DataError(
            f'{problem}.\nAdd the missing rows, or pass gaps="drop" to leave those windows out,\n'
            'or gaps="fill" to repeat the row before each gap.'
        )
    if series.gaps == "warn":
        report.lines.append(
            f'{problem}, and take it for one step.\nPass gaps="drop" to leave them out, or '
            'gaps="keep".'
        )
    return np.zeros(len(ids), bool)


def _widest(rows: SeriesRows, gaps: Array) -> str:
    """Words for the widest of the gaps that follow these places."""
    at = gaps[np.argmax(rows.times[gaps + 1] - rows.times[gaps])]
    return f"such as from {rows.shown(at)} to {rows.shown(at + 1)}{rows.of_group(at)}"
