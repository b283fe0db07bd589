"""Forecasts carry their group and their real times. The models' answers are known by hand."""

from datetime import datetime

import numpy as np
import optax
import pandas as pd
import pytest

import axonal
from axonal import data, nn, train

KEYS = {"time": "day", "group": "shop"}


def sales(days=None, shops=("b", "a")):
    """Each shop's sales rise by one a step, from 100 times its place. The rows are shuffled."""
    days = pd.date_range("2024-02-20", periods=8) if days is None else days
    parts = [
        pd.DataFrame({"shop": shop, "day": days, "sales": 100.0 * i + np.arange(len(days))})
        for i, shop in enumerate(shops)
    ]
    return pd.concat(parts).sample(frac=1, random_state=0)


def rising(offsets):
    """The last of three values, plus each offset."""
    kernel = np.zeros((3, np.size(offsets)))
    kernel[-1] = 1
    dense = nn.Dense(np.size(offsets), kernel_init=kernel, bias_init=np.ravel(offsets) * 1.0)
    return nn.Input("x", (None, 3)) >> dense >> nn.Reshape(np.shape(offsets))


@pytest.fixture(scope="module")
def two_ahead(untrained):
    """Gives a predictor of the next two steps, for the windows of some rows."""
    first = untrained(
        rising([1, 2]), "mae", data.windows(sales(), 3, [1, 2], features="sales", **KEYS)
    )

    def predictor(rows=None, **options):
        if rows is None:
            return first
        windows = data.windows(rows, 3, [1, 2], features="sales", **KEYS | options)
        weights = first.weights.with_encoding(windows.encoding)
        return axonal.Predictor(first.model, weights, first.outputs)

    return predictor


def test_each_group_gets_a_row_for_each_step_beyond_its_own_end(two_ahead):
    rows = sales()
    forecast = two_ahead().forecast(rows[rows.sales != 7])
    assert forecast.astype({"origin": str, "day": str}).values.tolist() == [
        ["a", "2024-02-27", "2024-02-28", 108],
        ["a", "2024-02-27", "2024-02-29", 109],
        ["b", "2024-02-26", "2024-02-27", 7],
        ["b", "2024-02-26", "2024-02-28", 8],
    ]
    assert list(forecast) == ["shop", "origin", "day", "sales"]


def test_predict_answers_from_every_origin_with_keys_that_join(two_ahead):
    joined = two_ahead().predict(sales()).merge(sales(), on=["shop", "day"])
    assert len(joined) == 2 * 4 * 2
    assert joined.sales_x.tolist() == joined.sales_y.tolist()


@pytest.mark.parametrize(
    ("start", "step", "zone"),
    [
        ("2024-02-21", "B", None),
        ("2023-05-31", "ME", None),
        ("2023-05-01", "MS", None),
        ("2020-03-31", "QE", None),
        ("2001-01-01", "YS", None),
        ("2024-01-07", "W-SUN", None),
        ("2024-01-01 22:00", "15min", None),
        ("2024-03-23 09:00", "D", "Europe/Oslo"),
        ("2024-10-26 19:00", "h", "Europe/Oslo"),
    ],
)
def test_times_go_on_as_pandas_counts_them(two_ahead, start, step, zone):
    days = pd.date_range(start, periods=15 if step == "B" else 10, freq=step, tz=zone)
    rows = sales(days[:-2], ["a"])
    for options in ({}, {"frequency": step}):
        forecast = two_ahead(rows, **options).forecast(rows)
        assert forecast.day.tolist() == days[-2:].tolist()
        assert str(forecast.day.dt.tz) == str(zone)


def test_numbered_groups_and_times_stay_numbers(two_ahead, tmp_path):
    sales(np.arange(0, 80, 10), [10, 9]).to_csv(path := tmp_path / "t.csv", index=False)
    forecast = two_ahead(path).forecast(path).to_pydict()
    assert forecast["shop"] == [10, 10, 9, 9]
    assert (forecast["day"], forecast["sales"]) == ([80, 90, 80, 90], [8, 9, 108, 109])


def test_a_table_of_times_passes_over_holidays(two_ahead):
    days = ["2024-02-27", "2024-02-28", "2024-03-01", "2024-03-02"]
    forecast = two_ahead().forecast(sales(), {"day": days})
    assert forecast.day.astype(str).tolist() == days[1:3] * 2
    with pytest.raises(axonal.DataError, match=r"lacks the row for 'a' that is 2 step"):
        two_ahead().forecast(sales(), {"day": days[:2]})


