"""Raw rows become labelled answers, whatever form they come in."""

import pickle

import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import axonal
from axonal import data, nn, train

ROW = {"area": 120.5, "rooms": 3, "city": "Bern"}
X = {"a": [-2.0, 0.5, 3.0]}


def linear(*factors):
    """One output for each factor, which multiplies the column `a`."""
    dense = nn.Dense(len(factors), use_bias=False, kernel_init=np.array([factors], float))
    return nn.Input("x", (None, 1)) >> dense


def table(**targets):
    names = list(targets)
    return data.from_table(X | targets, ["a"], names if names[1:] else names[0])


def softmax(logits):
    raised = np.exp(np.asarray(logits, np.float64))
    return raised / raised.sum(-1, keepdims=True)


def test_labels_are_decoded_and_have_their_probabilities(classifier, homes):
    answers = classifier.predict(homes)
    assert answers.column_names == ["size", "size_large", "size_mid", "size_small"]
    assert np.mean(answers["size"].to_numpy() == homes["size"]) > 0.9
    rows = data.from_table(homes, encoding=classifier.encoding)
    expected = softmax(classifier.model.predict(classifier.weights, rows))
    np.testing.assert_allclose(np.column_stack(answers.columns[1:]), expected, atol=1e-6)


def test_every_kind_of_source_gives_the_same_answers(classifier, homes, tmp_path):
    expected, frame = classifier.predict(homes), pd.DataFrame(homes)
    frame[["city", "rooms", "area"]].to_csv(tmp_path / "rows.csv", sep=";", decimal=",")
    frame.to_parquet(tmp_path / "rows.parquet")
    records = frame.to_dict("records")
    for rows in (tmp_path / "rows.csv", str(tmp_path / "rows.parquet"), pa.table(homes), records):
        assert classifier.predict(rows).equals(expected)
    for few, count in [(records[:5], 5), (records[0], 1), (frame.iloc[0], 1)]:
        found = classifier.predict(few)
        assert found.schema == expected.schema
        pd.testing.assert_frame_equal(found.to_pandas(), expected[:count].to_pandas(), atol=1e-6)


