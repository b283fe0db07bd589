"""One table, saved in each format and in the ways that people and programs save it."""

import bz2
import gzip
import json
import lzma
import struct
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axonal import AxonalWarning, ConfigError, DataError, data
from axonal.data.table.read import delimited

ROWS = {
    "day": [datetime(2024, 1, 2), datetime(2024, 1, 15), datetime(2024, 2, 3)],
    "ticker": ["F", "NA", "T"],
    "price": [17.125, 1017.5, -3.0],
    "note": ["café", 'down, "a bit"\nthen up', "flat"],
}
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False).encode()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def zipped(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def halves(name):
    parts = {f"{name}-2.csv": FRAME[:2], f"{name}-10.csv": FRAME[2:]}
    return {name: part.to_csv(index=False) for name, part in parts.items()}


BODY = [list(ROWS), *zip(*ROWS.values(), strict=True)]
WRITERS = {
    "pandas.jsonl": lambda p: FRAME.to_json(p, orient="records", lines=True, date_format="iso"),
    "polars.ndjson": lambda p: pl.DataFrame(ROWS).write_ndjson(p),
    "lines.json.gz": lambda p: FRAME.to_json(p, orient="records", lines=True, date_format="iso"),
    "pandas.xlsx": lambda p: FRAME.to_excel(p, index=False),
    "titled.xlsx": lambda p: workbook(p, prices=[["Prices"], [], *BODY, []], empty=[]),
    "pandas.feather": FRAME.to_feather,
    "polars.arrow": lambda p: pl.DataFrame(ROWS).write_ipc(p),
    "pandas.csv.zip": lambda p: FRAME.to_csv(p, index=False),
    "folder.zip": lambda p: zipped(p, **halves("data/part"), **{"__MACOSX/._part-2.csv": "\0"}),
    "text.zip": lambda p: zipped(p, **{"export.txt": CSV}),
    "fast.csv.bz2": lambda p: p.write_bytes(bz2.compress(CSV, 1)),
    "t.csv.xz": lambda p: p.write_bytes(lzma.compress(CSV)),
    "t.csv.zst": lambda p: p.write_bytes(pa.compress(CSV, "zstd", asbytes=True)),
    "windows.csv.gz": lambda p: p.write_bytes(gzip.compress(CSV.decode().encode("cp1252"))),
    "utf-32.txt": lambda p: p.write_bytes(CSV.decode().encode("utf-32")),
    "spaced.csv": lambda p: p.write_bytes(CSV.replace(b',"down', b',  "down')),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_table_rows_and_windows(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert data.read_table(path).to_pydict() == ROWS
    for stream in (False, True):
        (batch,) = data.from_table(path, ["price"], "ticker", stream=stream).batch(9)
        assert (batch.x[:, 0].tolist(), batch.y.tolist()) == (ROWS["price"], [0, 1, 2])
    (batch,) = data.windows(path, 2, features="price", time="day").batch(9)
    assert (batch.x.tolist(), batch.y.tolist()) == ([[17.125, 1017.5]], [-3])


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_any_format_that_is_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-21])
    with pytest.raises(DataError, match=name):
        data.read_table(path)


def test_partitioned_parquet_has_its_partition_columns(tmp_path):
    rows = {"year": [2023, 2024, 2024], "shop": ["a/b", "c d", None], "v": [1.5, 2.5, 3.5]}
    pq.write_to_dataset(pa.table(rows), tmp_path / "sales", partition_cols=["year", "shop"])
    (tmp_path / "sales" / "_SUCCESS").touch()
    assert data.read_table(tmp_path / "sales").sort_by("v").to_pydict() == rows
    for stream in (False, True):
        (batch,) = data.from_table(tmp_path / "sales", ["year"], "v", stream=stream).batch(9)
        assert dict(zip(batch.y, batch.x[:, 0], strict=True)) == {1.5: 2023, 2.5: 2024, 3.5: 2024}
    assert data.read_table(tmp_path / "sales/*/*/*.parquet").column_names == ["v"]


def test_json_lines_may_leave_out_keys_and_nest_them(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "FRAGMENT_CHARACTERS", 100)
    rows = [{"a": i} for i in range(300)] + [{"b": {"c": 2.5}, "a": 0.5}]
    (path := tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    assert data.read_table(path).to_pydict() == {
        "a": [*range(300), 0.5],
        "b.c": [None] * 300 + [2.5],
    }
    with pytest.raises(DataError, match=r"row 0 \(line 1\), column 'b.c'.*missing"):
        data.from_table(path, ["a", "b.c"])
    with pytest.raises(DataError, match="unknown column 'd'"):
        data.from_table(path, ["a", "d"])
    path.write_text(json.dumps(rows[:2], indent=1))
    with pytest.raises(DataError, match="one JSON document"):
        data.read_table(path)


def test_a_workbook_with_several_sheets_says_which_was_read(tmp_path):
    path = workbook(tmp_path / "t.xlsx", first=[["a"], [1.234]], second=[["a"], ["2,5"], [1.234]])
    with pytest.raises(
        DataError, match="'first', 'second', and several have much the same columns"
    ):
        data.read_table(path)
    with_notes = workbook(tmp_path / "u.xlsx", first=[["a"], [1.234]], notes=[["Source"], ["us"]])
    with pytest.warns(AxonalWarning, match="'first', 'notes', and only the first"):
        assert data.read_table(with_notes)["a"].to_pylist() == [1.234]
    assert data.read_table(path, sheet="second", decimal=",")["a"].to_pylist() == [2.5, 1.234]
    with pytest.raises(DataError, match="Did you mean 'second'"):
        data.read_table(path, sheet="secnod")


def test_a_field_of_200_kb_may_run_over_many_lines(tmp_path):
    long = "some words; and more\n" * 10_000 + "end"
    pd.DataFrame({"a": [1, 2, 3], "text": ["x", long, "y"]}).to_csv(tmp_path / "t.csv", index=False)
    assert data.read_table(tmp_path / "t.csv")["text"].to_pylist() == ["x", long, "y"]


def test_an_accent_far_into_a_file_decides_its_character_set(tmp_path):
    text = "a,b\n" + "1,plain text\n" * 100_000 + "2,café\n"
    for charset in ("utf-8", "cp1252", "utf-16-le"):
        (tmp_path / "t.csv").write_bytes(text.encode(charset))
        assert data.read_table(tmp_path / "t.csv")["b"][-1].as_py() == "café"


def test_an_accent_past_the_examined_bytes_is_read_as_utf8_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("axonal.data.table.read.text._EXAMINED_BYTES", 100)
    text = "a,b\n" + "1,plain text\n" * 100 + "2,café\n"
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert data.read_table(tmp_path / "t.csv")["b"][-1].as_py() == "café"
    (tmp_path / "t.csv").write_text(text, "cp1252")
    with pytest.raises(DataError, match="charset='cp1252'"):
        data.read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("text", ["a\tb\na–b\t£\na–b\ta–b\n", "a,b\nÑ,1e-5\n", "a\n$#@!\n$#@!\n"])  # noqa: RUF001
@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_short_tables_of_symbols_keep_their_letters(tmp_path, text, charset):
    (tmp_path / "t.csv").write_bytes(text.encode(charset))
    first = text.split("\n")[1].replace("\t", ",").split(",")[0]
    assert data.read_table(tmp_path / "t.csv", columns="a")["a"][0].as_py() == first


def test_what_a_folder_also_holds_is_told(tmp_path):
    (tmp_path / "a.csv").write_text("v\n1\n")
    for harmless in ("README.md", ".DS_Store", "_SUCCESS"):
        (tmp_path / harmless).touch()
    assert len(data.read_table(tmp_path)) == 1
    (tmp_path / "b.txt").write_text("column,meaning\nv,volume\n")
    (tmp_path / "2023").mkdir()
    with pytest.warns(AxonalWarning, match=r"was not read: '2023', 'b.txt'") as caught:
        assert len(data.from_table(tmp_path, ["v"])) == 1
    assert [warning.filename for warning in caught] == [__file__]
    workbook(tmp_path / "2023/c.xlsx", first=[["V"], [2]])
    with pytest.raises(DataError, match=r"c\.xlsx has the columns of .*a\.csv, but is not read"):
        data.read_table(tmp_path)
    assert len(data.read_table(tmp_path / "**/[ac].*")) == 2
    pd.DataFrame({"v": [1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(DataError, match="differ only in their format"):
        data.read_table(tmp_path)


def test_a_url_is_refused():
    with pytest.raises(ConfigError, match="is a URL"):
        data.read_table("gs://bucket/t.csv")


def test_a_workbook_keeps_its_numbers_and_their_spelling(tmp_path):
    path = workbook(tmp_path / "t.xlsx", only=[["a", "b"], [1.125, "2,5"]])
    assert data.read_table(path).to_pydict() == {"a": [1.125], "b": [2.5]}
    assert data.read_table(path, types={"a": "text"})["a"].to_pylist() == ["1.125"]
    path = workbook(tmp_path / "t.xlsx", notes=[["about"], ["prices"]], prices=[["a"], [1]])
    with pytest.raises(DataError, match=r"unknown column 'a'(?s:.*)'notes', 'prices'(?s:.*)sheet="):
        data.from_table(path, ["a"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRAME.to_json(date_format="iso"), "one JSON document"),
        (FRAME.to_json(orient="split", date_format="iso"), "one JSON document"),
        ('# Prices\n{"a": 1}\n', "one whole object"),
        ("[1, 2]\n[3, 4]\n", "one whole object"),
        ('{"id": 12345678901234567890}\n', "too large to be read exactly"),
    ],
)
def test_json_that_is_no_table_of_exact_values_is_refused(tmp_path, text, message):
    (path := tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(DataError, match=message):
        data.read_table(path)


def test_json_lines_may_start_empty_and_nest_deeply(tmp_path):
    (path := tmp_path / "licenses_2024.jsonl").write_text('{}\n{"a": {"b": {"c": 1}}}\n')
    assert data.read_table(tmp_path).to_pydict() == {"a.b.c": [None, 1]}
    with pytest.raises(ConfigError, match="takes no skip"):
        data.read_table(path, skip_footer=1)
    path.write_text('{"a": null}\n' * 300 + '{"a": [1, 2]}\n')
    assert data.read_table(path)["a"].to_pylist() == [None] * 300 + [[1, 2]]
    with pytest.raises(DataError, match="expected a list"):
        data.from_table(path, "a")


def test_a_feather_file_with_a_bad_offset_is_refused(tmp_path):
    table = pa.table({"a": ["x" * 77, "y" * 11, "z"]})
    with pa.ipc.new_file(path := tmp_path / "t.fea", table.schema) as writer:
        writer.write(table)
    assert data.read_table(path).to_pydict() == table.to_pydict()
    path.write_bytes(path.read_bytes().replace(struct.pack("<2i", 77, 88), b"\xff\xff\xff\x7f" * 2))
    with pytest.raises(DataError, match=r"t\.fea cannot be read"):
        data.read_table(path)


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 9), (2, 0)], ids=str)
def test_a_zip_with_a_password_or_an_unusual_method_or_damage_is_named(tmp_path, offset, value):
    content = bytearray(zipped(tmp_path / "t.zip", **{"t.csv": CSV}).read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = value
    (tmp_path / "t.zip").write_bytes(content)
    with pytest.raises(DataError, match=r"t\.zip.* cannot be read"):
        data.read_table(tmp_path / "t.zip")


def test_bins_are_categories_and_bytes_are_refused():
    frame = pd.DataFrame({"age": pd.cut([5, 30], [0, 18, 65]), "raw": [b"\xff", b"\xfe"]})
    assert data.from_table(frame, "age").encoding["vocabularies"] == {
        "age": ["(0, 18]", "(18, 65]"]
    }
    for types in ({}, {"raw": "text"}):
        with pytest.raises(DataError, match="binary"):
            data.from_table(frame, "raw", types=types)


@pytest.mark.parametrize(
    "options",
    [
        {"types": {0: "text"}},
        {"delimiter": 9},
        {"date_format": 1},
        {"charset": "hex"},
        {"sheet": 0},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_kind_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        data.read_table(FRAME, **options)
