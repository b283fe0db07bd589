import dataclasses
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from axonal import AxonalError, ConfigError, PrecisionError, ShapeError, nn

VECTOR = nn.Input("x", (None, 4))
REAL = nn.Input("real", (None, "time"), bool)
MASKED = nn.Input("series", (None, "time", 4), mask=REAL)


def names(outputs):
    return [row.name for row in nn.Model(outputs).summary().rows]


def test_names_follow_the_graph_and_no_global_counter():
    for _ in range(2):
        inner = nn.Block(nn.Dense(4), nn.Block(nn.ReLU(), name="inner"), name="outer")
        graph = VECTOR >> nn.Dense(4) >> (nn.ReLU() >> inner) >> nn.Dense(4, name="dense_0")
        assert names(graph) == [
            "dense_1",
            "relu_0",
            "outer/dense_0",
            "outer/inner/relu_0",
            "dense_0",
        ]


def test_a_layer_used_twice_is_stored_once():
    shared, other = nn.Dense(3), nn.Input("other", (None, 4))
    model = nn.Model(shared(VECTOR) + shared(other))
    assert model.summary().total_params == 15
    assert list(model.init().params) == ["dense_0"]
    assert nn.Model(nn.Dense(3)(VECTOR) + nn.Dense(3)(other)).summary().total_params == 30


def test_a_users_block_shares_the_layers_that_it_makes():
    class Gated(nn.Composite):
        def build(self, x):
            return (x >> nn.Dense(4)) * (x >> nn.Dense(4) >> nn.Sigmoid())

    block = Gated()
    model = nn.Model(VECTOR >> block >> block >> Gated())
    assert list(model.graph.params) == [f"gated_{i}/dense_{j}" for i in (0, 1) for j in (0, 1)]


def test_arithmetic_on_nodes():
    y = nn.Input("y", (None, 1))
    model = nn.Model(-(1 - VECTOR) * y / 4 + np.float32(2) / y - 3 * VECTOR)
    a, b = np.arange(8.0).reshape(2, 4), np.array([[2.0], [4.0]])
    found = model.predict(model.init(), {"x": a, "y": b})
    np.testing.assert_allclose(found, -(1 - a) * b / 4 + 2 / b - 3 * a, rtol=1e-6)


def test_layers_nodes_and_models_are_immutable():
    for value, field in [(nn.Dense(2), "units"), (VECTOR, "shape"), (nn.Model(VECTOR), "graph")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, None)


class CentreOverTime(nn.Layer):
    """A user's layer that mixes along time and honours the mask."""

    mixes_rows = False

    def forward(self, scope, x):
        mean = jnp.mean(x, scope.axis("time"), where=scope.mask(), keepdims=True)
        return (x - mean) * scope.param("gain", x.shape[-1:], 2.0)


class Careless(nn.Layer):
    def forward(self, scope, x):
        return jnp.cumsum(x, 1)


class UsesNumpy(nn.Layer):
    def forward(self, scope, x):
        return np.tanh(x)


def test_a_users_layer_gets_its_shape_name_weights_and_mask():
    node = MASKED >> nn.Tanh() >> CentreOverTime()
    assert (node.shape, node.masks) == ((None, "time", 4), {"time": REAL})
    model = nn.Model(node)
    assert model.summary().rows[-1].params["gain"].shape == (4,)
    weights = model.init()
    assert list(weights.params) == ["centre_over_time_0"]
    for length in (3, 5):
        x = np.random.default_rng(0).standard_normal((1, length, 4))
        found = model.predict(weights, {"series": x, "real": np.arange(length)[None] < 2})
        real = np.tanh(x[:, :2])
        np.testing.assert_allclose(found[:, :2], 2 * (real - real.mean(1)), atol=1e-6)


def test_a_layer_that_does_not_say_is_assumed_to_mix_rows():
    assert nn.Model(VECTOR >> Careless()).graph.mixes_rows
    assert not nn.Model(VECTOR >> nn.Dense(2)).graph.mixes_rows


