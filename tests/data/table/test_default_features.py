"""What would leak is no default feature, and what is fitted never sees validation rows."""

import json

import numpy as np
import pandas as pd
import pytest

from axonal import AxonalWarning, ConfigError, DataError, data

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=60), "city": [*"abc"] * 20, "y": np.arange(60) // 30})
IDS = {
    "n": np.arange(60),
    "shuffled": RNG.permutation(60) + 1000,
    "customerId": np.arange(60) * 37,
    "repeated": np.minimum(np.arange(60), 58),
    "floats": np.arange(60.0),
    "every_third": 1000 + 3 * np.arange(60),
    "invoice": np.arange(60) ** 2,
    "Unnamed: 0": np.arange(60) % 40,
    "email": [f"user{min(i, 58)}@example.org" for i in range(60)],
}


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_an_id_is_no_default_feature(tmp_path, name, form):
    source = ROWS.assign(**{name: IDS[name]})
    if form != "frame":
        getattr(source, f"to_{form}")(source := tmp_path / f"t.{form}", index=False)
    with pytest.warns(AxonalWarning, match=f"leave out '{name}'"):
        encoding = data.from_table(source, target="y").encoding
    assert encoding["features"] == {"numbers": ["x"], "city": "city"}
    assert "example.org" not in json.dumps(encoding)
    assert data.from_table(source, name, "y").encoding["features"] == name


def test_the_index_that_pandas_stores_is_no_feature(tmp_path):
    ROWS.iloc[[1, 5, 6]].to_parquet(tmp_path / "t.parquet")
    assert "__index_level_0__" in data.read_table(tmp_path / "t.parquet").column_names
    features = data.from_table(tmp_path / "t.parquet", target="y").encoding["features"]
    assert features == {"numbers": ["x"], "city": "city"}


def test_what_only_resembles_an_id_stays():
    rows = pd.DataFrame({"day": np.arange(4000) % 2000, "y": 1.0})
    rows = rows.assign(price=np.arange(4000) ** 2, user=[f"u{n}" for n in rows.day])
    features = data.from_table(rows, target="y").encoding["features"]
    assert features == {"numbers": ["day", "price"], "user": "user"}
    few = {"age": RNG.permutation(45)[:25] + 20, "rare": [*"abcab"] + [None] * 20, "y": [1.0] * 25}
    features = data.from_table(few, target="y", missing="fill", quiet=True).encoding["features"]
    assert features == {"numbers": ["age"], "rare": "rare"}
    assert data.from_table({"x": range(50), "y": range(50)}, target="y").examples == 50


def test_text_that_hardly_repeats_is_no_feature_of_windows_and_no_only_feature():
    rows = pd.DataFrame({"n": IDS["n"], "email": IDS["email"]})
    with pytest.warns(AxonalWarning, match="leave out 'email'"):
        assert data.windows(rows, 2).encoding["features"] == ["n"]
    with pytest.raises(DataError, match="the only features would be 'email'"):
        data.from_table(rows, target="n")


def test_at_horizon_0_the_target_is_no_input():
    rows = ROWS[["x", "y"]]
    assert data.windows(rows, 2, 0, target="y").encoding["features"] == ["x"]
    assert data.windows(rows, 2, 1, target="y").encoding["features"] == ["x", "y"]
    batch = everything(data.windows(rows.to_numpy(), 1, [0, 1], target=1))
    np.testing.assert_array_equal(batch.x.ravel(), rows.x[:-1])
    with pytest.raises(ConfigError, match="handed the answer"):
        data.windows(rows, 2, 0, features=["x", "y"], target="y")
    reconstruction = everything(data.windows(rows, 2, 0, per_step=True))
    np.testing.assert_array_equal(reconstruction.x, reconstruction.y)


def test_a_second_split_fits_the_fill_again_unless_its_rows_were_held_out():
    rows = {"x": [1, None, 3, 5, 100, 1000], "city": [*"aabbaa"], "y": [0.0] * 6}
    first, rest = data.from_table(rows, target="y", missing="fill", quiet=True).split(at=4)
    training, validation = first.split(at=2)
    assert [part.encoding["fills"]["x"] for part in (first, training, validation)] == [3, 1, 1]
    assert training.encoding["vocabularies"] == rest.encoding["vocabularies"]
    assert rest.split(at=1)[0].encoding == rest.encoding


@pytest.mark.parametrize("y", [np.arange(150) // 50, np.eye(3)[np.arange(150) // 50]])
def test_a_split_of_rows_that_are_sorted_by_class_is_refused(y):
    rows = data.from_arrays(np.zeros(150), y)
    with pytest.raises(DataError, match=r"(?s)sorted by their target.*split\(at=120\)"):
        rows.split(0.8)
    for parts in (rows.shuffle(0).split(0.8), rows.split(0.8, stratify=True), rows.split(at=120)):
        assert [part.examples for part in parts] == [120, 30]
    for innocent in (np.arange(600) // 30 % 2, np.arange(600), np.arange(600) // 100 / 7):
        data.from_arrays(np.zeros(600), innocent).split(0.8)


@pytest.mark.parametrize("spelling", ["Y", "y ", " Y"])
def test_the_target_is_no_input_under_another_spelling(spelling):
    with pytest.raises(ConfigError, match="handed the answer"):
        data.from_table(ROWS, ["x", spelling], "y")
    with pytest.raises(ConfigError, match="handed the answer"):
        data.windows(ROWS, 3, features="x", target="y", future=spelling)
    with pytest.raises(ConfigError, match="handed the answer"):
        data.windows(ROWS, 3, features=["x", spelling], target="y", horizon=0)


@pytest.mark.parametrize("in_file", [False, True])
def test_columns_that_differ_only_in_case_stay_apart(in_file, tmp_path):
    warmth, power = RNG.normal(size=(2, 30)).round(3)
    days = pd.date_range("2024-01-01", periods=30)
    rows = pd.DataFrame({"t": days, "T": warmth, "P": power, "p": 2 * power})
    if in_file:
        rows.to_csv(rows := tmp_path / "weather.csv", index=False)
    table = next(iter(data.from_table(rows, target="p", exclude="t").batch(30)))
    np.testing.assert_allclose(table.x, np.c_[warmth, power], rtol=1e-6)
    windows = next(iter(data.windows(rows, 29, target="p", time="t").batch(1)))
    np.testing.assert_allclose(windows.x[0], np.c_[warmth, power, 2 * power][:29], rtol=1e-6)
