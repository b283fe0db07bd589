"""The encoding holds every decision of reading, and settles what new rows leave open."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

from axonal import AxonalWarning, ConfigError, DataError, data


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


@pytest.fixture
def save(tmp_path):
    def save(text, name="t.csv", charset="utf-8"):
        (tmp_path / name).write_text(text, charset)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("training", "options"), [("p\n2.000\n", {"decimal": ","}), ("p;q\n2.000;1,5\n", {})]
)
def test_the_decimal_mark_is_kept_whether_given_or_inferred(save, training, options):
    encoding = data.from_table(save(training), "p", **options).encoding
    assert everything(data.from_table(save("p\n2.000\n"), encoding=encoding)).x.tolist() == [2000]
    # A file that shows the other mark has been saved by another program.
    new = data.from_table(save("p\n2.125\n0.5\n"), encoding=encoding)
    assert everything(new).x.tolist() == [2.125, 0.5]


def test_a_kind_of_file_needs_its_options_only_once(save):
    options = {"names": ["city", "n"], "delimiter": " ", "charset": "cp1251", "file_column": "shop"}
    training = save("Омск 1\n" + "Тверь 2\n", "a.csv", "cp1251")
    encoding = data.from_table(training, ["city", "shop"], **options).encoding
    for text, charset in (("Тверь 5\n", "cp1251"), ("\n".join(["city,n", "Тверь,5"]), "utf-8")):
        new = data.from_table(save(text, "a.csv", charset), encoding=encoding)
        assert everything(new).x.tolist() == [[2, 1]]


def test_windows_take_their_form_from_the_encoding_unless_it_is_given():
    rows = pd.DataFrame({"t": [1, 2, 3, 4, 5, 6], "v": [1, 2, 3, 4, 5, 6]})
    encoding = data.windows(rows, 2, [1, 2], features="v", time="t").encoding
    x, y, _ = everything(data.windows(rows[:1:-1], encoding=encoding))
    assert (x.tolist(), y.tolist()) == ([[3, 4]], [[5, 6]])
    new = pd.DataFrame({"t": [4, 3], "v": [4, 3]})
    assert everything(data.windows(new, 2, None, encoding=encoding)).x.tolist() == [[3, 4]]
    assert everything(data.windows(new, 1, 1, encoding=encoding)).y.tolist() == [4]
    with pytest.raises(DataError, match="ordered by 't', which the table lacks"):
        data.windows(new[["v"]], horizon=None, encoding=encoding)
    with pytest.raises(ConfigError, match="length="):
        data.windows(new)


def ids(save, trained, new):
    encoding = data.from_table({"shop": trained}, "shop", types={"shop": "text"}).encoding
    dataset = data.from_table(save("\n".join(["shop", *new])), encoding=encoding)
    return everything(dataset).x.tolist(), dataset.report


def test_a_value_is_found_however_a_program_has_spelt_it(save):
    assert ids(save, ["10", "20"], ["20.0", "10.0"]) == ([2, 1], {})
    assert ids(save, [10.0, 1.5e11], ["150000000000", "10"]) == ([1, 2], {})
    assert ids(save, [False, True], ["TRUE", "False"]) == ([2, 1], {})
    assert ids(save, ["007", "8"], ["7", "008"]) == ([1, 0], {"unseen_values": 1})
    assert ids(save, ["1.1", "1.10"], ["1.10", "1.100"]) == ([2, 0], {"unseen_values": 1})


def test_unseen_values_are_counted_and_told_when_they_are_many():
    encoding = data.from_table({"city": ["Bern", "Oslo"]}, "city").encoding
    few = data.from_table({"city": ["Graz"] * 3 + ["Bern"] * 20}, encoding=encoding)
    assert few.report == {"unseen_values": 3}
    many = {"city": ["Berne", "Olso", "Olso", "OSLO"]}
    with pytest.warns(AxonalWarning, match=r"3 of 4 rows.*'Berne', 'Olso'(?s:.*)'Bern', 'Oslo'"):
        data.from_table(many, encoding=encoding)
    assert data.from_table(many, encoding=encoding, unseen="keep").report == {"unseen_values": 3}
    with pytest.warns(AxonalWarning, match="second part of the split"):
        first, rest = data.from_table({"city": [*"aaabbb"]}, "city").split(0.5)
    assert (first.report, rest.report) == ({}, {"unseen_values": 3})


def test_an_encoding_survives_json_and_pickle_and_a_newer_one_is_refused():
    encoding = data.windows(pd.DataFrame({"v": [1.0, 2, 3]}), 1, [1, 2]).encoding
    assert data.Encoding(json.loads(json.dumps(encoding))) == encoding
    assert pickle.loads(pickle.dumps(encoding)) == encoding
    with pytest.raises(ConfigError, match=r"version 5(?s:.*)Upgrade"):
        data.Encoding({**encoding, "version": 5})


def test_a_file_that_another_program_saved_shows_its_mark_in_any_column(save):
    def read(text):
        return everything(data.from_table(save(text), encoding=encoding)).x.tolist()

    encoding = data.from_table(save("w;c\n1,125;0,5\n"), "w").encoding
    assert read("w,c\n1.125,0.5\n") == [1.125]
    assert read("w;c\n1.125;7\n") == [1125]
    for unclear in ("w,c\n1.125,7\n", "w;c\n1.125;0.5\n"):
        with pytest.raises(DataError, match="had the decimal mark ',' in training"):
            read(unclear)
    encoding = data.from_table(save("w,c\n1.125,0.5\n"), "w").encoding
    assert read("w;c\n1,125;0,5\n") == [1.125]
    assert read("w\tc\n1.125\t7\n") == [1.125]


def test_codes_that_only_equal_as_numbers_stay_apart(save):
    assert ids(save, ["3.1", "2E3"], ["3.10", "20E2"]) == ([0, 0], {"unseen_values": 2})
    hours = pd.to_datetime(["2024-01-01 09:00", "2024-01-01 10:00"])
    assert ids(save, hours, ["2024-01-01T10:00", "2024-01-01 09:00:00"]) == ([2, 1], {})


def test_a_whole_number_that_float32_would_change_is_kept(save):
    trained = pd.DataFrame({"v": [0.1, 1.2345679e10]}, dtype="float32")
    encoding = data.from_table(trained, "v").encoding
    again = everything(data.from_table(save(trained.to_csv(index=False)), encoding=encoding))
    assert again.x.tolist() == trained["v"].tolist()
    assert everything(data.from_table({"v": [16777217.0]}, encoding=encoding)).x.item() == 16777217


def test_lists_must_have_the_length_that_they_had():
    encoding = data.from_table({"a": [[1, 2]], "b": [[3]]}, ["a", "b"]).encoding
    with pytest.raises(DataError, match="'a' has 1 numbers in a row, but had 2"):
        data.from_table({"a": [[1]], "b": [[2, 3]]}, encoding=encoding)


def test_windows_record_the_form_that_they_have_and_miss_their_groups():
    rows = pd.DataFrame({"g": [*"aaaabbbb"], "v": range(8)})
    encoding = data.windows(rows, 1, features="v", group="g").encoding
    assert data.windows(rows, horizon=None, encoding=encoding).encoding == encoding
    form = data.windows(rows, 2, 2, encoding=encoding).encoding["windows"]
    assert (form["length"], form["horizon"]) == (2, 2)
    with pytest.raises(DataError, match="told apart by 'g', which the table lacks"):
        data.windows(rows[["v"]], encoding=encoding)


def test_new_two_digit_years_may_run_across_the_end_of_the_training_s_century(save):
    encoding = data.windows(save("t,v\n1/31/90,0\n1/31/91,0\n"), 1, time="t").encoding
    new = save("t,v\n" + "".join(f"1/31/{year},{year}\n" for year in range(67, 71)))
    assert everything(data.windows(new, encoding=encoding)).y.ravel().tolist() == [68, 69, 70]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("row", [0, 300])
def test_one_wide_value_changes_no_other_row_of_its_file(save, stream, row):
    encoding = data.from_table(pd.DataFrame({"v": [0.1]}, dtype="float32"), "v").encoding
    written, expected = ["0.1"] * 301, [float(np.float32(0.1))] * 301
    written[row], expected[row] = "16777217.0", 16777217
    found = data.from_table(save("\n".join(["v", *written])), encoding=encoding, stream=stream)
    assert everything(found).x.tolist() == expected
