"""Calendar features: where in its day, week, month or year a time lies."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from axonal.core.errors import ConfigError, unknown
from axonal.data.series.frequency import Frequency

PARTS = ("hour", "weekday", "day", "month", "year_day")


def checked(calendar: object, step: Frequency | None) -> list[str]:
    """The parts that were asked for. True stands for those that suit the step."""
    if calendar is True:
        if step and step.unit == "ns":
            return ["hour", "weekday"]
        coarse = step and (step.unit == "month" or step.count % 7 == 0)
        return ["month"] if coarse else ["weekday", "month"]
    parts = [calendar] if isinstance(calendar, str) else calendar
    if not isinstance(parts, list | tuple):
        raise ConfigError(f"calendar must be True or a list such as ['weekday'], got {calendar!r}.")
    for part in parts:
        if part not in PARTS:
            raise ConfigError(unknown("calendar feature", part, PARTS))
    return list(parts)


def features(seconds: Any, parts: Sequence[str], xp: ModuleType = np) -> Any:
    """The sine and cosine of each part's phase, `(..., 2 * parts)`, from seconds since 1970."""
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
