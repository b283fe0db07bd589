"""A table as the windows of each of its groups, in order of time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from axonal.data.batch import Array, Batch, count, take
from axonal.data.table import timeline
from axonal.data.table.convert import Converter
from axonal.data.table.fragments import Fragment, fold
from axonal.data.table.load import Loader, listed, marked, named, refuse_missing
from axonal.data.table.report import Report
from axonal.data.table.request import Request
from axonal.data.table.sources import Source, first_fragment
from axonal.data.windowing import Window, Windows, covered
from axonal.encoding import Encoding
from axonal.errors import ConfigError, DataError, listing, warn


@dataclass(frozen=True)
class Series:
    """How rows form series. A `time` of False says that the rows are in order as they stand."""

    time: str | Literal[False] | None
    group: str | None
    stride: int
    duplicates: str
    gaps: str


@dataclass(frozen=True)
class _Rows:
    """A loaded table. A row that lacks its time or its group has the group number -1.

    Attributes:
        clocks: For times that have a zone or offsets, what the clock showed there.
        start: The first fragment, which knows the columns that were not read.
    """

    raw: Batch
    lacking: dict[str, Array]
    times: Array
    clocks: Array | None
    groups: Array
    titles: list[str]
    start: Fragment


def other_columns(source: Source, taken: list[str]) -> list[str]:
    """The names of a source's columns, less those in `taken`."""
    folded = set(map(fold, taken))
    return [name for name in first_fragment(source, None).columns if fold(name) not in folded]


def keys_as_trained(
    source: Source, encoding: Encoding, time: str | Literal[False] | None, group: str | None
) -> tuple[str | Literal[False] | None, str | None]:
    """The time and group columns that were given, or else the encoding's if the source has them."""
    form = encoding.get("windows") or {}
    if (time is not None or not form.get("time")) and (group or not form.get("group")):
        return form.get("time") if time is None else time, group
    present = set(map(fold, first_fragment(source, named(Batch(encoding["features"]))).names))
    if group is None and form["group"] and fold(form["group"]) in present:
        group = form["group"]
    elif group is None and form["group"]:
        warn(
            f"The training's series were told apart by {form['group']!r}, which {source.name} "
            "lacks, so its rows are taken as one series.\nAdd that column, or name it with group=."
        )
    if time is None and form["time"] and fold(form["time"]) not in present:
        warn(
            f"The training's rows were ordered by {form['time']!r}, which {source.name} lacks, so "
            "its rows are taken as they come.\nName its time column with time=, or pass time=False."
        )
        return False, group
    return form["time"] if time is None else time, group


def windows(source: Source, request: Request, window: Window, series: Series) -> Windows:
    """The windows that lie within one group, and have every value that they need."""
    time, group = series.time, series.group
    kinds = {key: kind for key, kind in ((time, "time"), (group, "text")) if key}
    loader, converter = request.loader(), request.converter(source.options, kinds)
    rows = _load(source, request, converter, loader, series)
    report = Report(converter.survey, request.quiet)
    if time is None and (column := timeline.unordered_column(source, rows.start, rows.groups)):
        report.lines.append(
            f"The rows are not in the order of {column!r}, and windows take them as they come.\n"
            f"Pass time={column!r} to order them (with group= for several series), or time=False "
            "to keep their order."
        )
    report.add("dropped_rows", int((rows.groups < 0).sum()), "rows that lack a value in", kinds)
    order = _order(rows, loader, series, report)
    sizes = np.bincount(rows.groups[order], minlength=len(rows.titles))
    position = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    fits = position + window.span <= np.repeat(sizes, sizes)
    ids = np.flatnonzero(fits & (position % series.stride == 0))
    if not len(ids):
        raise DataError(
            f"the longest series has {sizes.max(initial=0)} rows, but a window of {window.length} "
            f"with horizon {window.horizon} takes {window.span}.\nUse a shorter window."
        )
    ids = _complete(ids, rows, order, request, window, report)
    ids = _without_gaps(ids, rows, order, window, series, report) if time else ids
    short = [rows.titles[i] for i in np.flatnonzero(sizes < window.span)]
    report.add("short_groups", len(short), f"groups of fewer than {window.span} rows:", short)
    form = {"time": time, "group": group, **window.options()}
    raw, used = take(rows.raw, order), covered(ids, window.span)
    encoder = request.encoder(converter, loader, raw, used, order, form)
    arrays = encoder.arrays()
    report.add_values(encoder, request.filled)
    inputs = request.spec.x if isinstance(request.spec.x, dict) else {}
    constant = tuple(name for name, names in inputs.items() if listed(names) == [group])
    return Windows(
        arrays,
        ids,
        gather=replace(window, constant=constant),
        origin=encoder,
        counts=report.told(),
        stride=series.stride,
        times=rows.times[order] if time else position,
        clocks=None if rows.clocks is None else rows.clocks[order],
    )


