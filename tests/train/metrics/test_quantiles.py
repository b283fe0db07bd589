"""Metrics beside a loss of several quantiles, against NumPy on the sorted outputs."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

import axonal
from axonal import data, nn, train

LEVELS = [0.9, 0.1, 0.5, 0.25]


def trainer(shape, metrics, levels=LEVELS):
    model = nn.Model(nn.Input("x", (None, *shape, len(levels))) >> nn.Lambda(lambda x: x))
    return train.Trainer(model, train.Quantile(levels), metrics=metrics)


@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_points_score_the_median_and_intervals_their_ends(shape):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(21, *shape, 4)), random.normal(size=(21, *shape))
    inner = train.Coverage(0.25, 0.5, name="inner")
    scorer = trainer(shape, ["mae", "rmse", "r2", "coverage", "width", inner])
    logs = scorer.evaluate(scorer.model.init(), data.from_arrays(x, y).batch(8))
    low, quarter, median, high = np.moveaxis(np.sort(x), -1, 0)
    expected = {
        "mae": np.abs(median - y).mean(),
        "rmse": np.sqrt(np.square(median - y).mean()),
        "r2": r2_score(y, median),
        "coverage": np.mean((low <= y) & (y <= high)),
        "width": np.mean(high - low),
        "inner": np.mean((quarter <= y) & (y <= median)),
    }
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("metric", "levels", "message"),
    [
        ("mae", [0.1, 0.9], "Add 0.5"),
        ("coverage", [0.5], "several quantiles"),
        (train.Width(0.2), LEVELS, "0.2 and 0.9"),
    ],
)
def test_a_quantile_that_the_loss_lacks_is_refused(metric, levels, message):
    with pytest.raises(axonal.ConfigError, match=message):
        trainer((), [metric], levels)
