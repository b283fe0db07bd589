"""ONNX files of whole models, and of layers that Axonal has never seen."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import axonal
from axonal import nn

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def export(tmp_path):
    """Gives the file of a model, and a function that runs it."""

    def export(model, weights=None, **options):
        nn.export(path := tmp_path / "m.onnx", model, weights or model.init(), **options)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        return onnx.load(path), lambda **inputs: session.run(None, inputs)[0]

    return export


def position(x):
    return jnp.abs(x[:, 0] * 3).astype(jnp.int32) % 4


OWN = {
    "while": lambda x: lax.while_loop(lambda y: jnp.abs(y).min() < 9, lambda y: 2 * y, x),
    "switch": lambda x: lax.switch(position(x)[0], [jnp.sin, jnp.cos, jnp.tanh], x),
    "reverse scan": lambda x: (
        lax.scan(lambda c, r: (c + r, c * r), x[:, 0], x.T, reverse=True)[1].T
    ),
    "sort": lambda x: jnp.sort(x) + jnp.argsort(-x) + jnp.median(x, 1, keepdims=True),
    "interp": lambda x: jnp.interp(x, jnp.arange(-1.0, 2), jnp.array([3.0, 1, 2])),
    "digitize": lambda x: jnp.digitize(x, jnp.arange(-1.0, 2), right=True) * 1.0,
    "top_k": lambda x: sum(lax.top_k(x, 2)),
    "scatter": lambda x: x.at[jnp.arange(x.shape[0]), position(x)].add(1).at[:, 1:3].set(7),
    "gather": lambda x: jnp.take_along_axis(x, position(x)[:, None], 1),
    "slices": lambda x: jax.vmap(lambda r, i: lax.dynamic_slice(r, (i,), (3,)))(x, position(x)),
    "update": lambda x: lax.dynamic_update_slice(x, x[:, :2], (0, position(x)[0] + 1)),
    "running": lambda x: jnp.cumprod(x, 1) + lax.cummax(x, 1) + jnp.cumsum(x, 1),
    "integers": lambda x: ((10 * x).astype(int) // 3 + (10 * x).astype(int) % -4).astype(float),
    "rounding": lambda x: jnp.round(x) + lax.round(2 * x) + x % 0.7 + jnp.sign(x),
    "small": lambda x: 1e6 * (jnp.log1p(1e-6 * x) + jnp.expm1(1e-6 * x)),
    "angles": lambda x: jnp.arctan2(x, x[:, ::-1]) + jnp.cbrt(x) + jnp.exp2(x) + x**-2 / 100,
    "einsum": lambda x: jnp.einsum("bi,bj,jk->bki", x, x, jnp.tri(5)),
    "padding": lambda x: jnp.pad(jnp.roll(x, 2, 1), ((0, 0), (2, 1)), "reflect").repeat(2, 1),
    "gradient": lambda x: jax.grad(lambda y: jax.nn.softplus(y[:, ::2]).sum())(x),
}


@pytest.mark.parametrize("function", OWN.values(), ids=OWN)
def test_a_users_own_layer_is_exported(export, function):
    _, run = export(nn.Model(nn.Input("x", (None, 5)) >> nn.Lambda(function)))
    for rows in (1, 4):
        x = np.random.default_rng(rows).normal(size=(rows, 5)).astype(np.float32)
        np.testing.assert_allclose(run(x=x), function(jnp.asarray(x)), rtol=1e-5, atol=1e-5)


def test_convolutions_pools_and_products_are_onnxs_own_operators(export):
    x = nn.Input("image", (None, "height", "width", 3))
    x = x >> nn.Conv(4, 3, padding="same") >> nn.ReLU() >> nn.MaxPool(3, stride=2)
    model = nn.Model(x >> nn.AveragePool(2) >> nn.GlobalAveragePool() >> nn.Dense(2))
    file, run = export(model, sizes={"height": (8, None), "width": (8, None)})
    used = Counter(node.op_type for node in file.graph.node)
    assert [used[op] for op in ("Conv", "MaxPool", "AveragePool", "MatMul", "Gather")] == [
        *(1, 1, 1, 1, 0)
    ]
    axes = file.graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", "height", "width", 3]
    image = model.sample_inputs(2, sizes={"height": 9, "width": 14})
    np.testing.assert_allclose(run(image=image), model.predict(model.init(), image), atol=1e-5)
    with pytest.raises(Exception, match="axis height takes sizes from 8"):
        run(image=image[:, :7])


@pytest.mark.parametrize(
    "pool", [nn.GlobalAveragePool(), nn.GlobalMaxPool(), nn.GlobalLpPool()], ids=str
)
def test_a_global_pool_takes_masked_images_of_any_size(export, pool):
    x = nn.Input("x", (None, "h", "w", 2), mask=nn.Input("mask", (None, "w"), bool))
    model = nn.Model(x >> nn.Conv(4, 3, stride=(2, 1), padding="same") >> pool)
    inputs = model.sample_inputs(2, sizes={"h": 9, "w": 14}) | {"mask": np.arange(14) < [[14], [5]]}
    np.testing.assert_allclose(
        export(model)[1](**inputs), model.predict(model.init(), inputs), atol=1e-5
    )


def test_an_id_out_of_range_gives_nan(export):
    _, run = export(nn.Model(nn.Input("ids", (None,), "int32") >> nn.Embedding(3, 2)))
    assert np.isfinite(run(ids=[0, 2])).all()
    for bad in (-1, 3):
        assert np.isnan(run(ids=[bad])).all()


@pytest.mark.parametrize(
    ("policy", "dtype", "tolerance"), [("float64", "f8", 1e-14), ("mixed_bfloat16", "f4", 1e-6)]
)
def test_float64_is_kept_and_half_precision_is_widened(export, policy, dtype, tolerance):
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(2, name="d") >> nn.Tanh(), policy)
    x, weights = np.random.default_rng(0).normal(size=(4, 3)).astype(dtype), model.init()
    expected = np.tanh(x @ np.asarray(weights.params["d"]["kernel"], np.float64))
    np.testing.assert_allclose(export(model, weights)[1](x=x), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("layer", "policy", "message"),
    [
        (nn.Lambda(lambda x: jnp.fft.fft(x).real, name="mine"), "float32", "complex64|'fft'"),
        (nn.Lambda(jax.scipy.special.digamma, name="mine"), "float32", "'digamma'"),
        (nn.Conv(2, 3, name="mine"), "float64", r"(?s)Conv in float64.*with_precision"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(layer, policy, message, tmp_path):
    model = nn.Model(nn.Input("x", (None, 4, 2)) >> nn.Dense(2) >> layer, policy)
    (path := tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(axonal.ConfigError, match=message) as caught:
        nn.export(path, model, model.init())
    assert "layer 'mine' cannot be exported" in str(caught.value)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_fused_and_ignores_whatever_padding_holds(export, causal):
    real = nn.Input("real", (None, "time"), "bool")
    x = nn.Input("x", (None, "time", 8), mask=real)
    y = x >> nn.Lambda(
        lambda x: 1 / x, mixed_axes=()
    )  # Padding enters as 0, and so becomes infinite.
    keys = y >> nn.Dense(4)
    model = nn.Model(nn.Attention(4, causal)(x, keys, keys) >> nn.LayerNorm() >> nn.GELU())
    values = np.random.default_rng(0).uniform(1, 2, (4, 5, 8)).astype(np.float32)
    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
    proto, run = export(model)
    assert {"Softmax", "LayerNormalization"} <= {node.op_type for node in proto.graph.node}
    expected = model.apply(model.init(), {"x": values, "real": mask})
    np.testing.assert_allclose(run(x=values, real=mask), expected, atol=2e-5, equal_nan=False)
