"""`fit` and `evaluate` through the public API."""

import threading

import jax
import numpy as np
import optax
import pytest

from axonal import AxonalError, ConfigError, DataError, ShapeError, data, nn, train
from axonal.train.loop import feed

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 3)), np.arange(10) % 3
DATASET = data.from_arrays(X, Y).batch(4)
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 10, 4)]


@pytest.fixture(scope="module")
def trainer():
    graph = nn.Input("x", (None, 3)) >> nn.Dense(5) >> nn.Tanh() >> nn.Dropout(0.2) >> nn.Dense(3)
    return train.Trainer(nn.Model(graph), "cross_entropy", optax.adam(0.01), ["accuracy"])


def fit(trainer, *arguments, **options):
    return trainer.fit(*arguments, progress=False, **options)


def leaves(tree):
    def host(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return [host(leaf) for leaf in jax.tree.leaves(tree)]


def assert_same(a, b, tolerance=0):
    for ours, theirs in zip(leaves(a), leaves(b), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def test_fit_equals_repeated_steps(trainer):
    run, state, means = fit(trainer, DATASET, 2, seed=3), trainer.init(3), []
    for _ in range(2):
        total = 0
        for batch in BATCHES:
            state, logs = trainer.step(state, batch)
            total += len(batch[0]) * np.array([logs["loss"], logs["accuracy"]], float)
        means.append(total / 10)
    assert run.state.step == state.step == 6
    assert_same((run.weights, run.state.opt_state), (state.weights, state.opt_state), 1e-6)
    found = np.transpose([run.history["loss"], run.history["accuracy"]])
    np.testing.assert_allclose(found, means, rtol=1e-6)


def test_a_short_last_batch_counts_by_its_rows():
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Bias())
    dataset = data.from_arrays(np.array([[1.0], [1], [1], [1], [6]]), np.zeros(5)).batch(4)
    run = fit(train.Trainer(model, "mae", optax.sgd(0.0)), dataset, validation=dataset)
    assert dict(run.history) == {"loss": [2.0], "val_loss": [2.0]}


def test_batch_norm_sees_only_the_real_row_of_a_last_batch():
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.BatchNorm() >> nn.Dense(3))
    trainer, dataset = (
        train.Trainer(model, "cross_entropy"),
        data.from_arrays(X[:9], Y[:9]).batch(4),
    )
    first = fit(trainer, dataset)
    expected = 0.081 * X[:4].mean(0) + 0.09 * X[4:8].mean(0) + 0.1 * X[8]
    np.testing.assert_allclose(first.weights.state["batch_norm_0"]["mean"], expected, atol=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in leaves(first.state))


@pytest.mark.parametrize(("layer", "programs"), [(nn.Tanh(), 1), (nn.BatchNorm(), 2)])
def test_the_step_compiles_at_most_twice_and_a_second_fit_compiles_nothing(
    layer, programs, compilations
):
    model = nn.Model(nn.Input("x", (None, 3)) >> layer >> nn.Dense(3))
    trainer, weights = train.Trainer(model, "cross_entropy", "sgd", ["accuracy"]), model.init()
    with compilations() as names:
        fit(trainer, DATASET.shuffle(0), 3, weights=weights)
    assert 1 <= sum("loop" in name or "unknown" in name for name in names) <= programs, names
    fit(trainer, DATASET, validation=DATASET)
    other = data.from_arrays(X + 1, Y[::-1]).shuffle(1).batch(4)
    with compilations() as names:
        run = trainer.fit(other, 2, validation=other, seed=5)
        trainer.fit(other, 3, state=run.state)
        trainer.evaluate(run.weights, other)
    assert names == []


def test_predict_gives_every_row_in_order():
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Tanh())
    np.testing.assert_allclose(model.predict(model.init(), X, batch_size=4), np.tanh(X), atol=1e-6)


def test_the_callers_weights_and_state_stay_usable(trainer):
    weights, state = trainer.model.init(1), trainer.init(1)
    before = leaves((weights, state))
    runs = [fit(trainer, DATASET, weights=weights, seed=1), fit(trainer, DATASET, state=state)]
    trainer.step(state, BATCHES[0])
    assert_same((weights, state), before)
    assert_same(runs[0].state, runs[1].state)


def test_a_run_continues_bit_for_bit_from_its_state(trainer):
    dataset = DATASET.shuffle(7)
    whole, first = fit(trainer, dataset, 3), fit(trainer, dataset, 1)
    rest = fit(trainer, dataset, 3, state=first.state)
    assert_same(rest.state, whole.state)
    assert first.history["loss"] + rest.history["loss"][-2:] == whole.history["loss"]
    with pytest.raises(ConfigError, match="epochs=3 is the total"):
        fit(trainer, dataset, 3, state=rest.state)


def test_shuffling_ahead_changes_no_result_and_leaves_no_thread(trainer, monkeypatch):
    expected, threads = fit(trainer, DATASET.shuffle(7), 3), threading.enumerate()
    monkeypatch.setattr(feed, "_LONG_SHUFFLE", 1)
    assert_same(fit(trainer, DATASET.shuffle(7), 3).state, expected.state)
    assert set(threading.enumerate()) <= set(threads)


@pytest.mark.parametrize(
    "stream",
    [data.from_generator(lambda: iter(BATCHES)), BATCHES, DATASET.map(lambda batch: batch)],
    ids=["factory", "list", "map"],
)
def test_streams_train_as_resident_data_does(trainer, stream):
    resident, streamed = fit(trainer, DATASET, 2), fit(trainer, stream, 2)
    assert streamed.state.step == 6
    assert_same(streamed.weights, resident.weights, 1e-6)
    assert streamed.history["loss"] == pytest.approx(resident.history["loss"], rel=1e-6)


