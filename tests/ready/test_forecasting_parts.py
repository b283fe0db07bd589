"""The steps of a forecaster that need no training."""

import numpy as np
import pytest

from axonal.data.series.frequency import Frequency
from axonal.data.series.table.panel import Series
from axonal.ready.forecasting import calibration, regression, seasons, smoothing, stretches

T = np.arange(600)
LEVELS = [0.1, 0.5, 0.9]


def series_of(*parts, times=None):
    groups = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    times = np.concatenate([np.arange(len(part)) for part in parts]) if times is None else times
    values = np.concatenate(parts).astype(float)
    return Series(values, np.isfinite(values), groups, times)


def noise(seed, size=600):
    return np.random.default_rng(seed).normal(size=size)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (10 * (T % 7 == 5) + noise(0), 7),
        (5 * np.sin(2 * np.pi * T / 24) + 0.05 * T + noise(1), 24),
        (np.where(T % 5 == 0, np.nan, 3 * np.sin(2 * np.pi * T / 12) + noise(2)), 12),
        (T % 2 + 0.1 * noise(3), 2),
        *((noise(seed), 1) for seed in range(4)),
        *((noise(seed).cumsum(), 1) for seed in range(4)),
        (np.ones(600), 1),
    ],
)
def test_the_season_is_found(values, expected):
    assert seasons.season(series_of(values), None) == expected


def test_a_large_series_does_not_decide_the_season_for_the_others():
    weekly = [5 * (T % 7 == 0) + noise(seed) for seed in range(3)]
    assert seasons.season(series_of(1e6 * noise(9), *weekly), None) == 7


def test_the_calendars_season_wins_over_its_half():
    values = 4 * (T % 6 == 0) + (T % 12 == 0) + 0.5 * noise(0)
    assert seasons.season(series_of(values), None) == 6
    assert seasons.season(series_of(values), Frequency.of("month")) == 12


def test_smoothing_has_the_naive_forecasts_and_the_mean_among_its_matrices():
    window = np.array([3.0, 1, 4, 1, 5, 9, 2, 6, 5])

    def forecast(*rates):
        return window @ smoothing.matrix(smoothing.Rates(*rates), 9, 3, 4)

    np.testing.assert_allclose(forecast(1, None, None), [5] * 4)
    np.testing.assert_allclose(forecast(0, None, None), [4] * 4)
    np.testing.assert_allclose(forecast(0, None, 1), [2, 6, 5, 2], atol=0.7)


def test_the_best_smoothing_continues_a_trend_with_a_season():
    values = 0.5 * T[:100] + 10 * (T[:100] % 4 == 0)
    spans = np.lib.stride_tricks.sliding_window_view(values, 44)
    matrix = smoothing.best(spans[:, :40], spans[:, 40:], np.ones((57, 4)), 4)
    np.testing.assert_allclose(spans[0, :40] @ matrix, spans[0, 40:], atol=0.5)


def test_series_that_run_side_by_side_are_cut_at_the_same_times():
    days = np.datetime64("2024-01-01") + np.r_[0:100, 60:100, 0:50].astype("timedelta64[D]")
    found = stretches.stretch_of_rows(series_of(T[:100], T[:40], T[:50], times=days), 5)
    np.testing.assert_array_equal(found, np.digitize(np.r_[0:100, 60:100, 0:50], [60, 80]))


def test_series_that_count_from_their_own_start_are_cut_near_their_own_end():
    found = stretches.stretch_of_rows(series_of(T[:100], T[:50], T[:25]), 5)
    assert found.tolist() == np.repeat([0, 1, 2] * 3, [60, 20, 20, 30, 10, 10, 15, 5, 5]).tolist()


@pytest.mark.parametrize("bias", [0, 0.5])
def test_calibration_widens_each_step_until_it_covers(bias):
    actual = (noise(0, (20_000, 2)) + bias) * [2, 5]
    forecasts = np.broadcast_to([-1.0, 0, 1], (20_000, 2, 3))
    bounds = forecasts[0] * calibration.factors([calibration.Trial(forecasts, actual)], LEVELS)
    held = (bounds[:, 0] <= actual) & (actual <= bounds[:, 2])
    np.testing.assert_allclose(held.mean(0), 0.8, atol=0.005)
    if not bias:
        np.testing.assert_allclose(bounds[:, 2], [2.563, 6.408], rtol=0.03)


def test_a_regression_finds_real_effects_and_none_in_noise():
    features = noise(0, (600, 3))
    found = regression.effects(features, features @ [2, 0, -1] + noise(1))
    np.testing.assert_allclose(found, [2, 0, -1], atol=0.15)
    assert not regression.effects(features, noise(1)).any()
