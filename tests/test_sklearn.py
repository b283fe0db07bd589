"""The estimators behave as scikit-learn's own do."""

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.decomposition import PCA
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import axonal
from axonal import nn
from axonal.sklearn import Classifier, Regressor

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "price": RANDOM.normal(1e6, 2e5, 300),
        "town": RANDOM.choice(["north", "south", None], 300),
        "Target": np.where(RANDOM.random(300) < 0.2, np.nan, RANDOM.normal(size=300)),
    },
    index=pd.Index(RANDOM.permutation(300), name="id"),
)
SCORE = (FRAME["price"] - 1e6) / 2e5 + np.where(FRAME["town"] == "north", 1, -1)
LABELS = np.where(SCORE > 0, "dear", "NA")
SMALL = {"hidden": (16,), "members": 2, "epochs": 60, "learning_rate": 0.02}


def test_a_dataframe_with_text_and_gaps_goes_in_as_it_is(tmp_path):
    before = FRAME.copy()
    estimator = Classifier(**SMALL).fit(FRAME[:200], LABELS[:200])
    pd.testing.assert_frame_equal(FRAME, before)
    assert (list(estimator.classes_), estimator.n_features_in_) == (["NA", "dear"], 3)
    assert estimator.score(FRAME[200:], LABELS[200:]) > 0.9
    chances = estimator.predict_proba(FRAME)
    np.testing.assert_array_equal(estimator.predict_proba(pl.from_pandas(FRAME)), chances)
    assert estimator.predict(FRAME[:1].assign(town="new", price=2e6)) == ["dear"]
    drops = permutation_importance(estimator, FRAME, LABELS, n_repeats=2, random_state=0)
    assert min(drops.importances_mean[:2]) > 0.1 > drops.importances_mean[2]
    joblib.dump(estimator, tmp_path / "estimator")
    np.testing.assert_array_equal(joblib.load(tmp_path / "estimator").predict_proba(FRAME), chances)
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(FRAME.iloc[:, ::-1])


@pytest.mark.slow
def test_dates_and_durations_are_features_and_empty_columns_are_no_obstacle():
    days = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(RANDOM.normal(0, 99, 80), "D")
    frame = pd.DataFrame({"day": days, "age": days - days[0], "none": np.nan, "once": np.nan})
    frame.loc[3, "once"], frame.loc[4, "day"] = 1.0, pd.NaT
    late = days > days[0]
    estimator = Classifier(**SMALL | {"members": 5}).fit(frame, late)
    assert estimator.score(frame, late) > 0.9
    chances = estimator.predict_proba(frame)
    np.testing.assert_allclose(estimator.predict_proba(pl.from_pandas(frame)), chances)
    with pytest.raises(axonal.DataError, match=r"(?s)'rooms'.*astype\('category'\)"):
        estimator.fit(frame.assign(rooms=["1", "2", "3", "4+"] * 20), late)
    with pytest.raises(axonal.ConfigError, match="learning_rate"):
        Classifier(learning_rate=-1).fit(frame, late)


@pytest.mark.slow
def test_a_regressor_answers_in_the_targets_units_with_a_network_of_ones_own():
    targets = np.c_[SCORE * 1e4 + 5e5, SCORE * -1e-3]
    options = SMALL | {"hidden": lambda node: node >> nn.Dense(8) >> nn.Tanh()}
    estimator = Regressor(**options).fit(FRAME[:200], targets[:200])
    assert estimator.score(FRAME[200:], targets[200:]) > 0.95
    with pytest.raises(axonal.DivergenceError, match="diverged"):
        estimator.set_params(learning_rate=1e30).fit(FRAME[:200], targets[:200])


@pytest.mark.slow
def test_a_pipeline_is_searched_in_two_processes():
    x = RANDOM.normal(size=(200, 4))
    pipeline = make_pipeline(PCA(), Classifier(**SMALL))
    grid = {"classifier__learning_rate": [1e-7, 0.02]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(x, x[:, 0] > 0)
    assert search.best_params_ == {"classifier__learning_rate": 0.02}
    assert search.best_score_ > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_checks_pass(kind):
    # Repeated rows fall into other folds and batches than weighted ones do.
    expected = {"check_sample_weight_equivalence_on_dense_data": "the training is stochastic"}
    results = check_estimator(kind(members=2), on_skip=None, expected_failed_checks=expected)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_dates_as_text_are_dates_an_infinity_is_refused_and_renamed_categories_are_told():
    days = pd.date_range("2020-01-01", periods=300)
    frame = pd.DataFrame({"day": days.strftime("%d.%m.%Y"), "town": ["a", "b"] * 150, "n": 1.0})
    y = np.arange(300.0)
    regressor = Regressor(**SMALL).fit(frame, y)
    assert regressor.score(frame, y) > 0.95
    np.testing.assert_allclose(
        regressor.predict(frame.assign(day=days.date)), regressor.predict(frame)
    )
    with pytest.raises(ValueError, match="'n' contains infinity"):
        regressor.predict(frame.assign(n=np.inf))
    with pytest.warns(axonal.AxonalWarning, match="'town' has none of the categories"):
        regressor.predict(frame.assign(town="c"))


ONE = {"hidden": (), "members": 1, "epochs": 100, "patience": 100}
FLAT = pd.DataFrame({"x": np.ones(1000)})
SKEWED = np.random.default_rng(1).permutation(np.linspace(0, 1, 1000) ** 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1 / 3),
        ({"loss": "absolute_error"}, 1 / 4),
        ({"loss": "quantile", "quantile": 0.9}, 0.81),
        ({"loss": "poisson"}, 1 / 3),
    ],
    ids=str,
)
def test_each_loss_predicts_its_own_statistic(options, expected):
    regressor = Regressor(**ONE, **options).fit(FLAT, SKEWED, X_val=FLAT, y_val=SKEWED)
    assert regressor.predict(FLAT[:1]) == pytest.approx([expected], abs=0.02)


