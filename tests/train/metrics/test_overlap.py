"""Dice and IoU, as metrics and as losses."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score, jaccard_score

from axonal import data, nn, train
from axonal.core.errors import ShapeError


@pytest.mark.parametrize(("channels", "loss"), [(3, "dice_loss"), (1, "binary_dice_loss")])
def test_overlaps_match_scikit_learn_and_the_formula(channels, loss):
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.normal(size=(5, 4, 6, channels)),
        rng.integers(0, max(channels, 2), (5, 4, 6)),
    )
    model = nn.Model(nn.Input("x", (None, 4, 6, channels)) * 1.0)
    trainer = train.Trainer(model, loss, metrics=["dice", "iou"])
    logs = trainer.evaluate(model.init(), data.from_arrays(logits, labels).batch(3))
    if channels == 1:
        p, t, answers, average = expit(logits), labels[..., None], logits > 0, "binary"
    else:
        p, t, answers, average = softmax(logits, -1), np.eye(3)[labels], logits.argmax(-1), "macro"
    pairs = [(p[i, ..., c], t[i, ..., c]) for i in range(5) for c in range(channels)]
    expected = {
        "loss": 1 - np.mean([(2 * np.vdot(a, b) + 1) / (a.sum() + b.sum() + 1) for a, b in pairs]),
        "dice": f1_score(labels.ravel(), answers.ravel(), average=average),
        "iou": jaccard_score(labels.ravel(), answers.ravel(), average=average),
    }
    assert logs == pytest.approx(expected, 1e-5)


def test_a_dice_loss_needs_positions():
    trainer = train.Trainer(nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(3)), "dice_loss")
    with pytest.raises(ShapeError, match="positions"):
        trainer.step(trainer.init(), (np.eye(3), np.arange(3)))
