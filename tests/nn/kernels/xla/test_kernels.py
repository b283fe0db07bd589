"""Each JAX kernel against the layer's plain definition, in float64, over seeded random options."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_cases import (
    gappy_inputs,
    noisy_weights,
    outputs_and_gradients,
    pick,
    sequence,
    sizes,
    window,
)

from axonal import nn
from axonal.nn.execution import compiler, marks
from axonal.nn.execution.default_plan import default_plan
from axonal.nn.execution.lowering import lower
from axonal.nn.execution.xla import slow_in_loops
from axonal.nn.kernels import blockwise, xla
from axonal.nn.kernels.xla import dense, direct_convolution, im2col_convolution
from axonal.nn.layers.convolution import convolve

pytestmark = pytest.mark.usefixtures("without_native_kernels")


def conv(rng, name="x"):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 1, 2)
    x = nn.Input(name, (None, *sizes(rng, rank, 5, 8), groups * pick(rng, groups, 3, 6)))
    if pick(rng, False, False, True):
        return x >> nn.Conv(x.shape[-1], groups=x.shape[-1], **window(rng, rank))
    return x >> nn.Conv(groups * pick(rng, 1, 2, 5), groups=groups, **window(rng, rank))


def grouped(rng):
    rank = pick(rng, 1, 2, 3)
    x, options = nn.Input("x", (None, *sizes(rng, rank, 5, 8), 6)), window(rng, rank)
    depthwise = nn.DepthwiseConv(multiplier=pick(rng, 1, 2), **options)
    return x >> pick(rng, depthwise, nn.Conv(6, groups=3, **options))


def pool(rng):
    rank = pick(rng, 1, 2, 3)
    x = nn.Input("x", (None, *sizes(rng, rank, 4, 8), 2))
    return x >> nn.MaxPool(sizes(rng, rank, 1, 4))


def lstm(rng):
    flags = {key: pick(rng, True, False) for key in ("return_sequences", "reverse", "use_bias")}
    state = [nn.Input(name, (None, 4)) for name in "hc"] * pick(rng, 0, 1)
    x = sequence("x", 3, pick(rng, True, False))
    return dict(zip("yhc", nn.LSTM(4, return_state=True, **flags)(x, *state), strict=True))


def grouped_attention(rng):
    causal, masked, groups = pick(rng, True, False), pick(rng, True, False), pick(rng, 1, 2)
    x = sequence("x", 8, masked and causal)
    source = x if causal else sequence("source", 8, masked, "keys")
    layer = nn.Attention(4, causal, pick(rng, 0.0, 0.3, 0.3))
    return layer(x, source >> nn.Slice(0, 2 * groups), source >> nn.Tanh())


def batch_norm(rng):
    layer = nn.BatchNorm(use_scale=pick(rng, True, False), use_bias=pick(rng, True, False))
    shape = *sizes(rng, pick(rng, 0, 1, 2), 2, 5), pick(rng, 2, 3, 50)
    return nn.Input("x", (None, *shape)) * 3 + 100 >> layer


CASES = {
    "batch_norm": batch_norm,
    "blockwise_attention": grouped_attention,
    "convolution": conv,
    "dense": lambda rng: nn.Input("x", (None, *sizes(rng, pick(rng, 1, 3), 1, 5))) >> nn.Dense(3),
    "gelu": lambda rng: nn.Input("x", (None, 40)) * 3 >> nn.GELU(),
    "im2col": grouped,
    "lstm": lstm,
    "max_pool": pool,
}


def test_every_kernel_has_a_case():
    assert sorted(CASES) == sorted(kernel.name for kernel in xla.KERNELS)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 10))]
)
@pytest.mark.parametrize("kind", CASES)
def test_a_kernel_matches_the_reference_in_outputs_state_and_gradients(kind, seed, monkeypatch):
    rng = np.random.default_rng([seed, *kind.encode()])
    model = nn.Model(CASES[kind](rng), "float64")
    inputs = gappy_inputs(model, 5, rng)
    if kind == "max_pool":
        inputs = {"x": np.round(inputs["x"])}  # Ties in most windows.
    # Microbatches of a row or two, with a shorter one left over.
    monkeypatch.setattr(im2col_convolution, "MICROBATCH_BYTES", pick(rng, 1, 1 << 13, 1 << 30))
    if kind == "blockwise_attention":
        monkeypatch.setattr(blockwise, "BLOCK", pick(rng, 1, 3))
    (mode,) = (kernel.modes[0] for kernel in xla.KERNELS if kernel.name == kind)
    plans = nn.Plan(), nn.Plan(fast="*", unroll=pick(rng, 1, 3))
    with model.precision.scope():
        weights = noisy_weights(model, rng)
        both = jax.jit(lambda w: [outputs_and_gradients(model, p, mode, w, inputs) for p in plans])
        expected, found = both(weights)
        ran = marks.kernels_in(both.trace(weights).jaxpr.jaxpr)
    assert sum(mark.kernel == kind for mark in ran) == 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-10), found, expected)


@pytest.mark.parametrize("seed", range(12))
def test_the_direct_convolution_matches_the_reference_in_float64(seed):
    rng = np.random.default_rng(seed)
    rank, (channels, filters) = pick(rng, 1, 2, 2, 3), sizes(rng, 2, 1, pick(rng, 5, 40))
    x = rng.normal(size=(pick(rng, 1, 3, 20), *sizes(rng, rank, 5, 8), channels))
    options = window(rng, rank) | {"padding": pick(rng, "valid", "same", "causal")}
    geometry = nn.Conv(filters, **options).geometry(x.shape)
    kernel = rng.normal(size=(*geometry.window, channels, filters))

    def results(function, dtype):
        def both(x, kernel):
            y, backward = jax.vjp(lambda *operands: function(*operands, geometry), x, kernel)
            return y, backward(np.cos(np.arange(y.size)).reshape(y.shape).astype(dtype))

        return jax.device_get(jax.jit(both)(x.astype(dtype), kernel.astype(dtype)))

    assert direct_convolution.covers(geometry, x.astype("float32"))
    found = results(direct_convolution.convolve, "float32")
    with nn.Precision.of("float64").scope():
        expected = results(convolve, "float64")
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize("shape", [(5, 3, 4), (300, 40, 7), (300, 7, 40), (100, 200, 3), (9, 4, 1)])
def test_a_transposed_product_is_right_in_each_of_its_forms(shape):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, (shape[0], width)).astype("float32") for width in shape[1:])
    np.testing.assert_array_equal(jax.jit(dense.transposed_product)(a, b), a.T @ b)


def gradient_jaxpr(model, rows):
    x = jax.ShapeDtypeStruct((rows, *model.graph.inputs["x"].shape[1:]), jnp.float32)
    lowering = lower(model.graph, nn.Plan(fast="*"), "cpu", "training")

    def total(weights, x):
        result = compiler.run(model.graph, model.precision, weights, {"x": x}, lowering=lowering)
        return result.outputs(model.graph, model.precision).sum()

    return jax.make_jaxpr(jax.grad(total, (0, 1)))(model.weight_specs, x).jaxpr


def largest_value(jaxpr):
    inner = [j for e in jaxpr.eqns for j in jax.extend.core.jaxprs_in_params(e.params)]
    own = [math.prod(v.aval.shape) for e in jaxpr.eqns for v in e.outvars]
    return max(own + list(map(largest_value, inner)), default=0)


def test_patch_matrices_do_not_grow_with_the_batch():
    model = nn.Model(nn.Input("x", (None, 32, 32, 8)) >> nn.Conv(8, 3, padding="same"))
    jaxpr = gradient_jaxpr(model, 512)
    assert not slow_in_loops(jaxpr)
    assert largest_value(jaxpr) == 512 * 32 * 32 * 8  # Whole patches would be 9 times that.


def test_an_image_whose_patches_exceed_the_bound_is_convolved_directly():
    model = nn.Model(nn.Input("x", (None, 512, 512, 8)) >> nn.Conv(8, 3))
    jaxpr = gradient_jaxpr(model, 8)
    assert not slow_in_loops(jaxpr)
    assert largest_value(jaxpr) == 8 * 512 * 512 * 8


def test_a_convolution_that_no_kernel_covers_gets_no_loop_and_no_tiles():
    model = nn.Model(nn.Input("x", (None, 256, 256, 64)) >> nn.Conv(8, 3, groups=2))
    assert slow_in_loops(gradient_jaxpr(model, 8))
    assert (
        default_plan(model.graph, model.precision, {"x": (8, 256, 256, 64)}, "cpu", "training").tile
        is None
    )
