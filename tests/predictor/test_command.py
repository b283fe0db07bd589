"""`axonal predict` writes all of its answers or nothing."""

import csv
import re

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

from axonal import data, nn
from axonal.cli import main
from axonal.data.table.read import delimited

pytestmark = pytest.mark.filterwarnings("default::axonal.AxonalWarning")


@pytest.fixture
def predict(classifier, homes, tmp_path, monkeypatch):
    """Runs the command in a folder that has the model and `homes.csv`."""
    monkeypatch.chdir(tmp_path)
    classifier.save("m.safetensors")
    pd.concat([pd.DataFrame(homes)] * 3).to_csv("homes.csv", index_label="id")
    return lambda line: main(["predict", "m.safetensors", *line.split()])


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(delimited, "FRAGMENT_CHARACTERS", 400)


def test_both_formats_hold_what_predict_gives(predict, classifier, small_parts, capsys):
    assert len(list(classifier.parts("homes.csv", []))) > 3
    expected = classifier.predict("homes.csv", keep="id")
    assert predict("homes.csv -o out.parquet --keep id") == 0
    assert pyarrow.parquet.read_table("out.parquet").equals(expected)
    assert predict("homes.csv -o new/out.csv --keep id") == 0
    written = pd.read_csv("new/out.csv")
    pd.testing.assert_frame_equal(written, expected.to_pandas(), check_dtype=False)
    assert "Wrote 360 rows to new/out.csv" in capsys.readouterr().out


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_late_bad_row_leaves_the_earlier_file(predict, small_parts, output, tmp_path, capsys):
    (tmp_path / output).write_text("earlier")
    with open("homes.csv", "a") as file:
        file.write("120,,2,Oslo,mid\n")
    before = set(tmp_path.iterdir())
    assert predict(f"homes.csv -o {output}") == 1
    assert re.search(r'(?s)row 360.*--missing "drop"', capsys.readouterr().err)
    assert (set(tmp_path.iterdir()), (tmp_path / output).read_text()) == (before, "earlier")
    assert predict(f"homes.csv -o {output} --missing drop") == 0
    assert "Warning: Gave no answer for 1 row" in capsys.readouterr().err


def test_text_in_a_csv_stays_text(predict, tmp_path):
    notes = ["=1+1", "@me", 'say "a,b"\nagain', "-5", "-x", "ü"]
    rows = pd.DataFrame({"=note": notes, "area": 50.0, "rooms": 2, "city": "Oslo"})
    rows.to_csv("notes.csv", index=False)
    assert predict("notes.csv -o out.csv --keep =note") == 0
    with open("out.csv", encoding="utf-8", newline="") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == ["'=note", "'=1+1", "'@me", notes[2], "-5", "'-x", "ü"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("homes.csv -o homes.csv", "also an input"),
        ("*.csv -o homes.csv", "also an input"),
        ("homes.csv -o out.txt", ".csv or .parquet"),
        ("homes.csv -o homes.csv/out.csv", "cannot write"),
        ("absent.csv -o out.csv", "absent.csv"),
        ("homes.csv -o out.csv --keep idd", "'id'"),
    ],
)
def test_a_mistake_gets_a_short_message(predict, line, message, tmp_path, capsys):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert predict(line) == 1
    told = capsys.readouterr().err
    assert message in told
    assert len(told.splitlines()) <= 3
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_of_windows_writes_its_forecast(predict, untrained, tmp_path):
    (tmp_path / "days.csv").write_text("day,n\n30.01.2024,4\n31.01.2024,5\n")
    graph = nn.Input("x", (None, 1)) >> nn.Dense(1, kernel_init=np.full((1, 1), 2.0))
    windows = data.windows("days.csv", 1, features="n", time="day")
    untrained(graph, "mae", windows).save("m.safetensors")
    assert predict("days.csv -o out.csv") == 0
    assert (tmp_path / "out.csv").read_text() == "origin,day,n\n2024-01-31,2024-02-01,10\n"


def test_bytes_in_a_csv_stay_text(predict):
    rows = pd.DataFrame({"note": [b"=1+1"], "area": 50.0, "rooms": 2, "city": "Oslo"})
    rows.to_parquet("notes.parquet")
    assert predict("notes.parquet -o out.csv --keep note") == 0
    assert pd.read_csv("out.csv").note[0] == "'=1+1"
