"""A run goes on from a state: with another rate or scale, or after a pickle."""

import math
import pickle

import jax
import numpy as np
import optax
import pytest

from axonal import AxonalWarning, ConfigError, data, nn, train

X = np.random.default_rng(0).normal(size=(16, 3))
Y = X @ [1.0, -2.0, 0.5]
MODEL = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(1))
QUIET = {"progress": False}


def rows(x=X, y=Y, weight=None):
    return data.from_arrays(x, y, weight).batch(8)


def injected(rate):
    return train.Trainer(MODEL, "mse", optax.inject_hyperparams(optax.sgd)(rate))


@pytest.mark.parametrize("by", ["resume", "state"])
def test_a_new_injected_rate_takes_effect(tmp_path, by):
    first = injected(0.1).fit(rows(), 1, resume=tmp_path, **QUIET)
    start = {"resume": tmp_path} if by == "resume" else {"state": first.state}
    found = injected(0.01).fit(rows(), 2, **start, **QUIET)
    reference = train.Trainer(MODEL, "mse", optax.sgd(0.01))
    expected = reference.fit(rows(), weights=first.weights, **QUIET)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-6), found.weights, expected.weights
    )


def test_an_injected_rate_that_a_handler_has_set_stays(tmp_path):
    def lower(event):
        state = event.state
        state.opt_state.hyperparams["learning_rate"] = np.float32(0.03125)
        event.replace_state(state)

    trainer = injected(0.1)
    trainer.fit(rows(), 1, handlers=[lower], resume=tmp_path, **QUIET)
    run = trainer.fit(rows(), 2, resume=tmp_path, **QUIET)
    assert run.state.opt_state.hyperparams["learning_rate"] == 0.03125


def at_scale(optimizer, scale):
    trainer = train.Trainer(MODEL, "mse", optimizer)
    state = trainer.init().replace(lr_scale=np.float32(scale))
    return trainer.fit(rows(), 6, state=state, **QUIET).weights


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.contrib.schedule_free_adamw(rate, weight_decay=0.1),
        lambda rate: optax.chain(optax.clip(1.0), optax.contrib.schedule_free_sgd(rate)),
        lambda rate: optax.lookahead(optax.adam(rate), 3, 0.5),
        optax.adamw,
    ],
)
def test_a_scale_on_the_updates_equals_a_smaller_rate(make):
    found, expected = at_scale(make(0.3), 0.1), at_scale(make(0.03), 1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)


def test_the_average_of_a_schedule_free_optimizer_comes_to_rest_with_the_scale():
    trainer = train.Trainer(MODEL, "mse", optax.contrib.schedule_free_adamw(0.3))
    run = trainer.fit(rows(), 3, **QUIET)
    later = trainer.fit(rows(), 30, state=run.state.replace(lr_scale=np.float32(1e-6)), **QUIET)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), later.weights, run.weights
    )


def test_early_stopping_says_so_and_the_plot_marks_the_kept_epoch(fit, scripted, capsys, tmp_path):
    run = fit(9, scripted(3, 1, 2, 2), train.EarlyStopping("score_loss", 2), progress=True)
    assert capsys.readouterr().out.splitlines()[-1] == (
        "Stopped early at epoch 4: no better score_loss in 2 epochs. "
        "Kept the weights of epoch 2, with score_loss 1."
    )
    assert run.history.kept_epoch == 2
    (axes,) = run.history.plot("loss", path=tmp_path / "p.png").axes
    (line,) = (line for line in axes.lines if line.get_label() == "kept epoch 2")
    assert list(line.get_xdata()) == [2, 2]
    fit(9, scripted(3, 1, 2, 2), train.EarlyStopping("score_loss", 2))
    assert capsys.readouterr().out == ""


def test_going_on_from_replaced_weights_is_told(fit, scripted):
    stopping = train.EarlyStopping("score_loss")
    fit(3, state=fit(2, scripted(2, 1), stopping).state)  # The best weights are the last.
    for handlers in ([scripted(1, 2), stopping], [train.AverageWeights()]):
        run = fit(2, *handlers)
        with pytest.warns(AxonalWarning, match=f"{type(handlers[-1]).__name__} replaced the last"):
            fit(3, state=run.state)
        fit(1, weights=run.weights)


@pytest.mark.parametrize("order", [1, -1])
def test_two_handlers_that_choose_the_final_weights_are_refused(fit, order):
    handlers = [train.EarlyStopping(), train.AverageWeights()][::order]
    with pytest.raises(ConfigError, match="would each choose the run's final weights"):
        fit(1, *handlers)
    fit(1, train.EarlyStopping(restore_best=False), train.AverageWeights())


def test_the_last_value_logged_at_a_step_joins_its_epoch(fit, tmp_path):
    rate = train.on("step", lambda e: e.log(lr=1 / e.step), every_steps=2, adds="lr")
    rare = train.on("step", lambda e: e.log(rare=1), every_steps=5 * 2, adds="rare")
    history = fit(3, rate, rare, train.CSVLog(tmp_path / "log.csv")).history
    assert history["lr"] == [1 / 4, 1 / 10, 1 / 14]
    assert [math.isnan(value) for value in history["rare"]] == [True, False, True]
    assert data.read_table(tmp_path / "log.csv")["lr"].to_pylist() == history["lr"]


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_models_trainers_and_runs_come_back_from_a_pickle(precision, bits):
    graph = nn.Input("x", (None, 3)) >> nn.Dense(4) >> nn.Lambda(lambda x: x * 2) >> nn.BatchNorm()
    model = nn.Model(graph >> nn.Dense(1), precision)
    trainer = train.Trainer(model, lambda p, y: (p - y)[:, 0] ** 2, optax.adam(0.1), ["mae"])
    table = data.from_table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y}, [*"abc"], "y")
    run = trainer.fit(table.batch(8), **QUIET)
    expected = model.predict(run.weights, X)
    new_model, new_trainer, new_run = pickle.loads(pickle.dumps((model, trainer, run)))
    assert bits(new_run) == bits(run)
    assert new_run.encoding == new_run.weights.encoding == table.encoding
    np.testing.assert_array_equal(new_model.predict(new_run.weights, X), expected, strict=True)
    pairs = (trainer, run), (new_trainer, new_run)
    first, second = (t.fit(table.batch(8), 2, state=r.state, **QUIET) for t, r in pairs)
    assert bits(first) == bits(second)


def test_a_deep_model_and_a_custom_trainer_pickle():
    node = nn.Input("x", (None, 3))
    for _ in range(400):
        node = node >> nn.ReLU()
    assert len(pickle.loads(pickle.dumps(nn.Model(node))).graph.calls) == 400
    custom = train.CustomTrainer(lambda state, batch, key: (state + 1, {"loss": state}))
    custom.fit(rows(), state=0.0, **QUIET)
    assert pickle.loads(pickle.dumps(custom)).fit(rows(), state=0.0, **QUIET).weights == 2
