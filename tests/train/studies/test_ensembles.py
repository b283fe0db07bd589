"""An ensemble answers with the mean of its members, each reading rows as it was trained to."""

import pickle

import numpy as np
import pandas as pd
import pytest

import axonal
from axonal import AxonalWarning, ConfigError, data, nn, train

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": RANDOM.normal(50, 9, 40),
        "town": ["a rare one", "z rare one", *RANDOM.choice(list("bcd"), 38)],
        "roof": [*RANDOM.choice(["flat", "tiled"], 39), "glass"],
        "sold": RANDOM.choice(["no", "soon", "yes"], 40),
    }
)
QUIET = {"epochs": 2, "batch_size": 16, "progress": False}


@pytest.fixture(scope="module", params=[None, {"n": ["size"], "words": ["town", "roof"]}])
def study(request):
    table = data.from_table(FRAME, request.param, "sold", missing="fill", unseen="keep")
    model = nn.Model(axonal.features(table) >> nn.Dense(3))
    trainer = train.Trainer(model, "cross_entropy")
    return train.search(lambda: trainer, {}, table.folds(2), seeds=2, **QUIET)


CHANCES = ["sold_no", "sold_soon", "sold_yes"]


def answers(members, rows=FRAME):
    return np.array([m.run.predictor().predict(rows, unseen="keep")[CHANCES] for m in members])


def test_the_ensemble_is_the_members_mean_in_python_in_a_file_and_in_onnx(study, tmp_path):
    assert len({str(m.run.encoding["vocabularies"]) for m in study.members}) == 2
    rows = pd.concat([FRAME, FRAME[:1].assign(town="never seen")], ignore_index=True)
    each, predictor = answers(study.members, rows), study.predictor(spread=True)
    found = predictor.predict(rows, unseen="keep")
    np.testing.assert_allclose(found[CHANCES], each.mean(0), atol=1e-6)
    spreads = [f"{name}_spread" for name in CHANCES]
    np.testing.assert_allclose(found[spreads], each.std(0, ddof=1), atol=1e-6)
    assert list(found["sold"]) == list(np.array(["no", "soon", "yes"])[each.mean(0).argmax(1)])

    predictor.save(tmp_path / "all.safetensors")
    for copy in (
        axonal.Predictor.load(tmp_path / "all.safetensors"),
        pickle.loads(pickle.dumps(predictor)),
    ):
        pd.testing.assert_frame_equal(copy.predict(rows, unseen="keep"), found)
    predictor.export(tmp_path / "all.onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(tmp_path / "all.onnx")
    given = {i.name: np.array(rows[i.name].tolist()) for i in session.get_inputs()}
    labels, *numbers = session.run(None, given)
    assert list(labels) == list(found["sold"])
    np.testing.assert_allclose(np.transpose(numbers), found.iloc[:, 1:], atol=1e-5)


def test_a_missing_number_gets_the_mean_of_the_members_fills(study):
    fill = np.mean([member.run.encoding["fills"]["size"] for member in study.members])
    found = study.predictor().predict(FRAME.assign(size=np.nan), quiet=True)
    expected = answers(study.members, FRAME.assign(size=fill)).mean(0)
    np.testing.assert_allclose(found[CHANCES], expected, atol=1e-6)


def test_each_row_is_answered_by_the_members_that_never_saw_it(study):
    found = study.predictions().to_pandas()
    assert list(found.columns) == ["row", "fold", "sold", *CHANCES]
    assert list(found["row"]) == list(range(40))
    for fold, (_, validation) in enumerate(data.from_arrays(np.arange(40)).folds(2)):
        rows = validation.keys()["row"].to_numpy()
        assert list(np.flatnonzero(found["fold"] == fold)) == list(rows)
        expected = answers(m for m in study.members if m.fold == fold).mean(0)
        np.testing.assert_allclose(found[CHANCES].iloc[rows], expected[rows], atol=1e-6)


def test_scaling_is_fitted_on_the_folds_training_rows(study):
    fold = study.predictions()["fold"].to_numpy()
    for member in study.members:
        (scaling,) = (state for state in member.run.weights.state.values() if "median" in state)
        assert scaling["median"] == pytest.approx(FRAME["size"][fold != member.fold].median())


def test_windows_give_a_backtest_and_an_ensemble_that_forecasts():
    days = pd.date_range("2024-01-01", periods=30)
    frame = pd.DataFrame({"day": [*days, *days[15:]], "shop": ["a"] * 30 + ["b"] * 15})
    frame["n"] = RANDOM.normal(20, 3, 45)
    options = {"time": "day", "group": "shop", "target": "n", "unseen": "keep"}
    windows = data.windows(frame, 3, [1, 2], features="n", static="shop", **options)
    model = nn.Model(axonal.features(windows) >> nn.Dense(6) >> nn.Reshape((2, 3)))
    trainer = train.Trainer(model, train.Quantile([0.1, 0.5, 0.9]))
    study = train.search(lambda: trainer, {}, windows.folds(2), **QUIET)

    backtest = study.predictions().to_pandas()
    assert list(backtest.columns[:5]) == ["shop", "origin", "day", "fold", "n"]
    for member in study.members:
        own = member.run.predictor().predict(frame, unseen="keep")
        both = backtest[backtest["fold"] == member.fold].merge(own, on=["shop", "origin", "day"])
        assert len(both) == (backtest["fold"] == member.fold).sum() > 0
        np.testing.assert_allclose(both["n_q90_x"], both["n_q90_y"], atol=1e-5)
    with pytest.warns(AxonalWarning, match="1 of 2 members were trained without the groups 'b'"):
        forecast = study.predictor().forecast(frame)
    expected = study.members[1].run.predictor().forecast(frame)
    np.testing.assert_allclose(forecast.iloc[:, 3:], expected.iloc[:, 3:], atol=1e-5)


def test_several_outputs_with_pinned_layers_and_a_logarithm():
    x, inputs = RANDOM.normal(size=(12, 2)), nn.Input("x", (None, 2))
    outputs = {"count": inputs >> nn.Dense(1, name="head"), "odd": inputs >> nn.Dense(1)}
    model = nn.Model(outputs, nn.Precision.of("mixed_bfloat16").pin("head"))
    losses = {"count": train.Poisson(log_input=True), "odd": "binary_cross_entropy"}
    dataset = data.from_arrays(x, {"count": np.arange(12.0), "odd": np.arange(12) % 2})
    study = train.search(lambda: train.Trainer(model, losses), {}, dataset.folds(2), **QUIET)
    each = [member.run.predictor().predict(x).to_pandas() for member in study.members]
    found = study.predictor().predict(x).to_pandas()
    np.testing.assert_allclose(found["count"], np.mean([e["count"] for e in each], 0), rtol=1e-5)
    np.testing.assert_allclose(found["odd_1"], np.mean([e["odd_1"] for e in each], 0), atol=1e-2)
    with pytest.raises(ConfigError, match="one member has no spread"):
        study.predictions(spread=True)
    with pytest.raises(ConfigError, match="no setting"):
        study.predictor({"rate": 1})
