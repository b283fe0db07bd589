"""Keys, the roles of columns in a window, a stated frequency, and default features."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import axonal
from axonal import data


def days(*numbers, start="2024-01-01"):
    """One series, whose value is the number of its day."""
    times = pd.Timestamp(start) + pd.to_timedelta(numbers, "D")
    return pd.DataFrame({"day": times, "n": np.array(numbers, float)})


def whole(dataset):
    (batch,) = dataset.batch(len(dataset))
    return batch


def test_keys_name_the_rows_that_are_left_in_the_order_of_predict():
    rows = {"a": [0.0, 1, None, 3, 4, 5, 6], "y": [0.0] * 7}
    table = data.from_table(rows, "a", "y", missing="drop", quiet=True)
    for part in (table, *table.shuffle(3).split(0.5)):
        assert part.keys()["row"].to_pylist() == whole(part.shuffle(None)).x.tolist()


def test_keys_give_each_windows_group_origin_and_target_times():
    rows = pd.concat([days(0, 1, 2, 3).assign(g="z"), days(1, 2, 3, 4, 5).assign(g="b")])
    windows = data.windows(rows, 2, [1, 2], features="n", time="day", group="g")
    keys, batch = windows.keys().to_pydict(), whole(windows)
    assert keys["g"] == ["b", "b", "z"]
    assert [time.day - 1 for time in keys["origin"]] == batch.x[:, -1].tolist()
    assert [[time.day - 1 for time in times] for times in keys["day"]] == batch.y.tolist()


def test_static_columns_come_once_and_future_ones_at_the_targets_times():
    rows = days(0, 1, 2, 3).assign(size=[5, 6, 7, 8], offer=[0, 10, 20, 30], kind=[*"pqpq"])
    roles = {"static": "size", "future": ["offer", "kind"]}
    windows = data.windows(rows, 2, [1, 2], features="n", time="day", **roles)
    expected = {
        "past": [[0, 1]],
        "static": [[6]],
        "future": [[[20], [30]]],
        "future_kind": [[1, 2]],
    }
    for dataset in (windows, data.windows(rows[::-1], encoding=windows.encoding)):
        assert {name: x.tolist() for name, x in whole(dataset).x.items()} == expected
    with pytest.raises(axonal.ConfigError, match="handed the answer"):
        data.windows(rows, 2, features="offer", target="n", future="n", time="day")


def test_a_stated_frequency_refuses_drops_or_fills_a_gap():
    def windows(**options):
        rows = days(0, 1, 2, 4, 5, 6)
        return data.windows(rows, 2, features="n", time="day", frequency="day", **options)

    with pytest.raises(axonal.DataError, match="from 2024-01-03 to 2024-01-05"):
        windows()
    assert whole(windows(gaps="drop", quiet=True)).x.tolist() == [[0, 1], [4, 5]]
    with pytest.warns(axonal.AxonalWarning, match="Filled 1 missing row"):
        filled = whole(windows(gaps="fill"))
    # An invented row is never a target.
    assert (filled.x.tolist(), filled.y.tolist()) == (
        [[0, 1], [2, 2], [2, 4], [4, 5]],
        [2, 4, 5, 6],
    )


def test_a_weekend_is_no_gap_between_business_days():
    options = {"features": "n", "time": "day", "frequency": "business day"}
    assert len(data.windows(days(3, 4, 7, 8), 2, **options)) == 2
    with pytest.raises(axonal.DataError, match="2024-01-06 follows 2024-01-05"):
        data.windows(days(3, 4, 5, 7), 2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency": "fortnightly"}, "not a step in time"),
        ({"frequency": 1}, "does not fit the dates"),
        ({"gaps": "fill"}, "needs the step"),
        ({"calendar": ["weekdy"]}, "'weekday'"),
        ({"calendar": True, "time": None}, "pass time="),
    ],
)
def test_a_mistaken_option_is_refused(options, message):
    with pytest.raises(axonal.ConfigError, match=message):
        data.windows(days(0, 1, 2), 1, features="n", **{"time": "day"} | options)


def test_calendar_features_are_the_phases_of_the_targets_local_time():
    times = pd.date_range("1899-12-25", "2101-01-05", freq="1001h", tz="Etc/GMT-9")
    parts = ["hour", "weekday", "day", "month", "year_day"]
    rows = pd.DataFrame({"t": times, "n": 1.0})
    found = whole(data.windows(rows, 1, features="n", time="t", calendar=parts)).x["calendar"]
    t = times[1:]
    phases = [t.hour / 24, t.day_of_week / 7, (t.day - 1) / 31, (t.month - 1) / 12]
    phases.append((t.day_of_year - 1) / 365.25)
    expected = np.exp(2j * np.pi * np.column_stack(phases))
    errors = np.abs(found[:, 1::2] + 1j * found[:, ::2] - expected).max(0)
    assert (errors < [1e-5] * 4 + [2 * np.pi / 360]).all()  # A leap year shifts the last by a day.


def test_features_default_to_the_other_columns():
    rows = {"a": [1, 2], "w": [1.0, 2], "y": [0, 1], "b": [0.5, 1], "note": ["x", "y"]}
    assert data.from_table(rows, target="y", weight="w", exclude="note").encoding["features"] == [
        *"ab"
    ]
    with pytest.raises(axonal.ConfigError, match="'note'"):
        data.from_table(rows, target="y", exclude="notes")
    dated = rows | {"on": [date(2024, 1, 1)] * 2}
    assert data.from_table(dated, target="y").encoding["features"]["dates"] == ["on"]
    with pytest.warns(axonal.AxonalWarning, match=r"leave out 'on' \(with dates"):
        data.windows(dated, 1, target="y", exclude="note", time=False)


@pytest.mark.parametrize("ids", [range(7, 47), [f"u{7 * i}" for i in range(40)]], ids=["n", "text"])
def test_a_default_feature_that_only_numbers_the_rows_is_told(ids):
    rows = {"id": list(ids), "a": np.cos(np.arange(40)), "y": np.zeros(40)}
    with pytest.warns(axonal.AxonalWarning, match=r"exclude=\['id'\]"):
        data.from_table(rows, target="y")


def test_holes_in_a_few_of_many_groups_are_gaps_though_they_have_one_length():
    whole_ones = [days(*range(30)).assign(g=g) for g in range(10)]
    holed = [days(*range(g), *range(g + 10, 30)).assign(g=g) for g in (10, 11, 12)]
    rows = pd.concat(whole_ones + holed)
    windows = data.windows(rows, 1, features="n", time="day", group="g", gaps="drop", quiet=True)
    assert windows.report["gaps"] == 3
