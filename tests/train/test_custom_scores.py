"""Metrics and loss scaling in a custom step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from axonal import data, train
from axonal.core.errors import ConfigError, DivergenceError

RNG = np.random.default_rng(0)
X, Y, WEIGHT = RNG.normal(size=(11, 1)), RNG.integers(0, 2, 11), RNG.uniform(size=11)
ROWS = data.from_arrays(X, Y, WEIGHT).batch(8)


def measure(state, batch):
    return {"loss": state, "prediction": batch.x}


@pytest.mark.slow
def test_metrics_are_exact_over_uneven_weighted_batches():
    metrics = [train.F1(task="binary"), train.RocAuc(task="binary")]
    trainer = train.CustomTrainer(lambda s, b, key: (s, measure(s, b)), measure, metrics=metrics)
    history = trainer.fit(ROWS, state=1.0, validation=ROWS, progress=False).history
    assert list(history) == ["loss", "f1", "roc_auc", "val_loss", "val_f1", "val_roc_auc"]
    assert history["f1"] == pytest.approx([f1_score(Y, X > 0, sample_weight=WEIGHT)])
    assert history["val_roc_auc"] == pytest.approx([roc_auc_score(Y, X, sample_weight=WEIGHT)])


def test_a_metric_takes_the_steps_own_target_and_needs_a_prediction():
    def fit(logs):
        trainer = train.CustomTrainer(lambda s, batch, key: (s, logs(batch.x)), metrics=["rmse"])
        return trainer.fit(data.from_arrays(X).batch(11), state=1.0, progress=False).history

    assert fit(lambda x: {"prediction": x, "target": x + 3})["rmse"] == pytest.approx([3])
    with pytest.raises(ConfigError, match="'prediction': logits"):
        fit(lambda x: {"loss": x})
    with pytest.raises(ConfigError, match="add 'target'"):
        fit(lambda x: {"prediction": x})


def descend(slope, precision, steps):
    """Steps of size 1 on a line with this slope, whose gradient passes through float16."""

    def step(state, batch, key, loss_scale):
        def loss(w):
            return w.astype(jnp.float16).astype(jnp.float32) * slope * loss_scale

        grad = jax.grad(loss)(state["w"]) / loss_scale
        return state | {"w": state["w"] - grad, "key": key}, {"norm": jnp.abs(grad)}

    state = {"w": 0.0, "best": np.inf, "key": jax.random.key(0)}
    rows = data.from_arrays(np.zeros((steps, 1))).batch(1)
    return train.CustomTrainer(step, precision=precision).fit(rows, state=state, progress=False)


def test_the_loss_scale_saves_a_small_gradient_under_float16_alone():
    assert descend(2.0**-30, "mixed_float16", 2).weights["w"] == -(2.0**-29)
    assert descend(2.0**-30, "float32", 2).weights["w"] == 0


@pytest.mark.slow
def test_a_step_that_overflows_is_skipped_until_the_scale_is_at_its_least():
    run = descend(8.0, "mixed_float16", 5)  # 8 * 2^12 is the first product below 65504.
    assert dict(run.history) == {"norm": [8], "skipped_steps": [3]}
    assert (run.weights["w"], run.state.loss_scale.scale) == (-16, 2**12)
    with pytest.raises(DivergenceError, match="step 29"):
        descend(np.inf, "mixed_float16", 40)
