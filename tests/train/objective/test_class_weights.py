"""Class weights that the training data settles equal those given by number."""

import numpy as np
import optax
import pytest
from sklearn.utils.class_weight import compute_class_weight

import axonal
from axonal import data, nn, train

LABELS = ["spam"] * 2 + ["ham"] * 7 + ["junk"]
TABLE = data.from_table({"a": np.cos(np.arange(10)), "y": LABELS}, ["a"], "y")


def first_loss(class_weight, dataset=TABLE, units=3, loss="cross_entropy"):
    """The training loss of logits that are 0, 1, 2 and so on."""
    dense = nn.Dense(units, kernel_init="zeros", bias_init=np.arange(1.0, units + 1))
    model = nn.Model(nn.Input("x", (None, 1)) >> dense)
    trainer = train.Trainer(model, loss, optax.sgd(0.0), class_weight=class_weight)
    return trainer.fit(dataset.shuffle(0).batch(5), progress=False).history["loss"][0]


def expected(weights):
    losses = np.logaddexp.reduce([0, 1, 2]) - np.arange(3)
    return np.average(losses, weights=np.multiply(weights, [7, 1, 2]))


def test_balanced_weights_are_those_of_scikit_learn():
    weights = compute_class_weight("balanced", classes=np.unique(LABELS), y=LABELS)
    assert first_loss("balanced") == pytest.approx(expected(weights))


def test_balanced_counts_only_the_positions_that_count():
    y, weight = np.array([1, 0, 0, 0, 1]), np.array([1.0, 1, 1, 1, 0])
    found = first_loss("balanced", data.from_arrays(np.ones((5, 1)), y, weight), 1, "binary_focal")
    no, yes = (np.logaddexp(0, z) / (1 + np.exp(-z)) ** 2 for z in (1, -1))
    assert found == pytest.approx((no + yes) / 2)


def test_labels_are_weighed_by_name():
    assert first_loss({"spam": 5.0}) == pytest.approx(expected([1, 1, 5]))
    with pytest.raises(axonal.ConfigError, match=r"'spm'.*'spam'"):
        first_loss({"spm": 5.0})
    with pytest.raises(axonal.ConfigError, match="by number"):
        first_loss({"spam": 5.0}, data.from_arrays(np.ones((5, 1)), np.zeros(5, int)))


def test_a_number_that_spells_another_classs_label_is_refused():
    stars = data.from_table({"a": [1.0] * 5, "y": [1, 2, 3, 1, 1]}, ["a"], "y", types={"y": "text"})
    with pytest.raises(axonal.ConfigError, match=r"key 1 could mean the label '1', or .* '2'"):
        first_loss({1: 5.0}, stars)
    assert first_loss({0: 5.0}, stars) == first_loss({"1": 5.0}, stars) != first_loss(None, stars)
