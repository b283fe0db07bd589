"""A column of dates, and the calendar features that a model sees of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np

from axonal.codecs.column import ColumnCodec, Saved, changed_fields

CALENDAR = "calendar"
"""The name of the input that holds the calendar features."""
CALENDAR_PARTS = ("hour", "weekday", "day", "month", "year_day")


@dataclass(frozen=True)
class DateCodec(ColumnCodec):
    """How the training's dates were written, which settles what new ones leave open.

    Attributes:
        date_format: The `strptime` format that the user gave.
        date_order: Whether the day or the month came first.
        first_year: The start of the century in which years of two digits lie.
        zone: The time zone on whose clock they are read.
    """

    date_format: str | None = None
    date_order: Literal["day", "month", "year"] | None = None
    first_year: int | None = None
    zone: str | None = None

    def save(self) -> Saved:
        return {"columns": {"type": "date", **changed_fields(self)}}

    @classmethod
    def load(cls, saved: Saved) -> Self:
        """The inverse of `save`."""
        return cls(**{key: value for key, value in saved["columns"].items() if key != "type"})


def calendar_features(seconds: Any, parts: Sequence[str], xp: ModuleType = np) -> Any:
    """The sine and cosine of each part's phase, `(..., 2 * parts)`, from seconds since 1970.

    It takes whole numbers alone, so that NumPy and an export compute the same.
    """
    days = seconds // 86_400
    # In years that begin in March, the leap day comes last, and months have a regular rhythm.
    of_era = (days + 719_468) % 146_097
    year = (of_era - of_era // 1460 + of_era // 36_524 - of_era // 146_096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    phases = {
        "hour": (seconds % 86_400, 86_400),
        "weekday": ((days + 3) % 7, 7),
        "day": (of_year - (153 * month + 2) // 5, 31),
        "month": ((month + 2) % 12, 12),
        "year_day": (of_year + 59, 365.25),
    }
    angles = [phases[p][0].astype("float32") * (2 * math.pi / phases[p][1]) for p in parts]
    return xp.stack([wave(angle) for angle in angles for wave in (xp.sin, xp.cos)], -1)
