"""Outputs and gradients of the feed-forward layers against PyTorch, over seeded random options."""

import math

import jax
import numpy as np
import pytest
from harness import disturbed, run

from axonal import nn

pytestmark = pytest.mark.slow

SEEDS = pytest.mark.parametrize("seed", range(9))


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def fn(torch):
    return torch.nn.functional


@pytest.fixture
def compare(torch):
    """Checks a layer against `reference(params, *inputs)`, both on channels-last tensors."""

    def check(layer, arrays, reference):
        out = run(layer, *arrays)
        params = {name: torch.tensor(p, requires_grad=True) for name, p in out.params.items()}
        inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        y = reference(params, *inputs)
        y.backward(torch.tensor(out.cotangent))
        theirs = [y, *(params[name].grad for name in out.by_params)]
        theirs += [x.grad for x in inputs if x.requires_grad]
        for a, b in zip([out.y, *out.by_params.values(), *out.by_inputs], theirs, strict=True):
            b = b.detach().numpy()
            np.testing.assert_allclose(a, b, 1e-10, 1e-11, err_msg=repr(layer), strict=True)

    return check


class Draw:
    """Random options and data, for a number of spatial axes that the seed cycles through."""

    def __init__(self, seed):
        self.rng, self.rank = np.random.default_rng(seed), 1 + seed % 3

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sizes(self, low, high):
        return tuple(self.number(low, high) for _ in range(self.rank))

    def flag(self):
        return bool(self.number(0, 1))

    def image(self, channels):
        return self.rng.standard_normal((2, *self.sizes(5, 8), channels))

    def tied_image(self):
        return np.round(self.image(3))

    def function(self, module, name):
        """PyTorch's function of this rank, such as `conv{}d`, on channels-last tensors."""
        return channels_last(getattr(module, name.format(self.rank)))


def channels_last(function):
    return lambda x, *args, **kwargs: function(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)


def out_first(kernel):
    """`(*window, in, out)` as PyTorch's `(out, in, *window)`."""
    return kernel.movedim((-1, -2), (0, 1))


@SEEDS
def test_linear_layers(seed, compare, fn):
    draw = Draw(seed)
    a = draw.image(draw.number(1, 4))
    b = draw.rng.standard_normal((*a.shape[:-1], 3))
    units, bias = draw.number(1, 4), draw.flag()
    compare(nn.Dense(units, bias), [a], lambda p, a: fn.linear(a, p["kernel"].T, p.get("bias")))
    compare(nn.Bias(), [a], lambda p, a: a + p["bias"])
    compare(
        nn.Bilinear(units, bias),
        [a, b],
        lambda p, a, b: fn.bilinear(a, b, p["kernel"].movedim(-1, 0), p.get("bias")),
    )
    embedding, ids = nn.Embedding(5, units), draw.rng.integers(0, 5, (2, *draw.sizes(1, 4)))
    compare(embedding, [ids], lambda p, ids: fn.embedding(ids, p["embedding"]))
    compare(
        embedding >> nn.TiedProjection(embedding),
        [ids],
        lambda p, ids: fn.linear(fn.embedding(ids, p["embedding"]), p["embedding"]),
    )


@SEEDS
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(seed, compare, fn):
    draw = Draw(seed)
    groups, times, bias = draw.number(1, 3), draw.number(1, 2), draw.flag()
    x, window, conv = draw.image(2 * groups), draw.sizes(1, 3), draw.function(fn, "conv{}d")
    options = draw.sizes(1, 3), draw.sizes(0, 2), draw.sizes(1, 2)

    def reference(groups, options=options):
        return lambda p, x: conv(x, out_first(p["kernel"]), p.get("bias"), *options, groups)

    def separable(p, x):
        y = conv(x, out_first(p["depthwise.kernel"]), None, *options, x.shape[-1])
        return fn.linear(y, p["pointwise.kernel"].T, p.get("pointwise.bias"))

    compare(nn.Conv(3 * groups, window, *options, groups, bias), [x], reference(groups))
    compare(nn.DepthwiseConv(window, *options, times, bias), [x], reference(x.shape[-1]))
    compare(nn.SeparableConv(3, window, *options, times, bias), [x], separable)
    same = 1, "same", options[2]
    compare(nn.Conv(2, window, *same), [x], reference(1, same))


