import jax
import jax.numpy as jnp
import numpy as np
import pytest
from running import assert_equal, build, masked, normal, run

from axonal import ConfigError, PrecisionError, ShapeError, nn
from axonal.nn.execution import compiler

A, B = normal(2, 3), normal(2, 3, seed=1)


def vector(name="a", dtype=None):
    return nn.Input(name, (None, 3), dtype)


def test_nodes_combine_as_in_numpy():
    a, b = vector(), vector("b")
    pairs = [
        (nn.Add()(a, b, b), A + 2 * B),
        (a - b, A - B),
        (a * (b >> nn.Slice(0, 1)), A * B[:, :1]),
        (a / b, A / B),
        (2 / (1 - a), 2 / (1 - A)),
        (-a, -A),
        (a >> nn.Residual(nn.Tanh()), A + np.tanh(A)),
        (a >> nn.Residual(nn.Tanh(), shortcut=nn.ReLU()), A.clip(0) + np.tanh(A)),
        (nn.Concatenate()(a, b, a), np.hstack([A, B, A])),
        (nn.Where()(nn.Lambda(jnp.greater)(a, b), a, nn.Constant([[0]])), np.where(A > B, A, 0)),
    ]
    nodes, expected = zip(*pairs, strict=True)
    for y, array in zip(run(nodes, {"a": A, "b": B}), expected, strict=True):
        assert_equal(y, array)


def test_an_optional_input_is_filled_when_left_out():
    model, weights = build(vector() * nn.Input("gain", (None, 1), default=2))
    assert_equal(model.predict(weights, A), 2 * A)
    assert_equal(model.predict(weights, {"a": A, "gain": [[3], [4]]}), A * [[3], [4]])


def test_a_parameter_is_put_before_every_sequence():
    token = nn.Parameter((1, 1, 3), name="token")
    model, weights = build(nn.Concatenate(1)(token, nn.Input("x", (None, 2, 3))))
    x, value = normal(4, 2, 3), weights.params["token"]["value"]
    assert_equal(model.predict(weights, x), np.hstack([np.tile(value, (4, 1, 1)), x]))


def test_a_constant_keeps_every_digit_and_is_a_copy():
    value = np.full((1, 3), 1 + 2.0**-40)
    y = vector() * nn.Constant(value)
    value[:] = 0
    assert (run(y, np.ones((1, 3))) == 1 + 2.0**-40).all()


def test_a_constant_beyond_float32_needs_float64():
    y = vector() + nn.Constant([[1e39]])
    assert (run(y, A) == 1e39).all()
    with pytest.raises(PrecisionError, match="too large for float32"):
        run(y, A, "float32")


def test_lambda_is_cautious_until_it_states_its_facts():
    x = masked("x", (None, "time"))
    with pytest.raises(ShapeError, match="mask"):
        x >> nn.Lambda(jnp.sin)
    assert nn.Model(vector() >> nn.Lambda(jnp.sin)).graph.mixes_rows
    y = x >> nn.Lambda(jnp.sin, mixes_rows=False, mixed_axes=())
    assert y.masks == x.masks
    assert not nn.Model(y).graph.mixes_rows
    rounded = vector() >> nn.Lambda(jnp.abs, computes_in="compute")
    found = run((rounded, rounded.call.inputs[0] >> nn.Lambda(jnp.abs)), [[257] * 3], "bfloat16")
    assert [y[0, 0] for y in found] == [256, 257]


def test_gaussian_sample_has_the_given_moments_and_adds_its_divergence():
    y = nn.GaussianSample(0.5, name="z")(masked("m", (None, "time")), nn.Input("v", (None, "time")))
    model, weights = build(y, "float32")
    inputs = {
        "m": np.tile([1.0, -2.0, 9.0], (2000, 1)),
        "v": np.tile([np.log(4), 0, 900], (2000, 1)),
        "time": np.tile([True, True, False], (2000, 1)),
    }

    @jax.jit
    def train(inputs):
        result = compiler.run(model.graph, model.precision, weights, inputs, key=jax.random.key(0))
        return result.values[y], result.losses["z"]

    z, loss = jax.device_get(train(inputs))
    assert_equal([z[:, :2].mean(0), z[:, :2].std(0)], [[1, -2], [2, 1]], 0.08)
    assert_equal(loss, np.full(2000, 0.5 * ((1 + 4 - 1 - np.log(4)) / 2 + 2)), 1e-6)
    assert (model.predict(weights, inputs, 2000)[:, :2] == [1, -2]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Constant(["a"]), "holds numbers"),
        (lambda: nn.Constant([[1], [2, 3]]), "holds numbers"),
        (lambda: nn.Constant([1, np.nan]), "NaN"),
        (lambda: nn.Constant([2**32]), "32 bits"),
        (lambda: nn.Parameter((None, 3)), "without the batch axis"),
        (lambda: nn.Parameter(3, "zero"), "Did you mean 'zeros'"),
        (lambda: nn.Lambda(3), "a function"),
        (lambda: nn.Lambda(jnp.sin, mixed_axes=1), "a tuple of axes"),
        (lambda: vector() >> nn.Lambda(np.sin), "jax.numpy"),
        (lambda: nn.GaussianSample(-1), "at least 0"),
        (lambda: nn.Concatenate()(vector()), "given 1 input"),
    ],
)
def test_invalid_options_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (nn.Concatenate(), [(2, 3), (3,)], "equal rank"),
        (nn.Concatenate(), [(2, 3), (1, 3)], "equal on every axis but -1"),
        (nn.Concatenate(0), [(3,), (3,)], "batch axis"),
        (nn.Where(), [(3,)] * 3, "must be bool"),
        (nn.GaussianSample(), [(3,), (1,)], "same shape"),
        (nn.Add(), [(3,), (2,)], "equal, or 1"),
        (nn.Multiply(), [(3,), (3, 3)], "equal rank"),
    ],
)
def test_impossible_shapes_are_explained(layer, shapes, message):
    with pytest.raises(ShapeError, match=message):
        layer(*(nn.Input(f"x{i}", (None, *shape)) for i, shape in enumerate(shapes)))


def test_ids_that_would_wrap_are_not_joined():
    with pytest.raises(ShapeError, match="one dtype"):
        nn.Concatenate()(vector("a", "uint32"), vector("b", "int32"))
