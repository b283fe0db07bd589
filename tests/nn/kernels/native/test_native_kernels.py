"""Each native kernel, in every instruction set, against the plain definitions in float64."""

import os

import jax
import numpy as np
import pytest
from kernel_cases import outputs_and_gradients, seeds
from native_cases import CASES, FAST, Example, attention

from axonal import nn
from axonal.nn.execution import marks
from axonal.nn.kernels import native
from axonal.nn.kernels.native import fused_layers
from axonal.nn.kernels.native.attention import on_cache

# Op by op, each array is an allocation of its own, whose ends AddressSanitizer can guard.
SANITISED = "asan" in os.environ.get("LD_PRELOAD", "")

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


def assert_close(found, expected, tolerance=2e-5):
    """A gradient that cancels to 0 keeps its terms' rounding, so the whole tree sets the scale."""
    leaves = jax.tree.leaves(expected)
    floor = 0.1 * max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in leaves), default=0)
    for a, b in zip(jax.tree.leaves(found), leaves, strict=True):
        scale = np.abs(b[np.isfinite(b)]).max(initial=max(floor, 0.1))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fused_layers, "_pays_off", lambda *_: True)


def test_every_kernel_has_a_case():
    names = {kernel.name for kernel in native.KERNELS}
    assert {*CASES.values(), "native_stored_product"} == names


@seeds(2, 16)
@each_case
def test_a_kernel_matches_the_reference_also_around_a_nan(case, seed, instruction_sets):
    example = Example(case, seed)
    ours, reference = jax.jit(example.native), example.reference()
    ran = marks.kernels_in(ours.trace(example.weights, example.inputs).jaxpr.jaxpr)
    assert CASES[case] in [mark.kernel for mark in ran]
    ours = example.native if SANITISED else ours
    name = "x" if "x" in example.inputs else "keys"
    spoiled = example.inputs | {name: example.inputs[name].copy()}
    # The reference multiplies by zeros, so that a NaN reaches the other channels of a depthwise
    # convolution, and the earlier steps of causal attention. So a whole position is spoiled, and
    # in attention the first.
    positions = spoiled[name][-1].reshape(-1, spoiled[name].shape[-1])
    positions[0 if case is attention else example.rng.integers(len(positions))] = np.nan
    (gradients, outputs), (nan_gradients, nan_outputs) = map(reference, (example.inputs, spoiled))
    mixes = example.mode == "training" and not example.frozen and example.model.graph.mixes_rows

    for _ in instruction_sets:
        found = jax.device_get(ours(example.weights, example.inputs))
        assert_close(found[1], outputs)
        assert_close(found[0], gradients)
        found = jax.device_get(ours(example.weights, spoiled))
        assert_close(found[1], nan_outputs)  # It also compares where the NaNs are.
        if not mixes:  # The other rows' gradients are untouched.
            assert_close(*jax.tree.map(lambda x: x[:-1], (found[0][1], nan_gradients[1])))


@seeds(0, 2)
@each_case
def test_a_kernel_takes_bfloat16_and_is_as_close_as_its_rounding(case, seed):
    example = Example(case, seed)
    expected = example.reference()(example.inputs)[1][0]
    half = example.model.with_precision("mixed_bfloat16")

    def results(plan):
        arguments = half, plan, example.mode
        return jax.jit(lambda *given: outputs_and_gradients(*arguments, *given, example.frozen))

    ours = results(FAST).trace(example.weights, example.inputs)
    plain = results(nn.Plan()).trace(example.weights, example.inputs)
    assert CASES[case] in [mark.kernel for mark in marks.kernels_in(ours.jaxpr.jaxpr)]
    assert ours.out_info == plain.out_info
    assert_close(
        jax.device_get(results(FAST)(example.weights, example.inputs)[1][0]), expected, 0.04
    )


@seeds(0, 2)
@each_case
def test_a_kernel_maps_over_a_leading_axis(case, seed):
    example = Example(case, seed)
    both = [example.weights, jax.tree.map(lambda p: p * np.float32(0.5), example.weights)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *both)
    found = jax.device_get(jax.jit(jax.vmap(example.native, (0, None)))(stacked, example.inputs))
    one = jax.jit(example.native)
    for number, weights in enumerate(both):
        expected = jax.device_get(one(weights, example.inputs))
        assert_close(jax.tree.map(lambda x, n=number: x[n], found), expected)