@SEEDS
def test_transposed_convolution(seed, compare, torch, fn):
    draw = Draw(seed)
    groups, window, stride = draw.number(1, 3), draw.sizes(1, 4), draw.sizes(1, 3)
    padding, dilation = draw.sizes(0, 2), draw.sizes(1, 2)
    extra = tuple(draw.number(0, step - 1) for step in stride)

    def reference(p, x):
        kernel = torch.cat(p["kernel"].chunk(groups, -1), -2).movedim((-2, -1), (0, 1))
        function = draw.function(fn, "conv_transpose{}d")
        return function(x, kernel, p["bias"], stride, padding, extra, groups, dilation)

    options = 3 * groups, window, stride, padding, dilation, groups
    compare(nn.ConvTranspose(*options, output_padding=extra), [draw.image(2 * groups)], reference)


@SEEDS
def test_sliding_pools(seed, compare, fn):
    draw = Draw(seed)
    window, stride = draw.sizes(1, 4), draw.sizes(1, 3) if draw.flag() else None
    options = window, stride, tuple(draw.number(0, size // 2) for size in window)
    x, counts, power = draw.image(3), draw.flag(), draw.rng.uniform(1, 4)
    maximum, mean, norm = (draw.function(fn, name + "_pool{}d") for name in ("max", "avg", "lp"))
    compare(nn.MaxPool(*options), [draw.tied_image()], lambda p, x: maximum(x, *options))
    compare(nn.AveragePool(*options, counts), [x], lambda p, x: mean(x, *options, False, counts))
    # PyTorch takes no absolute value, and its 1-D form takes plain numbers only.
    plain = [size[0] if size and draw.rank == 1 else size for size in (window, stride)]
    compare(nn.LpPool(window, stride, p=power), [x], lambda p, x: norm(x.abs(), power, *plain))


@SEEDS
def test_adaptive_and_global_pools(seed, compare, fn):
    draw = Draw(seed)
    x, tied, size, power = draw.image(3), draw.tied_image(), draw.sizes(1, 9), draw.number(1, 3)
    maximum, mean = (draw.function(fn, f"adaptive_{name}_pool{{}}d") for name in ("max", "avg"))
    compare(nn.AdaptiveMaxPool(size), [tied], lambda p, x: maximum(x, size))
    compare(nn.AdaptiveAveragePool(size), [x], lambda p, x: mean(x, size))
    compare(nn.GlobalMaxPool(keepdims=True), [tied], lambda p, x: maximum(x, 1))
    compare(nn.GlobalAveragePool(), [x], lambda p, x: mean(x, 1).flatten(1))
    compare(nn.GlobalLpPool(power), [x], lambda p, x: x.flatten(1, -2).norm(power, 1))
    halves = draw.rng.standard_normal((2, *[6] * draw.rank, 3))
    norm = draw.function(fn, "lp_pool{}d")
    compare(nn.AdaptiveLpPool(2, power), [halves], lambda p, x: norm(x.abs(), power, 3))


@SEEDS
def test_norms(seed, compare, fn):
    draw = Draw(seed)
    groups, count = draw.number(1, 3), draw.number(1, draw.rank + 1)
    x, axes = 3 + 2 * draw.image(2 * groups), tuple(range(-count, 0))
    options, shape = (10.0 ** -draw.number(1, 6), draw.flag()), x.shape[-count:]
    epsilon = options[0]

    def reference(function, *args, **kwargs):
        return lambda p, x: function(
            x, *args, weight=p.get("scale"), bias=p.get("bias"), eps=epsilon, **kwargs
        )

    affine = *options, options[1]
    compare(nn.LayerNorm(axes, *options), [x], reference(fn.layer_norm, shape))
    compare(
        nn.RMSNorm(axes, *options), [x], lambda p, x: fn.rms_norm(x, shape, p.get("scale"), epsilon)
    )
    compare(nn.GroupNorm(groups, *affine), [x], reference(channels_last(fn.group_norm), groups))
    compare(nn.InstanceNorm(*affine), [x], reference(channels_last(fn.instance_norm)))
    batch_norm = reference(channels_last(fn.batch_norm), None, None, training=True)
    compare(nn.BatchNorm(0.9, *affine), [x], batch_norm)


@pytest.mark.parametrize("seed", range(3))
def test_batch_norm_keeps_the_same_running_statistics(seed, torch, fn):
    draw = Draw(seed)
    x, momentum = draw.image(3), draw.rng.uniform()
    layer = nn.BatchNorm(momentum, name="norm")
    model = nn.Model(nn.Input("x", (None, *x.shape[1:])) >> layer, "float64")
    weights = disturbed(model.init())
    stored = weights.state["norm"] | weights.params["norm"]
    tensors = [torch.tensor(stored[name]) for name in ("mean", "var", "scale", "bias")]
    for step in range(3):
        weights = model.forward(weights, x * (1 + step) + step, jax.random.key(0))[1]
        batch = torch.tensor(x * (1 + step) + step)
        channels_last(fn.batch_norm)(batch, *tensors, True, 1 - momentum)
    np.testing.assert_allclose(weights.state["norm"]["mean"], tensors[0], 1e-12)
    np.testing.assert_allclose(weights.state["norm"]["var"], tensors[1], 1e-12)
    expected = channels_last(fn.batch_norm)(torch.tensor(x), *tensors)
    np.testing.assert_allclose(model.predict(weights, x), expected, 1e-12, 1e-13)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nn.Dropout, "dropout"),
        (nn.SpatialDropout, "dropout1d"),
        (nn.AlphaDropout, "alpha_dropout"),
        (nn.FeatureAlphaDropout, "feature_alpha_dropout"),
    ],
)
def test_dropouts_give_the_same_two_values(kind, name, torch, fn):
    # The random bits differ, so compare what a kept and a dropped value become.
    x, rate = np.full((20, 3, 10), 0.7), np.random.default_rng(len(name)).uniform(0.2, 0.8)
    torch.manual_seed(0)
    expected = channels_last(getattr(fn, name))(torch.tensor(x), rate, training=True)
    np.testing.assert_allclose(np.unique(run(kind(rate), x).y), np.unique(expected), 1e-12)


