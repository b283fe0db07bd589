"""What is minimised and reported, against losses written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_expit, log_softmax

from axonal import ConfigError, DataError, ShapeError, data, nn, train
from axonal.nn.plan import Plan

RNG = np.random.default_rng(0)
X, SEQUENCES = RNG.normal(size=(7, 2)), RNG.normal(size=(7, 4, 2))
LABELS, VALUES = np.array([0, 2, 1, 1, 0, 2, 2]), RNG.normal(size=7) * 30 + 500
WEIGHT = np.array([1, 0.5, 0, 2, 3, 0.25, 1])
REAL = np.arange(4) < np.array([4, 1, 3, 2, 0, 4, 2])[:, None]
RATE = 0.5
plans = pytest.mark.parametrize("plan", [None, Plan(tile=3)], ids=["whole", "tiled"])


def features():
    return nn.Input("x", (None, 2))


def sequences():
    return nn.Input("x", (None, "time", 2), mask=nn.Input("mask", (None, "time"), "bool"))


def dense(params, x, name="dense_0"):
    return x @ params[name]["kernel"] + params[name]["bias"]


def entropy(logits, labels):
    return -np.take_along_axis(log_softmax(logits, -1), labels[..., None], -1)[..., 0]


def descend(params, loss):
    """One step of gradient descent by central differences."""
    new = jax.tree.map(np.copy, params)
    for old, leaf in zip(jax.tree.leaves(params), jax.tree.leaves(new), strict=True):
        for index in np.ndindex(old.shape):
            value, sides = old[index], []
            for shift in (1e-6, -1e-6):
                old[index] = value + shift
                sides.append(loss(params))
            old[index] = value
            leaf[index] -= RATE * (sides[0] - sides[1]) / 2e-6
    return new


def follows(graph, arrays, terms, loss, **options):
    """Fit 7 rows in batches of 4, the last padded, and compare the weights and the loss.

    `terms(params, rows)` gives a `(factor, values, weights)` of the real positions for each term.
    """
    model = nn.Model(graph, "float64")
    trainer = train.Trainer(model, loss, optax.sgd(RATE), **options)
    run = trainer.fit(data.from_arrays(*arrays).batch(4), progress=False)
    params, sums = jax.tree.map(np.array, model.init().params), 0
    for rows in (slice(0, 4), slice(4, 7)):
        sums += np.array(
            [(f * (v * w).sum(), (0 * v + w).sum()) for f, v, w in terms(params, rows)]
        )
        params = descend(
            params, lambda p, r=rows: sum(f * (v * w).mean() for f, v, w in terms(p, r))
        )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), run.weights.params, params
    )
    assert run.history["loss"] == pytest.approx([(sums[:, 0] / sums[:, 1]).sum()], rel=1e-7)
    return trainer, run


@plans
def test_class_and_sample_weights_through_a_final_softmax(plan):
    def terms(p, rows):
        weights = WEIGHT[rows] * np.array([1, 4, 0.5])[LABELS[rows]]
        return [(1, entropy(dense(p, X[rows]), LABELS[rows]), weights)]

    graph, classes = features() >> nn.Dense(3) >> nn.Softmax(), {1: 4, 2: 0.5}
    arrays = X, LABELS, WEIGHT
    trainer, run = follows(graph, arrays, terms, "cross_entropy", class_weight=classes, plan=plan)
    if plan is None:
        plain = entropy(dense(jax.device_get(run.weights.params), X), LABELS)
        logs = trainer.evaluate(run.weights, data.from_arrays(*arrays).batch(7))
        assert logs["loss"] == pytest.approx(np.average(plain, weights=WEIGHT))


@plans
def test_masks_token_weights_and_an_ignored_label(plan):
    rng = np.random.default_rng(1)
    labels, weight = rng.integers(0, 3, (7, 4)), rng.uniform(size=(7, 4))
    labels[::2, 1] = -100
    counts = REAL & (labels >= 0)

    def terms(p, rows):
        kept = counts[rows]
        return [
            (1, entropy(dense(p, SEQUENCES[rows][kept]), labels[rows][kept]), weight[rows][kept])
        ]

    arrays = {"x": SEQUENCES, "mask": REAL}, np.where(REAL, labels, 99), weight
    graph = sequences() >> nn.Dense(3) >> nn.LogSoftmax()
    options = {"plan": plan, "metrics": ["perplexity", "confusion_matrix"]}
    _, run = follows(graph, arrays, terms, train.CrossEntropy(ignore=-100), **options)
    assert run.history["perplexity"] == pytest.approx(np.exp(run.history["loss"]))
    assert np.sum(run.history["confusion_matrix"]) == pytest.approx(weight[counts].sum())


@plans
def test_several_outputs_a_layers_loss_and_penalties(plan):
    class Activity(nn.Pointwise):
        def forward(self, scope, x):
            scope.add_loss(jnp.square(x).sum(-1))
            return x

    yes, price = LABELS > 0, np.where(WEIGHT > 0, X[:, 0], np.nan)

    def terms(p, rows):
        hidden, kernel = dense(p, X[rows], "body"), p["body"]["kernel"]
        errors = dense(p, hidden, "price")[:, 0] - X[rows, 0]
        logits = dense(p, hidden, "up")[:, 0]
        penalty = 0.01 * abs(kernel).sum() + 0.1 * (kernel**2).sum()
        return [
            (0.3, errors**2, WEIGHT[rows]),
            (1, -log_expit(np.where(yes[rows], logits, -logits)), np.where(yes[rows], 3, 1)),
            (0.2, (hidden**2).sum(1), 1),
            (1, np.full(len(hidden), penalty), 1),
        ]

    body = features() >> nn.Dense(2, name="body") >> Activity()
    _, run = follows(
        {
            "price": body >> nn.Dense(1, name="price"),
            "up": body >> nn.Dense(1, name="up") >> nn.Sigmoid(),
        },
        (X, {"price": price, "up": yes}, {"price": WEIGHT}),
        terms,
        {"price": "mse", "up": "binary_cross_entropy"},
        metrics={"up": ["accuracy"]},
        class_weight={"up": {1: 3}},
        loss_weights={"price": 0.3, "extra": 0.2},
        penalties=[train.Penalty(l1=0.01, l2=0.1, layers="body")],
        plan=plan,
    )
    assert [*run.history] == [
        "loss",
        "price_loss",
        "up_loss",
        "extra_loss",
        "penalty",
        "up_accuracy",
    ]


@plans
def test_the_loss_after_unstandardize_is_in_standard_units(plan):
    standard = (VALUES - VALUES.mean()) / VALUES.std()

    def terms(p, rows):
        return [(1, (dense(p, X[rows])[:, 0] - standard[rows]) ** 2, 1)]

    graph = features() >> nn.Dense(1) >> nn.Unstandardize()
    loss = train.row_wise(lambda p, t: (p - t) ** 2) if plan else "mse"
    _, run = follows(graph, (X, VALUES), terms, loss, metrics=["mse"], plan=plan)
    assert run.history["mse"][0] == pytest.approx(run.history["loss"][0] * VALUES.var())


def test_quantiles_of_one_target_are_in_standard_units():
    q, standard = np.array([0.1, 0.8]), (VALUES - VALUES.mean()) / VALUES.std()

    def terms(p, rows):
        under = standard[rows, None] - dense(p, X[rows])
        return [(1, np.maximum(q * under, (q - 1) * under), 1)]

    graph = features() >> nn.Dense(2) >> nn.Unstandardize(axis=None)
    follows(graph, (X, VALUES), terms, train.Quantile(q))


def test_a_softmax_over_a_masked_axis_chooses_among_the_real_positions():
    real = REAL | (np.arange(4) == 0)
    labels = real.sum(1) - 1

    def terms(p, rows):
        logits = np.where(real[rows], dense(p, SEQUENCES[rows])[..., 0], -np.inf)
        even = -np.where(real[rows], log_softmax(logits, 1), 0).sum(1) / real[rows].sum(1)
        return [(1, 0.9 * entropy(logits, labels[rows]) + 0.1 * even, 1)]

    graph = sequences() >> nn.Dense(1) >> nn.Sum(-1) >> nn.Softmax("time")
    arrays = {"x": SEQUENCES, "mask": real}, np.eye(4)[labels]
    follows(graph, arrays, terms, train.CrossEntropy(label_smoothing=0.1), metrics=["accuracy"])


def evaluate(x, y, loss, weight=None, layer=None, size=4, **options):
    node = nn.Input("x", (None, *np.shape(x)[1:])) >> nn.Bias()
    model = nn.Model(node if layer is None else node >> layer)
    dataset = data.from_arrays(np.array(x, float), np.array(y), weight).batch(size)
    return train.Trainer(model, loss, **options).evaluate(model.init(), dataset)


@pytest.mark.parametrize(
    ("layer", "loss", "y"),
    [
        (nn.Softmax(), "cross_entropy", [1]),
        (nn.Softmax(), optax.softmax_cross_entropy_with_integer_labels, [1]),
        (nn.Sigmoid() >> nn.Flatten(), "binary_cross_entropy", [[0, 1]]),
        (nn.LogSigmoid(), "binary_cross_entropy", [[0, 1]]),
    ],
)
def test_logits_are_read_where_probabilities_have_saturated(layer, loss, y):
    expected = 400 if y == [1] else 200
    assert evaluate([[200, -200]], y, loss, layer=layer)["loss"] == pytest.approx(expected)


def test_a_column_and_a_vector_are_compared_row_by_row():
    logs = evaluate([[1], [2], [3]], [1, 2, 3], "mse", metrics=[lambda p, t: (p - t) ** 2])
    assert logs == {"loss": 0, "lambda": 0}
    for y in (np.ones((3, 3)), np.ones((3, 1, 2))):
        with pytest.raises(ShapeError, match=r"prediction's shape, \(3, 1\)"):
            evaluate([[1], [2], [3]], y, "mse")


def test_weighted_losses_and_metrics_report_the_weighted_mean():
    logs = evaluate([[2], [4]], [0, 0], "mae", [1, 3], size=1, metrics=["mae"])
    assert logs == {"loss": 3.5, "mae": 3.5}


def test_an_output_without_targets_in_a_batch_adds_nothing():
    x = features()
    model = nn.Model({"a": x >> nn.Dense(1), "b": x >> nn.Dense(1)})
    trainer, y = train.Trainer(model, "mse"), {"a": X[:, 0], "b": np.full(7, np.nan)}
    state, logs = trainer.step(trainer.init(), (X, y, {"b": np.zeros(7)}))
    assert logs["loss"] == logs["a_loss"] > 0
    assert np.isnan(logs["b_loss"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights))


@pytest.mark.parametrize("loss", ["cross_entropy", lambda p, t: p.sum(1)])
def test_a_traced_label_out_of_range_is_never_a_number(loss):
    trainer = train.Trainer(nn.Model(features() >> nn.Dense(3)), loss, "sgd", ["accuracy"])
    _, logs = trainer.step(trainer.init(), (jnp.asarray(X[:2]), jnp.asarray(np.int32([0, 3]))))
    assert np.isnan(logs["loss" if loss == "cross_entropy" else "accuracy"])


def test_labels_are_checked_for_an_optax_loss_too():
    with pytest.raises(DataError, match="-1 at row 0"):
        evaluate([[1, 2]], [-1], optax.softmax_cross_entropy_with_integer_labels)


def test_data_in_which_nothing_counts_is_refused():
    with pytest.raises(DataError, match="every weight is 0"):
        evaluate([[2], [4]], [0, 0], "mae", [0, 0])


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (lambda p, t: ((p - t) ** 2).mean(), (3, 3), "Leave the mean over the batch out"),
        (lambda p, t: p[:, 0] - t, (3, 1), "broadcast"),
        (lambda p, t: ((p[:, 0] - t) ** 2).mean(-1), (3, 1), "broadcasts the batch axis"),
        (lambda p, t: (p - t) ** 2, (3,), "broadcasts the batch axis"),
        (lambda p, t: (p, t), (3, 3), "must give one array"),
    ],
)
def test_a_function_cannot_broadcast_its_way_to_a_number(loss, y, message):
    with pytest.raises(ShapeError, match=message):
        evaluate(np.ones((3, 3)), np.ones(y), loss)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda p, t: ((p - t) * jnp.array([1, 10])).sum(1), 12),
        (lambda p, t: jnp.abs(p[:, None, 0] - p[None, :, 0]).mean(1), 1),
    ],
)
def test_a_function_may_broadcast_over_columns_or_compare_rows(loss, expected):
    assert evaluate([[1, 1], [3, 1]], np.zeros((2, 2)), loss)["loss"] == expected


def ensemble():
    x = features()
    return ((x >> nn.Dense(3) >> nn.Softmax()) + (x >> nn.Dense(3) >> nn.Softmax())) / 2


def ending(*layers):
    return lambda: features() >> nn.Block(nn.Dense(3), *layers)


@pytest.mark.parametrize(
    ("graph", "loss", "options", "message"),
    [
        (ending(), "cross_entropy", {"class_weight": {7: 2}}, "class 7, but .* 3 classes"),
        (ending(), "cross_entropy", {"class_weight": {0: -1}}, "0 or more"),
        (ending(), "mse", {"class_weight": {0: 2}}, "classification loss"),
        (ending(nn.Sigmoid()), "cross_entropy", {}, "ends in Sigmoid"),
        (ending(nn.LogSoftmax()), "binary_cross_entropy", {}, "ends in LogSoftmax"),
        (ending(nn.Unstandardize()), "cross_entropy", {}, "ends in Unstandardize"),
        (ending(nn.Softmax(), nn.Dropout(0.1)), "cross_entropy", {}, "holds probabilities"),
        (ending(nn.Lambda(jax.nn.sigmoid)), "binary_cross_entropy", {}, "holds probabilities"),
        (ensemble, "cross_entropy", {}, "holds probabilities"),
        (ending(nn.Dense(9), nn.Reshape((3, 3)), nn.Softmax(1)), "focal", {}, "another axis"),
        (ending(nn.ArgMax(-1)), "mse", {}, "no gradient"),
        (ending(), "mse", {"loss_weights": [1]}, "dict by output name"),
        (ending(), "mse", {"loss_weights": {"a": 1}}, "unknown output 'a'"),
        (ending(), None, {}, "nothing to minimise"),
        (ending(), "mse", {"metrics": ["f1", train.F1(average="micro")]}, "two metrics"),
        (ending(), "mse", {"penalties": [train.Penalty(1, params=["bias", "kernal"])]}, "'kernel'"),
        (ending(), lambda p, t: p - t, {"plan": Plan(tile=3)}, "mixes rows"),
    ],
)
def test_objectives_that_would_be_wrong_are_refused(graph, loss, options, message):
    with pytest.raises(ConfigError, match=message):
        train.Trainer(nn.Model(graph()), loss, **options)
