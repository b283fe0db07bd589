"""The backtest: a forecaster's errors on the latest stretch, beside those of naive forecasts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from axonal.core.report import Report, Table
from axonal.nn.host_arrays import HostArray
from axonal.ready.forecasting import seasons
from axonal.ready.forecasting.stretches import Sample

_MOST_LINES = 12
_LEAST_GAIN = 0.03
_FEWEST_PERIODS, _MOST_PERIODS = 3, 10
_FAR_OFF_COVERAGE = 0.15


class Scores(NamedTuple):
    """The scores at some steps ahead. Each is NaN if nothing could be scored.

    Attributes:
        mase: The forecaster's mean absolute scaled error.
        naive: That of repeating the last value.
        seasonal_naive: That of repeating the last season.
        coverage: The share of values between the outermost quantiles.
        forecasts: How many were compared with a value.
    """

    mase: float
    naive: float
    seasonal_naive: float
    coverage: float
    forecasts: int


@dataclass(frozen=True, repr=False)
class Backtest(Report):
    """How a forecaster did on the latest stretch, from a training that ended before it.

    The intervals were calibrated on the stretch before that, so their coverage is a fair test too.
    MASE divides an error by its series' mean absolute change over one season.

    Attributes:
        overall: The scores over all steps, as `mase`, `naive`, `seasonal_naive` and `coverage`.
        by_step: The same for each step ahead.
        is_better: Whether the MASE is at least 3% below that of both naive forecasts, and steadily
            so through the stretch, by a t-test.
    """

    overall: Scores
    by_step: Sequence[Scores]
    is_better: bool
    _bands: Sequence[tuple[str, Scores]]
    _season: int
    _interval: float

    def table(self) -> Table:
        shown = [True, True, self._season > 1, self._interval > 0, True]
        titles = ["MASE", "Naive", "Seasonal naive", f"Within {self._interval:.0%}", "Forecasts"]

        def row(label: str, scores: Scores) -> list[str]:
            forms = zip(scores, (".3f", ".3f", ".3f", ".0%", ","), shown, strict=True)
            return [label, *("-" if math.isnan(v) else f"{v:{f}}" for v, f, show in forms if show)]

        header = ["Steps ahead", *(t for t, show in zip(titles, shown, strict=True) if show)]
        rows = [row(*band) for band in (*self._bands, ("All", self.overall))]
        season = f"a season of {self._season}" if self._season > 1 else "no season"
        notes = [self._verdict]
        if self._interval and self.overall.coverage < self._interval - _FAR_OFF_COVERAGE:
            notes.append("Its intervals were too narrow. The final ones allow for these errors.")
        return Table(f"Backtest on the latest stretch, with {season}", header, rows, notes)

    @property
    def _verdict(self) -> str:
        mase, naive, seasonal, *_ = self.overall
        if math.isnan(mase):
            return "The series never change, so there is no error to compare."
        rival = "the last season" if seasonal < naive else "the last value"
        gain = _gain(self.overall)
        if self.is_better:
            return f"The model's error is {gain:.0%} below that of repeating {rival}."
        verdict = f"The model is no better than repeating {rival}."
        if gain >= _LEAST_GAIN:
            return f"{verdict[:-1]}, beyond chance: its gain of {gain:.0%} is not steady."
        return verdict + f" Its error is {-gain:.0%} higher." * (gain <= -_LEAST_GAIN)


def scored(sample: Sample, forecasts: HostArray, levels: Sequence[float], season: int) -> Backtest:
    """The backtest of calibrated forecasts `(windows, horizon, levels)` for a sample."""
    series, horizon = sample.timeline.series, sample.timeline.horizon
    rows = sample.target_rows
    actual, counts, origins = series.values[rows], sample.counts[rows], rows[:, :1] - 1
    last_season = origins - np.minimum(
        season - 1 - np.arange(horizon) % season, sample.timeline.length - 1
    )
    medians = forecasts[..., levels.index(0.5)], series.values[origins], series.values[last_season]
    scales = seasons.naive_errors(series, season)
    scales = np.where(scales > 0, scales, seasons.naive_errors(series, 1))[series.groups[origins]]
    errors = [np.abs(median - actual) / np.where(scales > 0, scales, 1) for median in medians]
    is_held = (forecasts.min(-1) <= actual) & (actual <= forecasts.max(-1))

    def scores(chosen: HostArray) -> Scores:
        chosen = counts & chosen
        mase, naive, seasonal = (_mean(error[chosen & (scales > 0)]) for error in errors)
        return Scores(mase, naive, seasonal, _mean(is_held[chosen]), int(chosen.sum()))

    steps = np.arange(1, horizon + 1)
    bands = np.array_split(steps, min(horizon, _MOST_LINES))
    labels = [f"{band[0]}" if len(band) == 1 else f"{band[0]}-{band[-1]}" for band in bands]
    overall, periods = scores(np.array(True)), _periods(rows, counts, series.groups)
    by_period = [scores(periods == period) for period in np.unique(periods[counts])]
    is_seasonal = overall.seasonal_naive < overall.naive
    gains = [(part.seasonal_naive if is_seasonal else part.naive) - part.mase for part in by_period]
    return Backtest(
        overall,
        [scores(steps == step) for step in steps],
        _gain(overall) >= _LEAST_GAIN and _is_beyond_chance(np.array(gains)),
        [(label, scores(np.isin(steps, band))) for label, band in zip(labels, bands, strict=True)],
        season,
        max(levels) - min(levels),
    )


def _periods(rows: HostArray, counts: HostArray, groups: HostArray) -> HostArray:
    """In which period of its series' stretch each row lies. A period is about a horizon long."""
    first, last = np.full(groups.max() + 1, len(groups)), np.zeros(groups.max() + 1, int)
    np.minimum.at(first, groups[rows[counts]], rows[counts])
    np.maximum.at(last, groups[rows[counts]], rows[counts])
    start, end = first[groups[rows]], last[groups[rows]]
    count = np.clip((last - first + 1).max() // rows.shape[1], _FEWEST_PERIODS, _MOST_PERIODS)
    return np.asarray(count * (rows - start) // (end - start + 1))


def _is_beyond_chance(gains: HostArray) -> bool:
    """Whether the periods' gains are above 0, by a one-sided t-test at about 5%."""
    gains = gains[np.isfinite(gains)]
    if len(gains) < 2:
        return False
    critical = 1.645 + 2.5 / (len(gains) - 1)
    return bool(gains.mean() > critical * gains.std(ddof=1) / math.sqrt(len(gains)))


def _gain(scores: Scores) -> float:
    """The share of the better naive forecast's error that the model saves."""
    rival = min(scores.naive, scores.seasonal_naive)
    return 1 - scores.mase / rival if rival > 0 else 0.0


def _mean(values: HostArray) -> float:
    return float(values.mean()) if values.size else math.nan
