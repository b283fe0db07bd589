"""Windows over a table's rows: which rows each input reads, and how time passes between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from axonal.codecs.column import Harm, Mismatch, changed_fields
from axonal.codecs.date import CALENDAR

OBSERVED = "observed"
"""The input of padded windows that says which of their rows have the target's value."""
NEVER_NEGATIVE = "never_negative"
"""Their input that says whether the target has had no negative value up to the window's end."""


@dataclass(frozen=True)
class WindowCodec:
    """The options of `data.windows`, and what the training's times showed.

    Attributes:
        static: The inputs that come once per window.
        future: The inputs that are read at the target's times.
        frequency: The step between rows, if the user stated it.
        step: Otherwise their usual step, if they had one.
        hours: The hours of the week that had rows, if the series rests in others.
        is_strict: Whether nearly all rows were one such step apart, so that any more is a gap.
        carried: The columns in which a missing number takes its group's last value.
        zone: The time zone of the calendar, and `offsets` its minutes ahead of UTC.
        padded: Whether a window may start before its series does, as a `Forecaster`'s may.
    """

    time: str | Literal[False] | None
    group: str | None
    length: int
    horizon: int | Sequence[int] | None
    per_step: bool
    static: Sequence[str] = ()
    future: Sequence[str] = ()
    calendar: Sequence[str] = ()
    frequency: str | float | None = None
    step: str | float | None = None
    hours: Sequence[int] = ()
    zone: str | None = None
    offsets: Sequence[int] = ()
    gaps: str | None = None
    duplicates: str = "raise"
    is_strict: bool = False
    carried: Sequence[str] = ()
    padded: bool = False

    @property
    def derived_inputs(self) -> tuple[str, ...]:
        """The inputs that are read from no column."""
        return (CALENDAR,) * bool(self.calendar) + (OBSERVED, NEVER_NEGATIVE) * self.padded

    @property
    def future_inputs(self) -> tuple[str, ...]:
        """The inputs that are read at the target's times, the calendar among them."""
        return (*self.future, CALENDAR) if self.calendar else tuple(self.future)

    def constant_inputs(self, features: dict[str | None, list[str]]) -> tuple[str, ...]:
        """The inputs that come once per window: the static ones, and any that is just the group."""
        groups = [name for name, columns in features.items() if name and columns == [self.group]]
        names = [*groups, *self.static, *[NEVER_NEGATIVE] * self.padded]
        return tuple(name for name in dict.fromkeys(names) if name not in self.future)

    def time_axis(self, name: str, features: dict[str | None, list[str]]) -> tuple[int, ...]:
        """The shape that an input has between its batch and its columns."""
        if name in self.future_inputs:
            return tuple(np.shape(self.horizon or 0))
        return () if name in self.constant_inputs(features) else (self.length,)

    def mismatches(self, trained: "WindowCodec", *, targets: bool) -> Iterator[Mismatch]:
        """How these windows differ from the training's. `targets` says whether theirs are used."""
        if targets and self.horizon != trained.horizon:
            text = f"its windows have the horizon {self.horizon}, but had {trained.horizon}"
            yield Mismatch(Harm.NEW_MEANING, text)
        # A recurrent model may well read longer windows than it was trained on.
        if self.length != trained.length:
            text = f"its windows have the length {self.length}, but had {trained.length}"
            yield Mismatch(Harm.UNKNOWN, text)
        for option in ("static", "future", "calendar"):
            new, old = list(getattr(self, option)), list(getattr(trained, option))
            if new != old:
                yield Mismatch(Harm.NEW_MEANING, f"its windows have {option}={new}, but had {old}")
        steps = self.frequency or self.step, trained.frequency or trained.step
        # A few rows cannot show whether a series rests on some days of the week.
        if all(steps) and steps[0] != steps[1] and not all(map(_is_daily, steps)):
            text = f"its rows have the step {steps[0]!r}, but had {steps[1]!r}"
            yield Mismatch(Harm.NEW_MEANING, text)
        if trained.time and self.time is None:
            text = f"its rows are not ordered by time, but were by {trained.time!r}"
            yield Mismatch(Harm.UNKNOWN, text)

    def save(self) -> dict[str, Any]:
        """The value of `windows` in an encoding's JSON."""
        return changed_fields(self)


def _is_daily(step: str | float | None) -> bool:
    return isinstance(step, str) and (step in ("day", "business day") or step[0].isupper())
