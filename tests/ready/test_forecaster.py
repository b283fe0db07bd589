"""`axonal.Forecaster` from a table to its forecasts, its backtest and its files."""

import pickle

import numpy as np
import pandas as pd
import pytest

import axonal

DAYS = pd.date_range("2024-01-01", periods=207)
WEEK = np.array([1.0, 0.9, 0.9, 1, 1.3, 1.8, 0.4])
LEVELS = {"tiny": 0.3, "small": 50, "medium": 900, "huge": 2e6}
ANSWERS = ["sold_q10", "sold", "sold_q90"]
QUICK = {"members": 1, "epochs": 15}


def shops():
    """Sales with a weekly season, which a promotion doubles. `mean` is what they scatter about."""
    random, parts = np.random.default_rng(0), []
    for shop, level in LEVELS.items():
        promo = random.random(len(DAYS)) < 0.15
        promo[-7:] = np.arange(7) == 4
        mean = level * WEEK[DAYS.day_of_week] * (1 + promo)
        sold = random.poisson(mean * (random.normal(1, 0.05, len(DAYS))))
        columns = {"shop": shop, "day": DAYS, "sold": sold, "promo": promo, "mean": mean}
        parts.append(pd.DataFrame(columns | {"kind": "mall" if level > 100 else "street"}))
    rows = pd.concat(parts, ignore_index=True).sort_values(["shop", "day"])
    return rows[rows["day"] < DAYS[-7]].drop(columns="mean"), rows[rows["day"] >= DAYS[-7]]


HISTORY, COMING = shops()
ROLES = {"target": "sold", "time": "day", "group": "shop", "static": "kind", "future": "promo"}


@pytest.fixture(scope="module")
def forecaster():
    return axonal.Forecaster(7, epochs=40).fit(HISTORY, **ROLES, progress=False)


def of_shop(rows, shop):
    return rows[rows["shop"] == shop]


def test_each_shop_is_forecast_in_its_own_scale_with_its_season_and_promotion(forecaster):
    forecast = forecaster.forecast(future=COMING)
    assert forecast["day"].tolist() == COMING["day"].tolist()
    is_steady = (COMING["shop"] != "tiny").to_numpy()
    np.testing.assert_allclose(forecast["sold"][is_steady], COMING["mean"][is_steady], rtol=0.25)
    assert (np.diff(forecast[ANSWERS]) >= 0).all()
    assert of_shop(forecast, "tiny")["sold_q10"].min() == 0
    with pytest.raises(axonal.ConfigError, match=r"(?s)'promo'.*future="):
        forecaster.forecast()


def test_the_backtest_scores_the_naive_forecasts_on_the_last_fifth(forecaster):
    backtest, sold = forecaster.backtest, HISTORY["sold"].to_numpy(float).reshape(4, 200)
    scales = np.abs(sold[:, 7:] - sold[:, :-7]).mean(1, keepdims=True)
    for step, scores in enumerate(backtest.by_step, 1):
        targets = np.arange(159 + step, 200)
        for found, lag in ((scores.naive, step), (scores.seasonal_naive, 7)):
            errors = np.abs(sold[:, targets] - sold[:, targets - lag]) / scales
            assert found == pytest.approx(errors.mean())
    assert backtest.is_better
    assert 0.7 < backtest.overall.coverage < 0.92
    assert "a season of 7" in str(backtest)
    assert "below that of repeating the last season" in str(backtest)


def test_a_new_short_series_and_one_with_gaps_are_served(forecaster):
    known = of_shop(HISTORY, "medium")
    new = known[-10:].assign(shop="new", sold=known["sold"][-10:] * 1000)
    holed = known.drop(known.index[[-2, -3]]).assign(shop="holed")
    holed["sold"] = holed["sold"].mask(holed.index == holed.index[-5])
    rows = pd.concat([new, holed, known[-1:].assign(shop="born"), new.assign(shop="z", sold=0)])
    coming = of_shop(COMING, "medium").drop(columns="shop")
    with pytest.warns(axonal.AxonalWarning, match="Took 2 missing rows as unobserved") as told:
        forecast = forecaster.forecast(rows, coming)
    assert "Took 1 missing values as unobserved, in 'sold'" in str(told[0].message)
    np.testing.assert_allclose(of_shop(forecast, "holed")["sold"], coming["mean"], rtol=0.35)
    np.testing.assert_allclose(of_shop(forecast, "new")["sold"], 1000 * coming["mean"], rtol=0.45)
    assert (of_shop(forecast, "born")["sold"] > 0).all()
    assert not of_shop(forecast, "z")[ANSWERS].to_numpy().any()


