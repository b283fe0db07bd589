"""Files as pandas, Spark, Python's `json` and spreadsheets write them."""

import gzip
import json
import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axonal import DataError, data
from axonal.data.dataset import pipeline


def sheet(path, rows, corner=(1, 1), **cells):
    book = openpyxl.Workbook()
    for i, row in enumerate(rows, corner[0]):
        for j, value in enumerate(row, corner[1]):
            book.active.cell(i, j, value)
    for name, value in cells.items():
        book.active[name] = value
    book.save(path)
    return path


@pytest.mark.parametrize("form", ["parquet", "feather"])
@pytest.mark.parametrize("frequency", ["M", "Q-MAR", "D"])
def test_periods_are_dates(tmp_path, form, frequency):
    periods = pd.PeriodIndex(["2024-01-01", None, "2024-04-01"], freq=frequency)
    getattr(pd.DataFrame({"t": periods}), f"to_{form}")(tmp_path / f"t.{form}")
    expected = [datetime(2024, 1, 1), None, datetime(2024, 4, 1)]
    assert data.read_table(tmp_path / f"t.{form}")["t"].to_pylist() == expected


def test_periods_are_dates_before_pandas_has_registered_their_type():
    metadata = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq":"M"}'}
    table = pa.table([[648]], pa.schema([pa.field("t", pa.int64(), metadata=metadata)]))
    assert data.read_table(table)["t"].to_pylist() == [datetime(2024, 1, 1)]


