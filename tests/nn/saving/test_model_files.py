import errno
import functools
import os
import stat
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from axonal import CheckpointError, ConfigError, ShapeError, cli, nn

X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8
VERSION_1 = Path(__file__).with_name("version_1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def chain(*layers, precision="float32"):
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Block(*layers), precision)
    return model, model.init()


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@functools.cache
def varied():
    real = nn.Input("real", (None, "time"), bool)
    ids = nn.Input("ids", (None, "time"), "uint16", mask=real)
    shift = nn.Input("shift", (None, 1, 3), default=0.5)
    table, shared = nn.Embedding(5, 3), nn.Dense(3, bias_init=np.array([1.0, 2, 3]))
    hidden = ids >> table >> nn.Block(shared, nn.BatchNorm(), name="a.b") >> shared >> nn.Tanh()
    left, _ = hidden + shift >> nn.Split((1, 2))
    model = nn.Model({"logits": hidden >> nn.TiedProjection(table), "left": 2 - left})
    return model.replace({"tanh_0": nn.ReLU()})


@pytest.mark.parametrize(
    "preset", ["float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16"]
)
def test_a_model_round_trips_with_sharing_masks_and_pins(path, preset):
    model = varied().with_precision(nn.Precision.of(preset).pin("a.b"))
    weights = model.init(3)
    nn.save(path, model, weights)
    loaded, restored = nn.load(path)
    assert loaded.precision == model.precision
    assert loaded.summary().rows == model.summary().rows
    assert loaded.graph.retired == {"tanh_0"}
    assert loaded.graph.inputs["shift"].default == 0.5
    assert loaded.trace(training=True) == model.trace(training=True)
    assert_identical(restored, weights)
    assert_identical(loaded.init(3), weights)


def test_a_file_of_format_version_1_still_predicts():
    model, weights = nn.load(VERSION_1)
    stored = safetensors.numpy.load_file(VERSION_1)
    ids = np.array([[4, 0], [1, 2]])
    table = stored["params/embedding_0/embedding"].astype(float)
    kernel, bias = (stored[f"params/body/dense_0/{name}"] for name in ("kernel", "bias"))
    hidden = np.tanh(table[ids] @ kernel + bias) @ kernel + bias
    found = model.predict(weights, {"ids": ids, "real": np.ones((2, 2), bool)})
    np.testing.assert_allclose(found["logits"], (hidden + 0.5) @ table.T, rtol=1e-5, atol=1e-6)
    assert nn.read_metadata(VERSION_1) == {"note": "format version 1"}


def test_the_command_line_prints_a_saved_model(capsys):
    assert cli.main(["summary", str(VERSION_1)]) == 0
    assert "Parameters: 27 " in capsys.readouterr().out


def test_arrays_that_are_not_contiguous_are_written_correctly(path):
    kernel = np.arange(6.0).reshape(2, 3).T
    weights = nn.Weights({"a/b": {"c/d": kernel}}, {"a/b": {"count": np.array(2**40)}})
    nn.save_weights(path, weights, {"epoch": np.int64(3), "loss": float("inf")})
    assert_identical(nn.load_weights(path), weights)
    assert nn.read_metadata(path) == {"epoch": 3, "loss": float("inf")}
    with pytest.raises(CheckpointError, match=r"weights alone.*load_weights"):
        nn.load(path)


def test_a_lambda_is_refused_with_both_ways_out(path):
    def double(x):
        return 2 * x

    model, weights = chain(nn.Dense(2), nn.Lambda(lambda x: x))
    with pytest.raises(CheckpointError, match=r"(?s)'lambda_0'.*nn\.register.*nn\.save_weights"):
        nn.save(path, model, weights)
    assert not path.exists()
    nn.save(path, *chain(nn.Lambda(nn.register(double))))
    model, weights = nn.load(path)
    np.testing.assert_array_equal(model.predict(weights, X), 2 * X)