def test_only_a_series_that_has_had_a_negative_value_gets_one(forecaster):
    tiny = of_shop(HISTORY, "tiny")
    once = tiny.assign(shop="once", sold=np.r_[-1, tiny["sold"][1:]])
    forecast = forecaster.forecast(
        pd.concat([tiny, once]), of_shop(COMING, "tiny")[["day", "promo"]]
    )
    assert of_shop(forecast, "once")["sold_q10"].min() < 0
    assert of_shop(forecast, "tiny")["sold_q10"].min() == 0


def test_the_saved_file_a_pickle_and_a_backtest_of_rows_agree(forecaster, tmp_path):
    expected = forecaster.forecast(future=COMING)
    forecaster.predictor.save(tmp_path / "f.safetensors")
    loaded = axonal.Predictor.load(tmp_path / "f.safetensors")
    pd.testing.assert_frame_equal(loaded.forecast(HISTORY, COMING), expected)
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(forecaster)).forecast(None, COMING), expected
    )
    every = loaded.predict(pd.concat([HISTORY, COMING]), keep="sold")
    last = every[every["origin"] == DAYS[-8]]
    np.testing.assert_allclose(last[ANSWERS], expected[ANSWERS], rtol=1e-4, atol=1e-4)
    assert last["sold_given"].tolist() == COMING["sold"].tolist()