def test_sparks_end_of_time(tmp_path):
    table = pa.table({"t": [datetime(9999, 12, 31), datetime(2024, 1, 1)]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert data.read_table(tmp_path / "t.parquet").to_pydict() == table.to_pydict()


@pytest.mark.parametrize("log", ["t/_delta_log/0.json", "t/.hoodie/a", "metadata/1.metadata.json"])
def test_a_versioned_tables_folder_is_refused(tmp_path, log):
    (file := tmp_path / "t/license=MIT/0.parquet").parent.mkdir(parents=True)
    pq.write_table(pa.table({"v": [1]}), file)
    assert data.read_table(tmp_path / "t").to_pydict() == {"v": [1], "license": ["MIT"]}
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    for source in (tmp_path / "t", file.parent, tmp_path / "t/*/*.parquet"):
        with pytest.raises(DataError, match="overwritten or deleted"):
            data.read_table(source)
    assert len(data.read_table(file)) == 1


SALES = pd.DataFrame({"shop": [*"abc"], "sold": [3, 10, 4], "paid": [2.5, 1.25, 7.0]})


@pytest.mark.parametrize("label", ["Total sales", "Alle", None])
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_row_of_sums_is_refused_whatever_its_label(tmp_path, label, form, order):
    source = pd.concat([SALES, pd.DataFrame([[label, 17, 10.75]], columns=SALES.columns)])[::order]
    if form != "frame":
        getattr(source, f"to_{form}")(source := tmp_path / f"t.{form}", index=False)
    with pytest.raises(DataError, match="17 is the sum of the other rows"):
        data.from_table(source, "sold", "paid")
    assert len(data.from_table(source, "sold", "paid", skip_footer=0)) == 4


def test_numbers_that_add_up_by_chance_are_data():
    rng = np.random.default_rng(0)
    data.read_table({"n": [1, 2, 3, 6]})
    data.read_table({"n": [1, 1, 1, 1, 4], "a": [1, 2, 3, 4, 5], "b": [5, 4, 3, 2, 1]})
    for _ in range(100):
        data.read_table({"step": rng.choice([-1, 1], 10), "count": rng.poisson(1, 10)})


def test_quotes_may_be_escaped_by_backslashes(tmp_path):
    rows = [r'1,"a \"big\" box"', r'2,"C:\dir\"', r'3,"\"x\", \\y"', r'4,"{""a"": ""\""q\""""}"']
    (tmp_path / "t.csv").write_text("\n".join(["n,text", *rows]))
    expected = ['a "big" box', "C:\\dir\\", '"x", \\y', r'{"a": "\"q\""}']
    assert data.read_table(tmp_path / "t.csv")["text"].to_pylist() == expected


def test_one_file_with_and_without_zones_is_refused():
    with pytest.raises(DataError, match="times with a zone and times without"):
        data.read_table({"t": ["2024-01-31 09:00+02:00", "2024-01-31 10:00"]})


def test_hours_that_were_filled_down_are_whole_and_measured_times_stay(tmp_path):
    hours = [datetime(2024, 1, 1) + timedelta(hours=n) for n in range(200)]
    filled = [hour - timedelta(milliseconds=n // 20) for n, hour in enumerate(hours)]
    measured = [hour + timedelta(milliseconds=n * 7 % 40) for n, hour in enumerate(hours)]
    path = sheet(tmp_path / "t.xlsx", [("a", "b"), *zip(filled, measured, strict=True)])
    assert data.read_table(path).to_pydict() == {"a": hours, "b": measured}


@pytest.mark.parametrize("result", ["<v />", "<v>0</v>", "<v>4</v>"])
def test_formulas_that_were_never_computed_are_refused(tmp_path, result):
    path = sheet(tmp_path / "plain.xlsx", [("x", "y"), (1, "=A2*2"), (2, "=A3*2")])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path := tmp_path / "t.xlsx", "w") as new:
        for name in old.namelist():
            xml = old.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />")
            new.writestr(name, xml.replace(b"<v />", result.encode()))
    assert len(data.from_table(path, "x")) == 2
    if "4" in result:
        assert len(data.from_table(path, "x", "y")) == 2
    else:
        with pytest.raises(DataError, match="line 2, column 'y': this formula was never computed"):
            data.from_table(path, "x", "y", missing="drop")


@pytest.mark.parametrize("corner", [(2, 2), (4, 3)])
def test_a_table_may_start_anywhere_on_its_sheet(tmp_path, corner):
    path = sheet(tmp_path / "t.xlsx", [("x", "y"), (1, 0), (2, 5)], corner, A1="Sales", Z9999=" ")
    assert data.read_table(path).to_pydict() == {"x": [1, 2], "y": [0, 5]}
    assert data.from_table(path, target="y").encoding["features"] == ["x"]


def test_json_lines_with_nan_as_python_writes_it(tmp_path):
    rows = [{"a": 1.5, "b": "NaN it is"}, {"a": np.nan, "b": np.nan}]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = {"a": [1.5, None], "b": ["NaN it is", None]}
    assert data.read_table(tmp_path / "t.jsonl").to_pydict() == expected


def test_keys_that_are_not_read_make_no_columns(tmp_path):
    rows = ({"user": {"age": n, f"k{n}": 1}, "tags": {f"t{n}": n}} for n in range(3000))
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert data.read_table(path, columns="user.age")[0].to_pylist() == list(range(3000))
    with pytest.raises(DataError, match="over 1,000 more keys"):
        data.read_table(path)


def test_a_packed_file_is_judged_by_what_it_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr("axonal.data.table.read.text.LONGEST_ROW", 100_000)
    monkeypatch.setattr("axonal.data.table.infer.convert.STREAM_BYTES", 10_000)
    (path := tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a\n" + b"1" * 300_000))
    with pytest.raises(DataError, match="a line of over 100,000 characters"):
        data.read_table(path)
    for rows in (100, 100_000):
        path.write_bytes(gzip.compress(b"a\n" + b"1.5\n" * rows))
        table = data.from_table(path)
        assert (table.examples, pipeline(table).resident() is None) == (rows, rows > 100)


def test_a_files_name_cannot_steer_the_terminal(tmp_path):
    (path := tmp_path / "\x1b[2J.csv").write_text("a\n1\n")
    with pytest.raises(DataError, match=r"\\x1b\[2J") as caught:
        data.from_table(path, "b")
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize("label", ["Total", "All regions"])
def test_a_total_is_found_above_its_notes(tmp_path, label):
    rows = "".join(f"r{n % 2},{n},{n * n}\n" for n in range(1, 7))
    (path := tmp_path / "t.csv").write_text(f"g,u,y\n{rows}{label},21,91\n,,\nSource: ERP,,\n")
    with pytest.raises(DataError, match=r"(?s)row of totals.*skip_footer=2"):
        data.from_table(path, target="y", missing="drop")
    assert len(data.from_table(path, target="y", skip_footer=2)) == 6


def test_a_merged_cell_serves_each_of_its_rows_and_a_cover_sheet_is_named(tmp_path):
    frame = pd.DataFrame({"g": [*"aabbb"], "u": range(5), "y": [3.0, 1, 4, 1, 5]})
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Sales"]}).to_excel(book, sheet_name="Notes", index=False)
        frame.set_index(["g", "u"]).to_excel(book, sheet_name="Data")
    assert data.read_table(path, sheet="Data")["g"].to_pylist() == [*"aabbb"]
    with pytest.raises(DataError, match="has the sheets 'Notes', 'Data'"):
        data.from_table(path, target="y")


def test_the_na_of_r_is_no_class(tmp_path):
    (path := tmp_path / "t.csv").write_text("mass,sex\n1,male\nNA,NA\n3,NA\n4,female\n")
    options = {"target": "sex", "missing": "drop", "quiet": True}
    with pytest.raises(DataError, match=r"missing_values=\['NA'\]"):
        data.from_table(path, **options)
    assert len(data.from_table(path, missing_values=["NA"], **options)) == 2
    assert len(data.from_table(path, types={"sex": "text"}, **options)) == 3
