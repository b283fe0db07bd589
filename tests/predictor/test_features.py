"""`axonal.features` embeds a dataset's numbers, dates, categories and free text."""

from datetime import datetime

import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train


def computed(dataset, **options):
    model = nn.Model(axonal.features(dataset, **options))
    weights = model.adapt(model.init(), dataset.batch(64))
    return model.predict(weights, dataset), weights


def standard(values, axis=0):
    values = np.asarray(values, np.float64)
    return (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)


def fitted(table, epochs=60):
    model = nn.Model(axonal.features(table) >> nn.Dense(1) >> nn.Unstandardize())
    trainer = train.Trainer(model, "mse", optax.adam(0.02))
    return trainer.fit(table.shuffle(0).batch(64), epochs, progress=False).predictor()


def exported(predictor, columns, folder):
    predictor.export(folder / "p.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "p.onnx")
    return session.run(None, columns)[0]


def test_an_untrained_embedding_is_a_robust_scaling_of_each_number():
    x = np.random.default_rng(0).normal(1e3, [1, 50], (41, 2))
    found, weights = computed(data.from_arrays(x))
    low, median, high = np.quantile(x, [0.25, 0.5, 0.75], 0)
    scaled = (x - median) / (high - low)
    clipped = scaled / np.sqrt(1 + scaled**2 / 4)
    expected = clipped[..., None] * np.asarray(weights.params["features_embedding"]["slope"])
    np.testing.assert_allclose(found, expected.reshape(41, -1), atol=1e-4)


def test_a_single_layer_learns_a_curve_and_no_cell_gives_an_absurd_answer():
    x = np.linspace(-3, 3, 800)
    x[0] = -1e9  # A slip among the training's rows.
    y = np.sin(2 * x.clip(-3))
    predictor = fitted(data.from_table({"x": x, "y": y}, target="y"), epochs=20)
    np.testing.assert_allclose(predictor.predict({"x": x[9:-9]})["y"], y[9:-9], atol=0.1)
    far = predictor.predict({"x": [-1e30, -1e6, 1e6, 1e30]})["y"]
    np.testing.assert_allclose(far, y[[5, 5, -6, -6]], atol=0.1)


def test_a_gap_is_told_from_the_mean_that_fills_it(tmp_path):
    x = np.tile([-2.0, -1, 1e-3, 1, 2, np.nan], 40)
    rows = {"x": x, "y": np.where(np.isnan(x), 10, x)}
    predictor = fitted(data.from_table(rows, target="y", missing="fill", quiet=True))
    new = {"x": np.array([np.nan, 1e-3, 2])}
    for found in (predictor.predict(new, quiet=True)["y"], exported(predictor, new, tmp_path)):
        np.testing.assert_allclose(found, [10, 0, 2], atol=0.2)


def test_rare_and_unseen_categories_share_a_trained_vector():
    kinds = ["common"] * 300 + [f"rare{i}" for i in range(100)]
    rows = {"kind": kinds, "y": [0.0] * 300 + [5.0] * 100}
    predictor = fitted(data.from_table(rows, ["kind"], "y"), epochs=30)
    found = predictor.predict({"kind": ["common", "rare7", "new"]}, unseen="keep")["y"].to_numpy()
    np.testing.assert_allclose(found, [0, 5, 5], atol=0.1)
    assert found[1] == found[2]


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M"])
def test_a_date_gives_its_time_day_of_the_year_weekday_and_hour(form):
    times = [datetime(2024, 3, 16, 18, 30), datetime(1969, 12, 31, 6)]
    table = data.from_table({"at": [f"{time:{form}}" for time in times], "y": [0, 1]}, target="y")
    expected = [[19798 + 18.5 / 24, 74, 5, 18.5], [-0.75, 364, 2, 6]]  # A leap day is not counted.
    np.testing.assert_allclose(next(iter(table.batch(2))).x["dates"], expected)


def test_weekends_are_learnt_from_dates_also_in_the_saved_file_and_the_export(tmp_path):
    days = np.arange("2023-01-01", "2024-03-01", dtype="M8[D]")
    table = data.from_table({"day": days.astype(str), "y": 5.0 * ~np.is_busday(days)}, target="y")
    fitted(table, epochs=30).save(tmp_path / "p.safetensors")
    predictor = axonal.Predictor.load(tmp_path / "p.safetensors")
    new = np.array(["2030-06-07", "2030-06-08"], "M8[D]")  # A Friday and a Saturday.
    found = predictor.predict({"day": new})["y"]
    np.testing.assert_allclose(found, [0, 5], atol=0.5)
    seconds = {"day": new.astype("M8[s]").astype(np.float64)}
    np.testing.assert_allclose(exported(predictor, seconds, tmp_path), found, atol=1e-4)


def test_free_text_is_read_by_its_words_which_no_file_holds(tmp_path):
    moods = ["splendid", "dreadful"] * 100
    reviews = [f"Visit number {i} was {mood}, thanks" for i, mood in enumerate(moods)]
    predictor = fitted(data.from_table({"review": reviews, "y": [1.0, -1] * 100}, target="y"), 20)
    new = {"review": np.array(["What a SPLENDID visit, thanks!", "Dreadful... thanks", ""], object)}
    found = predictor.predict(new, quiet=True)["y"].to_numpy()
    assert found[0] > 0.5 > abs(found[2])
    assert found[1] < -0.5
    np.testing.assert_allclose(exported(predictor, new, tmp_path), found, atol=1e-5)
    predictor.save(tmp_path / "p.safetensors")
    assert b"splendid" not in (tmp_path / "p.safetensors").read_bytes()


def test_amounts_that_a_blank_made_text_are_numbers():
    table = data.from_table({"paid": ["12.5", " ", "7.25"]}, ["paid"], missing="drop", quiet=True)
    assert next(iter(table.batch(2))).x.ravel().tolist() == [12.5, 7.25]


def test_series_are_scaled_within_their_groups():
    rows = {"t": [0, 1, 2, 3] * 2, "g": [*"aaaabbbb"], "n": [1.0, 2, 4, 9, 100, 200, 400, 900]}
    windows = data.windows(rows, 2, target="n", time="t", group="g", static="g")
    expected = standard([[1, 2], [2, 4]], None)
    np.testing.assert_allclose(computed(windows)[0][:, :2], [*expected, *expected], atol=1e-5)


def test_an_input_may_also_be_used_elsewhere(homes):
    table, city = data.from_table(homes, target="area"), nn.Input("city", (None,), "int32")
    hidden = axonal.features(table, inputs=[city]) >> nn.Dense(1)
    model = nn.Model(nn.Unstandardize(groups=4)(hidden, city))
    assert set(model.graph.inputs) == {"numbers", "city", "size"}
    with pytest.raises(axonal.ConfigError, match="'town'"):
        axonal.features(table, inputs=[nn.Input("town", (None,))])
