"""A predictor's export takes raw columns, and answers as the predictor does."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest

import axonal
from axonal import data, nn, train

onnxruntime = pytest.importorskip("onnxruntime")

WITHOUT_JAX = """
import json, sys
sys.modules.update(jax=None, axonal=None)
import onnxruntime
print(json.dumps([a.tolist() for a in
    onnxruntime.InferenceSession(sys.argv[1]).run(None, json.loads(sys.argv[2]))]))
"""


def exported(predictor, folder):
    predictor.export(path := folder / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda columns: dict(zip(names, session.run(None, columns), strict=True))


def test_labels_and_probabilities_need_no_jax(classifier, homes, tmp_path):
    rows = {name: np.asarray(homes[name]).tolist() for name in ("area", "rooms", "city")}
    rows["city"][0] = "Graz"
    classifier.export(path := tmp_path / "m.onnx")
    command = [sys.executable, "-c", WITHOUT_JAX, path, json.dumps(rows)]
    labels, *shares = json.loads(subprocess.check_output(command))
    expected = classifier.predict(rows, unseen="keep")
    assert labels == expected["size"].to_pylist()
    np.testing.assert_allclose(shares, [c.to_numpy() for c in expected.columns[1:]], atol=1e-5)


def test_a_row_that_lacks_a_value_gets_no_answer(classifier, tmp_path):
    rows = {"area": [np.nan, 120.0, 120.0], "rooms": [2.0] * 3, "city": ["Oslo", "", "NA"]}
    answers = exported(classifier, tmp_path)(rows)
    assert answers["size"].tolist() == ["", "", "large"]
    assert np.isnan(answers["size_large"]).tolist() == [True, True, False]


def test_the_trainings_fills_are_applied(untrained, tmp_path):
    columns = {"a": [1.0, None, 5.0], "k": ["p", "q", None], "y": [1.0, 2, 3]}
    table = data.from_table(columns, target="y", missing="fill", quiet=True)
    predictor = untrained(axonal.features(table) >> nn.Dense(1), "mse", table)
    answers = exported(predictor, tmp_path)({"a": [1.0, np.nan, 5.0], "k": ["p", "q", ""]})
    np.testing.assert_allclose(answers["y"], predictor.predict(columns, quiet=True)["y"], atol=1e-6)


def test_a_forecast_takes_a_window_of_each_column(untrained, tmp_path):
    days = pd.date_range("2024-02-24", periods=8)
    rows = pd.DataFrame({"day": days, "shop": "a", "floor": 3.0, "offer": [0.0, 1] * 4})
    rows = pd.concat([rows, rows.assign(shop="b", floor=7.0)]).assign(n=np.cos(np.arange(16)))
    roles = {"group": "shop", "static": ["shop", "floor"], "future": "offer", "calendar": True}
    windows = data.windows(rows, 3, [1, 2], features=["n"], target="n", time="day", **roles)
    graph = axonal.features(windows) >> nn.Dense(6) >> nn.Reshape((2, 3))
    predictor = untrained(graph, train.Quantile([0.1, 0.5, 0.9]), windows)
    expected = predictor.forecast(rows[rows.day < days[6]], rows.drop(columns="n"))
    given = {
        "n": rows.n.to_numpy().reshape(2, 8)[:, 3:6],
        "shop": ["a", "b"],
        "floor": [3.0, 7.0],
        "future_offer": [[0.0, 1.0]] * 2,
        "day_seconds": [days[6:].as_unit("s").astype("int64").tolist()] * 2,
    }
    answers = exported(predictor, tmp_path)(given)
    assert list(answers) == ["n_output", "n_q10", "n_q50", "n_q90"]
    for name, values in answers.items():
        np.testing.assert_allclose(
            values.ravel(), expected[name.removesuffix("_output")], atol=1e-5
        )


def test_a_model_of_arrays_keeps_its_inputs(untrained, tmp_path):
    x = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    graph = nn.Input("x", (None, 2)) >> nn.Dense(3)
    predictor = untrained(graph, "cross_entropy", data.from_arrays(x, np.arange(9) % 3))
    answers = exported(predictor, tmp_path)({"x": x})
    assert answers["prediction"].tolist() == predictor.predict(x)["prediction"].to_pylist()
    with pytest.raises(axonal.ConfigError, match=r"\.onnx"):
        predictor.export(tmp_path / "m.jax")
