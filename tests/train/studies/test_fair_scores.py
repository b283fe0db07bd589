"""The rows that score a member choose nothing, and a member starts from the given weights."""

import numpy as np
import optax
import pytest

from axonal import DataError, data, nn, train
from axonal.train.studies.fold import Fold

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(60, 3)), RANDOM.normal(size=60)
MODEL = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(1, name="head"))
QUIET = {"batch_size": 8, "progress": False}


def make(rate=0.1):
    return train.Trainer(MODEL, "mse", optax.sgd(rate))


def test_other_validation_targets_change_the_score_but_not_the_weights():
    kernels = []
    for held_out in (Y[40:], 5 - Y[40:]):
        pair = data.from_arrays(X, np.r_[Y[:40], held_out]).split(at=40)
        (member,) = train.search(make, {}, pair, epochs=9, patience=2, **QUIET).members
        kernel, bias = (
            np.float64(member.run.weights.params["head"][k]) for k in ("kernel", "bias")
        )
        error = np.mean(((X[40:] @ kernel + bias)[:, 0] - held_out) ** 2)
        assert member.logs()["val_loss"] == pytest.approx(error, rel=1e-5)
        kernels.append(kernel)
    np.testing.assert_array_equal(*kernels)


def values(dataset):
    return next(iter(dataset.batch(len(dataset)))).y


def test_the_rows_that_stop_a_member_are_whole_groups_or_the_latest_windows():
    groups = np.arange(60.0) % 12
    fold = Fold.of(*data.from_arrays(X, groups).folds(3, group=groups)[0], sets_aside=True)
    parts = [set(values(part)) for part in fold[:3]]
    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts)) == 12

    fold = Fold.of(*data.windows(np.arange(90.0), 4).split(0.8), sets_aside=True)
    times = np.concatenate([values(part) for part in fold[:3]])
    assert times.tolist() == list(range(4, 90))


def test_members_start_from_the_given_weights():
    weights, folds = MODEL.init(seed=7), data.from_arrays(X, Y).folds(2)
    for given in (weights, lambda rate: weights):
        for member in train.search(
            make, {"rate": [0.0]}, folds, epochs=1, weights=given, **QUIET
        ).members:
            kernel = member.run.weights.params["head"]["kernel"]
            np.testing.assert_array_equal(kernel, weights.params["head"]["kernel"])


def test_the_rows_that_stop_a_member_have_a_rare_class_or_the_search_says_so():
    pair = data.from_arrays(X, np.arange(60) % 7 == 3).split(at=49)
    assert values(Fold.of(*pair, sets_aside=True).watched).sum() == 1
    pair = data.from_arrays(X, np.arange(60) > 55).split(at=49)
    trainer = train.Trainer(MODEL, "binary_cross_entropy", metrics=["roc_auc"])
    with pytest.raises(DataError, match="val_roc_auc is NaN on the rows"):
        train.search(
            lambda: trainer, {}, pair, epochs=9, patience=2, monitor="val_roc_auc", **QUIET
        )
