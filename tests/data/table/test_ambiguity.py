"""Files that allow two readings get the right one, or say which they got."""

from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from axonal import DataError, data


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "t.csv").write_text(text)
        return tmp_path / "t.csv"

    return save


REVIEWS = 'n\ttext\n1\t"great\n2\tfine\n3\tdull\n4\tclassic"\n5\tbad\n'


@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_that_join_rows_are_refused(save, delimiter):
    path = save(REVIEWS.replace("\t", delimiter))
    with pytest.raises(DataError, match=r"(?s)lines 2 to 5.*quotes=False"):
        data.read_table(path)
    words = ['"great', "fine", "dull", 'classic"', "bad"]
    assert data.read_table(path, quotes=False)["text"].to_pylist() == words
    assert len(data.read_table(path, quotes=True)) == 2


def test_a_quote_that_is_never_closed_names_the_option(save):
    with pytest.raises(DataError, match=r"(?s)line 2: a quote is never closed.*quotes=False"):
        data.read_table(save(REVIEWS.replace('classic"', "classic")))


def test_prose_over_several_lines_is_one_value(save):
    path = save('n,text\n1,"Dear all,\nwell, it works"\n2,no\n')
    assert data.read_table(path)["text"].to_pylist() == ["Dear all,\nwell, it works", "no"]


@pytest.mark.parametrize("frame", [False, True])
def test_a_number_reads_the_same_whichever_columns_are_asked_for(save, frame):
    source = {"a": ["1.200"], "b": ["1,5"]} if frame else save("a\tb\n1.200\t1,5\n")
    options = {"types": {"a": "number"}} if frame else {}
    expected = data.read_table(source, **options)["a"].to_pylist()
    assert frame or expected == [1200]
    assert data.read_table(source, columns=["a"], **options)["a"].to_pylist() == expected
    for stream in (False, True):
        (batch,) = data.from_table(source, "a", stream=stream, **options).batch(1)
        assert batch.x.tolist() == expected


def test_a_header_with_a_blank_name_is_the_header_or_is_refused(save):
    table = data.read_table(save("name,,city\nAda,3,Oslo\nBo,4,Bern\n"))
    assert (table.column_names, len(table)) == (["name", "column_1", "city"], 2)
    path = save("name,,city\nAda,x,Oslo\nBo,y,Bern\n")
    with pytest.raises(
        DataError, match=r"so may line 1, which leaves a column unnamed(?s:.*)skip=0"
    ):
        data.read_table(path)
    assert len(data.read_table(path, skip=0)) == len(data.read_table(path, columns="city")) == 2


def test_text_without_a_header_is_refused_and_text_with_one_is_not(save):
    with pytest.raises(DataError, match=r"looks like the rows below it(?s:.*)names="):
        data.read_table(save("Ada,Oslo\nBo,Bern\nCy,Rome\n"))
    data.read_table(save("c0,c1\n1.5,2\n"))
    for header in ("Name,City", "who,where", "FIRST,SECOND"):
        assert len(data.read_table(save(f"{header}\nBo,Bern\nCy,Rome\n"))) == 2


@pytest.mark.parametrize("label", ["Total (2 rows)", "Total: 2 records", "Grand total (EUR)"])
def test_a_labelled_row_of_totals_is_refused(save, label):
    with pytest.raises(DataError, match="skip_footer=1"):
        data.read_table(save(f"shop,n\na,1\nb,2\n{label},3\n"))
    assert len(data.read_table(save("film,n\nHeat,1\nTotal Recall,3\n"))) == 2


@pytest.mark.parametrize(
    ("values", "months"),
    [
        ("Nov-23 Dec-23 Jan-24", [(2023, 11), (2023, 12), (2024, 1)]),
        ("11/2023 1/2024", [(2023, 11), (2024, 1)]),
        ("2023Q3 2023-Q4 Q1-2024", [(2023, 7), (2023, 10), (2024, 1)]),
    ],
)
def test_months_and_quarters_are_dates_but_categories_as_features(save, values, months):
    path = save("t,v\n" + "".join(f"{value},1\n" for value in values.split()))
    assert data.read_table(path)["t"].to_pylist() == [datetime(*month, 1) for month in months]
    assert data.from_table(path, "t").encoding.size("t") == len(months) + 1


@pytest.mark.parametrize("options", [{}, {"date_format": "%m/%d/%y"}])
def test_two_digit_years_run_on_through_1969(save, options):
    path = save("t\n1/31/67\n1/31/68\n1/31/69\n1/31/70\n")
    years = [day.year for day in data.read_table(path, **options)["t"].to_pylist()]
    assert years == [1967, 1968, 1969, 1970]
    path = save("t\n1/31/99\n1/31/00\n1/31/45\n")
    years = [day.year for day in data.read_table(path, **options)["t"].to_pylist()]
    assert years == [1999, 2000, 2045]


