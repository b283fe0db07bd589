import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axonal import AxonalWarning, ConfigError, DataError, data
from axonal.data.dataset import pipeline

ROWS = {
    "age": [30, 40, 50, 90],
    "score": [0.5, 1.5, 2.5, 3.5],
    "city": ["Oslo", "Bern", "Oslo", "Rome"],
    "label": ["yes", "no", "no", "yes"],
}
FEATURES = {"numbers": ["age", "score"], "city": "city"}


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


def written(columns, path):
    frame = pl.DataFrame(columns)
    (frame.write_csv if path.suffix == ".csv" else frame.write_parquet)(path)
    return path


SOURCES = {
    "csv": lambda folder: written(ROWS, folder / "t.csv"),
    "parquet": lambda folder: written(ROWS, folder / "t.parquet"),
    "pandas": lambda _: pd.DataFrame(ROWS).set_index("age"),
    "pandas categories": lambda _: pd.DataFrame(ROWS).astype({"city": "category"}),
    "polars": lambda _: pl.DataFrame(ROWS).cast({"city": pl.Categorical}),
    "lazy polars": lambda _: pl.LazyFrame(ROWS),
    "arrow": lambda _: pa.table(ROWS),
    "dict": lambda _: ROWS,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_batch(tmp_path, kind, stream):
    dataset = data.from_table(SOURCES[kind](tmp_path), FEATURES, "label", stream=stream)
    x, y, _ = everything(dataset)
    assert x["numbers"].tolist() == [[30, 0.5], [40, 1.5], [50, 2.5], [90, 3.5]]
    assert (x["city"].tolist(), x["city"].dtype) == ([2, 1, 2, 3], np.int32)
    assert y.tolist() == [1, 0, 0, 1]
    assert (pipeline(dataset).resident() is None) == stream


@pytest.mark.parametrize("stream", [False, True])
def test_the_encoding_is_fitted_on_the_first_part_and_reads_new_rows(stream):
    rows = {**ROWS, "age": [30, None, 50, 90]}
    with pytest.warns(UserWarning, match="Filled 1 missing values in 'age'"):
        dataset = data.from_table(rows, FEATURES, "label", missing="fill", stream=stream)
    first, rest = dataset.split(at=3)
    encoding = first.encoding
    assert encoding == rest.encoding
    assert (encoding.size("city"), encoding.size("label")) == (3, 2)
    assert everything(first).x["numbers"][:, 0].tolist() == [30, 40, 50]
    assert everything(rest).x["city"].tolist() == [0]
    assert encoding.decode(everything(first).y).tolist() == ["yes", "no", "no"]

    saved = json.loads(json.dumps(encoding))
    assert saved == encoding == pickle.loads(pickle.dumps(encoding))
    new = {"city": ["Oslo", "Graz"], "score": [1.0, 2.0], "age": [None, 7]}
    with pytest.warns(UserWarning, match="Filled 1"):
        x, y, _ = everything(data.from_table(new, encoding=saved))
    assert (x["numbers"].tolist(), x["city"].tolist(), y) == ([[40, 1], [7, 2]], [2, 0], None)


def test_an_encoding_cannot_be_changed():
    encoding = data.from_table(ROWS, FEATURES, "label").encoding
    with pytest.raises(TypeError, match="immutable"):
        encoding["vocabularies"]["city"].append("Graz")
    with pytest.raises(TypeError, match="immutable"):
        encoding["sizes"]["city"] = 1


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_null_label_is_named_or_dropped_on_request(tmp_path, name):
    path = written({"x": [0.5, 1.5, 2.5], "label": [1, None, 2]}, tmp_path / name)
    with pytest.raises(DataError, match=rf"{name}, row 1\b.*column 'label'.*missing"):
        data.from_table(path, ["x"], "label")
    for missing in ("drop", "fill"):
        with pytest.warns(UserWarning, match="Left out 1"):
            dataset = data.from_table(path, ["x"], "label", missing=missing)
        x, y, _ = everything(dataset)
        assert (x.tolist(), y.tolist(), y.dtype.kind) == ([[0.5], [2.5]], [1, 2], "i")
        assert dataset.report == {"dropped_rows": 1}


def test_a_given_fill_replaces_the_mean_and_infinities_count_as_missing():
    rows = {"a": [1.0, np.inf, 3.0], "b": [np.nan, 2.0, 4.0], "w": [1, 2, 3]}
    with pytest.warns(UserWarning, match="Filled 2"):
        dataset = data.from_table(rows, ["a", "b"], weight="w", missing="fill", fill={"b": -1})
    x, _, weight = everything(dataset)
    assert (x.tolist(), weight.tolist()) == ([[1, -1], [2, 2], [3, 4]], [1, 2, 3])


def test_a_column_of_lists_is_a_block_of_features_and_bytes_stay_bytes(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    table = pa.table({"pixels": pa.FixedSizeListArray.from_arrays(pixels.ravel(), 4), "k": [7] * 3})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    x = everything(data.from_table(tmp_path / "t.parquet", "pixels", stream=True)).x
    np.testing.assert_array_equal(x, pixels, strict=True)
    assert everything(data.from_table(table, ["k", "pixels"])).x[1].tolist() == [7, 4, 5, 6, 7]


def test_values_that_differ_only_in_case_are_pointed_out():
    with pytest.warns(UserWarning, match="'Oslo', 'OSLO'"):
        data.from_table({"city": ["Oslo", "OSLO"]}, ["city"])


def labelled(**options):
    return data.from_table(ROWS, FEATURES, "label", **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: data.from_table(ROWS, ["age", "city"]), DataError, r"'categories': \['city'\]"),
        (lambda: data.from_table(ROWS, ["age"], "age"), ConfigError, "also a feature"),
        (lambda: data.from_table(ROWS, []), ConfigError, "list of names"),
        (lambda: data.from_table(np.ones((2, 2)), ["a"]), DataError, "from_arrays"),
        (lambda: data.from_table({"a": [2**60]}, ["a"]), DataError, "too large"),
        (lambda: data.from_table({"a": ["1", "2"]}, ["a"]), DataError, "number or a code"),
        (
            lambda: data.windows({"a": ["2024-01-02"]}, 1, features="a", missing="drop"),
            DataError,
            "time=",
        ),
        (lambda: data.from_table({"a": [[1], [2, 3]]}, "a"), DataError, "row 1.*found 2"),
        (lambda: labelled(missing="skip"), ConfigError, "drop"),
        (lambda: labelled().split(at=1), DataError, "row 1, column 'label'.*'no'"),
        (lambda: labelled(encoding={"model": 1}), ConfigError, "encoding"),
        (lambda: labelled().encoding.decode([2]), DataError, "0 to 1"),
        (
            lambda: data.from_table(ROWS, ["score", "age"], encoding=labelled().encoding),
            ConfigError,
            "same order",
        ),
    ],
)
def test_a_mistake_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_quiet_counts_what_was_filled_without_a_warning():
    rows = {"a": [1.0, None, 3.0], "y": [0, 1, None]}
    with pytest.warns(AxonalWarning, match=r"Filled 1 (?s:.*)quiet=True"):
        data.from_table(rows, ["a"], "y", missing="fill")
    table = data.from_table(rows, ["a"], "y", missing="fill", quiet=True)
    assert table.report == {"filled_values": 1, "dropped_rows": 1}