def test_a_frame_gives_a_frame_of_its_library_with_its_index(classifier, homes):
    expected = classifier.predict(homes, keep=["rooms", "size"]).to_pydict()
    assert list(expected)[:3] == ["rooms", "size_given", "size"]
    assert expected["size_given"] == homes["size"]
    frame = pd.DataFrame(homes, index=np.arange(120)[::-1] // 2)
    answers = classifier.predict(frame, keep=["rooms", "size"])
    assert answers.index.equals(frame.index)
    assert answers.to_dict("list") == expected
    for rows in (pl.DataFrame(homes), pl.LazyFrame(homes)):
        assert classifier.predict(rows, ["rooms", "size"]).to_dict(as_series=False) == expected


def test_a_kept_column_of_a_file_is_copied_as_it_is_written(classifier, tmp_path):
    (path := tmp_path / "t.csv").write_text("id,area,rooms,city\n007,50,2,NA\n1e3,60,2,Oslo\n")
    assert classifier.predict(path, keep="id")["id"].to_pylist() == ["007", "1e3"]
    path.write_text("id,area,rooms,city\n1.1,50,2,NA\n1.10,60,2,Oslo\n")
    assert classifier.predict(path, keep="id")["id"].to_pylist() == ["1.1", "1.10"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"area": 1.0, "city": "Bern"}, "rooms"),
        ([], "no records"),
        (pd.DataFrame([ROW]).to_dict(), "'area' is a dict"),
        ({"area": [1.0, 2], "rooms": [1, 2], "city": ["Bern", np.nan]}, "row 1.*'city'"),
        (ROW | {"area": None}, "'area'.*missing"),
        (ROW | {"area": float("nan")}, "'area'"),
        (ROW | {"area": "large"}, "'area'"),
        ([ROW, ROW | {"rooms": None}], "row 1.*'rooms'"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(classifier, rows, message):
    with pytest.raises(axonal.DataError, match=message):
        classifier.predict(rows)


def test_dropped_rows_keep_their_place_as_nulls(classifier):
    rows = [ROW | {"area": None}, ROW, ROW | {"area": 35.0}]
    with pytest.warns(axonal.AxonalWarning, match="Gave no answer for 1 row"):
        answers = classifier.predict(rows, missing="drop")
    assert answers["size"].to_pylist() == [None, "large", "small"]
    alone = classifier.predict(rows[:1], missing="drop", quiet=True)
    assert alone.equals(answers[:1])


def test_the_trainings_fill_can_be_refused(untrained):
    rows = data.from_table(X | {"y": [1.0, 2, 3]}, ["a"], "y", missing="fill")
    predictor = untrained(linear(2), "mse", rows)
    assert predictor.predict({"a": None}, quiet=True)["y"].to_pylist() == [1]
    with pytest.raises(axonal.DataError, match="missing"):
        predictor.predict({"a": None}, missing="raise")


def test_an_unseen_value_is_told_even_in_one_row(classifier):
    with pytest.warns(axonal.AxonalWarning, match="Graz"):
        classifier.predict(ROW | {"city": "Graz"})
    assert classifier.predict(ROW | {"city": "Graz"}, unseen="keep")["size"].to_pylist()


@pytest.mark.parametrize(
    ("ending", "labels", "names"),
    [
        (None, ["no", "yes", "no"], ["no", "yes"]),
        (nn.Sigmoid(), [False, True, True], [False, True]),
        (None, [0, 1, 1], [0, 1]),
    ],
)
def test_one_unit_decides_between_two_labels(untrained, ending, labels, names):
    graph = linear(1) >> ending if ending else linear(1)
    answers = untrained(graph, "binary_cross_entropy", table(y=labels)).predict(X)
    assert answers.column_names == ["y", *(f"y_{name}".lower() for name in names)]
    assert answers["y"].to_pylist() == [names[0], names[1], names[1]]
    assert type(answers["y"][0].as_py()) is type(names[0])
    np.testing.assert_allclose(answers[2], 1 / (1 + np.exp(-np.array(X["a"]))), rtol=1e-6)


@pytest.mark.parametrize("ending", [nn.Softmax(), nn.LogSoftmax()], ids=str)
def test_a_last_softmax_is_not_applied_twice(untrained, ending):
    predictor = untrained(linear(1, 2) >> ending, "cross_entropy", table(y=["p", "q", "p"]))
    expected = softmax(np.outer(X["a"], [1, 2]))
    np.testing.assert_allclose(predictor.predict(X)["y_q"], expected[:, 1], rtol=1e-5)


def test_margins_are_not_called_probabilities(untrained):
    answers = untrained(linear(1), "hinge", table(y=[-1, 1, 1])).predict(X).to_pydict()
    assert (answers["y"], answers["y_true_score"]) == ([False, True, True], X["a"])


def test_values_come_in_the_units_of_each_target(untrained):
    predictor = untrained(linear(2, -1), "mse", table(p=[1.0, 2, 3], q=[3.0, 2, 1]))
    assert predictor.predict(X).to_pydict() == {"p": [-4, 1, 6], "q": [2, -0.5, -3]}
    counts = untrained(linear(1), train.Poisson(log_input=True), table(n=[1.0, 0, 4]))
    np.testing.assert_allclose(counts.predict(X)["n"], np.exp(X["a"]), rtol=1e-6)


def test_quantiles_never_cross(untrained):
    loss = train.Quantile([0.9, 0.025, 0.5])
    answers = untrained(linear(3, 1, 2), loss, table(y=[1.0, 2, 3])).predict(X).to_pydict()
    middle = [-4, 1, 6]
    assert answers == {"y": middle, "y_q2.5": [-6, 0.5, 3], "y_q50": middle, "y_q90": [-2, 1.5, 9]}


def test_each_output_has_the_meaning_of_its_own_loss(untrained):
    hidden = linear(1, -1)
    outputs = {"kind": hidden, "cost": hidden >> nn.Dense(1, kernel_init=np.array([[5.0], [0]]))}
    rows = data.from_table(
        X | {"price": [1.0, 2, 3], "colour": ["red", "blue", "red"]},
        ["a"],
        {"cost": "price", "kind": "colour"},
    )
    predictor = untrained(outputs, {"kind": "cross_entropy", "cost": "mae"}, rows)
    answers = predictor.predict(X).to_pydict()
    assert set(answers) == {"colour", "colour_blue", "colour_red", "price"}
    assert (answers["colour"], answers["price"]) == (["red", "blue", "blue"], [-10, 2.5, 15])


def test_a_model_of_arrays_takes_arrays(untrained):
    x = np.array(X["a"])[:, None]
    predictor = untrained(linear(1, 0, -1), "cross_entropy", data.from_arrays(x, np.arange(3)))
    answers = predictor.predict(x)
    assert answers.column_names == ["prediction", *(f"prediction_{i}" for i in range(3))]
    assert answers["prediction"].to_pylist() == [2, 0, 0]
    assert predictor.predict(data.from_arrays(x).shuffle(1).batch(2))["row"].to_pylist() == [
        0,
        1,
        2,
    ]
    with pytest.raises(axonal.DataError, match="trained on arrays"):
        predictor.predict("rows.csv")


def test_an_answer_that_is_not_finite_raises(untrained):
    predictor = untrained(linear(1e10), "mae", table(y=[1.0, 2, 3]))
    with pytest.raises(axonal.DataError, match="inf for row 1"):
        predictor.predict({"a": [1.0, 1e30]})


def test_raw_rows_are_not_fed_to_a_model_that_saw_them_mapped():
    doubled = table(y=[1.0, 2, 3]).batch(3).map(lambda batch: batch._replace(x=2 * batch.x))
    trainer = train.Trainer(nn.Model(linear(1)), "mse", optax.sgd(0.0))
    predictor = trainer.fit(doubled, 1, progress=False).predictor()
    with pytest.raises(axonal.DataError, match="what map made of the rows"):
        predictor.predict([{"a": 1.0}])


def test_one_file_holds_it_all(classifier, homes, tmp_path):
    classifier.save(path := tmp_path / "homes.safetensors", {"by": "test"})
    expected = classifier.predict(homes)
    assert axonal.Predictor.load(path).predict(homes).equals(expected)
    assert pickle.loads(pickle.dumps(classifier)).predict(homes).equals(expected)
    assert nn.read_metadata(path) == {"by": "test"}
    nn.save(path, *nn.load(path))
    with pytest.raises(axonal.CheckpointError, match=r"run.predictor\(\).save"):
        axonal.Predictor.load(path)


def test_a_model_of_rows_does_not_forecast(classifier, homes):
    with pytest.raises(axonal.ConfigError, match="use predict"):
        classifier.forecast(homes)
