"""`predict` and `evaluate` in tiles and with padding, against NumPy."""

import jax
import numpy as np
import pytest

from axonal import ConfigError, DataError, data, nn, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3))
TILED = nn.Plan(fast="*", tile=3)


def normed(norm=None):
    """A model with batch norm, its weights with statistics, and its outputs on `X` in float64."""
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(2) >> (norm or nn.BatchNorm(name="norm")))
    weights = jax.tree.map(lambda w: RNG.uniform(0.5, 2, w.shape).astype(w.dtype), model.init())
    dense, own, state = weights.params["dense_0"], weights.params["norm"], weights.state["norm"]
    centred = X @ dense["kernel"] + dense["bias"] - state["mean"]
    return model, weights, centred / np.sqrt(state["var"] + 1e-5) * own["scale"] + own["bias"]


def test_batch_norm_compiles_once_for_each_power_of_two_however_sizes_are_given(compilations):
    model, weights, expected = normed()
    with compilations() as names:
        for rows in range(1, 101):
            np.testing.assert_allclose(model.predict(weights, X[:rows]), expected[:rows], 0, 1e-5)
            np.testing.assert_allclose(model.predict(weights, X, rows), expected, 0, 1e-5)
            batches = data.from_arrays(X).batch(rows)
            np.testing.assert_allclose(model.predict(weights, batches, 16), expected, 0, 1e-5)
    assert len(names) == len([1, 2, 4, 8, 16, 32, 64, 128])


@pytest.mark.parametrize("rows", [1, 3, 4, 5, 9, 16, 70])
def test_tiles_give_every_row_whatever_is_padded_or_left_over(rows):
    model, weights, expected = normed()
    found = model.predict(weights, X[:rows], plan=TILED)
    np.testing.assert_allclose(found, expected[:rows], 0, 1e-5)


def test_a_batch_norm_with_its_own_forward_is_never_padded_tiled_or_folded():
    class AlwaysCentred(nn.BatchNorm):
        def forward(self, scope, x):
            y = super().forward(scope, x)
            return y - y.mean(0, keepdims=True)

    model, weights, expected = normed(AlwaysCentred(name="norm"))
    found = model.predict(weights, X[:5])
    np.testing.assert_allclose(found, expected[:5] - expected[:5].mean(0), 0, 1e-5)
    with pytest.raises(ConfigError, match="mixes rows in inference"):
        model.predict(weights, X, plan=TILED)


def test_a_condition_that_fails_in_one_tile_raises_with_its_value():
    ids = nn.Input("ids", (None,), "int32") + 1
    model = nn.Model(ids >> nn.Embedding(5, 1))
    weights, bad = model.init(), np.array([0, 1, 2, 3, 0, 1, 4, 2])
    with pytest.raises(DataError, match="index 5 is outside"):
        model.predict(weights, bad, plan=TILED)
    with pytest.raises(DataError, match="index 5 is outside"):
        train.Trainer(model, "mse", plan=TILED).evaluate(weights, [(bad, np.zeros(8))])


def test_evaluation_in_tiles_keeps_masks_and_the_layers_own_losses():
    x = nn.Input("x", (None, "time", 2), mask=nn.Input("real", (None, "time"), bool))
    model = nn.Model(nn.GaussianSample()(x >> nn.Dense(2), x >> nn.Dense(2)), "float64")
    trainers = [train.Trainer(model, "mse", metrics="mae", plan=p) for p in (nn.Plan(), TILED)]
    dataset = data.from_arrays(*trainers[0].sample_batch(19)).batch(8)
    expected, found = (trainer.evaluate(model.init(), dataset) for trainer in trainers)
    assert expected["extra_loss"] > 0
    assert found == pytest.approx(expected, rel=1e-12)


def test_evaluation_with_batch_norm_pads_its_last_batch_and_compiles_once(compilations):
    model, weights, expected = normed()
    dataset, trainer = (
        data.from_arrays(X, np.zeros((100, 2))).batch(32),
        train.Trainer(model, "mse"),
    )
    with compilations() as names:
        logs = trainer.evaluate(weights, dataset)
    assert logs["loss"] == pytest.approx(np.mean(expected**2), rel=1e-5)
    assert len(names) == 1


def test_a_bad_plan_is_refused():
    model, weights, _ = normed()
    with pytest.raises(ConfigError, match=r"plan is an nn\.Plan"):
        model.predict(weights, X, plan=["fast"])
    with pytest.raises(ConfigError, match="Did you mean 'dense_0'"):
        model.trace(plan=nn.Plan(fast="dence_0"))


def masked_ids():
    mask = nn.Input("mask", (None, "time"), bool, default=True)
    return nn.Input("ids", (None, "time"), "int32", mask=mask) >> nn.Embedding(9, 4, "normal")


def test_a_hundred_lengths_of_a_masked_axis_compile_eight_times(compilations):
    states = masked_ids() >> nn.LearnedPositions(100) >> nn.MultiHeadAttention(1)
    model = nn.Model({"states": states, "mean": states >> nn.GlobalAveragePool()})
    weights, ids = model.init(), RNG.integers(0, 9, (2, 100))
    with compilations() as names:
        found = {length: model.predict(weights, ids[:, :length]) for length in range(1, 101)}
    assert len(names) == 8
    for length in (5, 99):
        expected = jax.jit(model.apply)(weights, ids[:, :length])
        for name, y in found[length].items():
            np.testing.assert_allclose(y, expected[name], atol=1e-5)


class PerPosition(nn.Layer):
    """It honours the mask, and yet counts every position."""

    mixes_rows = False

    def forward(self, scope, x):
        return jax.numpy.where(scope.mask(), x, 0).mean(1)


def test_a_layer_that_may_depend_on_the_length_gets_no_padding():
    model = nn.Model(masked_ids() >> PerPosition())
    weights, ids = model.init(), RNG.integers(0, 9, (2, 5))
    expected = np.asarray(weights.params["embedding_0"]["embedding"])[ids].mean(1)
    np.testing.assert_allclose(model.predict(weights, ids), expected, atol=1e-6)
