"""Scaling each window by itself, with the loss and the MASE that follow from it."""

import numpy as np
import pytest

import axonal
from axonal import data, nn, train

RANDOM = np.random.default_rng(0)
SCALES = np.array([1e-3, 1.0, 1e6, 5.0])[:, None]
PAST, NEXT = SCALES * RANDOM.normal(10, 1, (4, 6)), SCALES * RANDOM.normal(10, 1, (4, 2))


def ending_in_window_units(*levels):
    """A model that forecasts 1 in each window's units, plus these for its quantiles."""
    past = nn.Input("past", (None, 6))
    start = np.tile(np.add(1.0, levels or 0), 2)
    forecast = past >> nn.StandardizeWindow()
    forecast >>= nn.Dense(len(start), kernel_init="zeros", bias_init=start)
    forecast = forecast >> nn.Reshape((2, -1)) if levels else forecast
    return nn.Model(nn.UnstandardizeWindow()(forecast, past))


def test_only_observed_steps_give_the_statistics():
    past, observed = nn.Input("past", (None, 6)), nn.Input("observed", (None, 6), bool)
    model = nn.Model(nn.StandardizeWindow()(past, observed))
    flags = np.tile(np.arange(6) >= 2, (4, 1))
    found = model.predict(model.init(), {"past": PAST, "observed": flags})
    seen = PAST[:, 2:]
    expected = (PAST - seen.mean(1, keepdims=True)) / seen.std(1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("levels", [(), (-1, 0, 1)], ids=["point", "quantiles"])
@pytest.mark.parametrize("season", [1, 3])
def test_the_loss_and_the_mase_are_free_of_scale(levels, season):
    model = ending_in_window_units(*levels)
    loss = train.Quantile([0.1, 0.5, 0.9]) if levels else "mae"
    trainer = train.Trainer(model, loss, metrics=[train.MASE(season)])
    # A window of zeros has no scale, and so counts in neither.
    rows = data.from_arrays(np.r_[PAST, np.zeros((1, 6))], np.r_[NEXT, [[7.0, 9]]])
    logs = trainer.evaluate(model.init(), rows.batch(3))

    mean, std = PAST.mean(1, keepdims=True), PAST.std(1, keepdims=True)
    naive = np.abs(PAST[:, season:] - PAST[:, :-season]).mean(1, keepdims=True)
    assert logs["mase"] == pytest.approx((np.abs(mean + std - NEXT) / naive).mean(), rel=1e-4)
    errors = ((NEXT - mean) / std)[..., None] - np.add(1, levels or 0)
    q = np.array([0.1, 0.5, 0.9])
    expected = np.maximum(q * errors, (q - 1) * errors) if levels else np.abs(errors)
    assert logs["loss"] == pytest.approx(expected.mean(), rel=1e-4)


def test_mase_needs_a_window_that_is_longer_than_its_season():
    plain = nn.Model(nn.Input("past", (None, 6)) >> nn.Dense(2))
    with pytest.raises(axonal.ConfigError, match="UnstandardizeWindow"):
        train.Trainer(plain, "mae", metrics=["mase"])
    with pytest.raises(axonal.ShapeError, match="longer than its season"):
        train.Trainer(ending_in_window_units(), "mae", metrics=[train.MASE(6)])


@pytest.mark.parametrize(("ratio", "is_refused"), [(2, False), (1000, True)])
def test_one_scale_for_all_outputs_is_refused_after_inputs_scaled_by_group(ratio, is_refused):
    sold = RANDOM.normal(50, 10, 60) * np.repeat([1, ratio], 30)
    rows = {"shop": np.repeat(["a", "b"], 30), "t": np.tile(np.arange(30), 2), "sold": sold}
    windows = data.windows(rows, 5, target="sold", time="t", group="shop", static="shop")
    model = nn.Model(axonal.features(windows) >> nn.Dense(1) >> nn.Unstandardize(axis=None))
    trainer = train.Trainer(model, "mae")
    if is_refused:
        with pytest.raises(axonal.ConfigError, match=r"(?s)one scale for all.*Forecaster"):
            trainer.fit(windows.batch(50), progress=False)
    else:
        assert trainer.fit(windows.batch(50), progress=False).history["loss"][0] < 3
