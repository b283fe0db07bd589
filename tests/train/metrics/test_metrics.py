"""Metrics over an epoch against scikit-learn, whatever the batches and the weights."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from axonal import ConfigError, ShapeError, data, nn, train
from axonal.train import totals

RNG = np.random.default_rng(0)
N = 203
WEIGHT = RNG.uniform(0, 2, N) * (RNG.uniform(size=N) > 0.1)
W = {"sample_weight": WEIGHT}
AVERAGES = ("macro", "micro", "weighted", None)
RATIOS = {train.Precision: sk.precision_score, train.Recall: sk.recall_score, train.F1: sk.f1_score}
AREAS = {train.RocAuc: sk.roc_auc_score, train.PrAuc: sk.average_precision_score}


def identity(x, loss, metrics, precision="float64"):
    model = nn.Model(nn.Input("x", (None, *x.shape[1:])) >> nn.Bias(), precision)
    return train.Trainer(model, loss, optax.sgd(0.0), metrics)


def measure(x, y, loss, metrics, weight=None, size=50, precision="float64"):
    trainer = identity(x, loss, metrics, precision)
    return trainer.evaluate(trainer.model.init(), data.from_arrays(x, y, weight).batch(size))


def agree(x, y, loss, cases, step=False):
    """Check `(metric, expected)` pairs over an epoch in batches, and in one traced step."""
    metrics = {f"m{i}": metric for i, (metric, _) in enumerate(cases)}
    results = [measure(x, y, loss, metrics, WEIGHT)]
    if step:
        trainer = identity(x, loss, metrics)
        results.append(trainer.step(trainer.init(), (x, y, WEIGHT))[1])
    for logs in results:
        for name, (metric, expected) in zip(metrics, cases, strict=True):
            np.testing.assert_allclose(logs[name], expected, rtol=1e-10, err_msg=repr(metric))


def averaged(truth, answer):
    return [
        (ours(average=average), theirs(truth, answer, average=average, zero_division=0, **W))
        for ours, theirs in RATIOS.items()
        for average in AVERAGES
    ]


def coarse(*shape):
    """Logits on a grid wider than the bins, so that the areas are exact, ties included."""
    return np.round(RNG.normal(size=shape), 1)


def test_regression_metrics():
    y = RNG.normal(size=(N, 2)) * [1, 5] + 7
    x = y + RNG.normal(size=y.shape)
    cases = [
        ("rmse", sk.mean_squared_error(y, x, **W) ** 0.5),
        ("mae", sk.mean_absolute_error(y, x, **W)),
        ("r2", sk.r2_score(y, x, **W)),
        (train.R2(average=None), sk.r2_score(y, x, multioutput="raw_values", **W)),
        (train.R2(average="weighted"), sk.r2_score(y, x, multioutput="variance_weighted", **W)),
    ]
    agree(x, y, "mse", cases, step=True)


def test_binary_metrics():
    x = coarse(N)
    y = (x + RNG.normal(size=N) > 0.5).astype(int)
    cases = [
        ("accuracy", sk.accuracy_score(y, x > 0, **W)),
        ("specificity", sk.recall_score(y, x > 0, pos_label=0, **W)),
        ("confusion_matrix", sk.confusion_matrix(y, x > 0, **W)),
        (train.Recall(threshold=0.8), sk.recall_score(y, expit(x) > 0.8, **W)),
        *((ours(), theirs(y, x > 0, **W)) for ours, theirs in RATIOS.items()),
        *((ours(), theirs(y, x, **W)) for ours, theirs in AREAS.items()),
    ]
    agree(x[:, None], y, "binary_cross_entropy", cases, step=True)


def test_multi_label_metrics():
    x = coarse(N, 3)
    y = (x + RNG.normal(size=x.shape) > [0, 1, -1]).astype(int)
    cases = [
        ("accuracy", 1 - sk.hamming_loss(y, x > 0, **W)),
        (train.Accuracy(all_labels=True), sk.accuracy_score(y, x > 0, **W)),
        ("confusion_matrix", sk.multilabel_confusion_matrix(y, x > 0, **W)),
        *averaged(y, x > 0),
        *((o(average=a), t(y, x, average=a, **W)) for o, t in AREAS.items() for a in AVERAGES),
    ]
    agree(x, y, "binary_cross_entropy", cases)


def test_multi_class_metrics():
    x = RNG.normal(size=(N, 4)) - [0, 0, 0, 20]  # The last class is never the answer.
    y = (x + RNG.normal(size=x.shape) + [0, 0, 0, 19]).argmax(1)
    answer, cells = x.argmax(1), sk.multilabel_confusion_matrix(y, x.argmax(1), **W)
    cases = [
        ("accuracy", sk.accuracy_score(y, answer, **W)),
        ("top_2_accuracy", sk.top_k_accuracy_score(y, x, k=2, **W)),
        ("perplexity", np.exp(sk.log_loss(y, softmax(x, 1), **W))),
        ("confusion_matrix", sk.confusion_matrix(y, answer, **W)),
        (train.Specificity(average=None), cells[:, 0, 0] / cells[:, 0].sum(1)),
        (train.F1(positive=1), sk.f1_score(y == 1, answer == 1, **W)),
        *averaged(y, answer),
    ]
    agree(x, y, train.CrossEntropy(label_smoothing=0.1), cases, step=True)


def test_a_class_that_never_occurs_is_left_out_of_a_mean():
    x, y = np.eye(3)[[0, 1, 1, 0]], np.array([0, 1, 0, 0])
    logs = measure(x, np.eye(3)[y], "cross_entropy", ["f1", "roc_auc"])
    assert logs["f1"] == pytest.approx(sk.f1_score(y, x.argmax(1), average="macro"))
    assert logs["roc_auc"] == pytest.approx(sk.roc_auc_score(y, x[:, 1]))


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.filterwarnings("ignore:.* may be off by")
def test_areas_from_histograms_lie_within_their_error_bound(classes, monkeypatch):
    monkeypatch.setattr(totals, "MOST_SAMPLES", 0)
    rng = np.random.default_rng(0)
    metrics = {
        f"{area.__name__} {bins} {bound}": area(bins=bins, error_bound=bound)
        for area in AREAS
        for bins in (16, 4096)
        for bound in (False, True)
    }
    loss = "cross_entropy" if classes > 1 else "binary_cross_entropy"
    trainer = identity(np.zeros((1, classes)), loss, metrics, "float32")
    for scale, shift in [(1, 0), (8, 0), (0.5, -5), (0.001, -3)]:
        signal = rng.normal(size=(4000, classes))
        x = (signal * scale + shift).astype(np.float32).astype(np.float64)
        noisy = signal + rng.normal(size=signal.shape)
        y = np.eye(classes)[noisy.argmax(1)] if classes > 1 else 1.0 * (noisy > 1)
        weight, scores = rng.uniform(size=len(x)), softmax(x, 1) if classes > 1 else x
        logs = trainer.evaluate(trainer.model.init(), data.from_arrays(x, y, weight).batch(999))
        for area, reference in AREAS.items():
            exact = reference(y, scores, sample_weight=weight)
            for bins in (16, 4096):
                found, bound = (logs[f"{area.__name__} {bins} {b}"] for b in (False, True))
                assert abs(found - exact) <= bound + 1e-6
            if scale > 0.01:
                assert bound < (3e-3 if area is train.RocAuc else 1e-2)


def test_r2_survives_a_large_mean_in_float32():
    y = 4000 + RNG.normal(size=20_000)
    x = y + RNG.normal(size=len(y)) / 2
    logs = measure(x[:, None], y, "mse", ["r2"], size=32, precision="float32")
    assert logs["r2"] == pytest.approx(sk.r2_score(y, x), abs=1e-4)


def test_r2_of_a_constant_target_is_one_or_zero():
    y = np.full((70, 2), 0.1)
    logs = measure(y + np.array([0, 1]), y, "mse", [train.R2(average=None)], None, 30, "float32")
    assert logs["r2"] == [1, 0]


def test_float32_totals_count_past_their_mantissa():
    def count(first, one):
        sums = totals.add(totals.zeros(first, np.float32), first)
        return jax.lax.fori_loop(0, 1001, lambda _, sums: totals.add(sums, one), sums)

    first, one = ({"m": {"n": np.float32(value)}} for value in (2**30, 1))
    assert totals.read(jax.jit(count)(first, one))["m"]["n"] == 2**30 + 1001


@pytest.mark.parametrize("classes", [2, 7, 300])
def test_the_top_class_is_the_first_of_the_highest_scores(classes):
    scores = np.random.default_rng(classes).choice([-np.inf, -1, 0, 2, np.inf], (64, classes))
    scores[0], scores[1, -1] = -np.inf, np.nan
    decide = jax.jit(train.Accuracy(task="classes").decide)
    answer, _, broken = decide(scores.astype(np.float32), np.zeros(64, np.int32))
    np.testing.assert_array_equal(broken, np.arange(64) == 1)
    np.testing.assert_array_equal(answer[~broken], np.delete(scores.argmax(-1), 1))


@pytest.mark.parametrize("width", [1, 3])
def test_a_nan_prediction_is_never_a_class(width):
    names = ["accuracy", "f1", "specificity", "roc_auc", "pr_auc", "confusion_matrix"]
    model = nn.Model(nn.Input("x", (None, width)) >> nn.Lambda(jax.numpy.log))
    loss = "cross_entropy" if width > 1 else "binary_cross_entropy"
    trainer = train.Trainer(model, loss, metrics=names + ["top_2_accuracy"] * (width > 1))
    x, y = np.full((3, width), 2.0), np.array([0, 1, 0])
    x[2, -1] = -1
    for last in (1.0, 0.0):
        logs = trainer.evaluate(model.init(), data.from_arrays(x, y, [1, 1, last]).batch(3))
        assert {name: np.isnan(value).any() for name, value in logs.items()} == dict.fromkeys(
            logs, bool(last)
        )


def test_positions_on_a_varying_axis_are_pooled_and_masked():
    x, real = RNG.normal(size=(6, 5)), np.arange(5) < RNG.integers(1, 6, (6, 1))
    y = np.where(real, RNG.integers(0, 2, x.shape), np.nan)
    mask = nn.Input("mask", (None, "time"), "bool")
    model = nn.Model(nn.Input("x", (None, "time"), mask=mask) >> nn.Sigmoid(), "float64")
    trainer = train.Trainer(model, "binary_cross_entropy", metrics=["f1", "r2"])
    real[:3, 3:] = False
    batches = [({"x": x[s], "mask": real[s]}, y[s]) for s in (np.s_[:3, :3], np.s_[3:])]
    logs = trainer.evaluate(model.init(), batches)
    assert logs["f1"] == pytest.approx(sk.f1_score(y[real], x[real] > 0))
    assert logs["r2"] == pytest.approx(sk.r2_score(y[real], expit(x[real])))


def test_the_threshold_follows_what_the_output_holds():
    x, y = np.array([[0.2], [0.7], [-0.1]]), np.array([1, 1, 0])
    assert measure(x, 2 * y - 1, "hinge", ["accuracy"])["accuracy"] == 1
    assert measure(x, y, "mse", ["accuracy"])["accuracy"] == pytest.approx(2 / 3)
    own = optax.sigmoid_binary_cross_entropy
    assert measure(x, y, own, [train.Accuracy(task="binary")])["accuracy"] == 1
    with pytest.raises(ConfigError, match="logits or probabilities"):
        measure(x, y, own, ["accuracy"])


def test_a_users_metric_is_a_few_lines():
    class Bias(train.Metric):
        def statistics(self, prediction, target, weight):
            return {"predicted": (weight * prediction).sum(), "true": (weight * target).sum()}

        def result(self, totals):
            return totals["predicted"] / totals["true"]

    x, y = RNG.uniform(size=(2, N))
    cases = [
        (Bias(), (WEIGHT @ x) / (WEIGHT @ y)),
        (lambda p, t: abs(p - t) < 0.2, np.average(abs(x - y) < 0.2, weights=WEIGHT)),
    ]
    agree(x[:, None], y, "mse", cases, step=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: train.F1(average="binary"), ConfigError, "'macro', 'micro'"),
        (lambda: train.Recall(threshold=1), ConfigError, "threshold"),
        (lambda: train.RocAuc(bins=1), ConfigError, "bins"),
        (lambda: train.TopKAccuracy(0), ConfigError, "k must be"),
        (lambda: train.Recall(threshold=0.9), ConfigError, "the top class wins"),
        (lambda: train.F1(positive=3), ConfigError, "from 0 to 2"),
        (lambda: "top_5_accuracy", ShapeError, "more than 5 classes"),
        (lambda: "auc", ConfigError, "Did you mean '(pr|roc)_auc'"),
        (lambda: train.F1, ConfigError, "with parentheses"),
    ],
)
def test_metrics_that_cannot_apply_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        measure(np.eye(3), np.arange(3), "cross_entropy", [make()])
