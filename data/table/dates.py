"""The usual spellings of dates and times."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from axonal.data.table import numbers

TYPE = pa.timestamp("us")
DAY_FIRST, MONTH_FIRST = 0, 1
_CLOCK = re.compile(r"(.+?)(?:[T ]+(\d\d?:\d\d.*))?")
_NOISE = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b")
_NAMED = [
    form.replace("M", month)
    for form in ("%d M %Y", "M %d %Y", "%Y M %d", "%d M %y", "M %d %y", "M %Y")
    for month in ("%b", "%B")
]


def iso(strings: Any) -> Any:
    """ISO 8601 strings as timestamps, those with an offset in UTC; None if some are not ISO."""
    for kind in (TYPE, pa.timestamp("us", "UTC")):
        if (times := numbers.cast(strings, kind)) is not None:
            return times.cast(TYPE)
    return None


def readings(strings: Any, date_format: str | None) -> tuple[Any, Any]:
    """Strings as timestamps if the day comes first, and if the month does; null where invalid."""
    if date_format is None:
        possible = pc.match_substring_regex(strings, r"^.{0,24}\d\d.{0,32}$")
        strings = pc.if_else(possible, strings, None)
    coded = strings.dictionary_encode()
    pairs = [_read(text, date_format) for text in coded.dictionary.to_pylist()]
    day, month = (pa.array([p[i] for p in pairs], TYPE).take(coded.indices) for i in range(2))
    return day, month


def _read(text: str, date_format: str | None) -> list[datetime | None]:
    if date_format and (moment := _attempt(text, [date_format])):
        return [_universal(moment)] * 2
    match = _CLOCK.fullmatch(text)
    if match is None or (clock := _clock(match[2] or "00:00")) is None:
        return [None, None]
    day, month = _days(match[1])
    if date_format and day is not month:  # The format has settled the order, and this is not it.
        return [None, None]
    return [each and _universal(datetime.combine(each, clock)) for each in (day, month)]


def _universal(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


def _attempt(text: str, forms: list[str]) -> datetime | None:
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


@lru_cache(1 << 14)
def _days(text: str) -> tuple[datetime | None, datetime | None]:
    words = " ".join(re.split(r"[-/.,\s]+", _NOISE.sub("", text))).strip()
    if re.fullmatch(r"\d\d?([-/.])\d\d?\1\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d", text):
        day, month = (_attempt(words, [f"{o} %Y", f"{o} %y"]) for o in ("%d %m", "%m %d"))
        return day, month
    if re.fullmatch(r"\d{4}([-/.])\d\d?\1\d\d?|\d{4}[-/]\d\d", text):
        day = _attempt(words, ["%Y %m", "%Y %m %d"])
    else:
        day = _attempt(words, _NAMED) if re.search(r"[A-Za-z]{3}", words) else None
    return day, day


@lru_cache(1 << 14)
def _clock(text: str) -> time | None:
    text = re.sub(r"(UTC|GMT)$", "Z", text.replace(" ", "").upper())
    with suppress(ValueError):
        return time.fromisoformat("0" + text if text[1] == ":" else text)
    moment = _attempt(text, ["%I:%M%p", "%I:%M:%S%p"])
    return moment.time() if moment else None
