"""Training under each precision policy, with accumulation and frozen layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from axonal import ConfigError, DataError, PrecisionError, data, nn, train
from axonal.train.step.update import GROWTH_INTERVAL, round_stochastically

PRESETS = ("float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16")
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((8, 5, 3)), RNG.standard_normal(8)
GRAPH = nn.Input("x", (None, 5, 3)) >> nn.Flatten() >> nn.Dense(4) >> nn.ReLU() >> nn.Dense(1)


def some_slow(values, quick):
    return [pytest.param(v, marks=() if v in quick else pytest.mark.slow) for v in values]


def fit(trainer, x, y, size, epochs=1, **options):
    return trainer.fit(data.from_arrays(x, y).batch(size), epochs, progress=False, **options)


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def float_dtypes(tree):
    return {x.dtype.name for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)}


def test_float64_data_trains_a_float32_model_exactly_as_precast_data():
    trainer = train.Trainer(nn.Model(GRAPH), "mse")
    wide = fit(trainer, X, Y, 4, 2)
    assert_same(wide.state, fit(trainer, X.astype("float32"), Y.astype("float32"), 4, 2).state)
    assert float_dtypes(wide.state) == {"float32"}


def test_float64_training_matches_adam_in_numpy_and_leaves_other_models_alone():
    trainer = train.Trainer(nn.Model(GRAPH, "float64"), "mse", optax.adam(1e-2))
    first, run = trainer.init(), fit(trainer, X, Y, 4, 3)
    assert float_dtypes((first, run.state)) == {"float64"}

    params = [np.array(leaf) for leaf in jax.tree.leaves(first.weights.params)]
    mean, square = [0.0] * 4, [0.0] * 4
    for step in range(1, 7):
        rows = slice(0, 4) if step % 2 else slice(4, 8)
        x, (b0, w0, b1, w1) = X[rows].reshape(4, -1), params
        hidden = np.maximum(x @ w0 + b0, 0)
        d_out = 2 * (hidden @ w1 + b1 - Y[rows, None]) / 4
        d_hidden = d_out @ w1.T * (hidden > 0)
        for i, g in enumerate([d_hidden.sum(0), x.T @ d_hidden, d_out.sum(0), hidden.T @ d_out]):
            mean[i], square[i] = 0.9 * mean[i] + 0.1 * g, 0.999 * square[i] + 0.001 * g**2
            root = np.sqrt(square[i] / (1 - 0.999**step)) + 1e-8
            params[i] = params[i] - 1e-2 * mean[i] / (1 - 0.9**step) / root
    for found, expected in zip(jax.tree.leaves(run.weights.params), params, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    assert not jax.config.jax_enable_x64
    assert float_dtypes(train.Trainer(nn.Model(GRAPH), "mse").init()) == {"float32"}


def test_an_unused_embedding_row_stays_as_it_is_under_float16():
    graph = nn.Input("id", (None,), "int32") >> nn.Embedding(4, 3) >> nn.Dense(1)
    trainer = train.Trainer(nn.Model(graph, "mixed_float16"), "mse")
    run = fit(trainer, np.arange(8) % 3, Y, 4, 10)
    before, after = (
        np.asarray(w.params["embedding_0"]["embedding"])
        for w in (trainer.model.init(), run.weights)
    )
    assert (before != after).all(1).tolist() == [True, True, True, False]
    assert_same(after[3], before[3])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.state))


CUSTOM = [
    nn.Precision("float16", "float16", "float16", "float32"),
    nn.Precision("float32", "float64", "float32", "float32"),
    nn.Precision("float64", "float32", "float32", "float64"),
    nn.Precision("float32", "float32", "float32", "float64"),
    nn.Precision("bfloat16", "float32", "bfloat16", "float32"),
]


@pytest.mark.parametrize("policy", some_slow([*PRESETS, *CUSTOM], [*PRESETS, *CUSTOM[:2]]), ids=str)
def test_small_updates_add_up(policy):
    model = nn.Model(nn.Input("x", (None, 256)) >> nn.Bias("ones"), policy)
    trainer = train.Trainer(model, lambda prediction, _: prediction.sum(1), optax.adam(1e-3))
    assert trainer.audit().findings == ()
    run = fit(trainer, np.zeros((100, 256)), np.zeros((100, 256)), 1)
    bias = run.weights.params["bias_0"]["bias"]
    assert bias.dtype == model.precision.params
    assert float_dtypes(run.state.opt_state) == {model.precision.optimizer.name}
    rounded = bias.dtype.itemsize == 2
    assert np.asarray(bias, float).mean() == pytest.approx(0.9, abs=4e-3 if rounded else 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_is_unbiased_and_keeps_exact_values(dtype):
    values = np.array([1.0003, -3.1416, 1e-6, -3e-8, 0.0, 1.5, np.inf], np.float32)
    noise = RNG.integers(0, 2**32, (20_000, len(values)), np.uint32)
    rounding = jax.jit(round_stochastically, static_argnums=1)
    rounded = np.asarray(
        rounding(np.broadcast_to(values, noise.shape), jnp.dtype(dtype), noise), float
    )
    assert (rounded[:, 4:] == values[4:]).all()
    for column, value in zip(rounded.T[:4], values, strict=False):
        below, above = np.unique(column)
        assert below < value < above
        assert column.mean() == pytest.approx(value, abs=0.02 * (above - below))


def test_the_loss_scale_grows_and_an_overflow_changes_nothing_else():
    graph = nn.Input("x", (None, 5, 3)) >> nn.Flatten() >> nn.BatchNorm() >> nn.Dense(1)
    trainer = train.Trainer(nn.Model(graph, "mixed_float16"), lambda p, y: 0.01 * (p - y) ** 2)
    state = trainer.init()
    assert state.loss_scale.scale == 32768
    due = state.loss_scale.replace(good_steps=np.int32(GROWTH_INTERVAL - 1))
    grown, logs = trainer.step(state.replace(loss_scale=due), (X, Y))
    assert (grown.loss_scale.scale, logs["skipped_steps"]) == (65536, 0)
    assert np.any(grown.weights.state["batch_norm_0"]["mean"])

    after, logs = trainer.step(grown, (X, Y * 1e6))
    assert (after.loss_scale.scale, logs["skipped_steps"]) == (32768, 1)
    assert_same((after.weights, after.opt_state), (grown.weights, grown.opt_state))


def test_skipped_steps_are_counted_in_the_history():
    trainer = train.Trainer(nn.Model(GRAPH, "mixed_float16"), "mse")
    run = fit(trainer, X, Y * 100, 2, 4)
    skipped = run.history["skipped_steps"]
    assert (skipped[0], skipped[-1]) == (4, 0)
    assert run.state.loss_scale.scale == 2.0 ** (15 - sum(skipped))
    assert run.state.opt_state[0].count == 16 - sum(skipped)


def test_weights_of_another_policy_are_refused_until_they_are_cast():
    weights, model = nn.Model(GRAPH).init(), nn.Model(GRAPH, "bfloat16")
    trainer = train.Trainer(model, "mse")
    with pytest.raises(
        PrecisionError, match=r"(?s)dense_0\.kernel +bfloat16 +float32.*model\.cast"
    ):
        fit(trainer, X, Y, 4, weights=weights)
    assert float_dtypes(trainer.init(weights=model.cast(weights)).weights) == {"bfloat16"}


def test_a_state_of_another_policy_is_refused():
    narrow, wide = (train.Trainer(nn.Model(GRAPH, p), "mse") for p in ("float32", "float64"))
    with pytest.raises(PrecisionError, match=r"0\.mu\.dense_0\.bias +float64 +float32"):
        wide.validate(wide.init().replace(opt_state=narrow.init().opt_state))


def test_values_that_the_policy_cannot_hold_are_refused_with_their_place():
    x = X.copy()
    x[6, 2, 1] = 1e39
    with pytest.raises(DataError, match=r"(?s)(?=.*1e\+39).*row 6"):
        fit(train.Trainer(nn.Model(GRAPH), "mse"), x, Y, 4)
    graph = nn.Input("id", (None,), "int32") >> nn.Embedding(4, 1)
    with pytest.raises(DataError, match=r"(?s)(?=.*4294967296).*row 1"):
        fit(train.Trainer(nn.Model(graph), "mse"), np.array([0, 2**32]), Y[:2], 2)


@pytest.mark.parametrize("preset", some_slow(PRESETS, ["float64", "mixed_float16"]))
def test_accumulating_one_and_three_rows_equals_a_batch_of_four(preset):
    model, x, y = nn.Model(GRAPH, preset), X / 8, Y / 8
    whole, parts = (train.Trainer(model, "mse", optax.sgd(1.0), accumulate=n) for n in (1, 2))
    expected, _ = whole.step(whole.init(), (x[:4], y[:4]))
    waiting, _ = parts.step(parts.init(), (x[:1], y[:1]))
    assert_same(waiting.weights, model.init())
    found, _ = parts.step(waiting, (x[1:4], y[1:4]))
    bound = {"float64": 1e-14, "float32": 1e-6, "mixed_float16": 3e-4}.get(preset, 4e-3)
    leaves = (jax.tree.leaves(state.weights) for state in (found, expected, waiting))
    for a, b, start in (
        map(functools.partial(np.asarray, dtype=float), t) for t in zip(*leaves, strict=True)
    ):
        np.testing.assert_allclose(a, b, rtol=0, atol=bound)
        assert np.abs(b - start).max() > 2 * bound


@pytest.mark.parametrize("preset", some_slow(PRESETS, ["float32", "bfloat16"]))
def test_frozen_layers_keep_their_bits_and_get_no_state_or_gradient_work(preset):
    base = nn.Block(nn.Flatten(), nn.Dense(4), nn.BatchNorm(), name="base")
    model = nn.Model(nn.Input("x", (None, 5, 3)) >> base >> nn.Dense(1), preset)
    optimizer = optax.adamw(0.05, weight_decay=0.5)
    trainer = train.Trainer(model, "mse", optimizer, frozen="base", accumulate=2)
    first, run = model.init(), fit(trainer, X + 5, Y, 2, 6)
    assert_same(run.weights.state, first.state)
    for name, params in first.params.items():
        same = jax.tree.map(np.array_equal, params, run.weights.params[name])
        assert set(same.values()) == {name.startswith("base")}
    held = jax.tree.leaves_with_path((run.state.opt_state, run.state.accumulator))
    assert not any("base" in jax.tree_util.keystr(path) for path, _ in held)
    backward = {row.name for row in trainer.audit().rows if row.backward}
    assert backward == {"dense_0", "(loss)"}


def test_a_misspelt_frozen_layer_raises():
    with pytest.raises(ConfigError, match="Did you mean 'dense_0'"):
        train.Trainer(nn.Model(GRAPH), "mse", frozen=["dense0"])


@pytest.mark.slow
def test_every_preset_comes_within_a_point_of_float32_on_digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    training, test = data.from_arrays(x[order] / 16, y[order]).split(0.7)
    graph = nn.Input("x", (None, 64)) >> nn.Dense(64) >> nn.ReLU() >> nn.Dense(10)
    accuracy = {}
    for preset in PRESETS:
        trainer = train.Trainer(nn.Model(graph, preset), "cross_entropy", metrics=["accuracy"])
        runs = (
            trainer.fit(training.shuffle(seed).batch(32), 30, seed=seed, progress=False)
            for seed in range(3)
        )
        scores = [trainer.evaluate(run.weights, test.batch(256))["accuracy"] for run in runs]
        accuracy[preset] = np.mean(scores)
    assert accuracy["float32"] > 0.95
    assert accuracy == pytest.approx(dict.fromkeys(PRESETS, accuracy["float32"]), abs=0.01)
