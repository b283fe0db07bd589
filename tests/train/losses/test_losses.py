"""Each loss against NumPy in float64, and against PyTorch in values and gradients."""

import itertools

import jax
import numpy as np
import pytest

from axonal import ConfigError, DataError, DivergenceError, ShapeError, data, nn, train
from axonal.train import losses

RNG = np.random.default_rng(0)
P, T = RNG.normal(size=(2, 6, 3)) * 2
LABELS = np.array([0, 2, 1, 1, 0, 2])
HOT, SOFT = np.eye(3)[LABELS], RNG.dirichlet(np.ones(3), 6)
YES, SIGNS, E, Q = (T > 0) * 1.0, np.sign(T), P - T, np.array([0.1, 0.5, 0.8])
SOFTMAX, SIGMOID = np.exp(P) / np.exp(P).sum(-1, keepdims=True), 1 / (1 + np.exp(-P))
RIGHT = np.where(YES, SIGMOID, 1 - SIGMOID)
norm = np.linalg.norm


def dice(p, t, smooth):
    return 1 - ((2 * (p * t).sum(-2) + smooth) / (p.sum(-2) + t.sum(-2) + smooth)).mean(-1)


CASES = [
    ("mse", P, T, E**2),
    ("mae", P, T, abs(E)),
    (train.Huber(1.5), P, T, np.where(abs(E) < 1.5, E**2 / 2, 1.5 * (abs(E) - 0.75))),
    ("log_cosh", P, T, np.log(np.cosh(E))),
    (train.Quantile(0.9), P, T, np.where(E < 0, -0.9 * E, 0.1 * E)),
    (train.Quantile(Q), P, T[:, :1], np.maximum(Q * (T[:, :1] - P), (Q - 1) * (T[:, :1] - P))),
    ("poisson", abs(P), abs(T), abs(P) - abs(T) * np.log(abs(P) + 1e-8)),
    (train.Poisson(log_input=True), P, abs(T), np.exp(P) - abs(T) * P),
    ("cosine", P, T, 1 - (P * T).sum(1) / norm(P, axis=1) / norm(T, axis=1)),
    ("cross_entropy", P, LABELS, -np.log(SOFTMAX[range(6), LABELS])),
    ("cross_entropy", P, SOFT, -(SOFT * np.log(SOFTMAX)).sum(1)),
    (
        train.CrossEntropy(label_smoothing=0.3),
        P,
        LABELS,
        -((0.7 * HOT + 0.1) * np.log(SOFTMAX)).sum(1),
    ),
    ("kl_divergence", P, SOFT, (SOFT * np.log(SOFT / SOFTMAX)).sum(1)),
    ("kl_divergence", P, HOT, -np.log(SOFTMAX[range(6), LABELS])),
    (train.Focal(1.5), P, LABELS, -(HOT * (1 - SOFTMAX) ** 1.5 * np.log(SOFTMAX)).sum(1)),
    ("binary_cross_entropy", P, YES, -np.log(RIGHT)),
    (train.BinaryCrossEntropy(0.2), P, YES, -0.9 * np.log(RIGHT) - 0.1 * np.log(1 - RIGHT)),
    (train.BinaryFocal(alpha=0.25), P, YES, -(0.75 - YES / 2) * (1 - RIGHT) ** 2 * np.log(RIGHT)),
    ("dice_loss", P[None], LABELS[None], dice(SOFTMAX, HOT, 1)),
    (train.BinaryDiceLoss(0.5), P[None], YES[None], dice(1 / (1 + np.exp(-P)), YES, 0.5)),
    ("hinge", P, SIGNS, np.maximum(0, 1 - SIGNS * P)),
    (train.Hinge(0.5), P, YES, np.maximum(0, 0.5 - SIGNS * P)),
    ("soft_margin", P, SIGNS, np.log1p(np.exp(-SIGNS * P))),
    ("categorical_hinge", P, HOT, np.maximum(0, 1 + (P - 99 * HOT).max(1) - (P * HOT).sum(1))),
    (
        train.MarginRanking(0.4),
        P[:, :2],
        SIGNS[:, 0],
        np.maximum(0, 0.4 - SIGNS[:, 0] * (P[:, 0] - P[:, 1])),
    ),
]


def through(shape, loss, **options):
    """A trainer whose model starts as the identity, and its weights."""
    model = nn.Model(nn.Input("x", (None, *shape)) >> nn.Bias(), "float64")
    return train.Trainer(model, loss, **options), model.init()


@pytest.mark.parametrize(("loss", "prediction", "target", "expected"), CASES)
def test_values_match_numpy_to_float64(loss, prediction, target, expected):
    loss = losses.resolve(loss)
    assert loss.target(prediction.shape, target.shape).shape == target.shape
    with jax.enable_x64(True):
        found = jax.jit(loss.__call__)(prediction, target)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