def test_the_export_takes_nan_for_what_was_not_observed(forecaster, tmp_path):
    forecaster.predictor.export(tmp_path / "f.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "f.onnx")
    rows, coming = of_shop(HISTORY, "small")[-20:], of_shop(COMING, "small")
    padding = (forecaster.predictor.encoding["windows"]["length"] - 20, 0)
    inputs = {
        name: np.pad(rows[name].to_numpy(float), padding, constant_values=np.nan)[None]
        for name in ("sold", "promo")
    }
    inputs["future_promo"] = coming["promo"].to_numpy(float)[None]
    inputs["day_seconds"] = coming["day"].to_numpy("M8[s]").astype(np.int64)[None]
    inputs |= {"kind": np.array(["street"], object), "never_negative": np.array([True])}
    found = np.concatenate(session.run(["sold_q10", "sold_q50", "sold_q90"], inputs)).T
    np.testing.assert_allclose(found, forecaster.forecast(rows, coming)[ANSWERS], rtol=1e-4)
    inputs["sold"][:] = np.nan
    assert np.isnan(session.run(None, inputs)).all()


def test_share_prices_are_said_to_be_no_better_than_the_last_one():
    steps = np.random.default_rng(0).normal(0, 0.02, (20, 250))
    rows = {"share": np.arange(20).repeat(250), "price": 50 * np.exp(steps.cumsum(1)).ravel()}
    rows["notes"] = np.full(5000, np.nan)  # An empty column is left out.
    backtest = axonal.Forecaster(5, **QUICK).fit(rows, group="share", progress=False).backtest
    assert "The model is no better than repeating the last value." in str(backtest)
    assert backtest.overall.mase == pytest.approx(backtest.overall.naive, rel=0.05)
    assert backtest.overall.coverage == pytest.approx(0.8, abs=0.06)


@pytest.mark.slow
def test_the_backtest_has_not_seen_the_latest_stretch_and_the_final_model_has():
    random = np.random.default_rng(0)
    event = (random.random(1000) < 0.3) & (np.arange(1000) >= 800)
    sale = random.random(1000) < 0.3  # Its effect makes the training go on for long enough.
    y = 10 * event + 3 * sale + random.normal(0, 0.5, 1000)
    rows, known = pd.DataFrame({"y": y, "event": event, "sale": sale}), ["event", "sale"]
    forecaster = axonal.Forecaster(50, members=1).fit(rows, "y", future=known, progress=False)
    assert forecaster.backtest.overall.mase > 0.5 * forecaster.backtest.overall.naive
    coming = pd.DataFrame({"event": np.arange(50) % 2 == 0, "sale": False})
    found = forecaster.forecast(future=coming)["y"].to_numpy()
    assert found[::2].mean() > found[1::2].mean() + 5


@pytest.mark.slow
def test_known_columns_have_their_effect_after_one_epoch_on_a_short_series():
    random = np.random.default_rng(0)
    heat, is_open = random.normal(20, 5, 122), random.random(122) < 0.7
    heat[-2:], is_open[-2:] = [15, 25], [False, True]
    mean = 100 + 2 * heat + 30 * is_open
    rows = pd.DataFrame({"heat": heat, "open": np.where(is_open, "yes", "no")})
    history = rows[:120].assign(y=mean[:120] + random.normal(0, 1, 120))
    forecaster = axonal.Forecaster(2, members=1, epochs=1)
    forecaster.fit(history, "y", future=["heat", "open"], progress=False)
    np.testing.assert_allclose(forecaster.forecast(future=rows[120:])["y"], mean[120:], atol=5)


@pytest.mark.slow
def test_a_steady_series_gets_narrow_intervals_beside_a_noisy_one():
    means = np.outer([1, 1000], np.resize([50] * 5 + [20] * 2, 182))
    rows = {"shop": np.repeat([0, 1], 182), "sold": np.random.default_rng(0).poisson(means).ravel()}
    forecast = axonal.Forecaster(7, members=1).fit(rows, group="shop", progress=False).forecast()
    widths = np.subtract(forecast["sold_q90"], forecast["sold_q10"]).reshape(2, 7).mean(1)
    np.testing.assert_allclose(widths, 2 * 1.2816 * np.sqrt(means).mean(1), rtol=0.35)


@pytest.mark.slow
def test_a_pandas_series_on_a_large_offset_keeps_its_digits_and_its_months():
    months = pd.date_range("2015-01-31", periods=72, freq="ME")
    series = pd.Series(1e10 + np.tile(np.arange(12.0), 6), months, name="meter")
    forecast = axonal.Forecaster(3, [0.05], **QUICK).fit(series, progress=False).forecast()
    assert list(forecast.columns) == ["origin", "index", "meter", "meter_q5", "meter_q50"]
    assert [f"{day:%m-%d}" for day in forecast["index"]] == ["01-31", "02-28", "03-31"]
    np.testing.assert_allclose(forecast["meter"] - 1e10, [0, 1, 2], atol=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: axonal.Forecaster(0), "horizon"),
        (lambda: axonal.Forecaster(3, [10, 90]), "between 0 and 1"),
        (lambda: axonal.Forecaster(3, season=7, length=7), "more than a season of 7"),
        (lambda: axonal.Forecaster(3).fit(HISTORY, season=7), "option of Forecaster"),
        (lambda: axonal.Forecaster(3).save, "forecaster.predictor"),
        (lambda: axonal.Forecaster(3).fit(HISTORY, "sold", group=["shop", "kind"]), "Join"),
        (lambda: axonal.Forecaster(3).forecast(), "Call fit"),
        (lambda: axonal.Forecaster(3).fit(HISTORY), "Name it with target="),
        (lambda: axonal.Forecaster(3).fit(HISTORY, ["sold", "promo"]), "one column"),
        (lambda: axonal.Forecaster(3).fit(HISTORY, "sold", time="day"), "group="),
        (lambda: axonal.Forecaster(3).fit(HISTORY, **ROLES | {"target": "kind"}), "holds text"),
        (lambda: axonal.Forecaster(3).fit(HISTORY, **ROLES | {"future": "sold"}), "the answer"),
        (lambda: axonal.Forecaster(3).fit(HISTORY, **ROLES | {"future": "Sold"}), "the answer"),
        (lambda: axonal.Forecaster(12).fit(np.arange(10.0)), "10 values.*at least 13"),
        (lambda: axonal.Forecaster(3).fit(HISTORY.drop(3), **ROLES, gaps="raise"), "1 gaps"),
    ],
)
def test_a_mistake_names_its_cause(call, message):
    with pytest.raises(axonal.AxonalError, match=message):
        call()
