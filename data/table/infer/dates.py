"""The usual spellings of dates and times, taken apart and checked by Arrow."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.data.table.infer import numbers

TYPE = pa.timestamp("us")
FIRST_YEAR = 1969  # As in C and Python, a year of two digits lies in the century from this one.
Order = Literal["day", "month", "year"]

_MONTHS = "january february march april may june july august september october november december"
_NAMES = [name[:3] for name in _MONTHS.split()]
_MONTH_NUMBERS = {
    word: f"{number:02}"
    for number, name in enumerate(_MONTHS.split(), 1)
    for word in (name, name[:3], str(number), f"{number:02}")
} | {"sept": "09", "q1": "01", "q2": "04", "q3": "07", "q4": "10"}
_CLOCK = (
    r"^(?P<date>.+?)(?:[t ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d+))?)? *(?P<half>[ap]m)? *"
    r"(?:(?P<utc>z|utc|gmt)|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
_FIELDS = {
    "D": r"(?P<day>\d\d?)",
    "T": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    "M": r"(?P<month>\d\d?)",
    "N": r"(?P<month>[a-z]{3,9})",
    "Q": r"(?P<month>q[1-4])",
    "Y": r"(?P<year>\d{4})",
    "Z": r"(?P<year>\d\d)",
    "_": r"[-/.,\s]+",
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)?[-/.,\s]*"
# Day, Month, month Name, Quarter, Year; T is a day that may be "31st", and Z a two-digit year.
_CLEAR = (
    *("Y-M-D", "Y/M/D", r"Y\.M\.D", r"Y[-/](?P<month>\d\d)"),
    *(_WEEKDAY + form + r"\.?" for form in ("T_N_Y", "N_T_Y", "Y_N_T", "T_N_Z", "N_T_Z", "N_Y")),
)
_PERIODS = ("N[-/]Z", "M[-/]Y", "Y[-/ ]?Q", "Q[-/ ]Y")
_UNCLEAR = ("D-M-Y", "D/M/Y", r"D\.M\.Y", "D/M/Z", r"(?P<day>\d\d)\.(?P<month>\d\d)\.Z")
_POSSIBLE = r"(?i)^(?:\d{1,4}(?:[-/.,\s]|st|nd|rd|th|q)|[a-z]{3,9}[-/.,\s]|q[1-4]).{1,56}$"


def iso(strings: pa.Array) -> pa.Array | None:
    """ISO 8601 strings as timestamps, those with an offset in UTC; None if some are not ISO."""
    for kind in (TYPE, pa.timestamp("us", "UTC")):
        if (times := numbers.cast(strings, kind)) is not None:
            return times
    return None


def without_offsets(strings: pa.Array) -> pa.Array:
    """ISO 8601 strings with offsets as the times that the clock showed."""
    return pc.replace_substring_regex(strings, r"(Z|[-+]\d\d:?(\d\d)?)$", "").cast(TYPE)


@dataclass(frozen=True)
class DateParts:
    """A column of dates, parsed into its distinct days and each row's time of day.

    Attributes:
        rows: `(rows,)`, each row's index among the days.
        date: `year`, `month` and `day`, each `(days,)` of text or null.
        unclear: `(days,)`, where the order of the parts is ambiguous. `date` has the day first.
        period: `(days,)`, the months and quarters whose form could also be a category's.
        clock: `(rows,)`, microseconds since midnight. `nanoseconds` has the rest.
        offset: `(rows,)`, the offset from UTC, and `is_zoned` whether one was written.
    """

    rows: pa.Array
    date: dict[str, pa.Array]
    unclear: pa.Array
    period: pa.Array
    clock: pa.Array
    nanoseconds: pa.Array
    offset: pa.Array
    is_zoned: pa.Array

    def local(self, order: Order, first_year: int = FIRST_YEAR) -> pa.Array:
        """Each row's time on its own clock, if `order` comes first where that is unclear."""
        year, month, day = (self.date[name] for name in ("year", "month", "day"))
        if order == "month":
            month, day = pc.if_else(self.unclear, day, month), pc.if_else(self.unclear, month, day)
        elif order == "year":
            year, day = pc.if_else(self.unclear, day, year), pc.if_else(self.unclear, year, day)
        full = _integers(year, 0)
        short = pc.less(pc.binary_length(year), 4)
        century = first_year + (full.to_numpy() - first_year) % 100
        year = pc.utf8_lpad(pc.if_else(short, pa.array(century).cast(pa.string()), year), 4, "0")
        known = pc.index_in(month, pa.array(list(_MONTH_NUMBERS)))
        month = pa.array(list(_MONTH_NUMBERS.values())).take(known)
        text = pc.binary_join_element_wise(year, month, pc.utf8_lpad(day, 2, "0"), "-")
        days = pc.strptime(text, "%Y-%m-%d", "us", error_is_null=True)
        # Some versions of Arrow read 31 February as a day in March.
        days = pc.if_else(pc.equal(pc.day(days), _integers(day, 0)), days, None)
        return pc.add(days.take(self.rows), self.clock.cast(pa.duration("us")))

    def short_years(self, field: str = "year") -> set[int]:
        """The values of a field, in the dates whose year has two digits."""
        short = pc.equal(pc.binary_length(self.date["year"]), 2)
        return set(map(int, self.date[field].filter(short).unique().to_pylist()))