def test_times_without_a_step_are_not_made_up(two_ahead):
    rows = sales(pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 2, 5, 9, 14, 20, 27, 35], "D"))
    with pytest.warns(axonal.AxonalWarning, match="no regular step"):
        assert two_ahead(rows).forecast(rows).day.isna().all()


def test_too_short_a_history_is_told(two_ahead):
    rows = sales()
    with pytest.warns(axonal.AxonalWarning, match="fewer than 3 rows: 'b'"):
        forecast = two_ahead().forecast(rows[rows.sales > 5])
    assert forecast.shop.tolist() == [*"aabb"]
    assert forecast.day.dt.day.tolist() == [28, 29] * 2
    np.testing.assert_array_equal(forecast.sales, [108, 109, np.nan, np.nan])
    with pytest.raises(axonal.DataError, match="2 rows, but the model reads the latest 3"):
        two_ahead().forecast(rows[rows.sales > 105])


def test_only_a_missing_value_that_is_read_matters(two_ahead):
    assert len(two_ahead().forecast(sales().replace(1.0, np.nan))) == 4
    with pytest.raises(axonal.DataError, match=r"'sales'.*missing"):
        two_ahead().forecast(sales().replace(6.0, np.nan))
    with pytest.warns(axonal.AxonalWarning, match="lack a value: 'b'"):
        forecast = two_ahead().forecast(sales().replace(6.0, np.nan), missing="drop")
    np.testing.assert_array_equal(forecast.sales, [108, 109, np.nan, np.nan])


def test_a_gap_in_the_latest_rows_is_treated_as_in_training(two_ahead):
    rows = sales()
    broken = rows[rows.sales != 6]
    with pytest.raises(axonal.DataError, match="2024-02-25 to 2024-02-27 for 'b'"):
        two_ahead(rows, frequency="day").forecast(broken)
    filled = two_ahead(rows, frequency="day", gaps="fill").forecast(broken, quiet=True)
    assert filled.sales.tolist() == [108, 109, 8, 9]


def test_history_with_another_step_is_refused(two_ahead):
    with pytest.raises(axonal.DataError, match=r"'hour'.*'day'"):
        two_ahead().forecast(sales(pd.date_range("2024-01-01", periods=8, freq="h")))


@pytest.fixture(scope="module")
def shops():
    """Rows with every kind of column, and a predictor that has learnt the effect of an offer."""
    rows = sales(pd.date_range("2024-01-01", periods=60))
    rows["offer"] = np.random.default_rng(0).integers(0, 2, len(rows))
    rows["sales"] = 10.0 * rows.offer + 50 * (rows.shop == "a") + np.cos(np.arange(len(rows)))
    rows["floor"] = 200.0 + 100 * (rows.shop == "a")
    roles = {"static": ["shop", "floor"], "future": "offer", "calendar": True}
    windows = data.windows(rows, 3, [1, 2], features=["sales"], target="sales", **KEYS, **roles)
    graph = axonal.features(windows) >> nn.Dense(6) >> nn.Reshape((2, 3))
    trainer = train.Trainer(nn.Model(graph), train.Quantile([0.1, 0.5, 0.9]), optax.adam(0.3))
    return rows, trainer.fit(windows.batch(len(windows)), 150, progress=False).predictor()


COMING = {
    "shop": ["b", "a", "b", "a"],
    "day": [datetime(2024, 3, day) for day in (2, 2, 1, 1)],
    "offer": [1, 0, 0, 1],
}


def test_known_future_columns_are_read_by_group_and_time(shops, tmp_path):
    rows, predictor = shops
    forecast = predictor.forecast(rows, COMING)
    np.testing.assert_allclose(forecast.sales, [60, 50, 0, 10], atol=3)
    assert (forecast.sales_q10 <= forecast.sales).all()
    predictor.save(tmp_path / "m.safetensors")
    assert axonal.Predictor.load(tmp_path / "m.safetensors").forecast(rows, COMING).equals(forecast)
    with pytest.raises(axonal.ConfigError, match="'offer' at the times that it forecasts"):
        predictor.forecast(rows)


def test_a_forecast_equals_the_backtest_from_the_same_origin(shops):
    rows, predictor = shops
    origin, backtest = pd.Timestamp("2024-02-10"), predictor.predict(rows)
    forecast = predictor.forecast(rows[rows.day <= origin], rows.drop(columns="sales"))
    expected = backtest[backtest.origin == origin].reset_index(drop=True)
    pd.testing.assert_frame_equal(forecast, expected, atol=1e-4)


