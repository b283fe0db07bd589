import numpy as np
import pytest

from axonal import ConfigError, DataError, data, nn, train

RNG = np.random.default_rng(0)
X = RNG.standard_normal((30, 5, 2)) * [1, 100] + [1e6, -3]


def statistics(weights, layer="standardize_0"):
    offset, mean, std = (np.asarray(weights.state[layer][key]) for key in ("offset", "mean", "std"))
    return offset + mean, std


def test_groups_get_their_own_statistics_of_inputs_and_targets():
    group = nn.Input("group", (None,), "int32")
    scaled = nn.Standardize(groups=3)(nn.Input("x", (None, 5, 2)), group)
    head = scaled >> nn.Flatten() >> nn.Dense(1, kernel_init="zeros", bias_init="ones")
    model = nn.Model(nn.Unstandardize(groups=3)(head, group), "float64")
    ids, y = np.arange(30) % 3, RNG.standard_normal(30) + 4000
    inputs = {"x": X + 50 * ids[:, None, None], "group": ids}
    weights = model.adapt(model.init(), data.from_arrays(inputs, y).batch(7))
    rows = [inputs["x"][ids == i].reshape(-1, 2) for i in range(3)]
    np.testing.assert_allclose(statistics(weights), [np.mean(rows, 1), np.std(rows, 1)], 1e-9)
    expected = [y[ids == i].mean() + y[ids == i].std() for i in ids]
    np.testing.assert_allclose(model.predict(weights, inputs)[:, 0], expected, rtol=1e-12)


def test_a_group_has_its_own_statistics_or_none():
    x, group = nn.Input("x", (None, 5, 2)), nn.Input("group", (None,), "int32")
    model = nn.Model(nn.Standardize(groups=3)(x, group) >> nn.Flatten() >> nn.Dense(1), "float64")
    ones, twos = {"x": X, "group": np.full(30, 1)}, {"x": X + 50, "group": np.full(30, 2)}
    weights = model.adapt(model.init(), data.from_arrays(ones))
    with pytest.raises(DataError, match="a group has no statistics"):
        model.predict(weights, twos)
    both = {"x": np.r_[X - 9, X + 50], "group": np.repeat([1, 2], 30)}
    batches = data.from_arrays(both, np.zeros(60)).batch(60)
    fitted = train.Trainer(model, "mse").fit(batches, weights=weights, progress=False).weights
    for later in (fitted, model.adapt(weights, data.from_arrays(twos))):
        np.testing.assert_allclose(statistics(later)[0][1:], X.mean((0, 1)) + np.c_[[0, 50]], 1e-9)


@pytest.mark.filterwarnings("error")
def test_the_id_of_unseen_text_takes_the_pooled_statistics_without_a_warning():
    x, group = nn.Input("x", (None, 5, 2)), nn.Input("group", (None,), "int32")
    model = nn.Model(nn.Standardize(groups=3)(x, group), "float64")
    weights = model.adapt(model.init(), data.from_arrays({"x": X, "group": 1 + np.arange(30) % 2}))
    np.testing.assert_allclose(statistics(weights)[0][0], X.mean((0, 1)), rtol=1e-9)


def test_padding_is_left_out_and_a_constant_feature_is_only_centred():
    real = nn.Input("real", (None, "time"), bool)
    model = nn.Model(nn.Input("x", (None, "time", 2), mask=real) >> nn.Standardize())
    inputs = {"x": [[[1, 7], [3, 7], [99, 99]]], "real": [[True, True, False]]}
    weights = model.adapt(model.init(), data.from_arrays(inputs))
    np.testing.assert_array_equal(statistics(weights), [[2, 7], [1, 1]])


def test_a_scaler_that_feeds_another_is_fitted_first():
    model = nn.Model((nn.Input("x", (None, 5, 2)) >> nn.Standardize()) * 3 + 1 >> nn.Standardize())
    weights = model.adapt(model.init(), data.from_arrays(X - [1e6, 0]))
    np.testing.assert_allclose(statistics(weights, "standardize_1"), [[1, 1], [3, 3]], rtol=1e-5)


def test_prices_are_scaled_before_they_are_rounded_to_half_precision():
    x = nn.Input("x", (None, 1))
    model = nn.Model(x >> nn.Standardize() >> nn.Dense(1, kernel_init="ones"), "mixed_bfloat16")
    prices = np.array([[4000.0], [4002.0]])
    with pytest.raises(ConfigError, match=r"'standardize_0'.*model\.adapt"):
        model.predict(model.init(), prices)
    with pytest.raises(ConfigError, match=r"data\.from_arrays"):
        model.adapt(model.init(), prices)
    weights = model.adapt(model.init(), data.from_arrays(prices))
    np.testing.assert_array_equal(model.predict(weights, prices), [[-1], [1]])


def test_a_robust_scale_is_that_of_the_clipped_target_unless_only_its_tails_vary():
    y = np.c_[np.r_[-1e9, 1:20, 1e9], np.r_[np.zeros(20), 21]]
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Unstandardize(robust=True, name="out"))
    state = model.adapt(model.init(), data.from_arrays(np.zeros((21, 2)), y).batch(8)).state["out"]
    np.testing.assert_allclose(state["mean"], [10, 1])
    np.testing.assert_allclose(state["std"], [np.r_[1, 1:20, 19].std(), 20**0.5], rtol=1e-6)
