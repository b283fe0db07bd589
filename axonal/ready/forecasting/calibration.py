"""Factors that make quantiles as wide as the errors of a backtest ask for, at each step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from axonal.nn.host_arrays import HostArray

_ENOUGH_ERRORS = 2000  # A step with fewer borrows from its neighbours.
_TIE = 0.05  # Of a quantile's distance from the median: a smaller error lies on both sides.
_LEAST_FACTOR, _MOST_FACTOR = 0.5, 20.0


class Trial(NamedTuple):
    """Forecasts of values that their model did not train on.

    Attributes:
        forecasts: `(windows, horizon, levels)`.
        actual: `(windows, horizon)`, NaN where there is none to compare with.
    """

    forecasts: HostArray
    actual: HostArray


def factors(trials: Sequence[Trial], levels: Sequence[float]) -> HostArray:
    """`(horizon, levels)`: a factor on each quantile's distance from the median.

    The last trial is the most like the present, so the earlier ones only help out a small one.
    """
    if np.isfinite(trials[-1].actual).sum() >= _ENOUGH_ERRORS:
        trials = trials[-1:]
    forecasts, actual = (np.concatenate(part) for part in zip(*trials, strict=True))
    median = forecasts[..., levels.index(0.5)]
    counts, result = np.isfinite(actual).sum(0), np.ones(forecasts.shape[1:])
    for i, level in enumerate(levels):
        if level == 0.5:
            continue
        distance = forecasts[..., i] - median
        ratios = (actual - median) / np.where(distance == 0, np.nan, distance)
        for step in range(len(counts)):
            nearest = np.argsort(np.abs(np.arange(len(counts)) - step), kind="stable")
            pooled = nearest[: np.searchsorted(np.cumsum(counts[nearest]), _ENOUGH_ERRORS) + 1]
            errors = ratios[:, pooled]
            result[step, i] = _factor(errors[np.isfinite(errors)], min(level, 1 - level))
    return result


def _factor(ratios: HostArray, tail: float) -> float:
    """The factor beyond which the share `tail` of errors lies. Positive ones are on its side.

    That a backtest's errors lean to one side says little of the next ones. So the share is taken
    of that side's errors, as if they were half of all. With few, both sides are pooled.
    """
    if not len(ratios):
        return 1.0
    if len(ratios) < _ENOUGH_ERRORS or np.mean(ratios > -_TIE) < tail:
        factor = np.quantile(np.abs(ratios), 1 - 2 * tail)
    else:
        side = np.clip(0.5, np.mean(ratios > _TIE), np.mean(ratios > -_TIE))
        factor = np.quantile(ratios, 1 - 2 * tail * side)
    return float(np.clip(factor, _LEAST_FACTOR, _MOST_FACTOR))
