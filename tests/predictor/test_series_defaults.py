"""With no options, a series' gaps, fills and future dates are right, or null, or refused."""

import numpy as np
import pandas as pd
import pytest

import axonal
from axonal import AxonalWarning, DataError, data, nn, train

pytestmark = pytest.mark.filterwarnings("ignore:Left out|Filled")


def series(**times):
    parts = (
        pd.DataFrame({"shop": shop, "t": t, "y": np.arange(len(t)) + 1.0})
        for shop, t in times.items()
    )
    return pd.concat(parts, ignore_index=True)


def windows(rows, horizon=1, **options):
    return data.windows(rows, 2, horizon, target="y", time="t", group="shop", **options)


def everything(dataset):
    return next(iter(dataset.batch(10_000)))


def days(count, start="2023-01-01", frequency="D"):
    return pd.date_range(start, periods=count, freq=frequency)


@pytest.fixture
def predictor(untrained):
    def make(rows, horizon=1, **options):
        dataset = windows(rows, horizon, **options)
        return untrained(axonal.features(dataset) >> nn.Dense(np.size(horizon)), "mse", dataset)

    return make


def test_a_missing_number_takes_its_groups_last_one():
    x = [np.nan, np.nan, 23.1, 24.2, np.nan, 25.7, 3e5, np.nan, 3.2e5, 1, np.nan, np.nan, np.nan]
    rows = series(a=days(6), b=days(4), c=days(3)).assign(x=x)
    dataset = windows(rows, features="x", missing="fill")
    mean = dataset.encoding["fills"]["x"]
    # No window ends before its group's first value. A group with none takes the mean.
    expected = [[23.1, 23.1], [23.1, 24.2], [24.2, 24.2], [3e5, 3e5], [3e5, 3.2e5], [mean, mean]]
    np.testing.assert_array_equal(everything(dataset).x, expected)
    np.testing.assert_array_equal(
        everything(data.windows(rows, encoding=dataset.encoding)).x, expected
    )
    assert everything(windows(rows, features="x", missing="fill", fill={"x": 0})).x[3, 1] == 0


@pytest.mark.parametrize("missing", [1, 4, 30])
@pytest.mark.parametrize("frequency", ["D", "h", "MS", "W"])
def test_a_window_over_a_gap_in_a_strict_series_is_left_out(missing, frequency):
    dataset = windows(
        series(a=days(60 + missing, frequency=frequency).delete(range(20, 20 + missing)))
    )
    assert (len(dataset), dataset.report) == (56, {"gaps": 1, "dropped_windows": 2})


def test_holidays_and_nights_are_no_gaps():
    working = days(300, frequency="B").delete([10, 11, 50, 120, 121, 122])
    hours = days(24 * 40, frequency="h")
    office = hours[(hours.hour >= 8) & (hours.hour < 20) & (hours.day_of_week < 5)]
    for times in (working, office):
        assert windows(series(a=times)).report == {}


def test_a_history_that_does_not_fit_the_training_is_refused(predictor):
    rows = series(a=days(30), b=days(30))
    daily = predictor(rows)
    with pytest.raises(DataError, match="step of 'week'"):
        daily.forecast(series(a=days(30, frequency="W")))
    with pytest.raises(DataError, match="long before the future's"):
        daily.forecast(rows, {"t": days(1, "2023-02-02")})
    assert len(daily.forecast(rows, {"t": days(1, "2023-01-31")})) == 2
    renamed = rows.rename(columns={"t": "when"})[::-1]
    with pytest.raises(DataError, match="ordered by 't'"):
        daily.forecast(renamed)
    assert daily.forecast(renamed, time="when").y.equals(daily.forecast(rows).y)
    with pytest.warns(AxonalWarning, match="over a gap"):
        assert daily.forecast(rows.drop(28)).y.isna().tolist() == [True, False]
    with pytest.raises(DataError, match="step 'week', but had 'day'"):
        train.Trainer(daily.model, "mse").evaluate(
            daily.weights, windows(series(a=days(9, frequency="W"))).batch(4)
        )


def test_a_group_without_statistics_has_no_forecast(predictor):
    model = predictor(series(a=days(9)), static="shop")
    rows = series(a=days(9), new=days(9))
    with pytest.warns(AxonalWarning, match="not trained on, such as 'new'"):
        assert model.forecast(rows).y.isna().tolist() == [False, True]
    with pytest.warns(AxonalWarning, match="'new'"):
        assert model.forecast(rows[9:]).y.isna().all()
    assert model.forecast(rows, unseen="keep").y.notna().all()


