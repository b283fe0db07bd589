import gzip
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from axonal import ConfigError, DataError, data
from axonal.data.table.read import delimited

CLEAN = """day,ticker,price,note
2024-01-02,T,17.25,café
2024-01-15,NA,1017.5,"down, a bit"
2024-02-03,F,-3.0,flat
"""
EXPECTED = {
    "day": [datetime(2024, 1, 2), datetime(2024, 1, 15), datetime(2024, 2, 3)],
    "ticker": ["T", "NA", "F"],
    "price": [17.25, 1017.5, -3.0],
    "note": ["café", "down, a bit", "flat"],
}
SEMICOLONS = CLEAN.replace(",", ";").replace('"down; a bit"', "down, a bit")


def dated(*days):
    return (
        CLEAN.replace("2024-01-02", days[0])
        .replace("2024-01-15", days[1])
        .replace("2024-02-03", days[2])
    )


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , ").replace("down ,  a", "down, a"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "blank rows": CLEAN.replace("café\n", "café\n\n  \n,,,\n") + ",,,\n\n",
    "title": "Prices, 2024\nExported today,,,\n\n" + CLEAN,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands commas": CLEAN.replace("1017.5", '"1,017.5"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1017", "1.017"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1017", "1\xa0017"),
    "minus sign": CLEAN.replace("-3.0", "\u22123.0"),
    "separate accent": CLEAN.replace("é", "e\u0301"),
    "day first": dated("02/01/2024", "15/01/2024", "03/02/2024"),
    "month first": dated("1/2/24", "1/15/24", "2/3/24"),
    "dots": dated("02.01.2024", "15.01.2024", "03.02.2024"),
    "month names": dated("2 Jan 2024", '"January 15th, 2024"', "03-Feb-24"),
    "clocks": dated("2024/01/02 12:00 AM", "2024-01-14T24:00", "2024-02-03 0:00"),
    "zones": dated("2024/01/02 12:00 AM UTC", "2024-01-15T01:00:00+01:00", "2024-02-03 0:00Z"),
}


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(save, form):
    path = save(SAVED[form])
    assert data.read_table(path).to_pydict() == EXPECTED
    assert data.read_table(path, columns=list(EXPECTED)).to_pydict() == EXPECTED


def test_columns_match_in_any_case_or_order_across_files_in_natural_order(save, tmp_path):
    save("a,b\n1,2\n", "part-2.csv")
    save("extra; B ;A\nx;4,5;3\n", "part-10.csv")
    pq.write_table(pa.table({"b": [6], "A": [5]}), tmp_path / "part-11.parquet")
    for source in (tmp_path, tmp_path / "part-*"):
        batch = next(iter(data.from_table(source, ["a", "b"]).batch(9)))
        assert batch.x.tolist() == [[1, 2], [3, 4.5], [5, 6]]
    with pytest.raises(DataError, match="differ in the columns extra"):
        data.read_table(tmp_path)


