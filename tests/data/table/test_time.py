"""Windows follow time: its direction, its zone, its resolution and its gaps."""

from datetime import time

import numpy as np
import pandas as pd
import pytest

from axonal import AxonalWarning, DataError, data


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


def saved(frame, folder, form):
    if form == "frame":
        return frame
    path = folder / f"t.{form}"
    if form == "jsonl":
        frame.assign(t=frame["t"].astype(str)).to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{form}")(path, index=False)
    return path


FORMS = ["frame", "csv", "parquet", "jsonl"]
DAYS = pd.date_range("2024-03-01", periods=8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("times", [DAYS, DAYS.strftime("%m/%d/%Y")], ids=["iso", "unclear"])
def test_rows_against_the_order_of_their_dates_are_refused(tmp_path, form, times):
    frame = pd.DataFrame({"t": times, "v": range(8)})
    data.windows(saved(frame, tmp_path, form), 2, features="v")
    source = saved(frame[::-1], tmp_path, form)
    with pytest.raises(DataError, match=r"not in the order of 't'(?s:.*)time='t'"):
        data.windows(source, 2, features="v")
    assert everything(data.windows(source, 2, features="v", time=False)).y[0] == 5


def test_dates_in_an_index_or_as_numbers_are_refused_too():
    frame = pd.DataFrame({"v": range(8)}, DAYS)[::-1]
    with pytest.raises(DataError, match="time='index'"):
        data.windows(frame, 2)
    assert everything(data.windows(frame, 2, time="index")).y[0] == 2
    assert everything(data.windows(frame["v"], 2)).y.tolist() == [2, 3, 4, 5, 6, 7]
    assert everything(data.windows(frame["v"], 2, target=frame["v"].to_numpy() * 2)).y[0] == 4
    assert everything(data.windows(frame["v"], 2, time=False)).y[0] == 5
    with pytest.raises(DataError, match="time='Date'"):
        data.windows(pd.DataFrame({"Date": [20240303, 20240302, 20240301], "v": 1}), 1, target="v")


def test_groups_that_are_each_in_order_need_no_time():
    frame = pd.DataFrame({"t": [*DAYS, *DAYS], "shop": [*"a" * 8, *"b" * 8], "v": 1.0})
    assert len(data.windows(frame, 2, features="v", group="shop")) == 12
    with pytest.raises(DataError, match="group="):
        data.windows(frame, 2, features="v")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
def test_a_split_at_a_date_is_on_the_clock_of_the_column(tmp_path, form, zone):
    frame = pd.DataFrame({"t": DAYS.tz_localize(zone), "day": range(1, 9)})
    dataset = data.windows(saved(frame, tmp_path, form), 1, features="day", time="t")
    aware = pd.Timestamp("2024-03-05", tz=zone)
    for at in ("2024-03-05", pd.Timestamp("2024-03-05"), aware, aware.isoformat()):
        past, future = map(everything, dataset.split(at=at))
        assert (past.y.max(), future.y.min()) == (4, 5)


def test_a_column_keeps_its_zone():
    frame = pd.DataFrame({"t": DAYS.tz_localize("Europe/Berlin"), "v": 1.0})
    assert data.read_table(frame).to_pandas()["t"].dt.day.tolist() == [*range(1, 9)]
    assert data.windows(frame, 1, time="t").encoding.column("t")["zone"] == "Europe/Berlin"


@pytest.mark.parametrize("form", FORMS)
def test_times_that_differ_by_nanoseconds_are_distinct(tmp_path, form):
    times = pd.Timestamp("2024-03-01 09:30") + pd.to_timedelta([3, 1, 2, 4], "ns")
    source = saved(pd.DataFrame({"t": times, "v": [3, 1, 2, 4]}), tmp_path, form)
    assert everything(data.windows(source, 1, features="v", time="t")).y.tolist() == [2, 3, 4]


@pytest.mark.parametrize("numbers", [False, True])
def test_a_gap_within_a_window_is_counted_and_told(numbers):
    times = DAYS[:4].append(DAYS[4:] + pd.DateOffset(months=17))
    frame = pd.DataFrame({"t": (times - times[0]).days if numbers else times, "v": range(8)})
    with pytest.warns(AxonalWarning, match=r"2 windows span a gap in 't', such as from (3|2024)"):
        assert data.windows(frame, 2, time="t", gaps="warn").report == {"gaps": 1}
    assert len(data.windows(frame, 2, time="t", gaps="keep")) == 6
    with pytest.warns(AxonalWarning, match="Left out 2 windows over a gap"):
        dropped = data.windows(frame, 2, features="v", time="t")
    assert everything(dropped).y.tolist() == [2, 3, 6, 7]
    assert dropped.report == {"gaps": 1, "dropped_windows": 2}


def test_weekends_holidays_and_nights_are_no_gaps():
    days = pd.bdate_range("2024-03-01", periods=40).delete([20, 21])
    minutes = (days.to_numpy()[:, None] + np.arange(570, 960, 5).astype("m8[m]")).ravel()
    for times in (days, minutes, pd.date_range("2020", periods=30, freq="ME")):
        assert data.windows(pd.DataFrame({"t": times, "v": 1.0}), 5, time="t").report == {}


def test_dates_written_as_integers_have_the_gaps_of_the_calendar():
    days = pd.date_range("2023-12-20", periods=20).strftime("%Y%m%d").astype(int)
    months = pd.date_range("2023-01", periods=20, freq="MS").strftime("%Y%m").astype(int)
    for times in (days, months):
        assert data.windows(pd.DataFrame({"t": times, "v": 1.0}), 3, time="t").report == {}
        holed = pd.DataFrame({"t": times.delete(range(6, 13)), "v": 1.0})
        assert data.windows(holed, 3, time="t", gaps="keep").report == {"gaps": 1}


def test_times_of_day_order_the_rows():
    frame = pd.DataFrame({"t": [time(11), time(9), time(10)], "v": [3, 1, 2]})
    assert everything(data.windows(frame, 1, features="v", time="t")).y.tolist() == [2, 3]


@pytest.mark.parametrize(
    "columns",
    [
        {"t": DAYS[:4][::-1], "exported": DAYS[0]},
        {"Year": [2024, 2024, 2023, 2023]},
        {"trade_date": [20240304, 20240303, 20240302, 20240301]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_falling_time_is_refused_whatever_its_name_and_neighbours(columns):
    with pytest.raises(DataError, match=f"time='{next(iter(columns))}'"):
        data.windows(pd.DataFrame({**columns, "v": 1.0}), 1, features="v")


def test_files_with_and_without_a_zone_are_refused(tmp_path):
    first = saved(pd.DataFrame({"t": DAYS[:4].tz_localize("Asia/Tokyo")}), tmp_path, "parquet")
    with pytest.raises(DataError, match="times with a zone and times without"):
        data.read_table([first, saved(pd.DataFrame({"t": DAYS[4:]}), tmp_path, "csv")])
