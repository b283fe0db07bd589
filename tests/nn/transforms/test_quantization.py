"""Weights in int8 predict as their rounded values do, in a quarter of the bytes."""

import pickle
import re

import jax
import numpy as np
import pytest

import axonal
from axonal import nn


def rounded(values, axes):
    scale = np.abs(np.asarray(values, np.float64)).max(axes, keepdims=True) / 127
    return np.rint(values / scale) * scale


@pytest.fixture(scope="module")
def images():
    x = nn.Input("x", (None, 8, 8, 16)) >> nn.Conv(32, 3, name="conv") >> nn.BatchNorm()
    x = x >> nn.DepthwiseConv(3, name="depth") >> nn.ConvTranspose(32, 2, name="up")
    model = nn.Model(x >> nn.ReLU() >> nn.Flatten() >> nn.Dense(256, name="dense"))
    return model, model.init(), model.sample_inputs(3)


def test_each_output_channel_is_rounded_on_its_own_scale(images):
    model, weights, x = images
    result, params = nn.quantize(model, weights), dict(weights.params)
    assert list(result.layers) == ["conv", "depth", "up", "dense"]
    for name, report in result.layers.items():
        kernel = np.asarray(params[name]["kernel"])
        near = rounded(kernel, tuple(range(kernel.ndim - 1)))
        params[name] = {**params[name], "kernel": near.astype(np.float32)}
        error = np.linalg.norm(near - kernel) / np.linalg.norm(kernel)
        assert report.error == pytest.approx(error, rel=1e-3)
        assert f"{error:.2%}" in str(result)
    expected = model.predict(weights.replace(params=params), x)
    np.testing.assert_allclose(result[0].predict(result[1], x), expected, atol=1e-5)


def test_the_result_is_saved_and_exported_in_under_three_tenths_of_the_bytes(images, tmp_path):
    *whole, x = images
    small = nn.quantize(*whole)
    for write, suffix in [(nn.save, "safetensors"), (nn.export, "onnx"), (nn.export, "jax")]:
        write(before := tmp_path / f"whole.{suffix}", *whole)
        write(after := tmp_path / f"small.{suffix}", *small)
        assert after.stat().st_size < 0.3 * before.stat().st_size, suffix
    expected = small[0].predict(small[1], x)
    for model, weights in (
        nn.load(tmp_path / "small.safetensors"),
        pickle.loads(pickle.dumps(small)),
    ):
        np.testing.assert_array_equal(model.predict(weights, x), expected)
    onnxruntime = pytest.importorskip("onnxruntime")
    (found,) = onnxruntime.InferenceSession(tmp_path / "small.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    found = jax.export.deserialize(bytearray((tmp_path / "small.jax").read_bytes())).call(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_tied_table_is_stored_once_and_still_checks_its_ids(tmp_path):
    table = nn.Embedding(10, 32, name="words")
    model = nn.Model(nn.Input("ids", (None,), "int32") >> table >> nn.TiedProjection(table))
    weights = model.init()
    nn.save(tmp_path / "m.safetensors", *nn.quantize(model, weights))
    small, int8 = nn.load(tmp_path / "m.safetensors")
    assert (list(int8.params), list(int8.state)) == ([], ["words"])
    near = rounded(weights.params["words"]["embedding"], 1)
    np.testing.assert_allclose(small.predict(int8, np.arange(10)), near @ near.T, atol=1e-6)
    with pytest.raises(axonal.AxonalError, match="10"):
        small.predict(int8, [10])


def test_only_the_chosen_layers_change(images):
    model, weights, _ = images
    _, int8 = result = nn.quantize(model, weights, layers="d*")
    assert list(result.layers) == ["depth", "dense"]
    np.testing.assert_array_equal(int8.params["conv"]["kernel"], weights.params["conv"]["kernel"])
    with pytest.raises(axonal.ConfigError, match="no dense, convolution or embedding"):
        nn.quantize(model, weights, layers="batch_norm_0")


def test_a_channel_of_zeros_stays_zero_and_nan_is_refused():
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(2, name="d"))

    def quantized(*kernel):
        own = {"kernel": np.float32([kernel]), "bias": np.zeros(2, np.float32)}
        return nn.quantize(model, model.init().replace(params={"d": own}))

    small, int8 = quantized(0, 3)
    assert small.predict(int8, [[1.0]])[0] == pytest.approx([0, 3])
    with pytest.raises(axonal.PrecisionError, match="'d'"):
        quantized(np.nan, 3)


def test_a_predictor_keeps_its_columns_and_labels():
    table = axonal.data.from_table({"a": [1.0, 5], "k": ["p", "q"], "y": ["no", "yes"]}, target="y")
    model = nn.Model(axonal.features(table) >> nn.Dense(2))
    whole = axonal.train.Trainer(model, "cross_entropy").fit(table.batch(2), progress=False)
    whole = whole.predictor()
    small = axonal.Predictor(*nn.quantize(whole.model, whole.weights), whole.outputs)
    row = {"a": 2.0, "k": "q"}
    assert small.predict(row).to_pylist()[0] == pytest.approx(
        whole.predict(row).to_pylist()[0], abs=0.01
    )


def test_a_quantized_layer_keeps_its_kernel(images):
    model, weights, _ = images
    small, _ = nn.quantize(model, weights)
    kernels = [set(re.findall(r"native_\w+", m.trace(batch_size=8))) for m in (model, small)]
    assert kernels[0] == kernels[1] >= {"native_convolution"}
    assert "storage='int8'" in repr(next(iter(small.graph.names)))


def test_adapters_train_on_an_int8_base_as_on_its_rounded_values():
    graph = nn.Input("x", (None, 128)) >> nn.Dense(64, name="a") >> nn.ReLU()
    model = nn.Model(graph >> nn.Dense(64, name="b"))
    weights = model.init()
    near = {
        name: arrays | {"kernel": rounded(arrays["kernel"], 0).astype(np.float32)}
        for name, arrays in weights.params.items()
    }
    x = model.sample_inputs(128)
    batches, adapters = axonal.data.from_arrays(x, x[:, :64]).batch(128), []
    for base, plan in (nn.quantize(model, weights), None), ((model, nn.Weights(near)), nn.Plan()):
        adapted, start = nn.add_lora(*base, "a")
        trainer = axonal.train.Trainer(adapted, "mse", "sgd", trainable="*/lora", plan=plan)
        run = trainer.fit(batches, 3, weights=start, progress=False)
        adapters.append(run.weights.params["a/lora/up"]["kernel"])
    assert np.abs(adapters[1]).max() > 1e-5
    np.testing.assert_allclose(*adapters, atol=1e-8, rtol=1e-3)


def test_a_small_weight_of_an_unscaled_input_is_kept_or_reported():
    first = nn.Dense(1, kernel_init=np.array([[1], [0.001]]), name="first")
    model = nn.Model(nn.Input("x", (None, 2)) >> first >> nn.Dense(1, kernel_init="ones"))
    result = nn.quantize(model, model.init())
    assert list(result.layers) == ["dense_0"]
    assert result[0].predict(result[1], [[3, 90_000]]) == pytest.approx(93)
    assert nn.quantize(model, model.init(), "first").layers["first"].worst_input == 1
