"""Training part of a model: what is chosen, in which dtype, at which rate, and in stages."""

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train
from axonal.core.errors import CheckpointError, ConfigError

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


def fit(trainer, epochs, rows=ROWS, **options):
    return trainer.fit(rows, epochs, progress=False, **options)


def test_each_parameter_gets_the_rate_and_decay_of_its_first_pattern():
    decaying = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.01))
    groups = train.by_layer({"*/bias": optax.sgd(0.3), "head": optax.sgd(0.1), "*": decaying})
    trainer = train.Trainer(MODEL, "mse", optax.chain(optax.clip_by_global_norm(1.0), groups))
    state = trainer.init()
    before, after = flat(state.weights.params), flat(trainer.step(state, (X, Y))[0].weights.params)
    grads = gradients(before)
    norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
    assert norm > 1
    for name, grad in grads.items():
        rate, decay = {"head/kernel": (0.1, 0), "body/kernel": (0.01, 0.5)}.get(name, (0.3, 0))
        expected = before[name] - rate * (grad / norm + decay * before[name])
        np.testing.assert_allclose(after[name], expected, 1e-5)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"haed": "sgd", "*": "sgd"}, "haed.*head"),
        ({"*": "sgd", "head": "sgd"}, "narrower pattern first"),
        ({"head": "sgd"}, "no optimizer for 'body/bias'"),
        ({"*": 1e-3}, "name or an Optax transformation"),
        (["head"], "dict from patterns"),
    ],
)
def test_groups_that_would_be_ignored_are_refused(groups, message):
    with pytest.raises(ConfigError, match=message):
        train.Trainer(MODEL, "mse", train.by_layer(groups)).init()


@pytest.mark.slow
def test_unfreezing_keeps_the_moments_and_starts_the_new_ones_with_their_own_count():
    optimizer = train.by_layer({"head": optax.adam(0.1), "*": optax.adam(0.01)})
    first = fit(train.Trainer(MODEL, "mse", optimizer, trainable="head"), 3)
    second = fit(train.Trainer(MODEL, "mse", optimizer), 5, state=first.state)
    params = flat(MODEL.init().params)
    moments = dict.fromkeys(params, (0, 0, 0))
    for step in range(5):
        for name, grad in gradients(params).items():
            if (head := name.startswith("head")) or step >= 3:
                count, m, v = moments[name]
                moments[name] = count, m, v = (
                    count + 1,
                    0.9 * m + 0.1 * grad,
                    0.999 * v + 0.001 * grad**2,
                )
                change = m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8)
                params[name] = params[name] - (0.1 if head else 0.01) * change
    for name, value in flat(second.weights.params).items():
        np.testing.assert_allclose(value, params[name], atol=2e-5)


@pytest.mark.slow
def test_a_stage_starts_with_steps_of_the_usual_size_and_refuses_what_it_cannot_keep():
    def stages(first, second):
        state = fit(train.Trainer(MODEL, "mse", first, frozen="body"), 1).state
        return fit(train.Trainer(MODEL, "mse", second), 2, state=state)

    adam = optax.adam(0.01)
    state = fit(train.Trainer(MODEL, "mse", adam, frozen="body"), 300).state
    after = fit(train.Trainer(MODEL, "mse", adam), 301, state=state).weights
    step = after.params["body"]["kernel"] - state.weights.params["body"]["kernel"]
    np.testing.assert_allclose(np.abs(step), 0.01, 1e-2)  # Adam's first step is its rate.
    with pytest.raises(ConfigError, match="another kind of optimizer"):
        stages("adam", optax.sgd(0.1, momentum=0.9))
    with pytest.raises(ConfigError, match="in one array"):
        stages(*[optax.flatten(optax.adam(0.1))] * 2)


