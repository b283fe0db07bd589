"""On dirty rows, an export answers as `predict` does, or with NaN in that row alone."""

import numpy as np
import pytest

import axonal
from axonal import DataError, data, nn

onnxruntime = pytest.importorskip("onnxruntime")

CLEAN = {
    "city": ["Oslo", "new york", "NA", "Tromsø", "van Dyck"],
    "code": ["02134", "20", "3.1", "a-1", "7"],
    "member": [True, False, True, False, True],
    "area": [1.0, 2.5, -3.0, 8.0, 0.0],
}
WORDS = ["Graz", "", " ", "nan", "None", "null", "20.0", "2e1", "2134", "3.10", "1", "0", "é", "🙂"]
DIRT = [
    str,
    str.upper,
    str.lower,
    str.title,
    str.swapcase,
    " {}".format,
    "{} ".format,
    "{}\n".format,
]
NUMBERS = [np.nan, np.inf, -np.inf, 1e39, 1e-50, -0.0]


def dirty_row(random):
    row = {name: values[random.integers(5)] for name, values in CLEAN.items()}
    row["member"] = str(row["member"])
    name = random.choice(list(row))
    if name == "area":
        return row | {name: random.choice(NUMBERS)}
    word = random.choice(WORDS) if random.random() < 0.5 else row[name]
    return row | {name: DIRT[random.integers(len(DIRT))](word)}


def answer(predictor, row):
    try:
        return predictor.predict(row, unseen="keep", quiet=True)["y"][0].as_py()
    except DataError:
        return np.nan


@pytest.mark.parametrize("missing", ["raise", "fill"])
def test_columns(untrained, missing, tmp_path):
    types = {"code": "text", "member": "text"}
    training = CLEAN | {"y": [1.0, 2, 3, 4, 5]}
    table = data.from_table(training, target="y", types=types, missing=missing)
    predictor = untrained(axonal.features(table) >> nn.Dense(1), "mse", table)
    predictor.export(tmp_path / "m.onnx")
    random = np.random.default_rng(0)
    clean = [{name: str(values[n]) for name, values in CLEAN.items()} for n in range(5)]
    clean[0]["city"], clean[2]["code"] = "Oslo    ", " 3.1"
    rows = [row | {"area": 1.0} for row in clean] + [dirty_row(random) for _ in range(200)]
    columns = {name: [row[name] for row in rows] for name in CLEAN}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, columns)
    answered = np.flatnonzero(~np.isnan(found))
    assert answered[:5].tolist() == [0, 1, 2, 3, 4]
    assert 50 < len(answered) < 190
    for n in answered:
        assert found[n] == pytest.approx(answer(predictor, rows[n]), abs=1e-5), rows[n]


def test_a_bad_id_or_a_nan_before_a_max_pool_spoils_its_row_alone(tmp_path):
    ids = nn.Input("ids", (None,), "int32") >> nn.Embedding(3, 1)
    pooled = nn.Input("x", (None, 4, 1)) >> nn.MaxPool(2) >> nn.GlobalMaxPool()
    model = nn.Model(ids + pooled)
    nn.export(tmp_path / "m.onnx", model, weights := model.init())
    rows = {"ids": np.int32([0, 3, 1, 2]), "x": np.ones((4, 4, 1), np.float32)}
    rows["x"][2, 1] = np.nan
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, rows)
    assert np.isnan(found[:, 0]).tolist() == [False, True, True, False]
    expected = model.predict(weights, {name: x[[0, 3]] for name, x in rows.items()})
    np.testing.assert_allclose(found[[0, 3]], expected, atol=1e-6)


def test_a_window_carries_its_last_value_and_an_unseen_group_gets_no_answer(untrained, tmp_path):
    rows = {"t": [*range(9)] * 2, "shop": ["a"] * 9 + ["b"] * 9, "n": np.cos(np.arange(18.0))}
    roles = {"time": "t", "group": "shop", "static": "shop", "missing": "fill"}
    windows = data.windows(rows, 5, features=["n"], target="n", **roles)
    x, shop = nn.Input("past", (None, 5, 1)), nn.Input("shop", (None,), "int32")
    graph = nn.Standardize(groups=3)(x, shop) >> nn.Flatten() >> nn.Dense(1)
    predictor = untrained(graph, "mse", windows)
    predictor.export(tmp_path / "m.onnx")
    gaps = [1.0, np.nan, np.nan, np.nan, 2.0]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(None, {"n": [gaps, gaps], "shop": ["b", "c"]})
    expected = predictor.forecast({"t": range(5), "shop": ["b"] * 5, "n": [1.0, 1, 1, 1, 2]})
    np.testing.assert_allclose(found.ravel(), [expected["n"][0].as_py(), np.nan], atol=1e-5)