def test_a_users_layer_loads_through_registration(path, monkeypatch):
    class Gain(nn.Pointwise):
        limits: tuple[float, float]
        extra: dict

        def forward(self, scope, x):
            return jnp.clip(x * scope.param("gain", (), self.extra[1]), *self.limits)

    model, weights = chain(Gain((0.5, float("inf")), {1: 3.0, "cut": slice(2)}))
    with pytest.raises(CheckpointError, match=r"(?s)'gain_0'.*@nn\.register"):
        nn.save(path, model, weights)
    nn.register(name="tests.gain")(Gain)
    nn.save(path, model, weights)
    loaded, restored = nn.load(path)
    assert loaded.graph.calls[0].layer.extra == {1: 3.0, "cut": slice(2)}
    np.testing.assert_array_equal(loaded.predict(restored, X), np.maximum(3 * X, 0.5))
    with pytest.raises(ConfigError, match="already registered"):
        nn.register(np.sin, name="tests.gain")
    monkeypatch.setattr("axonal.nn.saving.registry._registered", {})
    with pytest.raises(CheckpointError, match=r"(?s)'tests\.gain'.*nn\.register before loading"):
        nn.load(path)


def test_a_layer_with_attributes_outside_its_fields_is_refused_when_saving(path):
    @nn.register
    class Hidden(nn.Pointwise):
        def __init__(self, gain):
            object.__setattr__(self, "gain", gain)

        def forward(self, scope, x):
            return self.gain * x

    with pytest.raises(CheckpointError, match="keeps gain outside its options"):
        nn.save(path, *chain(Hidden(2)))


def test_an_unregistered_initialiser_saves_but_cannot_draw_again(path):
    model, weights = chain(nn.Dense(2, kernel_init=lambda key, shape, dtype: jnp.ones(shape)))
    nn.save(path, model, weights)
    nn.save(path, *nn.load(path))
    loaded, restored = nn.load(path)
    assert_identical(loaded.init(reuse=restored), weights)
    with pytest.raises(ConfigError, match=r"(?s)cannot draw new weights.*reuse=weights"):
        loaded.init()


def test_a_function_that_forward_needs_is_never_dropped_as_an_initialiser(path):
    @nn.register
    class Start(nn.Pointwise):
        carry_init: object

        def forward(self, scope, x):
            return x + self.carry_init(x.shape)

    with pytest.raises(CheckpointError, match="as carry_init, which is not registered"):
        nn.save(path, *chain(Start(jnp.ones)))


def test_mistakes_in_the_arguments_are_named(path):
    model, weights = chain(nn.Dense(2))
    with pytest.raises(ConfigError, match="first argument is the file's path"):
        nn.save(model, weights, path)
    with pytest.raises(ConfigError, match=r"expected an nn\.Model"):
        nn.save(path, weights, model)
    with pytest.raises(ConfigError, match=r"metadata must be JSON.*set"):
        nn.save(path, model, weights, {"a": {1}})
    with pytest.raises(ShapeError, match="do not fit"):
        nn.save(path, model, nn.Weights({}))
    with pytest.raises(CheckpointError, match="not a regular file"):
        nn.save(path.parent, model, weights)
    with pytest.raises(CheckpointError, match="no such file"):
        nn.load(path)
    with pytest.raises(CheckpointError, match=r"cannot save.*limit is 16,777,216"):
        nn.save(path, nn.Model(nn.Input("x", (None, 2**25))), nn.Weights({}))


def test_a_full_disk_raises_and_leaves_the_earlier_file(path, monkeypatch):
    model, weights = chain(nn.Dense(2))
    nn.save(path, model, weights)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        nn.save(path, model, model.init(1))
    assert list(path.parent.iterdir()) == [path]
    assert_identical(nn.load(path)[1], weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "status"),
    [
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", -9),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))", 1),
    ],
    ids=["killed", "cut short"],
)
def test_a_process_that_fails_while_saving_leaves_the_earlier_file(path, sabotage, status):
    model, weights = chain(nn.Dense(2))
    nn.save(path, model, weights)
    code = (
        "import os, resource, signal, sys; from axonal import nn\n"
        f"model, _ = nn.load(sys.argv[1]); weights = model.init(1)\n{sabotage}\n"
        "nn.save(sys.argv[1], model, weights)"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.returncode == status
    assert ("CheckpointError: cannot write" in result.stderr) == (status == 1)
    assert_identical(nn.load(path)[1], weights)


def test_permissions_are_normal_and_links_are_followed(tmp_path):
    path, link, plain = tmp_path / "new" / "model", tmp_path / "latest", tmp_path / "plain"
    plain.touch()
    nn.save_weights(path, nn.Weights({}), "first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    nn.save_weights(link, nn.Weights({}), "second")
    assert (stat.S_IMODE(path.stat().st_mode), nn.read_metadata(path)) == (0o640, "second")