def test_history_holds_each_epochs_validation(trainer):
    held_out = data.from_arrays(X[::-1], Y).batch(4)
    run = fit(trainer, DATASET, 2, validation=held_out)
    assert [*run.history] == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert all([type(v) for v in column] == [float] * 2 for column in run.history.values())
    assert_same(run.state, fit(trainer, DATASET, 2).state)
    for epoch, weights in enumerate([fit(trainer, DATASET).weights, run.weights]):
        logits = trainer.model.predict(weights, X[::-1]).astype(float)
        losses = np.log(np.exp(logits).sum(1)) - logits[range(10), Y]
        assert run.history["val_loss"][epoch] == pytest.approx(losses.mean(), rel=1e-6)
        assert run.history["val_accuracy"][epoch] == (logits.argmax(1) == Y).mean()


def test_scaling_is_fitted_on_the_training_rows_alone():
    early, late = data.windows(np.arange(100.0)[:, None], 3).split(at=80)
    graph = nn.Input("x", (None, 3, 1)) >> nn.Standardize() >> nn.Flatten() >> nn.Dense(1)
    trainer = train.Trainer(nn.Model(graph >> nn.Unstandardize()), "mse")
    state = fit(trainer, early.batch(16), validation=late.batch(16)).weights.state
    seen = np.arange(77)[:, None] + np.arange(3)
    for name, values in (("standardize_0", seen), ("unstandardize_0", np.arange(3, 80))):
        found = state[name]["mean"].item(), state[name]["std"].item()
        assert found == pytest.approx((values.mean(), values.std()), rel=1e-6)


def spoilt(array, index, value):
    array = np.array(array, type(value))
    array[index] = value
    return array


BAD = {
    "nan": ((spoilt(X, (9, 1), np.nan), Y), DataError, "nan at row 9, column 1"),
    "inf": ((spoilt(X, (8, 2), np.inf), Y), DataError, "inf at row 8, column 2"),
    "nan target": ((X, spoilt(Y, 9, np.nan)), DataError, "nan at row 9"),
    "label too high": ((X, spoilt(Y, 9, 3)), DataError, "3 at row 9.* 0 to 2"),
    "negative label": ((X, spoilt(Y, 9, -1)), DataError, "-1 at row 9.* 0 to 2"),
    "negative weight": ((X, Y, spoilt(Y, 9, -1.0)), DataError, "weight has -1.0 at row 9"),
    "nan weight": ((X, Y, spoilt(Y, 9, np.nan)), DataError, "weight has nan at row 9"),
    "weight shape": ((X, Y, X**2), ShapeError, "one weight for each example"),
    "input shape": ((X[:, :2], Y), ShapeError, "'x'"),
    "target shape": ((X, X[:, :2]), ShapeError, r"labels of shape \(4,\)"),
    "lengths": ((X, Y[:9]), AxonalError, "rows"),
    "no rows": ((X[:0], Y[:0]), DataError, "no (rows|batches)"),
    "text": ((X.astype(str), Y), DataError, "text"),
    "text labels": ((X, Y.astype(str)), DataError, "text"),
    "input name": (({"xx": X}, Y), AxonalError, "Did you mean 'x'"),
    "no target": ((X,), DataError, "no target"),
}


@pytest.mark.parametrize("source", ["arrays", "stream", "validation"])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_a_short_error_before_it_reaches_an_update(trainer, case, source):
    (arrays, error, message), steps = BAD[case], []

    class Watch(train.Handler):
        every_steps = 1

        def on_step(self, event):
            steps.append(int(event.state.step))

    def attempt():
        if source == "stream":
            batches = [jax.tree.map(lambda a, i=i: a[i : i + 4], arrays) for i in (0, 4, 8)]
            return fit(trainer, data.from_generator(lambda: iter(batches)), handlers=[Watch()])
        dataset = data.from_arrays(*arrays).batch(4)
        if source == "arrays":
            return fit(trainer, dataset, handlers=[Watch()])
        return fit(trainer, DATASET, validation=dataset, handlers=[Watch()])

    with pytest.raises(error, match=message) as caught:
        attempt()
    assert len(str(caught.value).splitlines()) < 10
    # A stream may have trained on the two good batches before the bad one.
    assert len(steps) <= (2 if source == "stream" else 0)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda: data.from_arrays(X, Y), r"\.batch\("),
        (lambda: (batch for batch in BATCHES), "from_generator"),
        (lambda: data.from_generator(lambda: iter(())), "no batches"),
        (lambda: (X, Y), "from_arrays"),
    ],
)
def test_sources_that_cannot_give_epochs_are_refused(trainer, dataset, message):
    with pytest.raises(DataError, match=message):
        fit(trainer, dataset(), 2)


def test_an_id_past_the_table_is_refused_even_in_the_last_batch():
    model = nn.Model(nn.Input("id", (None,), "int32") >> nn.Embedding(10, 3))
    dataset = data.from_arrays(np.arange(1, 11), Y).batch(4)
    with pytest.raises(DataError, match=r"10 at row 9.* 0 to 9"):
        fit(train.Trainer(model, "cross_entropy"), dataset)


def test_a_misspelt_loss_gets_the_nearest_name(trainer):
    with pytest.raises(ConfigError, match="Did you mean 'cross_entropy'"):
        train.Trainer(trainer.model, "crossentropy")
