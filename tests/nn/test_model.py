"""Weights, precision and prediction."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import ConfigError, DataError, PrecisionError, ShapeError, data, nn

X = np.random.default_rng(0).standard_normal((10, 4))
INPUT = nn.Input("x", (None, 4))
MODEL = nn.Model(INPUT >> nn.Dense(3, bias_init="normal") >> nn.Tanh() >> nn.Dense(2))
WIDE = MODEL.with_precision("float64")


def reference(weights, x):
    first, last = jax.tree.map(lambda a: np.asarray(a, float), list(weights.params.values()))
    return np.tanh(x @ first["kernel"] + first["bias"]) @ last["kernel"] + last["bias"]


def kernel(weights, layer):
    return np.asarray(weights.params[layer]["kernel"])


@pytest.mark.parametrize("init", ["glorot_uniform", jax.nn.initializers.normal()])
def test_initial_values_depend_only_on_the_seed_and_the_name(init):
    head = nn.Dense(4, kernel_init=init, name="head")
    alone, later = nn.Model(INPUT >> head), nn.Model(INPUT >> nn.Dense(4, kernel_init=init) >> head)
    values = kernel(alone.init(1), "head")
    np.testing.assert_array_equal(kernel(later.with_precision("float64").init(1), "head"), values)
    half = kernel(alone.with_precision("bfloat16").init(1), "head")
    np.testing.assert_array_equal(half, values.astype(jnp.bfloat16))
    assert not np.array_equal(kernel(alone.init(2), "head"), values)
    assert not np.array_equal(kernel(later.init(1), "dense_0"), values)


def test_reuse_copies_by_name_and_reports(caplog):
    model, old = nn.Model(INPUT >> nn.Dense(3) >> nn.Dense(5, name="head")), MODEL.init(7)
    weights = model.init(reuse=old)
    np.testing.assert_array_equal(kernel(weights, "dense_0"), kernel(old, "dense_0"))
    np.testing.assert_array_equal(kernel(weights, "head"), kernel(model.init(), "head"))
    assert "Layers reused: 1. Initialised: 1 (head). Not used: 1 (dense_1)." in caplog.text
    with pytest.raises(ShapeError, match=r"(?s)head.kernel.*missing.*dense_1.*absent.*reuse="):
        model.predict(old, X)
    with pytest.raises(ShapeError, match="needs a new name"):
        nn.Model(INPUT >> nn.Dense(9)).init(reuse=old)


def test_float32_weights_for_a_bfloat16_model_are_refused_until_cast():
    half, weights = MODEL.with_precision("bfloat16"), MODEL.init()
    with pytest.raises(PrecisionError, match=r"(?s)dense_0.kernel +bfloat16 +float32.*model.cast"):
        half.predict(weights, X)
    found = half.predict(half.cast(weights), X)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, reference(weights, X), atol=0.05)


def test_float64_data_in_a_float32_model_equals_data_cast_beforehand():
    weights = MODEL.init()
    found = MODEL.predict(weights, X)
    assert (type(found), found.dtype) == (np.ndarray, np.float32)
    np.testing.assert_array_equal(found, MODEL.predict(weights, X.astype(np.float32)))


def test_float64_and_float32_models_live_side_by_side_in_threads():
    def run(model):
        weights = model.init()
        return model.predict(weights, X), reference(weights, X)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [WIDE, MODEL] * 4))
    for (found, expected), dtype in zip(results, [np.float64, np.float32] * 4, strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=1e-14 if dtype is np.float64 else 1e-5)
    assert jnp.asarray(X).dtype == np.float32


def test_a_float64_model_under_a_users_jit_needs_its_scope():
    weights = WIDE.init()
    with pytest.raises(PrecisionError, match=r"model.precision.scope\(\)"):
        jax.jit(WIDE.apply)(weights, X)
    with WIDE.precision.scope():
        np.testing.assert_allclose(jax.jit(WIDE.apply)(weights, X), reference(weights, X), 1e-12)
        assert jax.eval_shape(MODEL.apply, MODEL.init(), X).dtype == np.float32


def test_predict_batches_in_order_and_agrees_with_eager():
    weights = MODEL.init()
    for found in (
        MODEL.predict(weights, X, batch_size=4),
        MODEL.predict(weights, data.from_arrays(X).batch(4)),
        MODEL.predict(weights, X, mode="eager"),
    ):
        np.testing.assert_allclose(found, reference(weights, X), atol=1e-5)


def test_several_inputs_and_outputs_go_by_name():
    scale = nn.Input("scale", (None, 1), default=2)
    model = nn.Model({"scaled": INPUT * scale, "ids": nn.Input("ids", (None,), "int64") + 1})
    found = model.predict(model.init(), {"ids": np.arange(10), "x": X}, batch_size=8)
    np.testing.assert_allclose(found["scaled"], 2 * X, rtol=1e-6)
    assert found["ids"].tolist() == list(range(1, 11))
    for inputs, error, message in [
        (X, DataError, "pass a dict by name"),
        ({"x": X}, DataError, "lacks the input 'ids'"),
        ({"x": X, "idz": X}, DataError, "Did you mean 'ids'"),
        ({"x": X, "ids": np.arange(3)}, ShapeError, "3 rows, but 'x' has 10"),
    ]:
        with pytest.raises(error, match=message):
            model.predict(model.init(), inputs)


def with_value(value):
    x = X.copy()
    x[9, 2] = value
    return x


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (with_value(1e39), DataError, r"1e\+39 at row 9, column 2.*too large for float32"),
        (with_value(np.nan), DataError, "nan at row 9, column 2"),
        (X[0], ShapeError, r"x\[None\]"),
        (X[:, :3], ShapeError, r"needs shape \(None, 4\), but the data has shape \(10, 3\)"),
        (X[:0], DataError, "no rows"),
        (X.astype(str), DataError, "holds text"),
        (data.from_arrays(X).shuffle(0), DataError, r"(?s)shuffled.*shuffle\(None\)"),
    ],
)
def test_bad_data_is_named_with_its_place(x, error, message):
    with pytest.raises(error, match=message):
        MODEL.predict(MODEL.init(), x, batch_size=4)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("bad", [2**32, 10, -1])
def test_an_id_out_of_range_never_wraps(precision, bad):
    model = nn.Model(nn.Input("ids", (None,), "int64") >> nn.Embedding(10, 2), precision)
    with pytest.raises(DataError, match=f"{bad} at row 2"):
        model.predict(model.init(), np.array([0, 1, bad]))


def test_an_index_computed_in_the_graph_raises_or_gives_nan():
    model = nn.Model(nn.Input("ids", (None,), "int32") + 1 >> nn.Embedding(3, 2))
    weights, ids = model.init(), np.int32([0, 2])
    with pytest.raises(DataError, match=r"'embedding_0'.*index 3.*0 to 2"):
        model.predict(weights, ids)
    assert np.isnan(jax.jit(model.apply)(weights, ids)).all()


def test_forward_is_a_pure_training_pass():
    model = nn.Model(INPUT >> nn.BatchNorm() >> nn.Dropout())
    weights, forward = model.init(), jax.jit(model.forward)
    (a, updated), (b, _), (c, _) = (forward(weights, X, jax.random.key(i)) for i in (0, 0, 1))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    np.testing.assert_allclose(updated.state["batch_norm_0"]["mean"], X.mean(0) / 10, atol=1e-6)
    np.testing.assert_array_equal(weights.state["batch_norm_0"]["mean"], 0)
    with pytest.raises(ConfigError, match="random key"):
        model.forward(weights, X, 0)
