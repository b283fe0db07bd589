"""Inputs whose spread float32 would round away are centred first, wherever they meet weights."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import axonal
from axonal import data, nn, train

TIMES = 1.7e9 + np.arange(60.0)[:, None] / 4  # In float32 these are one value.
SCALED = (TIMES - TIMES.mean()) / TIMES.std()


def scaling():
    return nn.Model(nn.Input("x", (None, 1)) >> nn.Standardize())


def line():
    return nn.Model(nn.Input("x", (None, 1)) >> nn.Standardize() >> nn.Dense(1))


@pytest.fixture(scope="module")
def fitted():
    model = scaling()
    return model, model.adapt(model.init(), data.from_arrays(TIMES))


@pytest.mark.parametrize(
    "x",
    [
        TIMES,
        1_700_000_000 + np.arange(60, dtype=np.int32)[:, None],
        1_700_000_000_000_000_000 + 10**8 * np.arange(60)[:, None],
        47.6 + np.arange(60.0)[:, None] * 1e-7,
        1.7e9 + np.arange(60.0)[:, None] * 1441,
    ],
    ids=["seconds", "int32", "nanoseconds", "latitude", "a day"],
)
def test_each_value_is_scaled_as_in_float64(x):
    model = scaling()
    weights = model.adapt(model.init(), data.from_arrays(x))
    expected = (np.arange(60.0) - 29.5) / np.arange(60.0).std()
    np.testing.assert_allclose(model.predict(weights, x)[:, 0], expected, atol=1e-4)


def test_every_way_to_run_the_model_agrees(fitted, tmp_path):
    model, weights = fitted
    nn.save(tmp_path / "m.safetensors", model, weights)
    loaded, loaded_weights = nn.load(tmp_path / "m.safetensors")
    for found in (
        model.predict(weights, TIMES, batch_size=16),
        model.predict(weights, TIMES, mode="eager"),
        model.predict(weights, data.from_arrays(TIMES)),
        np.concatenate([model.predict(weights, row[None]) for row in TIMES]),
        model.apply(weights, TIMES),
        jax.jit(lambda weights: model.apply(weights, TIMES))(weights),
        model.activations(weights, TIMES)["standardize_0"],
        loaded.predict(loaded_weights, TIMES),
    ):
        np.testing.assert_allclose(found, SCALED, atol=1e-5)


def test_exports_take_float64(fitted, tmp_path):
    nn.export(tmp_path / "m.onnx", *fitted)
    onnxruntime = pytest.importorskip("onnxruntime")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": TIMES})
    np.testing.assert_allclose(found, SCALED, atol=1e-5)
    nn.export(tmp_path / "m.jax", *fitted)
    with jax.enable_x64(True):
        found = jax.export.deserialize(bytearray((tmp_path / "m.jax").read_bytes())).call(TIMES)
    np.testing.assert_allclose(found, SCALED, atol=1e-5)


@pytest.mark.parametrize("is_stream", [False, True])
def test_training_learns_a_line_through_them(is_stream):
    batches = [(TIMES[i::2], SCALED[i::2]) for i in (0, 1)]
    dataset = batches if is_stream else data.from_arrays(TIMES, SCALED).shuffle(0).batch(32)
    trainer = train.Trainer(line(), "mse", optax.sgd(0.2))
    run = trainer.fit(dataset, 15, validation=dataset, progress=False)
    assert run.history["val_loss"][-1] < 1e-6
    assert trainer.evaluate(run.weights, dataset)["loss"] < 1e-6
    assert trainer.step(run.state, batches[0])[1]["loss"] < 1e-6


def test_a_search_learns_it_too():
    study = train.search(
        lambda: train.Trainer(line(), "mse", optax.sgd(0.2)),
        {},
        data.from_arrays(TIMES, SCALED).folds(2),
        epochs=20,
        progress=False,
    )
    assert max(member.run.history["val_loss"][-1] for member in study.members) < 1e-4


def test_groups_and_padding_keep_their_digits():
    real = nn.Input("real", (None, "time"), "bool")
    x, group = nn.Input("x", (None, "time", 1), mask=real), nn.Input("group", (None,), "int32")
    model = nn.Model(nn.Standardize(groups=2)(x, group))
    values = np.stack([TIMES, TIMES - 1e8])
    values[:, 50:] = np.nan
    inputs = {"x": values, "real": ~np.isnan(values[..., 0]), "group": np.arange(2)}
    found = model.predict(model.adapt(model.init(), data.from_arrays(inputs)), inputs)
    expected = (TIMES[:50] - TIMES[:50].mean()) / TIMES[:50].std()
    np.testing.assert_allclose(found[:, :50], [expected, expected], atol=1e-5)
    assert np.isfinite(found).all()


def test_a_table_its_predictor_and_the_export_agree(tmp_path):
    table = pd.DataFrame({"at": TIMES[:, 0], "size": np.cos(range(60)), "y": SCALED[:, 0]})
    rows = data.from_table(table, features=["at", "size"], target="y")
    scaled = nn.Input("features", (None, 2)) >> nn.Standardize()
    trainer = train.Trainer(nn.Model(scaled >> nn.Dense(1)), "mse", optax.sgd(0.2))
    predictor = trainer.fit(rows.batch(60), 40, progress=False).predictor()
    predictor.export(tmp_path / "p.onnx")
    columns = {name: table[name].to_numpy() for name in ("at", "size")}
    onnxruntime = pytest.importorskip("onnxruntime")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, columns)
    for found in (predictor.predict(table)["y"], exported):
        np.testing.assert_allclose(found, table["y"], atol=1e-3)


def test_embedded_timestamps_give_what_the_seconds_since_the_first_give(tmp_path):
    def predictor_of(at):
        rows = data.from_table({"at": at, "y": SCALED[:, 0]}, ["at"], "y")
        trainer = train.Trainer(nn.Model(axonal.features(rows) >> nn.Dense(1)), "mse", "sgd")
        return trainer.fit(rows.batch(60), 10, progress=False).predictor()

    times, since = TIMES[:, 0], TIMES[:, 0] - TIMES[0, 0]
    expected, predictor = predictor_of(since).predict({"at": since})["y"], predictor_of(times)
    predictor.export(tmp_path / "p.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "p.onnx")
    for found in (predictor.predict({"at": times})["y"], *session.run(None, {"at": times})):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_what_float32_must_round_is_refused():
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1) >> nn.Unstandardize())
    with pytest.raises(
        axonal.PrecisionError, match=r"about 1.7e\+09 and varies by only 4.33(?s:.*)64"
    ):
        model.adapt(model.init(), data.from_arrays(SCALED, TIMES))
    trainer = train.Trainer(line(), "mse")
    noisy = data.from_arrays(TIMES, SCALED).augment(lambda key, x, y: (x, y)).batch(60)
    with pytest.raises(axonal.PrecisionError, match="rounds away the spread of 'x'"):
        trainer.fit(noisy, progress=False)


def test_ordinary_values_and_constants_get_no_offset():
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Standardize())
    x = np.concatenate([1.7e9 + 1e6 * SCALED, 0.1 + 0 * SCALED, SCALED], 1)
    weights = model.adapt(model.init(), data.from_arrays(x))
    assert not weights.state["standardize_0"]["offset"].any()


def test_an_input_that_was_rounded_on_its_way_is_refused(fitted):
    model, weights = fitted
    with pytest.raises(axonal.PrecisionError, match="was rounded to float32"):
        model.predict(weights, TIMES.astype(np.float32))
    assert np.isnan(jax.jit(model.apply)(weights, TIMES)).all()
    late = nn.Model(nn.Input("x", (None, 1)) >> nn.Flatten() >> nn.Standardize())
    with pytest.raises(axonal.PrecisionError, match="directly after that input"):
        late.adapt(late.init(), data.from_arrays(TIMES))


def test_padding_does_not_hide_that_an_input_was_rounded():
    x = nn.Input("x", (None, "time", 1), mask=nn.Input("real", (None, "time"), bool))
    late = nn.Model(x * 2 >> nn.Standardize())
    padded = np.stack([TIMES, 0 * TIMES], 1)
    with pytest.raises(axonal.PrecisionError, match="directly after that input"):
        late.adapt(late.init(), data.from_arrays({"x": padded, "real": padded[..., 0] > 0}))


def test_rounding_that_does_no_harm_is_allowed():
    day = 1.7e9 + 25_000 * SCALED
    late = nn.Model(nn.Input("x", (None, 2)) >> nn.Flatten() >> nn.Standardize())
    x = np.concatenate([day, 0.1 + 0 * day], 1)
    found = late.predict(late.adapt(late.init(), data.from_arrays(x)), x)
    np.testing.assert_allclose(found[:, :1], SCALED, atol=0.01)
    augmented = data.from_arrays(day, SCALED).augment(lambda key, x, y: (x, y)).batch(60)
    run = train.Trainer(line(), "mse", optax.sgd(0.4)).fit(augmented, 8, progress=False)
    np.testing.assert_allclose(line().predict(run.weights, np.float32(day)), SCALED, atol=0.01)


def test_the_offset_survives_averaging_and_a_cast_from_float64(fitted):
    model, weights = fitted
    averaged = model.cast(jax.tree.map(lambda w: (w + w + w) / 3, weights))
    np.testing.assert_allclose(model.predict(averaged, TIMES), SCALED, atol=1e-3)
    wide = model.with_precision("float64")
    narrowed = model.cast(wide.adapt(wide.init(), data.from_arrays(TIMES)))
    np.testing.assert_allclose(model.predict(narrowed, TIMES), SCALED, atol=1e-4)


def test_the_checks_of_a_model_keep_the_digits(fitted):
    assert nn.compare_precision(*fitted, TIMES, "float32").errors["float32"] < 1e-4
    assert nn.check_backends(*fitted, TIMES).ok
    assert nn.check_backends(*fitted).ok


def test_a_large_constant_that_is_off_by_its_rounding_stays_near_0():
    model, constant = scaling(), np.full((4, 1), 1_700_000_001.0)
    weights = model.adapt(model.init(), data.from_arrays(constant))
    assert np.abs(model.predict(weights, constant + 128)).max() < 1e-3
