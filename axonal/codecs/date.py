"""A column of dates, and the calendar features that a model sees of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np

from axonal.codecs.column import Array, ColumnCodec, OnnxInput, RawArray, Saved, changed_fields

CALENDAR = "calendar"
"""The name of the input that holds the calendar features."""
CALENDAR_PARTS = ("hour", "weekday", "day", "month", "year_day")
_DAY = 86_400
_NO_PART = -1.0


@dataclass(frozen=True)
class DateCodec(ColumnCodec):
    """How the training's dates were written, which settles what new ones leave open.

    As a table's feature, a date gives four numbers on its own clock: the days since 1970, the day
    of a common year from 0, the weekday from Monday as 0, and the hour. A missing one gives `fill`,
    and -1 for the other three.

    Attributes:
        date_format: The `strptime` format that the user gave.
        date_order: Whether the day or the month came first.
        first_year: The start of the century in which years of two digits lie.
        zone: The time zone on whose clock they are read.
        fill: For a feature, the training's mean in days since 1970.
        filled: Whether any row needed it.
    """

    date_format: str | None = None
    date_order: Literal["day", "month", "year"] | None = None
    first_year: int | None = None
    zone: str | None = None
    fill: float | None = None
    filled: bool = False

    @property
    def fills_gaps(self) -> bool:
        return self.fill is not None

    @property
    def encoded_width(self) -> int:
        return 4

    @property
    def gap_values(self) -> Sequence[float]:
        return self._for_gaps if self.filled else super().gap_values

    @property
    def _for_gaps(self) -> list[float]:
        return [self.fill or 0.0, *[_NO_PART] * 3]

    @classmethod
    def fit(
        cls, codecs: Mapping[str, Self], raw: RawArray, fills: Mapping[str, float] | None
    ) -> Mapping[str, Self]:
        sums, counts = np.zeros((2, len(raw.names)))
        for seconds in raw.blocks:
            sums += np.nansum(seconds, 0)
            counts += np.isfinite(seconds).sum(0)
        means = sums / np.maximum(counts, 1) / _DAY
        return {
            n: replace(codecs[n], fill=m) for n, m in zip(raw.names, means.tolist(), strict=True)
        }

    @classmethod
    def encoder(cls, codecs: Mapping[str, Self], raw: RawArray) -> Callable[[Array], Array]:
        return lambda block: np.concatenate(
            [
                codecs[n]._encoded(seconds, np)
                for n, seconds in zip(raw.names, block.T, strict=True)
            ],
            1,
        )

    def export(self, onnx: OnnxInput, missing_values: Sequence[str]) -> Any:
        import jax.numpy as jnp

        return onnx.numbers(lambda seconds: (self._encoded(seconds, jnp), jnp.isinf(seconds)))

    def _encoded(self, seconds: Any, xp: ModuleType) -> Any:
        """`(rows, 4)`, from seconds since 1970 in float64."""
        is_known = xp.isfinite(seconds)
        seconds = xp.where(is_known, seconds, 0)
        phases = _phases(xp.floor(seconds).astype("int64"))
        year_day, weekday, of_day = (phases[part][0] for part in ("year_day", "weekday", "hour"))
        parts = xp.stack([seconds / _DAY, year_day % 365, weekday, of_day / 3600], -1)
        return xp.where(is_known[:, None], parts, xp.asarray([self._for_gaps]))

    def adopting(self, trained: ColumnCodec) -> ColumnCodec:
        if isinstance(trained, DateCodec) and trained.fills_gaps and self.fills_gaps:
            return replace(self, fill=trained.fill)
        return self

    def merged(self, others: Sequence[Self]) -> Self:
        fills = [codec.fill for codec in (self, *others) if codec.fill is not None]
        return replace(self, fill=float(np.mean(fills))) if fills else self

    def save(self) -> Saved:
        reading = {"type": "date", **changed_fields(self, without=["fill"])}
        return {"columns": reading} | ({"fills": self.fill} if self.fills_gaps else {})

    @classmethod
    def load(cls, saved: Saved) -> Self:
        """The inverse of `save`."""
        reading = {key: value for key, value in saved["columns"].items() if key != "type"}
        return cls(**reading, fill=saved.get("fills"))


def calendar_features(seconds: Any, parts: Sequence[str], xp: ModuleType = np) -> Any:
    """The sine and cosine of each part's phase, `(..., 2 * parts)`, from seconds since 1970."""
    phases = _phases(seconds)
    angles = [phases[p][0].astype("float32") * (2 * math.pi / phases[p][1]) for p in parts]
    return xp.stack([wave(angle) for angle in angles for wave in (xp.sin, xp.cos)], -1)


def _phases(seconds: Any) -> dict[str, tuple[Any, float]]:
    """Each part's place in its cycle, and the cycle's length.

    It takes whole numbers alone, so that NumPy and an export compute the same.
    """
    days = seconds // _DAY
    # In years that begin in March, the leap day comes last, and months have a regular rhythm.
    of_era = (days + 719_468) % 146_097
    year = (of_era - of_era // 1460 + of_era // 36_524 - of_era // 146_096) // 365
    of_year = of_era - (365 * year + year // 4 - year // 100)
    month = (5 * of_year + 2) // 153
    return {
        "hour": (seconds % _DAY, _DAY),
        "weekday": ((days + 3) % 7, 7),
        "day": (of_year - (153 * month + 2) // 5, 31),
        "month": ((month + 2) % 12, 12),
        "year_day": (of_year + 59, 365.25),
    }
