"""Losses over several outputs, or with no target, against NumPy."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

from axonal import data, nn, train
from axonal.core.errors import AxonalWarning, ConfigError, DataError, ShapeError

RNG = np.random.default_rng(0)
X, LABELS, WEIGHT = RNG.normal(size=(11, 3)), RNG.integers(0, 2, 11), RNG.uniform(size=11)
INPUT = nn.Input("x", (None, 3))
MODEL = nn.Model({name: INPUT >> nn.Dense(2, use_bias=False, name=name) for name in "ab"})
WEIGHTS = MODEL.init()
A, B = (np.array(WEIGHTS.params[name]["kernel"], float) for name in "ab")


def contrast(a, b):
    return optax.softmax_cross_entropy_with_integer_labels(a @ b.T, jnp.arange(len(a)))


@train.row_wise
def distance(a, b):
    return jnp.square(a - b).sum(-1)


def test_a_contrastive_loss_sees_a_short_batch_without_padding():
    trainer = train.Trainer(MODEL, train.JointLoss(contrast), optax.sgd(0.1))
    run = trainer.fit(data.from_arrays(X).batch(8), weights=WEIGHTS, progress=False)
    a, b, total = A, B, 0
    for x in X[:8], X[8:]:
        logits = x @ a @ (x @ b).T
        total -= np.trace(log_softmax(logits, 1))
        slope = (softmax(logits, 1) - np.eye(len(x))) / len(x)
        a, b = a - 0.1 * x.T @ slope @ x @ b, b - 0.1 * x.T @ slope.T @ x @ a
    assert run.history["loss"] == pytest.approx([total / 11], 1e-5)
    np.testing.assert_allclose(run.weights.params["b"]["kernel"], b, 1e-4)


def test_rows_that_are_compared_are_never_tiled_and_accumulating_is_told():
    with pytest.raises(ConfigError, match="mixes rows"):
        train.Trainer(MODEL, train.JointLoss(contrast), plan=nn.Plan(tile=4))
    with pytest.warns(AxonalWarning, match="only the rows of one batch"):
        train.Trainer(MODEL, train.JointLoss(contrast), accumulate=2)


@pytest.mark.slow
def test_distillation_is_exact_with_weights_padding_tiles_and_accumulation():
    loss = {"a": "cross_entropy", "match": train.JointLoss(distance, ["a", "b"])}
    options = {"loss_weights": {"match": 0.5}, "accumulate": 2, "plan": nn.Plan(tile=4)}
    trainer = train.Trainer(MODEL, loss, optax.sgd(0.1), frozen="b", **options)
    run = trainer.fit(data.from_arrays(X, LABELS, WEIGHT).batch(8), weights=WEIGHTS, progress=False)
    gap = X @ (A - B)
    assert run.history["match_loss"] == pytest.approx([np.average((gap**2).sum(1), weights=WEIGHT)])
    slope = WEIGHT[:, None] * (softmax(X @ A, 1) - np.eye(2)[LABELS] + gap) / 11
    np.testing.assert_allclose(run.weights.params["a"]["kernel"], A - 0.1 * X.T @ slope, 1e-5)


def test_a_target_comes_last_and_is_checked():
    signed = train.row_wise(lambda b, a, y: (b - 2 * a)[:, 0] * y)
    trainer = train.Trainer(MODEL, {"pair": train.JointLoss(signed, ["b", "a"], target=True)})
    logs = trainer.evaluate(WEIGHTS, data.from_arrays(X, {"pair": WEIGHT}).batch(8))
    assert logs["loss"] == pytest.approx(np.mean((X @ (B - 2 * A))[:, 0] * WEIGHT), 1e-5)
    with pytest.raises(DataError, match="no target for the loss 'pair'"):
        trainer.evaluate(WEIGHTS, data.from_arrays(X).batch(8))
    with pytest.raises(DataError, match="row 0"):
        trainer.evaluate(WEIGHTS, data.from_arrays(X, WEIGHT * np.nan).batch(8))
    with pytest.raises(ConfigError, match="batch of your own"):
        trainer.audit()


def test_masked_positions_do_not_count():
    steps = nn.Input("x", (None, "time", 1), mask=nn.Input("real", (None, "time"), "bool"))
    model = nn.Model(steps * 2)
    rows = data.from_arrays({"x": X[..., None], "real": X > -0.5}).batch(11)
    logs = train.Trainer(model, train.JointLoss(jnp.square)).evaluate(model.init(), rows)
    assert logs["loss"] == pytest.approx(np.mean(4 * X[X > -0.5] ** 2), 1e-5)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="unknown output 'c'"):
        train.Trainer(MODEL, train.JointLoss(distance, ["a", "c"]))
    with pytest.raises(ConfigError, match="class_weight"):
        train.Trainer(MODEL, train.JointLoss(distance), class_weight={0: 2.0})
    with pytest.raises(ShapeError, match="Leave the mean"):
        train.Trainer(MODEL, train.JointLoss(lambda a, b: (a * b).mean())).audit()
