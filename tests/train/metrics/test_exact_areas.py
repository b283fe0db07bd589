"""Areas are exact in evaluation, and say so when training's histograms are too coarse."""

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


def test_confident_logits_are_ranked_exactly_and_training_tells_of_its_bound():
    trainer, weights = identity(1, "binary_cross_entropy", ["roc_auc", "pr_auc"])
    logs = trainer.evaluate(weights, LOGITS.batch(3))
    assert (logs["roc_auc"], logs["pr_auc"]) == (1, 1)
    with pytest.warns(AxonalWarning, match=r"_auc' may be off by 0.5") as caught:
        run = trainer.fit(LOGITS.batch(3), 3, validation=LOGITS.batch(3), progress=False)
    assert (run.history["val_roc_auc"], len(caught)) == ([1, 1, 1], 2)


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


def test_too_many_scores_fall_back_on_histograms_and_say_so(monkeypatch):
    monkeypatch.setattr(totals, "MOST_SAMPLES", 3)
    trainer, weights = identity(1, "binary_cross_entropy", ["roc_auc"])
    with pytest.warns(AxonalWarning, match=r"may be off by 0.5"):
        assert trainer.evaluate(weights, LOGITS.batch(2))["roc_auc"] == 0.5


def test_a_logged_bound_takes_the_place_of_the_warning():
    trainer, _ = identity(1, "binary_cross_entropy", ["roc_auc", train.RocAuc(error_bound=True)])
    assert trainer.fit(LOGITS.batch(4), progress=False).history["roc_auc_error_bound"] == [0.5]
