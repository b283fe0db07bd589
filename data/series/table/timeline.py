"""Checks on the course of time in a series: its direction, and its gaps."""

import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import DataError
from axonal.data.batch import Array
from axonal.data.table.infer import dates, numbers
from axonal.data.table.infer.survey import is_dated
from axonal.data.table.read.fragments import Fragment, fold_name
from axonal.data.table.read.sources import TableSource

GAP = 5  # A step is a gap if it is more than this many times the longest usual one.
_FEWEST_DAYS = 12  # Fewer rows cannot show a day of rest.
_TIME_NAMES = {"date", "time", "datetime", "timestamp", "year"}


def unordered_column(source: TableSource, start: Fragment, groups: Array) -> str | None:
    """A column of dates that the rows of each group do not follow, if they follow none."""
    date_format, candidates = source.options.date_format, {}
    for fragment in islice(start.all_columns(), 2):
        for name, array in fragment.columns.items():
            if _holds_times(name, array[:50], date_format):
                candidates[name] = is_dated(array.type) or not _numeric(array[:50])
    order = np.argsort(groups, kind="stable")
    unordered = None
    for name, dated in candidates.items():
        try:
            parts = [_readings(f.columns[name], date_format) for f in source.fragments([name])]
        except DataError:  # Another file lacks the column.
            continue
        for reading in zip(*parts, strict=True):
            times = np.concatenate(reading)[order]
            known = np.isfinite(times)
            steps = np.diff(times[known])[np.diff(groups[order][known]) == 0]
            if (steps >= 0).all() and steps.any() and dated:
                return None
        # A number named "time" may be a duration, so it counts only if it keeps falling.
        if (steps < 0).any() and (dated or (len(steps) > 1 and (steps <= 0).all())):
            unordered = unordered or name
    return unordered


def gaps(times: Array, groups: Array) -> Array:
    """For sorted rows, whether the step to the next row of the group is far longer than usual."""
    within = np.diff(groups) == 0
    if not within.any() or times.dtype == object:  # Times of day have no difference.
        return np.zeros(len(within), bool)
    times = _on_calendar(times)
    steps = np.diff(times).astype(np.float64)
    usual = np.quantile(steps[within], 0.9, method="lower")
    # Nights, weekends and vacations recur. A hole that all groups share counts once, and
    # a length that only a few of many groups have is a coincidence.
    long = within & (steps > usual)
    ends = np.unique(np.c_[steps[long], times[1:][long].astype(np.float64)], axis=0)
    sizes, counts = np.unique(ends[:, 0], return_counts=True)
    common = 2 * np.unique(steps[long], return_counts=True)[1] > np.count_nonzero(~within)
    return np.asarray(within & (steps > GAP * sizes[(counts >= 3) & common].max(initial=usual)))


def skips_only_rest_days(clocks: Array, groups: Array) -> Array:
    """For sorted days, whether all before the next are weekdays on which the group never has rows.

    So a shop may close on Sundays among others that do not.
    """
    days, counts = clocks.astype("M8[D]").astype(np.int64), np.bincount(groups)
    is_open = np.repeat(counts[:, None] < _FEWEST_DAYS, 7, 1)  # (groups, days of the week)
    is_open[groups, days % 7] = True
    missed = ((n < np.diff(days)) & is_open[groups[:-1], (days[:-1] + n) % 7] for n in range(1, 8))
    return np.asarray(~np.any(list(missed), 0))


def refuse_year_last(name: str, times: Array) -> None:
    """Raise for numbers such as 11.2023 or 31122023, whose order is not that of their dates."""
    if times.dtype.kind not in "iuf" or not len(times):
        return
    distinct = np.unique(times).astype(np.float64)
    has_point = bool((distinct % 1).any())
    digits = distinct * 10_000 if has_point else distinct
    front, year = np.divmod(digits.round(), 10_000)
    has_year = (np.abs(digits - digits.round()) < 0.01) & (year >= 1900) & (year < 2100)
    if (has_year & (front >= 1) & (front <= 3112)).all() and len(np.unique(front)) > 1:
        form = "%m.%Y" if has_point else "%m%Y" if front.max() <= 12 else "%d%m%Y"
        raise DataError(
            f"the times in {name!r}, such as {times[0]}, look like dates that end in the year, and "
            f"would be sorted as numbers.\nGive their form, as in date_format={form!r}, or pass "
            f"types={{{name!r}: 'number'}}."
        )


def spells_dates(times: Array) -> bool:
    """Whether times are integers such as 20240229, which one step more does not continue."""
    return _on_calendar(times) is not times


def _on_calendar(times: Array) -> Array:
    """Integers such as 20240229 as days, and such as 202412 as months; other times as they are."""
    if times.dtype.kind in "iu":
        for scale in (100, 1):
            (year, month), day = np.divmod(times // scale, 100), times % scale
            if ((year >= 1800) & (year < 2200) & (month >= 1) & (month <= 12) & (day <= 31)).all():
                return np.asarray((year.astype(np.int64) * 12 + month) * 31 + day)
    return times


def _numeric(array: pa.Array) -> bool:
    if array.type == pa.string():
        return numbers.cast(array, pa.float64()) is not None
    return bool(pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def _holds_times(name: str, array: pa.Array, date_format: str | None) -> bool:
    if _numeric(array):
        return bool(_TIME_NAMES & set(re.split("[ _.-]", fold_name(name))))
    if array.type == pa.string():
        return bool(2 * np.isfinite(_readings(array, date_format)).any(0).sum() > len(array))
    return is_dated(array.type)


def _readings(array: pa.Array, date_format: str | None) -> list[Array]:
    """Times as numbers if the day comes first, and if the month does; NaN where there is none."""
    if array.type == pa.string() and not date_format and (times := dates.iso(array)) is not None:
        array = times
    if array.type == pa.string() and not _numeric(array):
        parsed = dates.parse(array, date_format)
        first = dates.first_year(parsed.short_years())
        both = [
            pc.subtract(parsed.local(order, first), parsed.offset) for order in ("day", "month")
        ]
    elif is_dated(array.type) or _numeric(array):
        both = [array.cast(dates.TYPE, safe=False) if is_dated(array.type) else array] * 2
    else:
        both = [pa.nulls(len(array), pa.float64())] * 2
    ticks = (part.cast(pa.int64()) if is_dated(part.type) else part for part in both)
    return [part.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) for part in ticks]