ALPHA = float(np.random.default_rng(0).uniform(0.1, 2))
ACTIVATIONS = [
    # PyTorch rounds this alpha to float32 in the gradient, so it is one that loses nothing.
    (nn.CELU(0.5), lambda fn, x: fn.celu(x, 0.5)),
    (nn.ELU(ALPHA), lambda fn, x: fn.elu(x, ALPHA)),
    (nn.Exp(), lambda fn, x: x.exp()),
    (nn.GELU(), lambda fn, x: fn.gelu(x)),
    (nn.GELU(True), lambda fn, x: fn.gelu(x, approximate="tanh")),
    # PyTorch's own hardsigmoid takes its slope from a float32 constant.
    (nn.HardSigmoid(), lambda fn, x: fn.relu6(x + 3) / 6),
    (nn.HardSiLU(), lambda fn, x: fn.hardswish(x)),
    (nn.HardTanh(), lambda fn, x: fn.hardtanh(x)),
    (nn.LeakyReLU(ALPHA), lambda fn, x: fn.leaky_relu(x, ALPHA)),
    (nn.LogSigmoid(), lambda fn, x: fn.logsigmoid(x)),
    (nn.LogSoftmax(1), lambda fn, x: x.log_softmax(1)),
    (nn.LogSumExp(1), lambda fn, x: x.logsumexp(1)),
    (nn.Mish(), lambda fn, x: fn.mish(x)),
    (nn.ReLU(), lambda fn, x: fn.relu(x)),
    (nn.ReLU6(), lambda fn, x: fn.relu6(x)),
    (nn.SELU(), lambda fn, x: fn.selu(x)),
    (nn.Sigmoid(), lambda fn, x: x.sigmoid()),
    (nn.SiLU(), lambda fn, x: fn.silu(x)),
    (nn.Softmax(), lambda fn, x: x.softmax(-1)),
    (nn.Softplus(), lambda fn, x: fn.softplus(x, threshold=math.inf)),
    (nn.Softsign(), lambda fn, x: fn.softsign(x)),
    (nn.Tanh(), lambda fn, x: x.tanh()),
]


def with_kinks():
    """Random values, and the points where some activation has a corner."""
    x = 4 * np.random.default_rng(0).standard_normal((2, 3, 8))
    x[0, 0] = -30, -3, -1, 0, 1, 3, 6, 30
    return x


@pytest.mark.parametrize(("layer", "reference"), ACTIVATIONS, ids=[repr(a) for a, _ in ACTIVATIONS])
def test_activations_even_at_their_corners(layer, reference, compare, fn):
    compare(layer, [with_kinks()], lambda p, x: reference(fn, x))


@pytest.mark.parametrize("shared", [False, True])
def test_prelu(shared, compare, fn):
    prelu = channels_last(fn.prelu)
    compare(nn.PReLU(shared=shared), [with_kinks()], lambda p, x: prelu(x, p["negative_slope"]))
