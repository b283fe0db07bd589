import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from axonal import ConfigError, DataError, ShapeError, data, nn, train
from axonal.nn.model import boundary_of

X = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(3, dtype=jnp.float32)(x)
        self.sow("losses", "size", x.sum())
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return linen.Dropout(0.5)(x)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.Dense_0 = nnx.Linear(4, 3, kernel_init=lambda *_: jnp.asarray(X[:3].T), rngs=rngs)
        self.BatchNorm_0 = nnx.BatchNorm(3, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.BatchNorm_0(self.Dense_0(x)))


def wrap(module, shape=(None, 4), precision="float32", dtype=None, **options):
    layer = nn.FlaxLayer(module, name="net", **options)
    return nn.Model(nn.Input("x", shape, dtype) >> layer, precision)


@pytest.mark.parametrize("make", [LinenNet, lambda: NnxNet(nnx.Rngs(0))], ids=["linen", "nnx"])
def test_state_randomness_and_float64_accuracy(make):
    model = wrap(make(), precision="float64")
    weights = model.init()
    assert set(weights.state["net"]) == {"BatchNorm_0.mean", "BatchNorm_0.var"}
    hidden = X.astype(float) @ np.asarray(weights.params["net"]["Dense_0.kernel"])
    np.testing.assert_allclose(model.predict(weights, X), hidden / np.sqrt(1 + 1e-5), rtol=1e-12)

    with model.precision.scope():
        forward = jax.jit(model.forward)
        (first, updated), (other, _) = (forward(weights, X, jax.random.key(i)) for i in (0, 1))
    model.check(updated)
    np.testing.assert_allclose(updated.state["net"]["BatchNorm_0.mean"], hidden.mean(0) / 10, 1e-12)
    kept = np.asarray(first) != 0
    assert (kept != (np.asarray(other) != 0)).any()
    expected = 2 * (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5)
    np.testing.assert_allclose(np.asarray(first)[kept], expected[kept], rtol=1e-10)


def test_linen_initial_values_follow_the_seed_and_not_the_policy():
    model = wrap(linen.Dense(3))
    first, wide, other = (
        np.asarray(m.init(seed).params["net"]["kernel"])
        for m, seed in [(model, 0), (model.with_precision("float64"), 0), (model, 1)]
    )
    np.testing.assert_array_equal(first, wide)
    assert not np.array_equal(first, other)


def test_the_users_module_is_left_alone():
    module, cell = NnxNet(nnx.Rngs(0)), linen.GRUCell(2)
    for model in (wrap(module), wrap(linen.RNN(cell), (None, 3, 4))):
        model.with_precision("bfloat16").trace(training=True)
    assert (module.Dense_0.dtype, module.dropout.deterministic) == (None, False)
    assert (cell.dtype, cell.param_dtype) == (None, jnp.float32)
    np.testing.assert_array_equal(module.BatchNorm_0.mean[...], 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: linen.RNN(linen.OptimizedLSTMCell(2)),
        lambda: nnx.RNN(nnx.SimpleCell(4, 2, rngs=nnx.Rngs(0))),
    ],
    ids=["linen", "nnx"],
)
def test_recurrent_carries_follow_the_policy(make):
    model = wrap(make(), (None, 3, 4))
    for preset, dtype in [("float64", "f64"), ("mixed_bfloat16", "bf16")]:
        lines = model.with_precision(preset).trace().splitlines()
        products = [line for line in lines if "= dot_general" in line]
        assert products
        assert all(f":{dtype}[" in line for line in products)


def test_nnx_attention_is_accurate_in_float64():
    module = nnx.MultiHeadAttention(1, 4, decode=False, use_bias=False, rngs=nnx.Rngs(0))
    model = wrap(module, (None, 3, 4), "float64")
    weights, x = model.init(), X.reshape(2, 3, 4).astype(float)
    kernels = {k: np.asarray(v).reshape(4, 4) for k, v in weights.params["net"].items()}
    q, k, v = (x @ kernels[f"{name}.kernel"] for name in ("query", "key", "value"))
    scores = np.exp(q @ k.swapaxes(1, 2) / 2)
    expected = scores / scores.sum(-1, keepdims=True) @ v @ kernels["out.kernel"]
    np.testing.assert_allclose(model.predict(weights, x), expected, atol=1e-13, rtol=0)


def test_a_flax_layer_trains_under_the_policy():
    model = wrap(LinenNet(), precision="mixed_bfloat16")
    dataset = data.from_arrays(X, np.full((6, 3), 5.0)).batch(6)
    run = train.Trainer(model, "mse").fit(dataset, epochs=3, progress=False)
    model.check(run.weights)
    assert (np.asarray(run.weights.params["net"]["BatchNorm_0.bias"]) > 0).all()
    assert np.asarray(run.weights.state["net"]["BatchNorm_0.mean"]).all()


def test_ids_are_checked_against_the_vocabulary():
    model = wrap(linen.Embed(5, 2), (None,), dtype="int32", vocabulary=5)
    with pytest.raises(DataError, match=r"-1 at row 1.*0 to 4"):
        boundary_of(model).on_host(np.array([0, -1]))


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="an instance of"):
        nn.FlaxLayer(linen.Dense)
    with pytest.raises(ShapeError, match=r"FlaxLayer.*\(None, 5\)"):
        wrap(NnxNet(nnx.Rngs(0)), (None, 5))


@pytest.fixture(scope="module")
def ours():
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(3) >> nn.BatchNorm() >> nn.Dropout())
    weights = model.init()
    return model, weights, X @ np.asarray(weights.params["dense_0"]["kernel"])


def test_a_model_inside_a_linen_module(ours):
    model, weights, hidden = ours
    inner = model.to_linen(weights)

    class Outer(linen.Module):
        body: linen.Module

        def __call__(self, x, train=False):
            return 2 * self.body(x, train)

    @jax.jit
    def run(key):
        variables = Outer(inner).init(key, X)
        trained = Outer(inner).apply(variables, X, True, rngs={"dropout": key}, mutable=True)
        return Outer(inner).apply(variables, X), *trained

    inferred, dropped, variables = run(jax.random.key(0))
    np.testing.assert_allclose(inferred, 2 * hidden, rtol=1e-4)
    assert (np.asarray(dropped) == 0).any()
    mean = variables["batch_stats"]["body"]["batch_norm_0"]["mean"]
    np.testing.assert_allclose(mean, hidden.mean(0) / 10, atol=1e-6)


def test_a_model_as_an_nnx_module(ours):
    model, weights, hidden = ours
    module = model.to_nnx(weights, nnx.Rngs(0))
    call = nnx.jit(lambda module: module(X))
    assert not np.array_equal(call(module), call(module))
    model.check(module.weights)
    mean = module.weights.state["batch_norm_0"]["mean"]
    np.testing.assert_allclose(mean, hidden.mean(0) * 0.19, atol=1e-6)
    module.eval()
    gradients = nnx.jit(nnx.grad(lambda module: module(X).sum()))(module)
    np.testing.assert_array_equal(gradients["params"]["batch_norm_0"]["bias"][...], [6, 6, 6])


@pytest.mark.slow
def test_nnx_is_imported_on_use():
    code = "import sys, axonal.nn; assert 'flax.nnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
