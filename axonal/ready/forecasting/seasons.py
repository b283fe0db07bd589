"""Finding the season of some series, and a length of window that suits them."""

import numpy as np

from axonal.data.series.frequency import Frequency
from axonal.data.series.table.panel import Series
from axonal.nn.host_arrays import HostArray

_LONGEST_SEASON = 1500  # A day of minutes.
_DAY_NS = 86_400 * 10**9
_MOST_PAIRS = 20_000
_LEAST_DIP = 0.03
_NOISE = 3.0  # Over the root of the number of pairs, a dip that chance hardly gives.
_NEARLY_AS_DEEP = 0.6
_SHORTEST_WINDOW, _LONGEST_WINDOW = 28, 512


def season(series: Series, step: Frequency | None) -> int:
    """The steps after which the series come back to like values, or 1 if they do not.

    The mean distance between values so many steps apart has a dip at each multiple of the season.
    A trend only makes that distance grow. Of the dips that are nearly the deepest, the calendar's
    own wins, and else the first.
    """
    sizes = series.sizes
    longest = min(_LONGEST_SEASON, int(np.quantile(sizes[sizes > 0], 0.75)) // 2)
    if longest < 2:
        return 1
    distances, pairs = _variogram(series, longest + longest // 2)
    expected, dips = _calendar_season(step), np.zeros(longest + 1)
    for lag in range(2, longest + 1):
        around = np.delete(distances[lag - lag // 2 : lag + lag // 2 + 1], lag // 2)
        around = around[np.isfinite(around)]
        dip = 1 - distances[lag] / around.mean() if around.any() else 0
        chance = 0 if lag == expected else _NOISE / np.sqrt(pairs[lag])
        dips[lag] = dip if dip > max(_LEAST_DIP, chance) else 0
    if not dips.any():
        return 1
    candidates = np.flatnonzero(dips >= _NEARLY_AS_DEEP * dips.max())
    if expected in candidates:
        return expected
    # A smooth season's dip is wide, and its floor lies a little further on.
    first = int(candidates[0])
    return first + int(dips[first : first + first // 2].argmax())


def _calendar_season(step: Frequency | None) -> int:
    """The steps of the shortest of a day, a week and a year that has several; 0 without dates."""
    if step is None or step.unit == "number":
        return 0
    week = 7 if step.count < 7 else 365
    cycles = {"ns": _DAY_NS, "day": week, "weekdays": len(step.days.split()), "month": 12}
    return int(cycles[step.unit] // step.count)


def _variogram(series: Series, longest: int) -> tuple[HostArray, HostArray]:
    """By lag, the mean distance between values in each series' own units, and the pairs counted."""
    values, observed, groups, _ = series
    scales = naive_errors(series, 1)[groups]
    rows = np.flatnonzero(observed & (scales > 0))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_PAIRS])
    distances, pairs = np.full(longest + 1, np.nan), np.ones(longest + 1)
    for lag in range(1, longest + 1):
        rows = rows[rows + lag < len(values)]
        rows = rows[groups[rows + lag] == groups[rows]]
        if (starts := rows[observed[rows + lag]]).size:
            changes = np.abs(values[starts + lag] - values[starts]) / scales[starts]
            distances[lag], pairs[lag] = changes.mean(), len(starts)
    return distances, pairs


def naive_errors(series: Series, lag: int) -> HostArray:
    """For each series, the mean absolute change over so many steps; 0 if it has no such pair."""
    values, observed, groups, _ = series
    is_pair = observed[lag:] & observed[:-lag] & (groups[lag:] == groups[:-lag])
    changes, owners = np.abs(values[lag:] - values[:-lag])[is_pair], groups[lag:][is_pair]
    count = groups.max() + 1
    return np.asarray(
        np.bincount(owners, changes, count) / np.bincount(owners, None, count).clip(1)
    )


def window_length(series: Series, season: int, horizon: int) -> int:
    """Several horizons and seasons, but not so long that most windows would be padding."""
    sizes = series.sizes
    wanted = min(max(4 * horizon, 7 * season, _SHORTEST_WINDOW), max(_LONGEST_WINDOW, 2 * season))
    return int(max(min(wanted, np.median(sizes[sizes > 0]) // 2), 2 * season, 4))