SHARED = nn.Dense(3)
IDS = nn.Input("ids", (None, 4), "int32")
MISTAKES = [
    (lambda: VECTOR + VECTOR >> nn.ReLU(), ConfigError, r"x \+ \(x >> block\)"),
    (lambda: VECTOR + nn.ReLU(), ConfigError, r"nn\.Residual"),
    (lambda: VECTOR >> nn.ReLU, ConfigError, r"ReLU\(\.\.\.\), with parentheses"),
    (lambda: VECTOR >> jnp.tanh, ConfigError, r"nn\.Lambda"),
    (lambda: nn.ReLU()(np.ones((2, 4))), ConfigError, "predict or apply"),
    (lambda: nn.Dense(2)(VECTOR, VECTOR), ConfigError, "given 2 input"),
    (lambda: nn.Dense(0), ConfigError, "units must be a whole number above 0"),
    (lambda: nn.Dense(2.5), ConfigError, "units must be a whole number"),
    (lambda: VECTOR >> nn.Dense(2, kernel_init="glorot"), ConfigError, "Did you mean 'glorot_"),
    (lambda: VECTOR >> UsesNumpy(), ConfigError, r"Use jax\.numpy"),
    (lambda: VECTOR + (VECTOR >> nn.Dense(3)), ShapeError, r"\(None, 4\), \(None, 3\)"),
    (lambda: IDS >> nn.Dense(2), ShapeError, r"nn\.Embedding"),
    (lambda: VECTOR >> nn.Embedding(3, 2), ShapeError, "dtype='int32'"),
    (lambda: MASKED >> nn.Softmax("tmie"), ShapeError, "Did you mean 'time'"),
    (lambda: MASKED >> Careless(), ShapeError, "would ignore"),
    (lambda: nn.Input("x", (None, "time")) >> nn.Dense(2), ShapeError, "'time', which varies"),
    (lambda: nn.Input("x", (None,)) >> nn.Dense(2), ShapeError, r"feature axis, as in \(None, 1"),
    (lambda: nn.Input("x", (30, 3)), ShapeError, "None"),
    (lambda: nn.Input("x", (None, 3), "float64"), PrecisionError, "precision="),
    (lambda: nn.Input("x", (None, 3), mask=REAL), ShapeError, "name that axis"),
    (lambda: nn.Model(nn.Dense(2) >> nn.ReLU()), ConfigError, "Start the chain with an input"),
    (lambda: nn.Model([VECTOR, VECTOR]), ConfigError, "in a dict"),
    (lambda: nn.Model(VECTOR, "flaot64"), ConfigError, "Did you mean 'float64'"),
    (lambda: nn.Model(VECTOR + nn.Input("x", (None, 4))), ConfigError, "two inputs are named 'x'"),
    (lambda: nn.Model(VECTOR >> SHARED >> SHARED), ShapeError, r"\(4, 3\) in one place"),
    (lambda: names(VECTOR >> nn.ReLU(name="a") >> nn.Tanh(name="a")), ConfigError, "used twice"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_a_mistake_raises_a_short_error_on_its_line(mistake, error, message):
    with pytest.raises(AxonalError, match=message) as caught:
        mistake()
    assert caught.type is error
    assert len(str(caught.value).splitlines()) < 25


def work(depth):
    """The lines of Axonal and the JAX calls that run to build and summarise a chain."""
    count = 0

    def tracer(frame, event, argument):
        nonlocal count
        count += 1
        return tracer if frame.f_globals.get("__name__", "").startswith("axonal") else None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        node = VECTOR
        for _ in range(depth // 2):
            node = node >> nn.Residual(Scale())
        model = nn.Model(node)
        text = str(model.summary())
    finally:
        sys.settrace(before)
    assert f"Parameters: {depth // 2:,} " in text
    return count, model


class Scale(nn.Pointwise):
    def forward(self, scope, x):
        scope.param("unused", (), 1.0)
        return x


@pytest.mark.parametrize("depth", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_building_and_summarising_is_linear_work(depth):
    work(2)
    assert work(depth)[0] < 1.02 * 10 * work(depth // 10)[0]


def test_a_graph_of_2000_layers_needs_no_recursion(tmp_path):
    class Skip(nn.Pointwise):
        def forward(self, scope, x):
            return x

    chain = Skip()
    for _ in range(1999):
        chain = chain >> Skip()
    model = nn.Model(VECTOR >> chain)
    assert "skip_1999" in str(model.summary())
    assert len(model.up_to("skip_1500").graph.calls) == 1501
    np.testing.assert_array_equal(model.apply(model.init(), np.ones((1, 4))), [[1, 1, 1, 1]])
    nn.register(Skip)
    nn.save(tmp_path / "deep", model, model.init())