def test_files_without_a_header_take_names_and_give_their_own_as_a_column(save, tmp_path):
    save("T,1.5\nF,2\n", "2024-01-02.csv")
    save("NA,3\n", "2024-01-03.csv")
    table = data.read_table(tmp_path, names=["ticker", "price"], file_column="day").to_pydict()
    assert table["ticker"] == ["T", "F", "NA"]
    assert table["price"] == [1.5, 2, 3]
    assert [day.day for day in table["day"]] == [2, 2, 3]


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        ("a,b\n03/04/2024,1\n", r"row 0 \(line 2\), column 'a'.*ambiguous(?s:.*)date_format=",
         {"date_format": "%d/%m/%Y"}, [datetime(2024, 4, 3)]),
        ('a,b\n5,1\n"1,234",2\n', r"row 1 \(line 3\), column 'a'.*ambiguous(?s:.*)decimal=",
         {"decimal": ","}, [5, 1.234]),
        ("a;b\n1.234;1\n", "ambiguous", {"decimal": ","}, [1234]),
        ("b,a\nx,1\ny,2\nTotal,3\n", r"line 4\), column 'b'(?s:.*)skip_footer=1",
         {"skip_footer": 1}, [1, 2]),
        ("a,b\n1,1\nnone yet,2\n3,3\n", r"row 1 \(line 3\), column 'a': 'none yet'",
         {"missing_values": ["none yet"]}, [1, None, 3]),
        ("a,b\n$1,1\n$2,2\n", r"'\$1' is a number with", {"types": {"a": "text"}}, ["$1", "$2"]),
        ("a,b\n2024-02-03,1\n2024-02-31,1\n", "'2024-02-31' is not a date",
         {"skip_footer": 1}, [datetime(2024, 2, 3)]),
        ("a,b\n1,2\nSource: us\n", "line 3: expected 2 fields", {"skip_footer": 1}, [1]),
        ("1,2\n3,4\n", "names=", {"names": ["a", "b"]}, [1, 3]),
        ("a,2020\n3,4\n", "skip=0", {"skip": 0}, [3]),
        ("a\n、\n".encode("shift_jis"), "charset=", {"charset": "shift_jis"}, ["、"]),
    ],
)  # fmt: skip
def test_an_unclear_file_names_the_option_that_settles_it(save, content, message, options, values):
    path = save(content)
    with pytest.raises(DataError, match=message) as caught:
        data.read_table(path)
    assert "t.csv" in str(caught.value)
    assert data.read_table(path, **options)["a"].to_pylist() == values


def test_codes_with_leading_zeros_are_never_silently_numbers(save):
    path = save("zip,y\n02134,1\n10001,2\n")
    assert data.read_table(path)["zip"].to_pylist() == ["02134", "10001"]
    with pytest.raises(DataError, match="number or a code"):
        data.from_table(path, ["zip"], "y")
    assert data.from_table(data.read_table(path), ["zip"], "y").encoding.size("zip") == 3


def test_a_blank_line_in_a_single_column_is_a_missing_value(save):
    assert data.read_table(save("a\n1,5\n\n3\n\n"))["a"].to_pylist() == [1.5, None, 3]


def test_rows_keep_their_lines_across_fragments_and_quoted_line_breaks(save, monkeypatch):
    monkeypatch.setattr(delimited, "FRAGMENT_CHARACTERS", 100)
    text = "a,note\n" + "".join(f'{i},"one\ntwo"\n' for i in range(200)) + "\n"
    table = data.read_table(save(text + "total,\n"), skip_footer=1)
    assert table.to_pydict() == {"a": list(range(200)), "note": ["one\ntwo"] * 200}
    with pytest.raises(DataError, match=r"row 200 \(line 403\), column 'a'"):
        data.read_table(save(text + "oops,x\n"))


def parquet_bytes():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"price": range(1000)}), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.csv", b""),
        ("header.csv", b"price\n"),
        ("cut.csv", CLEAN[:-11]),
        ("quote.csv", CLEAN[: CLEAN.index("a bit")]),
        ("cut.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12]),
        ("binary.csv", bytes(range(256))),
        ("cut.parquet", parquet_bytes()[:-20]),
        ("corrupt.parquet", b"PAR1" + bytes(200) + parquet_bytes()[204:]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_truncated_or_corrupt_file_is_named(save, name, content, stream):
    with pytest.raises(DataError, match=name):
        data.from_table(save(content, name), ["price"], stream=stream)


def test_misspelt_names_get_the_nearest(save, tmp_path):
    with pytest.raises(DataError, match=r"t\.csv: unknown column 'prise'. Did you mean 'price'"):
        data.from_table(save(CLEAN), ["prise"])
    with pytest.raises(ConfigError, match="Did you mean 'delimiter'"):
        data.read_table(save(CLEAN), delimeter=";")
    with pytest.raises(DataError, match="found no"):
        data.read_table(tmp_path / "*.tsv")
