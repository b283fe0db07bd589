"""Wherever two datasets meet, or a dataset and trained weights, their meanings are compared."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from axonal import AxonalWarning, DataError, Predictor, data, nn, train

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


def test_validation_with_a_vocabulary_of_its_own_is_read_as_the_training_data(trainer):
    run = trainer.fit(animals(), 30, validation=animals(slice(1, 3)), progress=False)
    assert run.history["val_accuracy"][-1] == 1
    with pytest.raises(DataError, match=r"validation(?s:.*)the label 'cat' is not among"):
        trainer.fit(animals(slice(1, 3)), validation=animals())


def test_after_map_other_ids_are_refused_and_the_same_are_not(trainer, run):
    mapped = animals(slice(1, 3)).map(lambda batch: batch)
    with pytest.raises(DataError, match=r"id 0 is 'dog', but was 'cat'(?s:.*)encoding=training"):
        trainer.fit(animals(), validation=mapped)
    with pytest.raises(DataError, match=r"id 0 is 'dog', but was 'cat'(?s:.*)encoding=weights"):
        trainer.fit(mapped, weights=run.weights)
    alike = animals(slice(1, 3), encoding=run.encoding).map(lambda batch: batch)
    assert trainer.evaluate(run.weights, alike)["accuracy"] == 1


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
        assert trainer.evaluate(weights, animals(slice(1, 3)))["accuracy"] == 1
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


def cities(*names, **options):
    rows = {"city": list(names), "y": [{"Bern": 1.0, "Graz": 2.0}.get(n, 3.0) for n in names]}
    return data.from_table(rows, {"city": "city"}, "y", **options).batch(4)


@pytest.fixture(scope="module")
def by_city():
    model = nn.Model(nn.Input("city", (None,), "int32") >> nn.Embedding(4, 1, name="table"))
    weights = nn.Weights({"table": {"embedding": jnp.arange(4.0)[:, None]}})
    weights = weights.with_encoding(cities("Bern", "Graz", "Oslo").encoding)
    return train.Trainer(model, "mse", optax.sgd(1e-4)), weights


def test_predict_gives_a_feature_the_ids_that_it_had(by_city):
    trainer, weights = by_city
    assert trainer.model.predict(weights, cities("Oslo", "Graz")).tolist() == [[3], [2]]
    with pytest.warns(AxonalWarning, match="not trained on, such as 'Aal'"):
        assert trainer.model.predict(weights, cities("Aal", "Bern")).tolist() == [[0], [1]]


@pytest.mark.parametrize("start", ["weights", "state"])
def test_training_on_without_one_city_keeps_the_ids_of_the_others(by_city, start):
    trainer, weights = by_city
    first = {"weights": weights, "state": trainer.init(weights=weights)}[start]
    fewer = cities("Graz", "Oslo")
    run = trainer.fit(fewer, validation=cities("Oslo"), progress=False, **{start: first})
    assert (run.history["loss"], run.history["val_loss"]) == ([0], [0])
    answers = run.predictor().predict({"city": ["Bern", "Graz", "Oslo"]})
    assert answers["y"].to_pylist() == [1, 2, 3]
    assert trainer.evaluate(run.weights, fewer)["loss"] == 0


@pytest.mark.parametrize(
    "names",
    [
        ["Aal", "Bern", "Graz"],
        ["Bern", "Graz", "Rome"],
        ["Bern", "Graz", "Oslo", "Zug"],
        ["Pau", "Ulm"],
    ],
)
@pytest.mark.parametrize("spare", [0, 2])
def test_training_on_with_new_cities_moves_no_old_one(by_city, names, spare):
    model = nn.Model(nn.Input("city", (None,), "int32") >> nn.Embedding(4 + spare, 1, name="table"))
    weights = by_city[1].replace(params={"table": {"embedding": jnp.arange(4.0 + spare)[:, None]}})
    new = [name for name in names if name not in ("Bern", "Graz", "Oslo")]
    told = nullcontext() if spare else pytest.warns(AxonalWarning, match=f"such as '{new[0]}'")
    with told:
        run = train.Trainer(model, "mse", optax.sgd(0.0)).fit(
            cities(*names), weights=weights, progress=False
        )
    answers = run.predictor().predict({"city": ["Bern", "Graz", "Oslo", *new]}, unseen="keep")
    assert answers["y"].to_pylist() == [1, 2, 3, *([4, 5] if spare else [0, 0])[: len(new)]]


def test_each_column_of_an_input_has_the_room_of_its_own_table():
    def table(word):
        rows = {"a": [word], "b": [word], "y": [1.0]}
        return data.from_table(rows, ["a", "b"], "y").batch(1)

    ids = nn.Input("ids", (None, 2), "int32")
    a, b = (ids >> nn.Select(i) >> nn.Embedding(2 + i, 1) for i in range(2))
    trainer = train.Trainer(nn.Model(a + b), "mse")
    weights = trainer.model.init().with_encoding(table("old").encoding)
    with pytest.warns(AxonalWarning, match="column 'a'"):
        run = trainer.fit(table("new"), weights=weights, progress=False)
    assert run.encoding["vocabularies"] == {"a": ["old"], "b": ["old", "new"]}


def test_a_new_label_takes_a_spare_unit_and_never_that_of_a_known_one(trainer, run):
    others = ANIMALS.assign(kind=["cat", "dog", "gnu"])
    dataset = data.from_table(others, ["a", "b", "c"], "kind").batch(3)
    with pytest.raises(DataError, match="id 2 is 'gnu', but was 'fox'"):
        trainer.fit(dataset, weights=run.weights)
    wide = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(4))
    again = train.Trainer(wide, "cross_entropy", optax.adam(0.3)).fit(
        dataset, 30, weights=wide.init().with_encoding(run.encoding), progress=False
    )
    assert again.encoding["vocabularies"] == {"kind": ["cat", "dog", "fox", "gnu"]}
    assert again.predictor().predict(others[[*"abc"]])["kind"].tolist() == ["cat", "dog", "gnu"]


def test_weights_whose_ids_mean_other_cities_are_not_averaged(by_city):
    _, weights = by_city
    others = weights.with_encoding(cities("Bern", "Graz", "Rome").encoding)
    with pytest.raises(DataError, match="id 3 is 'Rome', but was 'Oslo'"):
        jax.tree.map(jnp.add, weights, others)
    longer = weights.with_encoding(cities("Bern", "Graz", "Oslo", "Zug").encoding)
    assert jax.tree.map(jnp.add, weights, longer).encoding == weights.encoding


def test_new_labels_that_would_move_the_old_ones_are_refused(trainer, run):
    others = data.from_table(ANIMALS.assign(kind=["ant", "cat", "dog"]), ["a", "b", "c"], "kind")
    with pytest.raises(DataError, match=r"id 0 is 'ant', but was 'cat'(?s:.*)with_encoding\(None"):
        trainer.fit(others.batch(3), weights=run.weights)
    with pytest.raises(DataError, match="'b' for 'a'"):
        trainer.fit(data.from_table(ANIMALS, [*"bac"], "kind").batch(3), weights=run.weights)


def test_a_smaller_head_that_was_joined_by_hand_learns_the_new_ids(trainer, run):
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(2))
    weights = run.weights | model.init()
    again = train.Trainer(model, "cross_entropy").fit(
        animals(slice(1, 3)), weights=weights, progress=False
    )
    assert again.encoding["vocabularies"] == {"kind": ["dog", "fox"]}


def test_a_dataframe_is_matched_by_name(trainer):
    frame, model = ANIMALS[["a", "b", "c"]], trainer.model
    weights = trainer.fit(data.from_arrays(frame, [0, 1, 2]).batch(3), progress=False).weights
    expected, swapped = model.predict(weights, frame.to_numpy()), ANIMALS[["c", "kind", "a", "b"]]
    for table in (swapped, {"x": swapped}, pl.from_pandas(swapped), pa.table(swapped)):
        np.testing.assert_array_equal(model.predict(weights, table), expected)
    np.testing.assert_allclose(model.apply(weights, swapped), expected, 1e-6)
    with pytest.raises(DataError, match="the table lacks 'a'"):
        model.predict(weights, frame.rename(columns={"a": "p"}))
    with pytest.raises(DataError, match="the table lacks 'a'"):
        model.predict(weights, frame.rename(columns={"a": "p"})[["b", "p", "c"]])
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
    with pytest.raises(DataError, match="the ids of column 'floor', and not its values"):
        model.predict(weights, rows["floor"])
    with pytest.raises(DataError, match="'floor' holds numbers, but held text"):
        model.predict(weights, data.from_table(rows, "floor"))
    np.testing.assert_array_equal(model.predict(weights, [1, 2]), model.predict(weights, dataset))


def regression(features=1):
    return nn.Model(nn.Input("x", (None, features)) >> nn.Dense(1))


def test_numbers_that_were_read_in_another_way_are_refused(tmp_path):
    trainer = train.Trainer(regression(), "mse")
    (path := tmp_path / "t.csv").write_text("p,y\n2.000,1\n")
    training = data.from_table(path, ["p"], "y", decimal=",").batch(1)
    with pytest.raises(DataError, match="decimal points, but had decimal commas"):
        trainer.fit(training, validation=data.from_table(path, ["p"], "y").batch(1))


def test_another_horizon_is_refused_unless_the_model_trains_on_it_or_only_predicts():
    trainer, rows = train.Trainer(regression(), "mse"), pd.DataFrame({"p": [1.0, 2, 3, 4]})
    near, far = (data.windows(rows, 1, horizon, features="p").batch(1) for horizon in (1, 2))
    with pytest.raises(DataError, match="horizon 2, but had 1"):
        trainer.fit(near, validation=far)
    weights = trainer.fit(near, progress=False).weights
    with pytest.raises(DataError, match="horizon 2, but had 1"):
        trainer.evaluate(weights, far)
    assert len(trainer.model.predict(weights, far)) == 2
    with pytest.warns(AxonalWarning, match="horizon 2, but had 1"):
        run = trainer.fit(far, weights=weights, progress=False)
    assert run.encoding["windows"]["horizon"] == 2


def test_evaluation_fills_a_gap_as_the_training_did():
    def table(x, **options):
        rows = {"x": x, "y": [0.0, 0.0]}
        return data.from_table(rows, ["x"], "y", missing="fill", quiet=True, **options).batch(2)

    trainer = train.Trainer(nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1, name="d")), "mse")
    identity = nn.Weights({"d": {"kernel": jnp.ones((1, 1)), "bias": jnp.zeros(1)}})
    weights = identity.with_encoding(table([2.0, 4.0]).encoding)
    assert trainer.evaluate(weights, table([1.0, None]))["loss"] == (1**2 + 3**2) / 2
    with pytest.raises(DataError, match="filled with 7, but was with 3"):
        trainer.evaluate(weights, table([1.0, None], fill={"x": 7}))


def test_a_predictor_refuses_raw_rows_if_training_saw_them_through_map(tmp_path):
    rows = pd.DataFrame({"x": [10.0, 100.0], "y": [1.0, 2.0]})
    table = data.from_table(rows, ["x"], "y").batch(2)
    logs = table.map(lambda batch: batch._replace(x=np.log10(batch.x)))
    run = train.Trainer(regression(), "mse").fit(logs, progress=False)
    run.predictor().save(tmp_path / "p.safetensors")
    predictor = Predictor.load(tmp_path / "p.safetensors")
    rows.to_csv(tmp_path / "rows.csv")
    for raw in (rows[["x"]], {"x": rows[["x"]]}, [{"x": 10.0}], table, tmp_path / "rows.csv"):
        with pytest.raises(DataError, match="what map made of the rows"):
            predictor.predict(raw)
    expected = predictor.predict(np.array([[1.0], [2.0]]))["prediction"].to_pylist()
    assert predictor.predict(logs)["prediction"].to_pylist() == expected
    unmapped = run.predictor(run.weights.with_encoding(table.encoding))
    assert unmapped.predict({"x": [1.0, 2.0]})["y"].to_pylist() == expected
    assert data.from_table(rows, encoding=run.encoding).encoding == table.encoding


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "poisson"])
def test_a_regression_on_text_is_refused(loss):
    rows = {"x": [1.0, 2, 3], "mass": ["9kg", "12kg", "100kg"], "sold": ["no", "yes", "no"]}
    trainer = train.Trainer(regression(), loss)
    with pytest.raises(DataError, match=f"'mass' is text \\('100kg'.*'{loss}' would learn its ids"):
        trainer.fit(data.from_table(rows, ["x"], "mass").batch(3))
    if loss == "mse":
        trainer.fit(data.from_table(rows, ["x"], "sold").batch(3), progress=False)
        with pytest.raises(DataError, match="would take its ids for quantities"):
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
        with pytest.raises(DataError, match="no statistics for the 'ticker' 'NEW'"):
            use(run.weights, new)
    model.predict(run.weights, prices(["NEW"], encoding=run.encoding, unseen="keep"))
