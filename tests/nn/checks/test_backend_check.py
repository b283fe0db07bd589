"""Every way of running a model gives the same numbers, and a fault is traced to its layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axonal import ConfigError, nn
from axonal.nn.execution import predict
from axonal.nn.execution.tolerances import difference

PRESETS = ("float32", "float64", "mixed_bfloat16", "mixed_float16", "bfloat16")
STEPS = (
    lambda x, other: x >> nn.Dense(4),
    lambda x, other: x >> nn.ReLU(),
    lambda x, other: x >> nn.GELU(),
    lambda x, other: x >> nn.Softmax(),
    lambda x, other: x >> nn.LayerNorm(),
    lambda x, other: x >> nn.BatchNorm(),
    lambda x, other: x >> nn.Dropout(0.3),
    lambda x, other: x >> nn.Conv(4, 3, padding="same"),
    lambda x, other: x >> nn.GRU(4, return_sequences=True),
    lambda x, other: x >> nn.MultiHeadAttention(2, causal=True),
    lambda x, other: x * (other >> nn.Tanh()),
    lambda x, other: x + (other >> nn.Dense(4)),
    lambda x, other: nn.Concatenate()(x, other) >> nn.Dense(4),
    lambda x, other: x >> (shared := nn.Dense(4)) >> nn.Tanh() >> shared,
)


def random_graph(rng, depth):
    mask = nn.Input("mask", (None, "time"), bool)
    ids = nn.Input("ids", (None, "time"), rng.choice(["uint8", "uint16", "int32"]), mask=mask)
    nodes = [ids >> nn.Embedding(9, 4, "glorot_uniform")]
    for _ in range(depth):
        nodes.append(STEPS[rng.integers(len(STEPS))](nodes[-1], nodes[rng.integers(len(nodes))]))
    return {"last": nodes[-1], "pooled": nodes[rng.integers(len(nodes))] >> nn.Mean("time")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_backends_agree_on_random_graphs(seed):
    model = nn.Model(random_graph(np.random.default_rng(seed), 3 + seed // 3), PRESETS[seed % 5])
    inputs = model.sample_inputs(3, seed, sizes={"time": 3})
    report = nn.check_backends(model, inputs=inputs, training=seed % 2 == 1)
    assert report.ok, report
    assert [row.backend for row in report.rows][:4] == [
        "compiled",
        "vmap",
        "fast plan",
        "device cpu:0",
    ]


def around(fn):
    x = nn.Input("x", (None, 4)) >> nn.Standardize() >> nn.Dense(4)
    return nn.Model(x >> nn.Lambda(fn, name="suspect") >> nn.Dense(4))


def compiled():
    return not jax.config.jax_disable_jit


def test_the_first_layer_whose_outputs_differ_is_named():
    report = nn.check_backends(around(lambda x: x * (1.001 if compiled() else 1.0)))
    assert (report.ok, report.layer, report.rows[0].part) == (False, "suspect", "outputs")
    assert "suspect differs in its outputs" in str(report)


def test_a_fast_kernel_with_a_wrong_gradient_is_named(add_kernel):
    add_kernel(lambda site: 2 * site.inputs[0] - jax.lax.stop_gradient(site.inputs[0]), nn.Lambda)
    report = nn.check_backends(around(lambda x: x))
    wrong = [(row.backend, row.layer, row.part) for row in report.rows if not row.ok]
    assert wrong == [("fast plan", "suspect", "gradients")]


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_that_mixes_rows_against_its_word_is_caught_by_the_tiles(training):
    centred = nn.Lambda(lambda x: x - x.mean(0, keepdims=True), mixes_rows=False, name="suspect")
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(4) >> centred >> nn.Dense(2))
    report = nn.check_backends(model, training=training)
    wrong = [(row.backend, row.layer, row.part, row.tile) for row in report.rows if not row.ok]
    assert wrong == [("fast plan", "suspect", "outputs", 3)]


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_kernels_of_several_layers_are_checked_and_listed(training):
    shift = nn.Parameter((1, 3, 4))  # It has no batch axis, so its gradient adds up over tiles.
    x = nn.Input("x", (None, 3, 4)) + shift >> nn.MultiHeadAttention(2, name="a") >> nn.Dropout(0.2)
    model = nn.Model(x if training else x >> nn.Dense(3) >> nn.BatchNorm())
    report = nn.check_backends(model, training=training, plan=nn.Plan("*", tile=5, remat=True))
    assert report.ok, report
    (row,) = (row for row in report.rows if row.backend == "fast plan")
    assert "native_attention" in {kernel for _, kernel in row.kernels}
    assert ((("dense_0", "batch_norm_0"), "native_dense") in row.kernels) != training
    assert "in tiles of 5 rows" in str(report)


def test_a_wrong_kernel_of_two_layers_is_blamed_on_the_value_that_it_gives(add_kernel):
    add_kernel(lambda dense, _: dense.layer.forward(dense.scope, *dense.inputs), nn.Dense, nn.Tanh)
    report = nn.check_backends(nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(4) >> nn.Tanh()))
    assert [(row.backend, row.layer) for row in report.rows if not row.ok] == [
        ("fast plan", "tanh_0")
    ]


def test_the_program_of_predict_is_itself_checked(monkeypatch):
    monkeypatch.setattr(predict, "_padded", lambda tile, size: {"x": np.zeros((size, 4))})
    report = nn.check_backends(nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(4)))
    assert [(row.backend, row.layer) for row in report.rows if not row.ok] == [
        ("fast plan", "dense_0")
    ]


def test_a_backend_that_cannot_run_a_layer_is_reported():
    def on_host(x):
        x = jax.lax.stop_gradient(x)
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    report = nn.check_backends(around(on_host))
    assert [(row.backend, row.layer) for row in report.rows if not row.ok] == [("vmap", "suspect")]


def test_rounding_across_a_kink_is_no_fault():
    x = nn.Input("x", (None, 4)) >> nn.Lambda(lambda x: x + (1e-9 if compiled() else -1e-9))
    assert nn.check_backends(nn.Model(x >> nn.ReLU()), inputs=np.zeros((8, 4))).ok


def test_differences_are_relative_and_never_hide_a_nan():
    assert difference([np.array([1.0, 4.5])], [np.array([1.0, 5.0])]) == pytest.approx(0.1)
    assert difference(np.array([np.nan, 1]), np.ones(2)) == np.inf
    assert difference(np.ones(2), np.array([np.nan, 1])) == np.inf
    assert difference(np.array([-np.inf, 1]), np.array([-np.inf, 1])) == 0
    assert difference(jnp.ones(2), jnp.ones(3)) == np.inf


def test_only_a_model_can_be_checked():
    with pytest.raises(ConfigError, match=r"nn\.Model"):
        nn.check_backends(nn.Input("x", (None, 4)))
