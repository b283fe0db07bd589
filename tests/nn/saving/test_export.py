import subprocess
import sys

import jax
import numpy as np
import pytest

from axonal import ConfigError, ShapeError, nn


def exported(tmp_path, model, weights, **options):
    nn.export(tmp_path / "model.jax", model, weights, **options)
    return jax.export.deserialize((tmp_path / "model.jax").read_bytes())


def test_the_batch_and_named_axes_stay_variable(tmp_path):
    real = nn.Input("real", (None, "the time"), bool)
    ids = nn.Input("ids", (None, "the time"), "int32", mask=real)
    model = nn.Model({"y": ids >> nn.Embedding(5, 1) >> nn.Softmax("the time")}, "float64")
    weights = model.init()
    function = exported(tmp_path, model, weights)
    for batch, length in [(1, 2), (3, 5)]:
        inputs = model.sample_inputs(batch, sizes={"the time": length})
        table = np.asarray(weights.params["embedding_0"]["embedding"])
        scores = np.exp(table[inputs["ids"]]) * inputs["real"][..., None]
        with jax.enable_x64(True):
            found = function.call(inputs)["y"]
        np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), rtol=1e-12)


def test_an_axis_that_a_layer_needs_bounded(tmp_path):
    model = nn.Model(nn.Input("x", (None, "time", 2)) >> nn.Select(2, "time"))
    with pytest.raises(ShapeError, match=r"(?s)select_0.*sizes="):
        exported(tmp_path, model, model.init())
    function = exported(tmp_path, model, model.init(), sizes={"time": (3, None)})
    x = np.arange(16, dtype=np.float32).reshape(2, 4, 2)
    np.testing.assert_array_equal(function.call(x), x[:, 2])
    assert exported(tmp_path, model, model.init(), sizes={"time": 7}).in_avals[0].shape[1] == 7


def test_unfitted_statistics_are_not_exported(tmp_path):
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Standardize())
    with pytest.raises(ConfigError, match="standardize_0 has no statistics"):
        exported(tmp_path, model, model.init())


@pytest.mark.slow
def test_an_export_runs_without_axonal(tmp_path):
    model = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1, kernel_init=1.5) >> nn.ReLU())
    exported(tmp_path, model, model.init())
    code = (
        "import sys; sys.modules.update(axonal=None, flax=None); import jax, numpy\n"
        "function = jax.export.deserialize(open('model.jax', 'rb').read())\n"
        "print(function.call(numpy.ones((3, 2), 'float32')).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.strip() == "[[3.0], [3.0], [3.0]]"


def test_an_export_holds_no_path_of_the_machine(tmp_path):
    inner = jax.jit(lambda x: jax.nn.gelu(x) + 1)
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(2) >> nn.Lambda(inner))
    model.predict(model.init(), np.ones((1, 3)))  # Fills JAX's caches with traces that have paths.
    function = exported(tmp_path, model, model.init())
    assert ".py" not in function.mlir_module()
    assert b".py" not in (tmp_path / "model.jax").read_bytes()
    assert __file__ in inner.lower(1.0).as_text(debug_info=True)


@pytest.mark.parametrize("name", ["model.safetensors", "model", "model.onnx"])
def test_an_export_never_replaces_a_model_file(tmp_path, name):
    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(2))
    nn.save(tmp_path / name, model, model.init())
    saved = (tmp_path / name).read_bytes()
    for path in tmp_path / name, tmp_path / "new.safetensors":
        with pytest.raises(ConfigError, match="names a model file"):
            nn.export(path, model, model.init())
    assert (tmp_path / name).read_bytes() == saved


def test_an_export_replaces_an_earlier_export(tmp_path):
    for units in 2, 4:
        model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(units))
        assert exported(tmp_path, model, model.init()).out_avals[0].shape[1] == units
