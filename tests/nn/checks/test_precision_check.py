"""The numerical report shows where each policy loses accuracy."""

import ml_dtypes
import numpy as np
import pytest

from axonal import ConfigError, DataError, PrecisionError, data, nn

X = np.random.default_rng(0).uniform(1, 2, (16, 4))


def test_errors_are_those_of_rounding_in_numpy():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.ReLU())
    report = nn.compare_precision(model, model.init(), X)
    dtypes = {"float32": np.float32, "mixed_float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    for policy, dtype in dtypes.items():
        expected = np.linalg.norm(X.astype(dtype).astype(float) - X) / np.linalg.norm(X)
        row = report["relu_0", policy]
        assert (row.error, row.dtype) == (pytest.approx(expected), np.dtype(dtype).name)
        assert report.culprit(policy) is None
    assert len(report.safe) == 4


def test_overflow_and_underflow_are_shares_of_the_real_positions():
    mask = nn.Input("mask", (None, "time"), bool)
    model = nn.Model(nn.Input("x", (None, "time"), mask=mask) >> nn.ReLU())
    inputs = {"x": np.array([[1e5, 1e-6, 1e-9, 0, 1e5]]), "mask": np.arange(5)[None] < 4}
    report = nn.compare_precision(model, model.init(), inputs, ["mixed_float16", "bfloat16"])
    half, brain = report["relu_0", "mixed_float16"], report["relu_0", "bfloat16"]
    assert (half.overflow, half.underflow, half.error) == (0.25, 0.5, np.inf)
    assert (brain.overflow, brain.underflow) == (0, 0)
    assert report.safe == ["bfloat16"]
    assert "25% overflow" in str(report)


def test_pinning_the_culprit_makes_the_policy_safe():
    graph = nn.Input("x", (None, 4)) >> nn.Dense(8, name="wide") >> nn.LayerNorm() >> nn.Dense(2)
    model, half = nn.Model(graph), nn.Precision.of("mixed_float16")
    report = nn.compare_precision(model, model.init(), X * 1e5, [half, half.pin("wide")])
    assert report.culprit("mixed_float16") == "wide"
    assert report.safe == ["mixed_float16 (pinned: wide)"]


def test_a_loss_of_digits_is_blamed_on_the_layer_where_it_shows():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.ReLU() >> nn.LayerNorm())
    report = nn.compare_precision(model, model.init(), X + 4000, "mixed_bfloat16")
    assert report.culprit("mixed_bfloat16") == "layer_norm_0"


def test_the_offset_of_a_target_does_not_hide_an_error():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.ReLU() >> nn.Unstandardize())
    weights = model.adapt(model.init(), data.from_arrays(X, X + 4000))
    report = nn.compare_precision(model, weights, X, "mixed_bfloat16", tolerance=1e-4)
    assert report["unstandardize_0", "mixed_bfloat16"].error < 1e-4
    assert report.safe == []
    assert report.culprit("mixed_bfloat16") == "relu_0"


def test_mistakes_get_named_errors():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(1))
    weights = model.init()
    with pytest.raises(ConfigError, match="Did you mean 'bfloat16'"):
        nn.compare_precision(model, weights, X, ["bfloat"])
    with pytest.raises(DataError, match="row 0"):
        nn.compare_precision(model, weights, X * np.nan)
    with pytest.raises(PrecisionError, match=r"model\.cast"):
        nn.compare_precision(model.with_precision("bfloat16"), weights, X)
