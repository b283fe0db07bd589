"""Areas are exact, or NaN where the scores are too many to keep and histograms too coarse."""

import numpy as np
import optax
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from axonal import AxonalWarning, data, nn, train
from axonal.train import totals


def identity(classes, loss, metrics):
    model = nn.Model(nn.Input("x", (None, classes)) >> nn.Bias())
    return train.Trainer(model, loss, optax.sgd(0.0), metrics), model.init()


LOGITS = data.from_arrays(np.array([[97.0], [98], [99], [100]]), np.array([0, 0, 1, 1]))


def test_confident_logits_are_ranked_exactly():
    trainer, _ = identity(1, "binary_cross_entropy", ["roc_auc", "pr_auc"])
    rows = LOGITS.shuffle(0).batch(3)
    history = trainer.fit(rows, 2, validation=LOGITS.batch(3), progress=False).history
    for name in ("roc_auc", "pr_auc", "val_roc_auc", "val_pr_auc"):
        assert history[name] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_training_log_is_right_for_scores_that_are_close_together(stream):
    random = np.random.default_rng(0)
    y = random.integers(0, 2, 500)
    x = np.float32(3 + 1e-3 * (y + random.normal(size=500)))
    trainer, _ = identity(1, "binary_cross_entropy", ["roc_auc"])
    rows = data.from_arrays(x[:, None], y).batch(64)
    history = trainer.fit(list(rows) if stream else rows, progress=False).history
    assert history["roc_auc"] == [pytest.approx(roc_auc_score(y, x), abs=1e-6)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_areas_equal_scikit_learns_with_ties_and_weights(stream, average):
    random = np.random.default_rng(0)
    x = 60 + random.integers(0, 40, (50, 3)) / 8
    y, weight = (random.random((50, 3)) < 0.4).astype(float), random.integers(0, 4, 50) / 2
    metrics = [train.RocAuc(average=average), train.PrAuc(average=average)]
    trainer, weights = identity(3, "binary_cross_entropy", metrics)
    dataset = data.from_arrays(x, y, weight).batch(16)
    logs = trainer.evaluate(weights, list(dataset) if stream else dataset)
    for name, score in (("roc_auc", roc_auc_score), ("pr_auc", average_precision_score)):
        assert logs[name] == pytest.approx(score(y, x, average=average, sample_weight=weight))


def test_too_many_scores_give_nan_if_histograms_could_be_far_off(monkeypatch):
    monkeypatch.setattr(totals, "MOST_SAMPLES", 3)
    trainer, weights = identity(1, "binary_cross_entropy", ["roc_auc"])
    with pytest.warns(AxonalWarning, match=r"could be off by 0.5"):
        assert np.isnan(trainer.evaluate(weights, LOGITS.batch(2))["roc_auc"])
    apart = data.from_arrays(np.array([[0.0], [2], [1], [3]]), np.array([0, 0, 1, 1]))
    assert trainer.evaluate(weights, apart.batch(2))["roc_auc"] == 0.75


def test_a_logged_bound_lets_the_estimate_through(monkeypatch):
    monkeypatch.setattr(totals, "MOST_SAMPLES", 3)
    trainer, _ = identity(1, "binary_cross_entropy", ["roc_auc", train.RocAuc(error_bound=True)])
    history = trainer.fit(LOGITS.batch(4), progress=False).history
    assert (history["roc_auc"], history["roc_auc_error_bound"]) == ([0.5], [0.5])