def test_an_unseen_group_is_told(shops):
    rows, predictor = shops
    coming = pd.DataFrame(COMING).replace("a", "c")
    with pytest.warns(axonal.AxonalWarning, match="'c'"):
        predictor.forecast(rows.replace("a", "c"), coming)


def test_the_plot_has_the_history_the_forecast_and_its_interval(shops, tmp_path):
    rows, predictor = shops
    (axes,) = predictor.plot(rows, COMING, groups="b", path=tmp_path / "f.png").axes
    past, ahead = (line.get_ydata().tolist() for line in axes.lines)
    assert past == pytest.approx(rows[rows.shop == "b"].sort_values("day").sales.tolist()[-9:])
    assert ahead == predictor.forecast(rows, COMING).sales.tolist()[2:]
    assert [band.get_label() for band in axes.collections] == ["80% interval"]
    assert (tmp_path / "f.png").stat().st_size
    with pytest.raises(axonal.ConfigError, match="group 'z'"):
        predictor.plot(rows, COMING, groups="z")


def test_a_backtest_keeps_the_true_values(two_ahead):
    backtest = two_ahead().predict(sales().assign(twice=lambda f: 2 * f.sales), ["sales", "twice"])
    assert backtest.sales_given.tolist() == backtest.sales.tolist() == (backtest.twice / 2).tolist()


def test_a_group_that_ended_early_is_told(two_ahead):
    rows = sales()
    with pytest.warns(axonal.AxonalWarning, match="past dates for 1 groups that ended early: 'b'"):
        two_ahead().forecast(rows[~rows.sales.between(5, 7)])


def test_office_hours_do_not_go_on_into_the_night(two_ahead):
    rows = sales(pd.date_range(end="2024-03-28 16:00", periods=120, freq="bh"), ["a"])
    predictor, noon = two_ahead(rows), rows[rows.day <= "2024-03-28 12:00"]
    assert predictor.forecast(noon).day.dt.hour.tolist() == [13, 14]
    with pytest.warns(axonal.AxonalWarning, match="future="):
        assert predictor.forecast(rows).day.isna().all()


def test_a_day_of_the_month_outlasts_february(two_ahead):
    rows = sales(
        pd.to_datetime([f"2022-{m}-30" for m in (9, 10, 11, 12)] + ["2023-1-30", "2023-2-28"])
    )
    assert two_ahead(rows).forecast(rows).day.dt.day.tolist() == [30] * 4


def test_a_future_for_several_groups_needs_their_column(shops):
    rows, predictor = shops
    with pytest.raises(axonal.DataError, match="needs the column 'shop'"):
        predictor.forecast(rows, pd.DataFrame(COMING).drop(columns="shop"))


def test_the_calendar_is_that_of_the_trainings_zone(untrained, tmp_path):
    times = pd.date_range("2024-01-01", periods=6, freq="h", tz="Europe/Oslo")
    rows = pd.DataFrame({"t": times, "y": np.arange(6.0)})
    windows = data.windows(rows, 2, time="t", target="y", calendar=["hour"])
    predictor = untrained(axonal.features(windows) >> nn.Dense(1), "mse", windows)
    expected, abroad = predictor.forecast(rows), rows.assign(t=times.tz_convert("Asia/Tokyo"))
    abroad.to_csv(tmp_path / "t.csv", index=False)
    assert predictor.forecast(abroad).equals(expected)
    assert predictor.forecast(tmp_path / "t.csv")["y"].to_pylist() == expected.y.tolist()
    with pytest.raises(axonal.DataError, match="calendar at Europe/Oslo"):
        predictor.forecast(data.read_table(tmp_path / "t.csv"))


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "UTC"])
def test_a_calendar_that_was_learnt_from_offsets_keeps_to_that_clock(tmp_path, zone):
    def calendar(zone, start="2024-01-01", **options):
        times = pd.date_range(start, periods=6, freq="h", tz="UTC").tz_convert(zone)
        pd.DataFrame({"t": times, "y": 1.0}).to_csv(tmp_path / "t.csv", index=False)
        return data.windows(tmp_path / "t.csv", 2, time="t", target="y", **options)

    trained = calendar(zone, calendar=["hour"])
    (expected,), (found,) = trained.batch(4), calendar("EST", encoding=trained.encoding).batch(4)
    np.testing.assert_array_equal(found.x["calendar"], expected.x["calendar"])
    with_summer = calendar("Europe/Oslo", "2024-03-30 22:00", calendar=["hour"]).encoding
    calendar("Europe/Oslo", encoding=with_summer)
    with pytest.raises(axonal.DataError, match=r"UTC\+1, UTC\+2"):
        calendar(zone, encoding=with_summer)
