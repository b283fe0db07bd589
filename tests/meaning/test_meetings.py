"""Wherever two datasets meet, or a dataset and trained weights, their meanings are compared."""

import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from axonal import AxonalWarning, DataError, data, nn, train

ANIMALS = pd.DataFrame({"a": [1.0, 0, 0], "b": [0.0, 1, 0], "c": [0.0, 0, 1]})
ANIMALS["kind"] = ["cat", "dog", "fox"]


def animals(rows=slice(None), **options):
    return data.from_table(ANIMALS[rows], ["a", "b", "c"], "kind", **options).batch(3)


@pytest.fixture(scope="module")
def trainer():
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(3))
    return train.Trainer(model, "cross_entropy", optax.adam(0.3), ["accuracy"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def run(trainer, folder):
    return trainer.fit(animals(), 30, resume=folder / "checkpoints", progress=False)


def test_validation_with_a_vocabulary_of_its_own_is_refused(trainer):
    with pytest.raises(DataError, match=r"id 0 is 'dog', but was 'cat'(?s:.*)encoding=training"):
        trainer.fit(animals(), validation=animals(slice(1, 3)))
    trainer.fit(animals(), validation=animals(slice(0, 2)), progress=False)  # These ids agree.


def test_the_encoding_travels_with_the_run_the_checkpoint_and_the_file(trainer, run, folder):
    nn.save(folder / "m.safetensors", trainer.model, run.weights)
    nn.save_weights(folder / "w.safetensors", run.weights)
    carriers = [
        run.weights,
        train.checkpoint_weights(folder / "checkpoints"),
        nn.load(folder / "m.safetensors")[1],
        nn.load_weights(folder / "w.safetensors"),
        trainer.model.cast(run.weights),
    ]
    assert run.encoding == animals().encoding
    for weights in carriers:
        assert weights.encoding.decode([2]).tolist() == ["fox"]
        with pytest.raises(DataError, match=r"encoding=weights.encoding"):
            trainer.evaluate(weights, animals(slice(1, 3)))
        alike = animals(slice(1, 3), encoding=weights.encoding)
        assert trainer.evaluate(weights, alike)["accuracy"] == 1
    assert trainer.evaluate(run.weights.with_encoding(None), animals(slice(1, 3)))["accuracy"] == 0


def test_training_on_with_other_ids_is_told(trainer, run, folder):
    others = data.from_table(ANIMALS.assign(kind=[*"xyz"]), ["a", "b", "c"], "kind").batch(3)
    for start in ({"weights": run.weights}, {"state": run.state}):
        with pytest.warns(AxonalWarning, match="id 0 is 'x', but was 'cat'"):
            again = trainer.fit(others, 31, progress=False, **start)
        assert again.encoding == others.encoding
    with pytest.raises(DataError, match="id 0 is 'x'"):
        trainer.fit(others, 31, resume=folder / "checkpoints")


def test_predict_compares_the_features_alone(trainer, run):
    assert trainer.model.predict(run.weights, animals(slice(1, 3))).argmax(1).tolist() == [1, 2]
    with pytest.raises(DataError, match="'b' for 'a'"):
        trainer.model.predict(run.weights, data.from_table(ANIMALS, ["b", "a", "c"]))


def test_predict_refuses_a_feature_with_a_vocabulary_of_its_own():
    rows = pd.DataFrame({"city": ["Bern", "Oslo"], "y": [1.0, 2]})
    model = nn.Model(nn.Input("city", (None,), "int32") >> nn.Embedding(3, 1))
    dataset = data.from_table(rows, {"city": "city"}, "y").batch(2)
    weights = train.Trainer(model, "mse").fit(dataset, progress=False).weights
    with pytest.raises(DataError, match="id 1 is 'Oslo', but was 'Bern'"):
        model.predict(weights, data.from_table(rows[1:], {"city": "city"}))


def test_a_dataframe_is_matched_by_name(trainer):
    frame, model = ANIMALS[["a", "b", "c"]], trainer.model
    weights = trainer.fit(data.from_arrays(frame, [0, 1, 2]).batch(3), progress=False).weights
    expected, swapped = model.predict(weights, frame.to_numpy()), ANIMALS[["c", "kind", "a", "b"]]
    for table in (swapped, {"x": swapped}, pl.from_pandas(swapped), pa.table(swapped)):
        np.testing.assert_array_equal(model.predict(weights, table), expected)
    np.testing.assert_allclose(model.apply(weights, swapped), expected, 1e-6)
    with pytest.warns(AxonalWarning, match="takes 'p', 'b', 'c' in their place"):
        model.predict(weights, frame.rename(columns={"a": "p"}))
    with pytest.raises(DataError, match="'c' for 'a'"):
        trainer.evaluate(weights, data.from_arrays(frame.iloc[:, ::-1], [0, 1, 2]).batch(3))
    same, other = (frame, np.arange(3)), (frame.iloc[:, ::-1], np.arange(3))
    for batches in ([other], [same, other]):
        with pytest.raises(DataError, match="'c' for 'a'"):
            trainer.evaluate(weights, batches)


def test_a_category_s_own_values_are_not_silently_taken_for_ids():
    rows = pd.DataFrame({"floor": [0, 1], "y": [1.0, 2]})
    model = nn.Model(nn.Input("floor", (None,), "int32") >> nn.Embedding(3, 1))
    dataset = data.from_table(rows, "floor", "y", types={"floor": "text"}).batch(2)
    weights = model.init().with_encoding(dataset.encoding)
    with pytest.warns(AxonalWarning, match="the ids of column 'floor', and not its values"):
        model.predict(weights, rows["floor"])
    np.testing.assert_array_equal(model.predict(weights, [1, 2]), model.predict(weights, dataset))


def regression(features=1):
    return nn.Model(nn.Input("x", (None, features)) >> nn.Dense(1))


def test_softer_differences_are_warnings(tmp_path):
    trainer = train.Trainer(regression(), "mse")
    (path := tmp_path / "t.csv").write_text("p,y\n2.000,1\n")
    training = data.from_table(path, ["p"], "y", decimal=",").batch(1)
    with pytest.warns(AxonalWarning, match="decimal points, but had decimal commas"):
        trainer.fit(training, validation=data.from_table(path, ["p"], "y").batch(1))
    rows = pd.DataFrame({"p": [1.0, 2, 3, 4]})
    near, far = (data.windows(rows, 1, horizon, features="p").batch(1) for horizon in (1, 2))
    with pytest.warns(AxonalWarning, match="horizon 2, but had 1"):
        trainer.fit(near, validation=far)


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "poisson"])
def test_a_regression_on_text_is_refused(loss):
    rows = {"x": [1.0, 2, 3], "mass": ["9kg", "12kg", "100kg"], "sold": ["no", "yes", "no"]}
    trainer = train.Trainer(regression(), loss)
    with pytest.raises(DataError, match=f"'mass' is text \\('100kg'.*'{loss}' would learn its ids"):
        trainer.fit(data.from_table(rows, ["x"], "mass").batch(3))
    if loss == "mse":
        trainer.fit(data.from_table(rows, ["x"], "sold").batch(3), progress=False)
        with pytest.warns(AxonalWarning, match="takes its ids for quantities"):
            trainer.fit(data.from_table(rows, ["mass"], "x").batch(3), progress=False)


