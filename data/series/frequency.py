"""The step between the rows of a series: stated or found, counted and continued."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any, Literal

import numpy as np

from axonal.core.errors import ConfigError
from axonal.data.batch import Array

Unit = Literal["number", "ns", "day", "weekdays", "month"]

_WEEK = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WORKING = " ".join(_WEEK[:5])
_STEP = re.compile(r"([1-9]\d*)? *(\D+?)(-[A-Z]{3})?")  # The rows show pandas' anchor, as in W-SUN.
_SECOND = 10**9
_DAY = 86_400 * _SECOND
_ONE_DAY = np.timedelta64(1, "D")
# Each unit's own name, its size, and its other spellings, among them those of pandas.
_UNITS: dict[str, tuple[Unit, int, str]] = {
    "year": ("month", 12, "yearly Y YS YE"),
    "quarter": ("month", 3, "quarterly Q QS QE"),
    "month": ("month", 1, "monthly M MS ME"),
    "week": ("day", 7, "weekly W"),
    "day": ("day", 1, "daily D d"),
    "business day": ("weekdays", 1, "business B"),
    "hour": ("ns", 3600 * _SECOND, "hourly h H"),
    "minute": ("ns", 60 * _SECOND, "min"),
    "second": ("ns", _SECOND, "s"),
    "millisecond": ("ns", 10**6, "ms"),
    "nanosecond": ("ns", 1, "ns"),
}


@dataclass(frozen=True)
class Frequency:
    """So many of a unit. Days and months are on the series' own clock; shorter steps are elapsed.

    Attributes:
        days: For the unit "weekdays", the days of the week that have rows.
    """

    count: float
    unit: Unit
    days: str = _WORKING

    @classmethod
    def of(cls, value: object) -> "Frequency":
        """From a number, a duration, or text such as "15 minutes", "B" or "Sun Mon Tue"."""
        if isinstance(value, timedelta | np.timedelta64):
            if (size := int(np.timedelta64(value).astype("m8[ns]").astype(np.int64))) > 0:
                return cls(size, "ns") if size % _DAY else cls(size // _DAY, "day")
        elif isinstance(value, Real) and not isinstance(value, bool):
            if 0 < float(value) < math.inf:
                return cls(int(float(value)) if value % 1 == 0 else float(value), "number")
        elif isinstance(value, str) and value.split() and set(value.split()) <= set(_WEEK):
            return cls(1, "weekdays", " ".join(day for day in _WEEK if day in value))
        elif isinstance(value, str) and (parts := _STEP.fullmatch(value)):
            for name, (unit, size, others) in _UNITS.items():
                if parts[2] in (name, f"{name}s", *others.split()):
                    return cls(int(parts[1] or 1) * size, unit)
        raise ConfigError(
            f"frequency={value!r:.60} is not a step in time.\nWrite it as 'day', 'business day', "
            "'15 minutes' or 'month', or as a number if the times are numbers."
        )

    def to_json(self) -> str | float:
        """The value from which `of` gives this frequency."""
        if self.unit == "number":
            return self.count
        if self.days != _WORKING:
            return self.days
        units = ((name, size) for name, (unit, size, _) in _UNITS.items() if unit == self.unit)
        name, size = next(pair for pair in units if self.count % pair[1] == 0)
        return name if self.count == size else f"{self.count // size} {name}s"

    def fits(self, times: Array) -> bool:
        """Whether it is a step for times of this type."""
        return times.dtype.kind in ("iuf" if self.unit == "number" else "M")

    def steps(self, times: Array, clocks: Array) -> Array:
        """The steps from each time to the next: NaN if one is on a day that has no rows.

        Args:
            times: `(rows,)`, in UTC if they have a zone.
            clocks: `(rows,)`, the same moments in local time.
        """
        if self.unit == "number":
            return np.round(np.diff(times).astype(np.float64) / self.count, 3)
        if self.unit == "ns":
            return np.asarray(np.diff(times) / np.timedelta64(int(self.count), "ns"))
        dates = clocks.astype("M8[M]" if self.unit == "month" else "M8[D]")
        if self.unit != "weekdays":
            return np.asarray(np.diff(dates).astype(np.int64) / self.count)
        counted = np.is_busday(dates, self.days)
        between = np.busday_count(dates[:-1], dates[1:], self.days)
        return np.where(counted[:-1] & counted[1:], between / self.count, np.nan)

    def after(self, clocks: Array, steps: Array) -> Array:
        """What a clock shows so many steps later. Months have several rules: see `date_rules`."""
        ahead = steps * self.count
        if self.unit == "number":
            return np.asarray(clocks + ahead)
        if self.unit == "ns":
            return np.asarray(clocks + ahead.astype("m8[ns]").astype(np.diff(clocks[:0]).dtype))
        dates = clocks.astype("M8[D]")
        if self.unit == "day":
            return np.asarray(clocks + ahead * _ONE_DAY)
        later = np.busday_offset(dates, ahead, "backward", self.days)
        return np.asarray(clocks + (later - dates) * (steps != 0))


def open_hours(step: Frequency | None, clocks: Array) -> list[int]:
    """The hours of the week that have rows, for a series by the hour or less that rests in some."""
    if not (step and step.unit == "ns" and step.count <= 3600 * _SECOND):
        return []
    hours, days = hour_of_week(clocks), len(np.unique(clocks.astype("M8[D]")))
    if days < 10:  # Too few to tell the days of the week apart.
        hours = np.add.outer(np.unique(hours % 24), 24 * np.arange(7))
    seen: list[int] = np.unique(hours).tolist()
    return seen if days > 2 and len(seen) < 7 * 24 else []


def hour_of_week(clocks: Array) -> Array:
    """The hours since Monday's midnight."""
    return np.asarray((clocks.astype("M8[h]").astype(np.int64) + 3 * 24) % (7 * 24))


def usual(times: Array, clocks: Array, within: Array) -> Frequency | None:
    """The step that at least half of the rows take; `within` marks the pairs of one series."""
    if not within.any() or times.dtype.kind not in "iufM":
        return None
    if times.dtype.kind != "M":
        steps = np.diff(times)[within]
        choices = [Frequency(float(f"{np.median(steps):.6g}"), "number")]
        choices = [Frequency(_mode(steps), "number")] if times.dtype.kind != "f" else choices
    elif (elapsed := _mode(np.diff(times)[within].astype("m8[ns]"))) < _DAY * 0.9:
        choices = [Frequency(elapsed, "ns")]
    else:
        dates = clocks.astype("M8[D]")
        months, days = (_mode(np.diff(d)[within]) for d in (dates.astype("M8[M]"), dates))
        choices = [Frequency(months, "month")] * (days >= 28) + [Frequency(days, "day")]
        open_days = sorted(set((np.unique(dates).astype(np.int64) + 3) % 7))
        if len(np.unique(dates)) > 2 * len(open_days) > 2:
            choices.append(Frequency(1, "weekdays", " ".join(_WEEK[day] for day in open_days)))
    shares = {f: share(f, times, clocks, within) for f in choices if f.count > 0}
    return max((f for f in shares if shares[f] >= 0.5), key=shares.__getitem__, default=None)


def share(frequency: Frequency, times: Array, clocks: Array, within: Array) -> float:
    """The share of a series' rows that lie one step after the row before."""
    return float(np.mean(frequency.steps(times, clocks)[within] == 1))


def _mode(steps: Any) -> int:
    sizes, counts = np.unique(steps.astype(np.int64), return_counts=True)
    return int(sizes[counts.argmax()])