def test_every_named_loss_is_exported_and_has_a_case():
    assert {losses.resolve(case[0]).label for case in CASES} | {"ctc"} == set(losses.NAMED)
    assert all(type(loss).__name__ in train.__all__ for loss in losses.NAMED.values())


@pytest.mark.parametrize(
    "loss", ["log_cosh", "cosine", "kl_divergence", train.Focal(0.5), train.BinaryFocal(0.5)]
)
def test_extreme_predictions_have_finite_values_and_gradients(loss):
    prediction = np.array([[1e4, -1e4], [-1e4, 1e4], [0, 0]], np.float32)
    target = np.array([[1, 0]] * 3, np.float32)
    total = jax.value_and_grad(lambda p: losses.resolve(loss)(p, target).sum())
    assert all(np.isfinite(part).all() for part in jax.jit(total)(prediction))


def test_log_cosh_keeps_small_errors_in_float32():
    found = jax.jit(train.LogCosh().__call__)(np.float32(1e-4), np.float32(0))
    assert found == pytest.approx(5e-9, rel=1e-5)


def test_ctc_sums_every_alignment_of_the_real_steps():
    logits = RNG.normal(size=(3, 4, 3))
    labels, lengths = np.array([[1, 1], [2, -1], [0, 0]]), np.array([4, 3, 2])
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)

    def likelihood(row):
        return sum(
            p[row, range(len(path)), path].prod()
            for path in itertools.product(range(3), repeat=lengths[row])
            if [k for k, _ in itertools.groupby(path) if k] == [k for k in labels[row] if k > 0]
        )

    mask = nn.Input("mask", (None, "time"), "bool")
    model = nn.Model(nn.Input("x", (None, "time", 3), mask=mask) >> nn.LogSoftmax(), "float64")
    trainer, x = train.Trainer(model, "ctc"), {"x": logits, "mask": np.arange(4) < lengths[:, None]}
    logs = trainer.evaluate(model.init(), data.from_arrays(x, labels).batch(2))
    assert logs["loss"] == pytest.approx(-np.log([*map(likelihood, range(3))]).mean(), rel=1e-12)

    labels[2] = 2
    with pytest.raises(DataError, match="row 2: its labels need 3 steps"):
        trainer.evaluate(model.init(), data.from_arrays(x, labels).batch(2))


def test_a_negative_poisson_rate_stops_training():
    trainer, _ = through((1,), "poisson")
    with pytest.raises(DivergenceError):
        trainer.fit(data.from_arrays(-np.ones((2, 1)), np.zeros(2)).batch(2), progress=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train.Huber(0), "delta must be a number above 0"),
        (lambda: train.Huber("1"), "delta"),
        (lambda: train.Quantile(90), "between 0 and 1"),
        (lambda: train.Quantile([]), "one or more"),
        (lambda: train.CrossEntropy(0.1), "ignore must be a whole number"),
        (lambda: train.CrossEntropy(label_smoothing=2), "label_smoothing"),
        (lambda: train.BinaryFocal(alpha=float("nan")), "alpha"),
        (lambda: train.Focal(-1), "gamma"),
        (lambda: train.CTC(-1), "blank"),
        (lambda: losses.resolve("hubber"), "Did you mean 'huber'"),
        (lambda: losses.resolve(train.MSE), "with parentheses"),
        (lambda: losses.resolve(train.Accuracy()), "is a metric"),
        (lambda: losses.resolve(["mse", "mae"]), "dict by output name"),
    ],
)
def test_invalid_options_raise_on_their_line(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("loss", "width", "target", "error", "message"),
    [
        ("hinge", 1, [1, 2], DataError, "2 at row 1: the valid values are -1, 0, 1"),
        ("margin_ranking", 2, [1, 0], DataError, "0 at row 1"),
        ("poisson", 1, [1, -3], DataError, "-3 at row 1: values must be 0 or more"),
        ("binary_cross_entropy", 1, [1, -1], DataError, "between 0 and 1"),
        ("kl_divergence", 2, [[0.5, 0.5], [0.1, 0.2]], DataError, "must sum to 1"),
        ("kl_divergence", 2, [[-0.7, -0.7]] * 2, DataError, "between 0 and 1"),
        ("cross_entropy", 3, [0.5, 1], DataError, "whole numbers"),
        ("cross_entropy", 1, [0, 1], ShapeError, "binary_cross_entropy"),
        ("cosine", 1, [1, 1], ShapeError, "two or more"),
        (train.Quantile([0.1, 0.9]), 3, [1, 1], ShapeError, "a value for each quantile"),
    ],
)
def test_targets_that_a_loss_cannot_take_are_refused(loss, width, target, error, message):
    trainer, weights = through((width,), loss)
    with pytest.raises(error, match=message):
        trainer.evaluate(weights, data.from_arrays(np.ones((2, width)), np.array(target)).batch(2))


