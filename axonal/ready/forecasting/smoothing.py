"""Exponential smoothing as a matrix, from which the network starts.

Holt and Winters' additive forecast is linear in the window. So with few rows, where the network
learns little, a forecaster still does as well as that classical method.
"""

import itertools
from typing import NamedTuple

import numpy as np

from axonal.nn.host_arrays import HostArray

_LEVEL_RATES = (0.0, 0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
_TREND_RATES = (None, 0.0, 0.1)
_SEASON_RATES = (None, 0.0, 0.3, 1.0)
_DAMPING = 0.98
_LEAST_GAIN = 0.01  # By which a trend or a season must lower the error.


class Rates(NamedTuple):
    """How fast each part follows the values. At 0 it is their mean, and None leaves it out."""

    level: float
    trend: float | None
    season: float | None


def matrix(rates: Rates, length: int, season: int, horizon: int) -> HostArray:
    """`(length, horizon)`: a window times this is its forecast.

    Each part is held as its weights on the window's values.
    """
    values = np.eye(length)
    first = min(season, length) if rates.season is not None else 1
    level, trend = values[:first].mean(0), np.zeros(length)
    offsets = np.zeros((season, length))
    if rates.season is not None:
        offsets[:first] = values[:first] - level
    for t in range(first, length):
        error = values[t] - (level + trend + offsets[t % season])
        rise = trend + max(rates.level, 1 / (t + 1)) * error
        level = level + rise
        if rates.trend is not None:
            trend = trend + max(rates.trend, 1 / (t + 1)) * (rise - trend)
        if rates.season is not None:
            surprise = values[t] - level - offsets[t % season]
            offsets[t % season] += max(rates.season, 1 / (t // season + 1)) * surprise
    steps = np.arange(horizon)
    reach = np.cumsum(_DAMPING ** (steps + 1))
    return np.asarray((level + reach[:, None] * trend + offsets[(length + steps) % season]).T)


def best(windows: HostArray, targets: HostArray, weights: HostArray, season: int) -> HostArray:
    """The matrix with the least weighted absolute error on these windows and their targets.

    The fewer the windows, the more a trend or a season must gain, as by Akaike's criterion.
    """
    price = 1 + max(_LEAST_GAIN, 2 / max(1, int(weights.any(1).sum())))
    length, horizon = windows.shape[1], targets.shape[1]

    def error(rates: Rates) -> float:
        errors = np.abs(windows @ matrix(rates, length, season, horizon) - targets)
        parts = (rates.trend is not None) + (rates.season is not None)
        return float((errors * weights).sum() * price**parts)

    season_rates = _SEASON_RATES if season > 1 else (None,)
    choices = itertools.starmap(Rates, itertools.product(_LEVEL_RATES, _TREND_RATES, season_rates))
    return matrix(min(choices, key=error), length, season, horizon)