@pytest.mark.slow
def test_a_stage_applies_the_gradients_that_were_still_accumulating(pause):
    options = {"optimizer": optax.sgd(0.1), "accumulate": 2}
    rows = data.from_arrays(np.tile(X, (2, 1)), np.tile(Y, (2, 1))).batch(8)
    first = fit(
        train.Trainer(MODEL, "mse", trainable="head", **options), 1, rows, handlers=[pause(1)]
    )
    second = fit(
        train.Trainer(MODEL, "mse", trainable="body", **options), 1, rows, state=first.state
    )
    start, end = flat(MODEL.init().params), flat(second.weights.params)
    expected = start["head/kernel"] - 0.1 * gradients(start)["head/kernel"]
    np.testing.assert_allclose(end["head/kernel"], expected, 1e-5)


def test_layers_held_in_inference_drop_nothing_and_keep_their_statistics():
    model = nn.Model(CHAIN >> nn.Block(nn.BatchNorm() >> nn.Dropout(0.5), name="held"))
    trainer = train.Trainer(model, "mse", inference="held")
    state = trainer.init()
    new, logs = trainer.step(state, (X, Y))
    assert logs["loss"] == pytest.approx(np.mean((model.predict(state.weights, X) - Y) ** 2), 1e-5)
    assert jax.tree.all(jax.tree.map(np.array_equal, state.weights.state, new.weights.state))
    assert not any(
        jax.tree.leaves(jax.tree.map(np.array_equal, state.weights.params, new.weights.params))
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"inference": "body"}, {"frozen": "*/bias"}])
def test_a_checkpoint_notices_another_choice(change, tmp_path):
    fit(train.Trainer(MODEL, "mse", "sgd"), 1, resume=tmp_path)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        fit(train.Trainer(MODEL, "mse", "sgd", **change), 2, resume=tmp_path)


@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_steps_loss_gradient_norm_and_rate_are_logged(accumulate):
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda count: 0.1 / (count + 1))
    names = ["step_loss", "gradient_norm", "learning_rate"]
    trainer = train.Trainer(MODEL, "mse", optimizer, logs=names, accumulate=accumulate)
    # Each update sees all the rows, in one batch or two.
    rows = data.from_arrays(np.tile(X, (2, 1)), np.tile(Y, (2, 1))).batch(8 // accumulate)
    seen, state = [], trainer.init().replace(lr_scale=np.float32(0.5))
    watch = train.on("step", lambda event: seen.append(dict(event.logs)), every_steps=accumulate)
    run = fit(trainer, 1, rows, state=state, handlers=[watch], validation=ROWS)
    p = flat(state.weights.params)
    for logs, rate in zip(seen, (0.05, 0.025), strict=True):
        errors = (X @ p["body/kernel"] + p["body/bias"]) @ p["head/kernel"] + p["head/bias"] - Y
        grads = gradients(p)
        norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
        expected = np.mean(errors[-8 // accumulate :] ** 2), norm, rate
        assert [logs[name] for name in names] == pytest.approx(expected, 1e-5)
        p = {name: p[name] - rate * grads[name] for name in p}
    assert list(run.history) == ["loss", *names, "val_loss"]
    assert run.history["step_loss"] == [seen[-1]["step_loss"]]


@pytest.mark.slow
def test_rates_are_logged_by_name_or_group_and_a_hidden_one_is_refused():
    def logs(optimizer):
        trainer = train.Trainer(MODEL, "mse", optimizer, logs="learning_rate")
        return {
            k: float(v) for k, v in trainer.step(trainer.init(), (X, Y))[1].items() if k != "loss"
        }

    sgd = optax.inject_hyperparams(optax.sgd)
    assert logs("sgd") == {"learning_rate": pytest.approx(0.01)}
    groups = train.by_layer({"head": sgd(0.5), "*": sgd(0.25)})
    assert logs(groups) == {"learning_rate/head": 0.5, "learning_rate/*": 0.25}
    with pytest.raises(ConfigError, match="inject_hyperparams"):
        logs(optax.sgd(0.1))
    with pytest.raises(ConfigError, match="gradient_norm"):
        train.Trainer(MODEL, "mse", logs=["grad_norm"])
