"""Products with weights in float32, bfloat16 and int8, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_cases import noisy_weights, outputs_and_gradients, seeds

from axonal import nn, train
from axonal.nn.execution import marks
from axonal.nn.kernels.native import library
from axonal.nn.transforms.quantization import dequantized

FAST = nn.Plan(fast="*")


@seeds(1, 6)
@pytest.mark.parametrize("most_rows", [8, 32, 1200])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_the_routine_matches_numpy(dtype, transposed, most_rows, seed, instruction_sets):
    rng = np.random.default_rng([seed, most_rows, transposed])
    rows, (depth, width) = int(rng.integers(most_rows) + 1), rng.integers(1, 900, 2).tolist()
    kernel = rng.uniform(-127, 127, (depth, width)).astype(dtype)
    given = {"x": rng.standard_normal((rows, depth), "float32")}
    given["x"][-1, rng.integers(depth)] = np.nan if rows > 1 else 0
    given |= {k: rng.standard_normal(width, "float32") for k in ("scale", "bias")[seed % 3 :]}
    given |= {"x_scale": rng.standard_normal(depth, "float32")} if rows % 2 else {}
    expected = (np.float64(given["x"]) * given.get("x_scale", 1)) @ kernel.astype(np.float64)
    expected = expected * given.get("scale", 1) + given.get("bias", 0)
    given["kernel"] = kernel.T.copy() if transposed else kernel
    for _ in instruction_sets:
        y = library.call("stored_product", given, {"y": (rows, width)}, 0, transposed=transposed)
        np.testing.assert_allclose(y["y"], expected, 0, 2e-6 * np.nanmax(np.abs(expected)))


def projection(features):
    tied = nn.TiedProjection(nn.Embedding(70_000 // features, features, name="table"))
    x = nn.Input("x", (None, 2, 70_000 // features)) >> nn.Dense(features, name="d")
    model, rng = nn.Model(x >> tied), np.random.default_rng(0)
    weights = jax.tree.map(np.float32, noisy_weights(model, rng, 0.1))
    return model, weights, {"x": model.sample_inputs(20)}


def results(model, plan, weights, inputs):
    run = jax.jit(lambda *given: outputs_and_gradients(model, plan, "training", *given))
    used = [mark.kernel for mark in marks.kernels_in(run.trace(weights, inputs).jaxpr.jaxpr)]
    assert ("native_stored_product" in used) == (plan == FAST)
    gradients, (outputs, _) = jax.device_get(run(weights, inputs))
    return gradients, outputs


def assert_close(found, expected, tolerance):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.float64(a), b, 0, tolerance * np.abs(b).max())


@pytest.mark.parametrize("features", [20, 300])
def test_gradients_pass_through_int8_with_scales_on_either_axis(features):
    model, weights, inputs = projection(features)
    small, int8 = nn.quantize(model, weights, ["d", "table"])
    floats, rounded = dequantized(small, int8, ["d", "table"])
    (by_params, by_x), outputs = results(small, FAST, int8, inputs)
    (wanted, wanted_x), expected = results(floats, nn.Plan(), rounded, inputs)
    found = by_params["d"]["bias"], by_x, outputs
    assert_close(found, (wanted["d"]["bias"], wanted_x, expected), 2e-5)


def test_weights_in_bfloat16_get_their_gradients():
    model, weights, inputs = projection(300)
    half = model.with_precision("bfloat16")
    found = results(half, FAST, half.cast(weights), inputs)
    assert_close(found, results(model, nn.Plan(), weights, inputs), 0.02)


def test_a_frozen_int8_base_is_not_widened_for_the_gradient():
    model = nn.Model(nn.Input("x", (None, 300)) >> nn.Dense(300, name="base") >> nn.ReLU())
    adapted, weights = nn.add_lora(*nn.quantize(model, model.init(), "base"), "base")
    trainer, x = train.Trainer(adapted, "mse", trainable="*/lora"), np.ones((512, 300), np.float32)
    program = jax.jit(trainer.step).lower(trainer.init(weights=weights), (x, x)).compile().as_text()
    assert "s8[300,300]" in program
    assert "f32[300,300]" not in program