def parse(strings: pa.Array, date_format: str | None) -> DateParts:
    """Take strings apart. With a format, the only other forms allowed are the clear ones."""
    if date_format is None:
        strings = pc.if_else(pc.match_substring_regex(strings, _POSSIBLE), strings, None)
    coded = strings.dictionary_encode()
    words = coded.dictionary
    if date_format:
        words = pa.array([_respelt(word, date_format) for word in words.to_pylist()], pa.string())
    parts = _extract(pc.ascii_lower(words), _CLOCK)
    days = parts["date"].dictionary_encode()
    words = days.dictionary
    date = dict.fromkeys(("year", "month", "day"), pa.nulls(len(words), pa.string()))
    matched_by = []
    for forms in (_CLEAR, _PERIODS, () if date_format else _UNCLEAR):
        before = pc.is_valid(date["year"])
        for form in forms:
            if not date["year"].null_count:
                break
            pattern = re.sub(r"\?P<|[DTMNQYZ_]", lambda m: _FIELDS.get(m[0], m[0]), form)
            fields = _extract(pc.if_else(pc.is_null(date["year"]), words, None), pattern)
            fields.setdefault("day", pc.if_else(pc.is_valid(fields["year"]), "1", None))
            date = {name: pc.coalesce(date[name], fields[name]) for name in date}
        matched_by.append(pc.and_not(pc.is_valid(date["year"]), before))
    rows, *clock = (array.take(coded.indices) for array in (days.indices, *_clock(parts)))
    return DateParts(rows, date, matched_by[2], matched_by[1], *clock)


def first_year(years: Iterable[int], usual: int = FIRST_YEAR) -> int:
    """The start of the century of two-digit years: `usual`, unless they run across its end."""
    around, widest, after = _breaks(years, usual)
    if around > 10 or around >= widest:
        return usual
    return after - 100 - min(10, widest // 2)


def century_is_clear(years: Iterable[int], first: int) -> bool:
    """Whether two-digit years lie together in the century from `first`, not at both its ends."""
    around, widest, _ = _breaks(years, first)
    return around >= min(widest, 30)


def _breaks(years: Iterable[int], first: int) -> tuple[int, int, int]:
    """The step from the last year round to the first, the widest other one, and where that ends."""
    ordered = sorted(first + (year - first) % 100 for year in years)
    if len(ordered) < 2:
        return 100, 0, first
    steps = np.diff(ordered)
    return ordered[0] + 100 - ordered[-1], int(steps.max()), ordered[steps.argmax() + 1]


def _respelt(text: str, date_format: str) -> str:
    """A date of the given format in a clear form; other text as it is."""
    try:
        # Python 3.15 no longer assumes the year 1900 by itself.
        yearless = not re.search("%[YyGcx]", date_format)
        moment = datetime.strptime(text + " 1900" * yearless, date_format + " %Y" * yearless)
    except (ValueError, re.error):
        return text
    year = f"{moment:%y}" if "%y" in date_format else f"{moment.year:04}"
    return f"{moment.day} {_NAMES[moment.month - 1]} {year} {moment:%H:%M:%S.%f%z}"


def _extract(strings: pa.Array, pattern: str) -> dict[str, pa.Array]:
    groups = pc.extract_regex(strings, f"^(?:{pattern})$")
    return dict(zip(groups.type.names, groups.flatten(), strict=True))


def _integers(digits: pa.Array, default: int) -> pa.Array:
    return pc.if_else(pc.equal(digits, ""), None, digits).cast(pa.int64()).fill_null(default)


def _clock(parts: dict[str, pa.Array]) -> tuple[pa.Array, ...]:
    """The fields of `DateParts` from `clock` on."""
    hour, minute, second, hours, minutes = (
        _integers(parts[name], 0).to_numpy()
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    digits = pc.utf8_rpad(pc.utf8_slice_codeunits(parts["fraction"], 0, 9), 9, "0")
    micro, nano = np.divmod(_integers(digits, 0).to_numpy(), 1000)
    half, sign = (parts[name].to_numpy(zero_copy_only=False) for name in ("half", "sign"))
    twelve = (half == "am") | (half == "pm")
    wrong = (minute > 59) | (second > 59) | (twelve & ((hour < 1) | (hour > 12)))
    hour = np.where(twelve, hour % 12 + 12 * (half == "pm"), hour)
    clock = ((hour * 60 + minute) * 60 + second) * 10**6 + micro
    wrong |= clock > 86_400 * 10**6  # 24:00 is the midnight that ends a day.
    offset = np.where(sign == "-", -1, 1) * (hours * 60 + minutes) * 60 * 10**6
    is_zoned = pc.not_equal(pc.binary_join_element_wise(parts["sign"], parts["utc"], ""), "")
    offsets = pa.array(offset, pa.duration("us"))
    return pa.array(clock, mask=wrong), pa.array(nano), offsets, is_zoned