def test_weights_of_rows_and_of_classes_move_the_probability():
    y = np.arange(1000) % 10 == 0

    def chance(weights=None, **options):
        classifier = Classifier(**ONE, **options).fit(FLAT, y, weights)
        return classifier.predict_proba(FLAT[:1])[0, 1]

    assert chance(np.where(y, 3, 1)) == pytest.approx(0.25, abs=0.03)
    assert chance(class_weight="balanced") == pytest.approx(0.5, abs=0.03)
    assert chance(np.where(y, 3, 1), class_weight={True: 9}) == pytest.approx(0.75, abs=0.03)


def test_groups_keep_twins_from_prolonging_the_training():
    random = np.random.default_rng(2)
    groups = np.arange(100).repeat(4)
    x, noise = random.normal(size=(100, 8))[groups], random.normal(size=100)[groups]
    options = {"members": 1, "epochs": 60, "patience": 10}
    memorised = Regressor(**options).fit(x, noise).score(x, noise)
    assert memorised > 0.6 > 0.4 > Regressor(**options).fit(x, noise, groups=groups).score(x, noise)


def test_with_a_time_order_the_latest_rows_still_train():
    frame = pd.DataFrame({"day": np.arange(500.0) / 7, "x": RANDOM.normal(size=500)})
    y = frame["x"] + 5 * (frame.index >= 450)
    regressor = Regressor(**SMALL).fit(frame, y, time="day")
    assert (regressor.predict(frame) - frame["x"])[-30:].mean() > 1  # Without them it would be 0.
    with pytest.raises(ValueError, match="Pass one"):
        regressor.fit(frame, y, time="day", groups="x")


@pytest.mark.parametrize("labels", [["no", "yes"], [10, -3], [False, True]], ids=str)
def test_the_predictor_takes_the_same_rows_and_gives_the_labels(labels, tmp_path):
    rows = FRAME.assign(day=pd.date_range("2024-01-01", periods=300).strftime("%d.%m.%Y"))
    y = pd.Series(np.where(SCORE > 0, *labels), name="verdict")
    classifier = Classifier(**SMALL | {"epochs": 3}).fit(rows, y)
    classifier.predictor_.save(tmp_path / "p.safetensors")
    found = axonal.Predictor.load(tmp_path / "p.safetensors").predict(rows, quiet=True)
    assert found["verdict"].tolist() == classifier.predict(rows).tolist()
    np.testing.assert_allclose(found.iloc[:, 1:], classifier.predict_proba(rows), atol=1e-5)


def test_free_text_alone_is_learnt():
    words = RANDOM.choice([f"w{i}" for i in range(40)], (400, 4))
    is_good = RANDOM.random(400) < 0.5
    words = np.c_[words, np.where(is_good, "good", "poor")]
    reviews = pd.DataFrame({"review": list(map(" ".join, words))})
    estimator = Classifier(**SMALL).fit(reviews[:300], is_good[:300])
    assert estimator.score(reviews[300:], is_good[300:]) > 0.95


def test_a_few_huge_targets_do_not_move_the_median():
    y = np.where(np.arange(300) < 5, 1e9, SCORE)
    found = Regressor(loss="absolute_error", **SMALL).fit(FRAME, y).predict(FRAME)
    assert np.abs(found - SCORE).mean() < 0.2


def test_a_column_that_looks_like_an_id_is_left_out_unless_it_is_kept():
    rows = pd.DataFrame({"day": np.arange(300), "rownames": 7 * np.arange(300), "x": SCORE.values})
    y = np.sin(rows["day"].to_numpy() / 50)
    with pytest.warns(axonal.AxonalWarning, match=r"pass keep=\['rownames'\]\.$"):
        estimator = Regressor(keep="day", **SMALL).fit(rows, y)
    assert estimator.score(rows, y) > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Regressor().fit(FRAME, FRAME["price"]), "only copy it"),
        (lambda: Regressor().fit(pl.from_pandas(FRAME), FRAME[["price"]]), "only copy it"),
        (lambda: Classifier().fit(FRAME, "town"), "y takes the values"),
        (lambda: Regressor().fit(FRAME, SCORE, "price"), "the weights themselves"),
        (lambda: Regressor().fit(FRAME, SCORE, groups=np.zeros(300)), "groups has one value"),
        (lambda: Regressor(keep="prize").fit(FRAME, SCORE), "prize"),
        (lambda: Regressor(loss="quantile", quantile=[0.1, 0.9]).fit(FRAME, SCORE), "a number"),
    ],
)
def test_a_mistake_in_the_arguments_names_its_fix(call, message):
    with pytest.raises((ValueError, axonal.ConfigError), match=message):
        call()