RULES = ["MS", "ME", "BMS", "BME", "30D", "QS", "BQE", "YE", "W-FRI", "B"]


@pytest.mark.parametrize("frequency", RULES)
def test_future_dates_follow_the_rule_of_the_history(predictor, frequency):
    times = days(33, frequency=frequency)
    rows = series(a=times[:30])
    assert predictor(rows, [1, 2, 3]).forecast(rows).t.tolist() == times[30:].tolist()


@pytest.mark.parametrize("frequency", [None, "month"])
def test_each_group_has_a_rule_of_its_own(predictor, frequency):
    times = {rule: days(27, frequency=rule) for rule in ("BME", "BMS", "ME", "MS")}
    times["mid"] = times["MS"] + pd.Timedelta(days=14)
    rows = series(**{rule: t[:24] for rule, t in times.items()})
    forecast = predictor(rows, [1, 2, 3], frequency=frequency).forecast(rows)
    assert forecast.t.tolist() == [time for t in times.values() for time in t[24:]]


def test_dates_that_no_rule_reproduces_are_null(predictor):
    for rows in (series(a=days(31, frequency="SMS")), series(a=days(9), b=days(9, frequency="2D"))):
        with pytest.warns(AxonalWarning, match=f"for '{rows.shop.iloc[-1]}' have no regular step"):
            forecast = predictor(rows).forecast(rows)
        assert forecast.t.isna().tolist() == [False] * (len(forecast) - 1) + [True]


@pytest.mark.parametrize(
    ("times", "form"),
    [("11.2023 12.2023 01.2024", "%m.%Y"), ("30122023 31122023 01012024", "%d%m%Y")],
)
def test_dates_that_end_in_the_year_are_not_sorted_as_numbers(tmp_path, times, form):
    series(a=times.split()).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(DataError, match=f"date_format='{form}'"):
        windows(path)
    assert everything(windows(path, date_format=form)).y == 3
    for numbers in ([2023.25, 2023.5, 2023.75], [201911, 201912, 202001], [1998, 1999, 2000]):
        assert everything(windows(series(a=numbers))).y == 3


@pytest.mark.parametrize("horizon", [1, 14, [7, 14]])
def test_a_fold_trains_only_on_what_was_known_at_its_first_origin(horizon):
    dataset = windows(series(a=days(200), b=days(190, "2023-01-11")), horizon)
    for training, validation in (*dataset.folds(3), dataset.split(0.8)):
        latest = np.max(training.keys()["t"].to_pylist())
        assert latest == min(validation.keys()["origin"].to_pylist())
    assert len(dataset.split(0.8, gap=0)[0]) == len(training) + 2 * (np.min(horizon) - 1)


def test_an_ensemble_leaves_out_the_members_that_never_saw_a_group():
    dataset = windows(series(a=days(40), b=days(25, "2023-01-16")), static="shop", unseen="keep")

    def make():
        return train.Trainer(nn.Model(axonal.features(dataset) >> nn.Dense(1)), "mse")

    study = train.search(make, {}, dataset.folds(3), epochs=1, progress=False)
    with pytest.warns(AxonalWarning, match="1 of 3 members were trained without the groups 'b'"):
        assert study.predictor().outputs[0].members == 2


def test_a_files_offsets_give_local_dates_after_the_clocks_change(predictor, tmp_path):
    months = pd.date_range("2022-01-01", "2023-10-01", freq="MS", tz="Europe/Berlin")
    series(a=months).to_csv(path := tmp_path / "t.csv", index=False)
    times = predictor(path, [1, 2]).forecast(path)["t"].to_pylist()
    assert list(map(str, times)) == ["2023-11-01 00:00:00", "2023-12-01 00:00:00"]


def test_a_future_has_the_models_step_but_may_skip_holidays(predictor):
    rows = series(a=days(30))
    daily = predictor(rows, [1, 2, 3])
    for other in ("7D", "h", "31D"):
        with pytest.raises(DataError, match="not a step of 'day' apart"):
            daily.forecast(rows, {"t": days(3, "2023-01-31", other)})
    assert len(daily.forecast(rows, {"t": days(3, "2023-02-01")}, gaps="keep")) == 3
    stock = series(a=pd.date_range("2023-06-01", "2023-09-28", freq="B"))
    assert len(predictor(stock).forecast(stock, {"t": days(1, "2023-10-09")})) == 1


def test_a_group_may_rest_on_its_own_weekday():
    every = days(70)
    open_days = every[every.day_of_week < 6]
    rows = series(a=every, b=every, c=every, d=open_days, e=open_days.delete(30))
    assert windows(rows).report == {"gaps": 1, "dropped_windows": 2}