@seeds(0, 3)
@each_case
def test_a_kernel_has_the_second_derivative_of_the_reference(case, seed):
    example = Example(case, seed)
    floats = {name: x for name, x in example.inputs.items() if x.dtype.kind == "f"}
    direction = jax.tree.map(lambda x: np.float32(example.rng.normal(size=x.shape)), floats)

    def curvature(plan):
        def gradients(floats):
            inputs = example.inputs | floats
            return outputs_and_gradients(example.model, plan, example.mode, example.weights, inputs)

        run = jax.jit(lambda at, along: jax.jvp(gradients, (at,), (along,))[1][0])
        return jax.device_get(run(floats, direction))

    assert_close(curvature(FAST), curvature(nn.Plan()), 2e-4)


@pytest.mark.parametrize(("stride", "padding"), [(2, "valid"), (1, "same")])
def test_a_tie_in_a_pool_goes_where_the_reference_sends_it(stride, padding, instruction_sets):
    y = nn.Input("x", (None, 7, 6, 2)) >> nn.Conv(19, 2) >> nn.ReLU6()
    model, rng = nn.Model(y >> nn.MaxPool(3, stride, padding)), np.random.default_rng(0)
    weights, x = jax.tree.map(
        lambda spec: rng.integers(-1, 2, spec.shape).astype("float32"),
        (model.weight_specs, model.sample_inputs(3)),
    )

    def results(plan):
        return jax.jit(lambda: outputs_and_gradients(model, plan, "training", weights, {"x": x}))

    ours, expected = results(FAST), jax.device_get(results(nn.Plan())())
    for _ in instruction_sets:
        assert_close(jax.device_get(ours()), expected)


def test_attention_sums_the_gradient_of_a_bias_that_rows_share(instruction_sets):
    class LearnedBias(nn.Layer):
        def forward(self, scope):
            bias = scope.param("bias", (1, 2, 37, 37), "normal")
            return np.where(np.eye(37, k=-3), -np.inf, 0).astype(bias.dtype) + bias

    x = nn.Input("x", (None, 37, 6))
    model = nn.Model(nn.Attention(2, causal=True)(x, x, x, bias=LearnedBias()()))
    arguments = "training", model.init(), {"x": model.sample_inputs(3)}
    ours = jax.jit(lambda: outputs_and_gradients(model, FAST, *arguments))
    assert "native_attention" in [m.kernel for m in marks.kernels_in(ours.trace().jaxpr.jaxpr)]
    expected = jax.jit(lambda: outputs_and_gradients(model, nn.Plan(), *arguments))()
    for _ in instruction_sets:
        assert_close(*jax.device_get((ours(), expected)))


def test_bfloat16_is_rounded_for_plain_layers_and_not_for_kernels_or_outputs():
    hidden = nn.Input("x", (None, 4)) >> nn.Dense(4, False, name="first")
    last = hidden >> nn.Dense(3, False, name="second")
    outputs = {"plain": hidden >> nn.ReLU(), "hidden": hidden, "last": last}
    model = nn.Model(outputs, "mixed_bfloat16")
    # The input rounds to 1, and the hidden values are 1 + 2^-10 and 1, whose difference is kept.
    first, second = np.zeros((4, 4), "float32"), np.zeros((4, 3), "float32")
    first[0, :2], first[1, 0], second[:2, 0] = 1, 2**-10, (1, -1)
    weights = nn.Weights({"first": {"kernel": first}, "second": {"kernel": second}})
    found = model.predict(weights, np.full((2, 4), 1 + 2**-12, "float32"))
    assert found["plain"][0].tolist() == [1, 1, 0, 0]
    assert found["hidden"][0].tolist() == [1 + 2**-10, 1, 0, 0]
    assert found["last"][0].tolist() == [2**-10, 0, 0]


@seeds(1, 8)
def test_attention_on_a_cache_matches_numpy_and_reads_no_later_key(seed, instruction_sets):
    rng = np.random.default_rng(seed)
    groups, heads, size, value_size, capacity = rng.integers(1, (4, 4, 70, 70, 300)).tolist()
    query = rng.standard_normal((3, 1, groups, heads, size), "float32") / np.float32(size**0.5)
    keys = rng.standard_normal((3, groups, capacity, size), "float32")
    values = rng.standard_normal((3, groups, value_size, capacity), "float32")
    positions, expected = np.int32([0, rng.integers(capacity), capacity - 1]), []
    for row, end in enumerate(positions + 1):
        keys[row, :, end:] = values[row, ..., end:] = np.nan
        weights = np.exp(query[row, 0] @ np.float64(keys[row, :, :end]).mT)
        expected += [
            weights / weights.sum(-1, keepdims=True) @ np.float64(values[row, ..., :end]).mT
        ]
    for _ in instruction_sets:
        assert_close(np.asarray(on_cache(query, keys, values, positions))[:, 0], np.array(expected))
