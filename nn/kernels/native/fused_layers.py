"""A dense layer or a convolution with the batch norm, sum, activation and pool that follow it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Site, scale_and_bias
from axonal.nn.kernels.native.linear import POINT, Linear, SlidingWindows
from axonal.nn.kernels.native.operation import has_native_dtype, native_kernel
from axonal.nn.kernels.native.stored_product import beats_fusing
from axonal.nn.kernels.patterns import Kinds, OptionalChain
from axonal.nn.kernels.xla import dense
from axonal.nn.layers.activations import GELU, ReLU, ReLU6, SiLU
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.convolution import Conv, DepthwiseConv, zero_masked
from axonal.nn.layers.geometry import Geometry
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.normalization import BatchNorm
from axonal.nn.layers.pooling import MaxPool

_ACTIVATIONS = {ReLU: "relu", ReLU6: "relu6", GELU: "gelu", SiLU: "silu"}
_FOLLOWERS: tuple[Kinds, ...] = BatchNorm, Add, tuple(_ACTIVATIONS), MaxPool
_MOST_POOLED = 256  # The place of a window's maximum is kept in a byte.
# Dense layers beyond these bounds are left to XLA.
_WEIGHTS_PER_ROW, _FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 15, 10, 1 << 20
_FEWEST_TRAINED_ROWS, _MOST_TRAINED = 64, 1 << 18

_First = Site[Dense | Conv | DepthwiseConv]


class _Followers(NamedTuple):
    norm: Site[BatchNorm] | None
    add: Site[Add] | None
    activation: Site[Any] | None
    pool: Site[MaxPool] | None

    @classmethod
    def of(cls, sites: tuple[Site[Any], ...]) -> "_Followers":
        return cls(*(next((s for s in sites if isinstance(s.layer, k)), None) for k in _FOLLOWERS))

    @property
    def activation_name(self) -> str:
        if self.activation is None:
            return "none"
        layer = self.activation.layer
        return "tanh_" * getattr(layer, "approximate", False) + _ACTIVATIONS[type(layer)]


def _geometry(first: _First) -> Geometry:
    layer, shape = first.layer, first.inputs[0].shape
    if not isinstance(layer, Dense):
        return layer.geometry(shape)
    ones = (1,) * (len(shape) - 2)
    return Geometry(ones, ones, ones, ((0, 0),) * len(ones), 1)


def _weights(first: _First) -> tuple[Array, Array | None]:
    layer, scope, (x,) = first.layer, first.scope, first.inputs
    if isinstance(layer, Dense):
        return layer.kernel(scope, x), layer.read_bias(scope)
    return layer.variables(scope, x)


def _after(geometry: Geometry, shape: tuple[int, ...], channels: int) -> tuple[int, ...]:
    return shape[0], *geometry.outputs(shape[1:-1]), channels


def _is_pointwise(geometry: Geometry) -> bool:
    steps = (*geometry.window, *geometry.strides, geometry.groups)
    return max(steps) == 1 and not any(map(sum, geometry.padding))


def _pays_off(first: _First, kernel: Array, pixels: int, normalises: bool) -> bool:
    """Each call has a fixed cost and packs the weights. Other kernels win at large products."""
    training, layer = first.scope.training, first.layer
    if isinstance(layer, Dense) and beats_fusing(Site(layer, first.scope, first.inputs)):
        return False
    if not training and kernel.size == math.prod(kernel.shape[-2:]) < _FEWEST_WEIGHTS:
        return False  # Its vectors would be nearly empty.
    if pixels > 1 and (not isinstance(layer, Dense) or (normalises and training)):
        return True
    if not training:
        return kernel.size <= min(pixels * _WEIGHTS_PER_ROW, _MOST_WEIGHTS)
    slight = pixels < _FEWEST_TRAINED_ROWS or dense.stays_on_one_core(first.inputs[0], kernel)
    return kernel.size < _MOST_TRAINED and not slight


def _accepts(first: _First, *others: Site[Any]) -> bool:
    """One or two axes of positions, and no groups but one for each channel and filter."""
    if not has_native_dtype(first, *others) or first.inputs[0].ndim < 2:
        return False
    (x,), geometry, (norm, add, _, pool) = first.inputs, _geometry(first), _Followers.of(others)
    kernel, _ = _weights(first)
    shape = _after(geometry, x.shape, kernel.shape[-1])
    if not _pays_off(first, kernel, math.prod(shape[:-1]), bool(norm)):
        return False
    if add and [other.shape for other in add.inputs] != [shape]:
        return False
    if norm and norm.scope.training and norm.scope.mask() is not None:
        return False
    if pool and pool.scope.mask() is not None:
        return False
    if pool and math.prod(pool.layer.geometry(shape).window) > _MOST_POOLED:
        return False
    if x.ndim > 4 and (pool or not _is_pointwise(geometry)):
        return False
    return geometry.groups == 1 or geometry.groups == x.shape[-1] == shape[-1]


def _read_by(
    pool: SlidingWindows, windows: SlidingWindows
) -> tuple[SlidingWindows, SlidingWindows]:
    """Both, without the last lines of the convolution if the pool never reads them."""
    axes = zip(pool.outputs, *pool.geometry[:2], pool.geometry.padding, pool.sizes, strict=True)
    ends = tuple(min(size, (n - 1) * step + span - pads[0]) for n, span, step, pads, size in axes)
    return pool._replace(sizes=ends), windows._replace(outputs=ends)


def _run(first: _First, *others: Site[Any]) -> Array:
    (x,), geometry, (kernel, bias) = first.inputs, _geometry(first), _weights(first)
    followers, filters = _Followers.of(others), kernel.shape[-1]
    norm, add, _, pool = followers
    x = x if isinstance(first.layer, Dense) else zero_masked(first.scope, x)
    shape, pooled, scale, shift, epsilon = (
        _after(geometry, x.shape, filters),
        None,
        None,
        bias,
        None,
    )
    if norm:
        scale, shift = scale_and_bias(norm, filters)
        if norm.scope.training:
            epsilon = float(norm.layer.epsilon)  # The batch's mean cancels the bias.
        else:
            scale, shift = norm.layer.folded(norm.scope, scale, shift, bias)
    windows = (
        POINT
        if _is_pointwise(geometry) and not pool
        else SlidingWindows.all(geometry, x.shape[1:-1])
    )
    if pool:
        pooled = SlidingWindows.all(pool.layer.geometry(shape), shape[1:-1])
        if not (add or epsilon):
            pooled, windows = _read_by(pooled, windows)
    operation = Linear(windows, followers.activation_name, epsilon, pooled)
    residual = add.inputs[0] if add else None
    results = operation(
        first.scope.training, x=x, kernel=kernel, scale=scale, shift=shift, residual=residual
    )
    if norm and epsilon:
        count = jnp.asarray(math.prod(shape[:-1]), jnp.float32)
        mean = results["mean"] if bias is None else results["mean"] + bias
        norm.layer.track(norm.scope, count, *jax.lax.stop_gradient((mean, results["variance"])))
    return results["y"]


DENSE = native_kernel("native_dense", OptionalChain(Dense, *_FOLLOWERS), _run, _accepts)
CONVOLUTION = native_kernel(
    "native_convolution", OptionalChain((Conv, DepthwiseConv), *_FOLLOWERS), _run, _accepts
)