def torch_cases(rng, torch):
    """`(loss, prediction, target, the same loss in PyTorch)` with random shapes and options."""
    f, none = torch.nn.functional, {"reduction": "none"}
    rows, k = rng.integers(2, 7, 2)
    p, t = rng.normal(size=(2, rows, k)) * rng.uniform(0.3, 4)
    labels, soft, yes = rng.integers(0, k, rows), rng.dirichlet(np.ones(k), rows), (t > 0) * 1.0
    a, b = (float(u) for u in (rng.uniform(0.05, 0.95), rng.uniform(0.2, 3)))
    bce = f.binary_cross_entropy_with_logits

    def entropy(p, t):
        return f.cross_entropy(p, t, label_smoothing=a, **none)

    def focal(p, t):
        plain = f.cross_entropy(p, t, **none)
        return (1 - (-plain).exp()) ** b * plain

    def binary_focal(p, t):
        right = p.sigmoid() * t + (1 - p.sigmoid()) * (1 - t)
        return (a * t + (1 - a) * (1 - t)) * (1 - right) ** b * bce(p, t, **none)

    def categorical_hinge(p, t):
        wrong = p.scatter(1, t[:, None], -torch.inf).amax(1)
        return (b + wrong - p.gather(1, t[:, None])[:, 0]).relu()

    def ranking(p, t):
        return f.margin_ranking_loss(p[:, 0], p[:, 1], t, margin=b, **none)

    def poisson(log_input):
        return lambda p, t: f.poisson_nll_loss(p, t, log_input=log_input, **none)

    blank, lengths = int(rng.integers(k)), rng.integers(0, 4, rows)
    tokens = (blank + rng.integers(1, k, (rows, 3))) % k
    tokens = np.where(np.arange(3) < lengths[:, None], tokens, -1)

    def ctc(p, t):
        log_p, sizes = p.log_softmax(-1).transpose(0, 1), ([7] * rows, lengths.tolist())
        return f.ctc_loss(log_p, t.clamp(min=0), *sizes, blank, **none)

    ones = torch.ones(rows)
    return [
        (train.MSE(), p, t, lambda p, t: f.mse_loss(p, t, **none)),
        (train.MAE(), p, np.where(yes, p, t), lambda p, t: f.l1_loss(p, t, **none)),
        (train.Huber(b), p, t, lambda p, t: f.huber_loss(p, t, delta=b, **none)),
        (train.LogCosh(), p, t, lambda p, t: (p - t).cosh().log()),
        (train.Quantile(a), p, t, lambda p, t: torch.maximum(a * (t - p), (a - 1) * (t - p))),
        (train.Poisson(), abs(p), abs(t), poisson(False)),
        (train.Poisson(True), p, abs(t), poisson(True)),
        (train.Cosine(), p, t, lambda p, t: f.cosine_embedding_loss(p, t, ones, **none)),
        (train.CrossEntropy(label_smoothing=a), p, labels, entropy),
        (train.CrossEntropy(label_smoothing=a), p, soft, entropy),
        (train.KLDivergence(), p, soft, lambda p, t: f.kl_div(p.log_softmax(1), t, **none).sum(1)),
        (train.Focal(b), p, labels, focal),
        (train.BinaryCrossEntropy(a), p, yes, lambda p, t: bce(p, t * (1 - a) + a / 2, **none)),
        (train.BinaryFocal(b, a), p, yes, binary_focal),
        (train.Hinge(b), p, np.sign(t), lambda p, t: (b - p * t).relu()),
        (train.SoftMargin(), p, np.sign(t), lambda p, t: f.soft_margin_loss(p, t, **none)),
        (train.CategoricalHinge(b), p, labels, categorical_hinge),
        (train.MarginRanking(b), p[:, :2], np.sign(t[:, 0]), ranking),
        (train.DiceLoss(b), p[None], soft[None], lambda p, t: dice(p.softmax(-1), t, b)),
        (train.BinaryDiceLoss(b), p[None], yes[None], lambda p, t: dice(p.sigmoid(), t, b)),
        (train.CTC(blank), rng.normal(size=(rows, 7, k)), tokens, ctc),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_values_and_gradients_match_pytorch(seed):
    import torch

    rng = np.random.default_rng(seed)
    cases = torch_cases(rng, torch)
    assert {case[0].label for case in cases} == set(losses.NAMED)
    for loss, prediction, target, reference in cases:
        leaf = torch.tensor(prediction, requires_grad=True)
        expected = reference(leaf, torch.tensor(target))
        weight = rng.uniform(size=expected.shape)
        expected.backward(torch.tensor(weight))

        def both(prediction, target, weight, loss=loss):
            values, pull = jax.vjp(lambda p: loss(p, target), prediction)
            return values, pull(weight)[0]

        with jax.enable_x64(True):
            found = jax.jit(both)(prediction, target, weight)
        for ours, theirs in zip(found, (expected.detach(), leaf.grad), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10, err_msg=repr(loss))
