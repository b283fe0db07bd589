import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from running import assert_equal, build, masked, normal

from axonal import ConfigError, ShapeError, data, nn, train

PRESETS = ("float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16")
SEQUENCE = (None, "time", 3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(params, steps, h, c):
    """One unpadded sequence, in NumPy."""
    outputs = []
    for x in steps:
        gates = x @ params["kernel"] + h @ params["recurrent_kernel"] + params["bias"]
        i, f, g, o = np.split(gates, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(h)
    return np.reshape(outputs, (len(steps), len(h))), h, c


def test_both_directions_skip_padding_wherever_it_lies():
    state = [nn.Input(f"s{i}", (None, 2)) for i in range(4)]
    layer = nn.Bidirectional(nn.LSTM(2, return_sequences=True, return_state=True), name="both")
    model, weights = build(layer(masked("x", SEQUENCE), *state))
    mask = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)
    x, start = normal(4, 4, 3), normal(4, 4, 2, seed=1)
    inputs = {"x": x, "time": mask} | {f"s{i}": part for i, part in enumerate(start)}
    y, *final = model.predict(weights, inputs).values()
    for row, real in enumerate(mask):
        ahead, *first = lstm(weights.params["both/forward"], x[row, real], *start[:2, row])
        back, *second = lstm(weights.params["both/backward"], x[row, real][::-1], *start[2:, row])
        assert_equal(y[row, real], np.concatenate([ahead, back[::-1]], 1))
        assert not y[row, ~real].any()
        assert_equal([part[row] for part in final], first + second)


def test_gru_resets_after_the_product():
    model, weights = build(nn.Input("x", SEQUENCE) >> nn.GRU(2))
    params, x, h = weights.params["gru_0"], normal(2, 3, 3), np.zeros((2, 2))
    for step in x.swapaxes(0, 1):
        a = np.split(step @ params["kernel"] + params["bias"], 3, 1)
        b = np.split(h @ params["recurrent_kernel"], 3, 1)
        r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        h = z * h + (1 - z) * np.tanh(a[2] + r * (b[2] + params["recurrent_bias"]))
    assert_equal(model.predict(weights, x), h)


def test_an_initial_state_can_be_learned():
    start = nn.Parameter((1, 2), name="start")
    layer = nn.SimpleRNN(2, activation="relu", use_bias=False, name="rnn")
    model, weights = build(layer(nn.Input("x", SEQUENCE), start))
    params, x = weights.params["rnn"], normal(4, 1, 3)
    total = (
        x[:, 0] @ params["kernel"] + weights.params["start"]["value"] @ params["recurrent_kernel"]
    )
    assert set(params) == {"kernel", "recurrent_kernel"}
    assert_equal(model.predict(weights, x), np.maximum(total, 0))


def test_lstm_starts_with_forget_bias_one_and_an_orthogonal_kernel():
    params = nn.Model(nn.Input("x", SEQUENCE) >> nn.LSTM(2)).init().params["lstm_0"]
    kernel = np.asarray(params["recurrent_kernel"])
    assert params["kernel"].shape == (3, 8)
    assert params["bias"].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert_equal(kernel @ kernel.T, np.eye(2), 1e-6)


@pytest.mark.parametrize("kind", [nn.SimpleRNN, nn.GRU, nn.LSTM, nn.ConvLSTM])
def test_the_carry_keeps_the_compute_dtype_under_every_preset(kind):
    spatial = (2,) * (kind is nn.ConvLSTM)
    state = [nn.Input(name, (None, *spatial, 2)) for name in kind.state_names]
    y = kind(2)(masked("x", (None, "time", *spatial, 3)), *state)
    for preset in PRESETS:
        model = nn.Model(y, preset)
        inputs = model.sample_inputs(2, sizes={"time": 3})
        with model.precision.scope():
            program = jax.make_jaxpr(model.apply)(model.weight_specs, inputs)
        (loop,) = [step for step in program.eqns if step.primitive.name == "scan"]
        assert {part.aval.dtype for part in loop.outvars} == {model.precision.compute}


def test_a_subclass_can_replace_the_loop():
    class Summing(nn.LSTM):
        def recur(self, scope, x, carry, mask):
            outputs = jnp.cumsum(x @ self.input_weights(scope, x)[0][:, :2], 0)
            return (outputs[-1], carry[1]), outputs

    model, weights = build(nn.Input("x", SEQUENCE) >> Summing(2, use_bias=False, name="own"))
    x = normal(2, 4, 3)
    assert_equal(model.predict(weights, x), x.sum(1) @ weights.params["own"]["kernel"][:, :2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTM(0), "units must be a whole number above 0"),
        (lambda: nn.SimpleRNN(2, activation="tan"), "Did you mean 'tanh'"),
        (lambda: nn.ConvLSTM(2, 0), "kernel_size"),
        (lambda: nn.Bidirectional(nn.Dense(2)), "a recurrent layer"),
        (lambda: nn.Bidirectional(nn.LSTM), "with parentheses"),
        (lambda: nn.Bidirectional(nn.GRU(2, reverse=True)), "without reverse"),
        (lambda: nn.Bidirectional(nn.LSTM(2))(*[nn.Input("x", SEQUENCE)] * 2), "4 nodes in all"),
    ],
)
def test_invalid_options_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (nn.LSTM(2), [(None, 3)], r"LSTM.*\(None, 3\).*\(batch, time, features\)"),
        (nn.LSTM(2), [(None, 4, 3), (None, 2)], "initial state is h and c"),
        (nn.GRU(2), [(None, 4, 3), (None, 3)], r"of shape \(None, 2\)"),
        (nn.ConvLSTM(2), [(None, 4, 3)], "1 to 3 spatial axes"),
        (nn.ConvLSTM(2, (3, 3)), [(None, 4, 5, 3)], "one for each"),
    ],
)
def test_impossible_shapes_are_explained(layer, shapes, message):
    with pytest.raises(ShapeError, match=message):
        layer(*(nn.Input(f"x{i}", shape) for i, shape in enumerate(shapes)))


def test_a_mask_on_a_spatial_axis_is_refused():
    with pytest.raises(ShapeError, match="only axis 1"):
        masked("x", (None, 4, "time", 3)) >> nn.ConvLSTM(2)


def test_stacked_lstms_with_dropout_keep_every_leafs_type_under_each_optimizer():
    stack = nn.LSTM(2, True) >> nn.Dropout(0.2) >> nn.LSTM(2) >> nn.Dense(1)
    model = nn.Model(nn.Input("x", (None, 4, 3)) >> stack, "mixed_bfloat16")
    batch = data.Batch(normal(2, 4, 3), normal(2, 1), None)
    for optimizer in (optax.adam, optax.rmsprop, optax.adagrad, optax.yogi):
        trainer = train.Trainer(model, "mse", optimizer(1e-3))
        state = trainer.init()
        after, _ = jax.eval_shape(trainer.step, state, batch)
        assert jax.tree.map(lambda leaf: leaf.dtype, after) == jax.tree.map(
            lambda leaf: leaf.dtype, state
        )
        assert {leaf.dtype.name for leaf in jax.tree.leaves(after.opt_state)} <= {
            "float32",
            "int32",
        }