def _load(
    source: Source, request: Request, converter: Converter, loader: Loader, series: Series
) -> _Rows:
    time, group = series.time, series.group
    keys: dict[str, list[Any]] = {key: [] for key in (time, group) if key}
    local, start = list[Any](), list[Fragment]()

    def noting_keys() -> Iterator[Fragment]:
        for fragment in converter.read(source, list(dict.fromkeys([*keys, *named(request.spec)]))):
            start[:] = start or [fragment]
            local.extend(fragment.local.values())
            for key, parts in keys.items():
                parts.append(fragment.columns[key])
                if request.missing == "raise" and (gaps := np.flatnonzero(_null(parts[-1]))).size:
                    refuse_missing(fragment, key, gaps)
            yield fragment

    raw, lacking = loader.load(noting_keys(), on_disk=False)
    times, groups, titles = np.arange(count(raw)), np.zeros(count(raw), int), [""]
    if group:
        column = pa.concat_arrays(keys[group])
        names = column.unique().drop_null().sort()
        groups, titles = pa.compute.index_in(column, names).fill_null(-1), names.to_pylist()
    if time:
        column = pa.concat_arrays(keys[time])
        if column.type == pa.string() or pa.types.is_nested(column.type):
            raise ConfigError(f"the time column {time!r} must hold dates or numbers.")
        groups, times = np.where(_null(column), -1, groups), _values(column)
    clocks = _values(pa.concat_arrays(local)) if local else times
    zoned = not np.array_equal(clocks, times)
    return _Rows(raw, lacking, times, clocks if zoned else None, np.asarray(groups), titles, *start)


def _order(rows: _Rows, loader: Loader, series: Series, report: Report) -> Array:
    """The rows by group and time, with one for each time."""
    times, groups, time = rows.times, rows.groups, series.time
    order = np.flatnonzero(groups >= 0)
    order = order[np.lexsort((times[order], groups[order]))]
    repeats = (np.diff(groups[order]) == 0) & (times[order[1:]] == times[order[:-1]])
    if time and series.duplicates == "raise" and repeats.any():
        first, second = order[repeats.argmax() :][:2]
        raise DataError(
            f"{loader.where(second, time)}: the time {_shown(rows, second)} is repeated"
            f"{_of_group(rows, second, series)}; {repeats.sum():,} rows repeat one.\n"
            f"It first stands at {loader.where(first, time)}.\n"
            'Keep one of each with duplicates="first" or duplicates="last"'
            + ("." if series.group else ", or tell series apart with group=.")
        )
    report.add("repeated_rows", int(repeats.sum()), "rows that repeat a value in", [time])
    return np.delete(order, np.flatnonzero(repeats) + (series.duplicates == "first"))


def _complete(
    ids: Array, rows: _Rows, order: Array, request: Request, window: Window, report: Report
) -> Array:
    """The windows that lack no value. Leaving out a row would join those on either side."""
    total, lacking = count(rows.raw), rows.lacking
    inputs = [name for name in named(Batch(request.spec.x)) if name not in request.filled]
    before = np.cumsum(np.r_[0, marked(total, lacking, inputs)[order]])
    whole = before[ids + window.length] == before[ids]
    no_target = marked(total, lacking, named(request.spec._replace(x=None)))[order]
    for ahead in np.atleast_1d(window.ahead):
        whole &= ~no_target[ids + ahead]
    if not whole.any():
        raise DataError(f"every window lacks a value in {listing(map(repr, lacking))}.")
    report.add("dropped_windows", int((~whole).sum()), "windows that lack a value in", lacking)
    return np.asarray(ids[whole])


def _without_gaps(
    ids: Array, rows: _Rows, order: Array, window: Window, series: Series, report: Report
) -> Array:
    """Count the gaps in time that lie within windows, and tell of them or drop those windows."""
    gaps = timeline.gaps(rows.times[order], rows.groups[order])
    before = np.cumsum(np.r_[0, gaps])
    broken = before[ids + window.span - 1] > before[ids]
    if not broken.any():
        return ids
    inside = np.intersect1d(np.flatnonzero(gaps), covered(ids[broken], window.span - 1))
    report.counts["gaps"] = len(inside)
    if series.gaps == "drop":
        if broken.all():
            raise DataError(f"every window spans a gap in {series.time!r}. Use a shorter window.")
        report.add("dropped_windows", int(broken.sum()), "windows over a gap in", [series.time])
        return np.asarray(ids[~broken])
    if series.gaps == "warn":
        widest = inside[np.argmax(rows.times[order[inside + 1]] - rows.times[order[inside]])]
        last, following = order[widest : widest + 2]
        report.lines.append(
            f"{broken.sum():,} windows span a gap in {series.time!r}, such as from "
            f"{_shown(rows, last)} to {_shown(rows, following)}{_of_group(rows, last, series)}, "
            'and take it for one step.\nPass gaps="drop" to leave them out, or gaps="keep".'
        )
    return ids


def _null(array: Any) -> Any:
    return array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _values(array: Any) -> Array:
    return np.asarray(array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False))


def _shown(rows: _Rows, row: int) -> str:
    time = (rows.times if rows.clocks is None else rows.clocks)[row]
    return str(np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else time)


def _of_group(rows: _Rows, row: int, series: Series) -> str:
    return f" for {rows.titles[rows.groups[row]]!r:.40}" if series.group else ""