def test_a_group_without_statistics_is_named():
    def prices(tickers, **options):
        rows = {"ticker": tickers, "p": np.arange(len(tickers)) + 50.0, "y": [1.0] * len(tickers)}
        return data.from_table(rows, {"p": ["p"], "ticker": "ticker"}, "y", **options).batch(4)

    p, ticker = nn.Input("p", (None, 1)), nn.Input("ticker", (None,), "int32")
    model = nn.Model(nn.Standardize(groups=3)(p, ticker) >> nn.Dense(1))
    trainer = train.Trainer(model, "mse")
    run = trainer.fit(prices([*"AABB"]), progress=False)
    new = prices(["A", "NEW"], encoding=run.encoding)
    for use in (model.predict, trainer.evaluate):
        with pytest.warns(AxonalWarning, match="no statistics for the 'ticker' 'NEW'"):
            use(run.weights, new)
    model.predict(run.weights, prices(["NEW"], encoding=run.encoding, unseen="keep"))


@pytest.mark.parametrize("stream", [False, True])
def test_values_whose_spread_float32_loses_are_told(stream):
    x = 1.7e9 + 60 * np.arange(10.0)[:, None]
    dataset = [(x, np.zeros(10))] if stream else data.from_arrays(x, np.zeros(10)).batch(10)
    graph = nn.Input("x", (None, 1)) >> (scaled := nn.Standardize()) >> nn.Dense(1)
    with pytest.warns(AxonalWarning, match=r"about 1.7e\+09 that vary by only 172(?s:.*)float64"):
        train.Trainer(nn.Model(graph), "mse").fit(dataset, progress=False)
    exact = nn.Model(nn.Input("x", (None, 1)) >> scaled, "float64")
    found = exact.predict(exact.adapt(exact.init(), dataset), x)
    np.testing.assert_allclose(found, (x - x.mean()) / x.std(), 1e-9)
    constant = nn.Model(nn.Input("x", (None, 1)) >> scaled)
    constant.adapt(constant.init(), data.from_arrays(np.full((10, 1), 0.1)))
