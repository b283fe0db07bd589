"""Each native kernel, in every instruction set, against the plain definitions in float64."""

import os

import jax
import numpy as np
import pytest
from kernel_cases import noisy_weights, outputs_and_gradients
from native_cases import CASES, FAST, Example, attention

from axonal import nn
from axonal.nn.execution import compiler, marks
from axonal.nn.execution.lowering import lower
from axonal.nn.kernels import native
from axonal.nn.kernels.native import fused_layers

# Op by op, each array is an allocation of its own, whose ends AddressSanitizer can guard.
SANITISED = "asan" in os.environ.get("LD_PRELOAD", "")

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


def seeds(quick, all_told):
    slow = (pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all_told))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def assert_close(found, expected, tolerance=2e-5):
    """A gradient that cancels to 0 keeps its terms' rounding, so the whole tree sets the scale."""
    leaves = jax.tree.leaves(expected)
    floor = 0.1 * max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in leaves), default=0)
    for a, b in zip(jax.tree.leaves(found), leaves, strict=True):
        scale = np.abs(b[np.isfinite(b)]).max(initial=max(floor, 0.1))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fused_layers, "_beats_xla", lambda *_: True)


def test_every_kernel_has_a_case():
    assert {*CASES.values(), "native_few_rows"} == {kernel.name for kernel in native.KERNELS}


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


@seeds(1, 6)
def test_few_rows_match_numpy(seed, instruction_sets, monkeypatch):
    monkeypatch.setattr(fused_layers, "_beats_xla", lambda *_: False)
    rng = np.random.default_rng(seed)
    rows, (depth, width, words) = rng.integers(1, 5), rng.integers(257, 700, 3).tolist()
    projection = nn.TiedProjection(nn.Embedding(words, width, name="table"))
    model = nn.Model(nn.Input("x", (None, 2, depth)) >> nn.Dense(width, name="d") >> projection)
    weights, x = noisy_weights(model, rng, 0.1), rng.standard_normal((rows, 2, depth), "float32")
    weights = jax.tree.map(np.float32, weights)
    x[-1, 1, rng.integers(depth)] = np.nan
    dense, table = (jax.tree.map(np.float64, weights.params[name]) for name in ("d", "table"))
    expected = (x @ dense["kernel"] + dense["bias"]) @ table["embedding"].T
    graph, lowering = model.graph, lower(model.graph, FAST, "cpu", "inference")

    def ours(x):
        result = compiler.run(graph, model.precision, weights, {"x": x}, lowering=lowering)
        return result.outputs(graph, model.precision)

    assert str(jax.make_jaxpr(ours)(x)).count("routine', 'few_rows") == 2
    for _ in instruction_sets:
        assert_close(np.asarray(ours(x)), expected)
    assert_close(np.asarray(jax.vmap(ours)(np.stack([x, x])))[1], expected)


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