def test_dates_that_could_begin_with_the_year_are_refused(save):
    path = save("t\n24/01/30\n24/01/31\n24/02/01\n24/02/02\n")
    with pytest.raises(DataError, match="could begin with the year"):
        data.read_table(path)
    assert data.read_table(path, date_format="%y/%m/%d")["t"][3].as_py() == datetime(2024, 2, 2)


@pytest.mark.parametrize(
    "text",
    ["Wednesday, 31st Jan 2024 9:05 pm", "31 January 2024 21:05:00", "2024.1.31 22:35:00.0 +01:30"],
)
def test_a_date_may_be_spelt_out(save, text):
    path = save(f'a,t\n1,"{text}"\n')
    assert data.read_table(path)["t"].to_pylist() == [datetime(2024, 1, 31, 21, 5)]


@pytest.mark.parametrize("text", ["30/02/2024", "13/13/2024", "13/01/2024 25:00", "1 Foo 2024"])
def test_an_impossible_date_is_refused(save, text):
    with pytest.raises(DataError, match="is not a date"):
        data.read_table(save(f"t\n13/01/2024\n14/01/2024\n{text}\n"))


def test_long_ids_stay_apart_or_are_refused():
    ids = [10**17 + i for i in range(4)]
    table = pa.table({"id": pa.array(map(Decimal, ids), pa.decimal128(38, 0))})
    encoding = data.from_table(table, "id", types={"id": "text"}).encoding
    assert encoding["vocabularies"]["id"] == list(map(str, ids))
    with pytest.raises(DataError, match="too large to be exact"):
        data.from_table(pd.DataFrame({"id": ids}, dtype=float), "id", types={"id": "text"})
    with pytest.raises(DataError, match=r"too large for a float(?s:.*)'id': 'text'"):
        data.read_table(table)


@pytest.mark.parametrize("rounded", ["1.23457E+17", "1e+17"])
def test_ids_that_a_spreadsheet_has_rounded_are_refused(save, rounded):
    with pytest.raises(DataError, match="a spreadsheet has rounded"):
        data.from_table(save(f"id\n12\n{rounded}\n"), "id", types={"id": "text"})
    assert len(data.from_table(pd.DataFrame({"id": pd.Categorical(["12", rounded])}), "id")) == 2


def test_months_with_days_are_told_from_months_with_years(save):
    days = pd.date_range("2023-01-01", "2023-12-31")
    path = save("\n".join(["t", *days.strftime("%b-%d")]))
    with pytest.raises(DataError, match="could be years or days"):
        data.read_table(path)
    assert data.read_table(path, date_format="%b-%d").to_pandas()["t"].is_monotonic_increasing
    months = pd.date_range("2001-01-01", "2024-12-01", freq="MS")
    found = data.read_table(save("\n".join(["t", *months.strftime("%b-%y")])))
    assert found["t"].to_pylist() == months.tolist()


def test_quarters_are_still_categories_after_read_table(save):
    table = data.read_table(save("q,v\n2023Q4,1\n2023Q3,2\n"))
    assert next(iter(data.from_table(table, "q").batch(2))).x.tolist() == [2, 1]
    assert data.read_table(table).equals(table)
    assert next(iter(data.windows(table, 1, features="v", time="q").batch(2))).y.tolist() == [1]


def test_two_digit_years_that_lie_far_apart_are_refused(save):
    path = save("t\n1/31/85\n1/31/24\n1/31/58\n")
    with pytest.raises(DataError, match="from 1969 to 2068"):
        data.read_table(path)
    times = data.read_table(path, date_format="%m/%d/%y")["t"].to_pylist()
    assert [time.year for time in times] == [1985, 2024, 2058]


@pytest.mark.parametrize("values", ["23/12/31 24/01/01", "20/11/01 20/12/01 21/01/01 21/02/01"])
def test_dates_that_rise_only_with_the_year_first_are_refused(save, values):
    with pytest.raises(DataError, match="could begin with the year"):
        data.read_table(save("\n".join(["t", *values.split()])))


@pytest.mark.parametrize(
    "text",
    [
        "species,island\n" + "adelie,biscoe\ngentoo,dream\n" * 5,
        "tweet,sentiment\nwhat a fine day,good\nit rains all week,bad\n",
    ],
)
def test_a_header_above_recurring_words_or_prose_is_not_doubted(save, text):
    assert data.read_table(save(text)).column_names == text.split("\n")[0].split(",")


def test_a_total_above_the_footer_is_refused(save):
    path = save("shop,n\na,1\nb,2\nTotal,3\nSource: a survey\n")
    with pytest.raises(DataError, match="skip_footer=2"):
        data.read_table(path, skip_footer=1)
    assert len(data.read_table(path, skip_footer=2)) == 2


def test_stray_quotes_in_a_tsv_of_one_column_are_refused(tmp_path):
    (path := tmp_path / "t.tsv").write_text('text\n"great\nfine\nclassic"\nbad\n')
    with pytest.raises(DataError, match="quotes=False"):
        data.read_table(path)
