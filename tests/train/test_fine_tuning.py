"""Training part of a model: what is chosen, in which dtype, at which rate, and in stages."""

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train
from axonal.errors import ConfigError

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = X.sum(1, keepdims=True)
ROWS = data.from_arrays(X, Y).batch(8)
CHAIN = nn.Input("x", (None, 3)) >> nn.Dense(4, name="body") >> nn.Dense(1, name="head")
MODEL = nn.Model(CHAIN)


def flat(params):
    return {f"{a}/{b}": np.array(x, float) for a, own in params.items() for b, x in own.items()}


def gradients(p):
    """Of the chain's mean squared error, in NumPy."""
    hidden = X @ p["body/kernel"] + p["body/bias"]
    out = 2 * (hidden @ p["head/kernel"] + p["head/bias"] - Y) / len(X)
    back = out @ p["head/kernel"].T
    found = X.T @ back, back.sum(0), hidden.T @ out, out.sum(0)
    return dict(zip(("body/kernel", "body/bias", "head/kernel", "head/bias"), found, strict=True))


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"trainable": "head"}, {"head/kernel", "head/bias"}),
        ({"trainable": "*/bias"}, {"body/bias", "head/bias"}),
        ({"frozen": "*/bias"}, {"body/kernel", "head/kernel"}),
        ({"trainable": ["head", "body/bias"], "frozen": "head/bias"}, {"head/kernel", "body/bias"}),
    ],
)
def test_only_the_chosen_parameters_move(options, trained):
    trainer = train.Trainer(MODEL, "mse", optax.sgd(0.1, momentum=0.9), **options)
    state = trainer.init()
    before, after = flat(state.weights.params), flat(trainer.step(state, (X, Y))[0].weights.params)
    assert set(flat(state.opt_state[0].trace)) == trained
    for name, grad in gradients(before).items():
        moved = name in trained
        np.testing.assert_allclose(after[name], before[name] - 0.1 * moved * grad, 1e-5 * moved)


@pytest.mark.parametrize(("trainable", "kept"), [("*/bias", True), ("batch_norm_0", False)])
def test_statistics_move_only_in_a_layer_that_is_chosen_whole(trainable, kept):
    trainer = train.Trainer(nn.Model(CHAIN >> nn.BatchNorm()), "mse", trainable=trainable)
    state = trainer.init()
    after = trainer.step(state, (X, Y))[0].weights.state
    assert jax.tree.all(jax.tree.map(np.array_equal, state.weights.state, after)) == kept


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("bias", r"Write '\*/bias'"),
        ("*/bais", r"\*/bias"),
        ("haed", "head"),
        ([], "nothing would train"),
        (False, "chosen by name"),
    ],
)
def test_a_choice_of_nothing_is_refused(trainable, message):
    with pytest.raises(ConfigError, match=message):
        train.Trainer(MODEL, "mse", trainable=trainable)


def test_the_summary_counts_single_parameters():
    assert train.Trainer(MODEL, "mse", trainable="*/bias").summary().trainable_params == 5


def test_widened_weights_take_exact_updates_beside_a_bfloat16_base():
    model = nn.Model(CHAIN, nn.Precision.of("bfloat16").widen("head"))
    nudge = optax.stateless(lambda grads, _: jax.tree.map(lambda g: 0 * g + 2.0**-16, grads))
    trainer = train.Trainer(model, "mse", nudge, frozen="body/kernel")
    state = trainer.init()
    old, new = state.weights.params, trainer.step(state, (X, Y))[0].weights.params
    assert (new["body"]["bias"].dtype, new["head"]["kernel"].dtype) == ("bfloat16", "float32")
    assert np.array_equal(new["head"]["kernel"], old["head"]["kernel"] + 2.0**-16)
    assert np.array_equal(new["body"]["kernel"], old["body"]["kernel"])
    assert trainer.audit().ok
    assert "f32[3,4]" not in train.Trainer(model, "mse", trainable="head").trace()
