"""Pooling of `(batch, *positions, channels)`: over sliding windows, over bins, or over it all."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.nn.layers.convolution import convolve, zero_masked
from axonal.nn.layers.geometry import (
    Geometry,
    Padding,
    Size,
    check_padding,
    check_sizes,
    padded,
    per_axis,
    spatial_rank,
    unpadded,
)
from axonal.nn.scope import Scope

# Reduces one axis over the positions where `real` is true, and gives 0 where there are none.
_Reduce = Callable[[Array, int, Array | None], Array]


def _maximum(x: Array, axis: int, real: Array | None) -> Array:
    # jnp.max would share the gradient among ties; this gives it all to the first.
    first = jnp.argmax(x if real is None else jnp.where(real, x, -jnp.inf), axis, keepdims=True)
    chosen = jax.lax.broadcasted_iota(first.dtype, x.shape, axis) == first
    return jnp.sum(x, axis, where=chosen if real is None else chosen & real)


def _mean(x: Array, axis: int, real: Array | None) -> Array:
    if real is None:
        return jnp.mean(x, axis)
    return jnp.sum(x, axis, where=real) / jnp.maximum(jnp.sum(real, axis, x.dtype), 1)


def _lp_norm(p: float, x: Array, axis: int, real: Array | None) -> Array:
    magnitude = jnp.abs(x if real is None else jnp.where(real, x, 0))
    # Dividing by the largest value keeps a high power in range.
    largest = jax.lax.stop_gradient(jnp.max(magnitude, axis, keepdims=True))
    empty = largest == 0
    total = jnp.sum((magnitude / jnp.where(empty, 1, largest)) ** p, axis, keepdims=True)
    # The root has no finite slope at 0, which a window of zeros after a ReLU would meet.
    return jnp.squeeze(largest * jnp.where(empty, 1, total) ** (1 / p), axis)


def over_windows(geometry: Geometry, start: float, combine: Callable[..., Any], x: Array) -> Array:
    """Reduce each window with `combine`, whose identity is `start`."""
    window, strides = (1, *geometry.window, 1), (1, *geometry.strides, 1)
    padding = ((0, 0), *geometry.padding, (0, 0))
    y: Array = jax.lax.reduce_window(x, np.array(start, x.dtype), combine, window, strides, padding)
    return y


def _presence(scope: Scope, x: Array) -> Array:
    """1 at each real position and 0 at each masked one, broadcastable to `x`."""
    mask, ones = scope.mask(), jnp.ones((1, *x.shape[1:-1], 1), x.dtype)
    return ones if mask is None else ones * mask.astype(x.dtype)


def _average(scope: Scope, x: Array, total: Callable[[Array], Array]) -> Array:
    """The mean of each window's real values. `total` gives a weighted sum over each window."""
    weight = total(_presence(scope, x))
    return total(zero_masked(scope, x)) / jnp.where(weight > 0, weight, 1)


class _Pool(Layer):
    computes_in: ClassVar[Literal["compute", "full", "input"]] = "full"
    floats_only = True
    mixes_rows = False


class _LpNorm(_Pool):
    """The option of a pool by the `p`-norm. As a first base, it follows the other's options."""

    p: float = 2

    def check(self) -> None:
        super().check()
        self.require("p", 1 <= self.p < math.inf, "finite and at least 1")


class _Sliding(_Pool):
    window: Size
    stride: Size | None = None
    padding: Padding = "valid"

    def check(self) -> None:
        check_sizes(self, "window", *["stride"] * (self.stride is not None))
        check_padding(self, self.padding)

    def geometry(self, shape: Sequence[int]) -> Geometry:
        """The windows on an input of this shape, with a group for each channel."""
        stride = self.stride or self.window
        plain = unpadded(shape, shape[-1], window=self.window, stride=stride, dilation=1)
        geometry = padded(plain, shape, self.padding)
        if not isinstance(self.padding, str) and any(
            max(widths) >= size for widths, size in zip(geometry.padding, plain.window, strict=True)
        ):
            raise ShapeError("the padding must be narrower than the window, which would be empty.")
        return geometry


class MaxPool(_Sliding):
    """The largest value in each window. Among ties, the first gets the gradient.

    Attributes:
        window: One size, or one for each spatial axis.
        stride: The step between windows; by default, the window's size.
        padding: As for `Conv`. Padding and masked positions are never the maximum.
    """

    computes_in = "input"

    def forward(self, scope: Scope, x: Array) -> Array:
        geometry, mask = self.geometry(x.shape), scope.mask()
        window_max = functools.partial(over_windows, geometry, -np.inf, jax.lax.max)
        if mask is None:
            return window_max(x)
        has_real = window_max(_presence(scope, x)) > 0
        return jnp.where(has_real, window_max(jnp.where(mask, x, -jnp.inf)), 0)


class AveragePool(_Sliding):
    """The mean of each window. See `MaxPool` for the options.

    Attributes:
        count_padding: Whether padding and masked positions count, as zeros, in the mean.
    """

    count_padding: bool = False

    def forward(self, scope: Scope, x: Array) -> Array:
        geometry = self.geometry(x.shape)
        total = functools.partial(over_windows, geometry, 0, jax.lax.add)
        if self.count_padding or (scope.mask() is None and self.padding == "valid"):
            return total(zero_masked(scope, x)) / math.prod(geometry.window)
        return _average(scope, x, total)


class LpPool(_LpNorm, _Sliding):
    """`sum(|x| ** p) ** (1 / p)` over each window. See `MaxPool` for the options."""

    def forward(self, scope: Scope, x: Array) -> Array:
        geometry = self.geometry(x.shape)
        x = jnp.pad(zero_masked(scope, x), ((0, 0), *geometry.padding, (0, 0)))
        axes = zip(geometry.window, geometry.strides, strict=True)
        for axis, (size, stride) in enumerate(axes, 1):
            starts = stride * jnp.arange((x.shape[axis] - size) // stride + 1)
            windows = jnp.take(x, starts[:, None] + jnp.arange(size), axis, mode="clip")
            x = _lp_norm(self.p, windows, axis + 1, None)
        return x


class BlurPool(_Sliding):
    """Downsamples with less aliasing: a mean weighted by a binomial filter, such as 1, 2, 1.

    Padding and masked positions have no weight, so a constant input stays constant.
    """

    window: Size = 3
    stride: Size | None = 2
    padding: Padding = "same"

    def forward(self, scope: Scope, x: Array) -> Array:
        geometry = self.geometry(x.shape)
        if max(geometry.window) > 64:
            raise ShapeError("the window may be at most 64 wide.")
        rows = [[math.comb(n - 1, k) / 2 ** (n - 1) for k in range(n)] for n in geometry.window]
        weights = functools.reduce(np.multiply.outer, map(np.array, rows)).astype(x.dtype)

        def total(values: Array) -> Array:
            channels = values.shape[-1]
            kernel = jnp.broadcast_to(weights[..., None, None], (*weights.shape, 1, channels))
            return convolve(values, kernel, geometry._replace(groups=channels))

        return _average(scope, x, total)


class _Global(_Pool):
    keepdims: bool = dataclasses.field(default=False, kw_only=True)

    def pool(self, scope: Scope, x: Array, reduce: _Reduce) -> Array:
        rank = spatial_rank(x.shape)
        mask = scope.mask()
        real = None if mask is None else jnp.broadcast_to(mask, (*x.shape[:-1], mask.shape[-1]))
        # An export goes axis by axis, since JAX cannot reason about a product of sizes that vary.
        if all(isinstance(size, int) for size in x.shape[1:-1]):
            x, real = jax.tree.map(lambda a: jax.lax.collapse(a, 1, rank + 1), (x, real))
        y = x
        for axis in reversed(range(1, x.ndim - 1)):
            y = reduce(y, axis, real)
            real = None if real is None else real.any(axis)
        return jnp.expand_dims(y, range(1, rank + 1)) if self.keepdims else y


class GlobalMaxPool(_Global):
    """Each channel's largest real value: `(batch, *positions, channels) -> (batch, channels)`."""

    computes_in = "input"

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(scope, x, _maximum)


class GlobalAveragePool(_Global):
    """Each channel's mean over real positions: `(batch, *positions, n) -> (batch, n)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(scope, x, _mean)


class GlobalLpPool(_LpNorm, _Global):
    """Each channel's `p`-norm over real positions: `(batch, *positions, n) -> (batch, n)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(scope, x, functools.partial(_lp_norm, self.p))


class _Adaptive(_Pool):
    size: Size

    def check(self) -> None:
        check_sizes(self, "size")
        self.require("size", bool(np.max(self.size) <= 2**16), "at most 65536")

    def pool(self, x: Array, reduce: _Reduce) -> Array:
        counts = per_axis("size", self.size, spatial_rank(x.shape))
        # From the last axis back, so that a tie goes to the first position in row-major order.
        for axis, count in reversed(list(enumerate(counts, 1))):
            size = x.shape[axis]
            bins = jnp.arange(count)[:, None]
            if size % count == 0:
                shape = (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])
                x = reduce(x.reshape(shape), axis + 1, None)
                continue
            starts, stops = bins * size // count, -(-(bins + 1) * size // count)
            index = starts + jnp.arange(size // count + 2)
            real = jnp.expand_dims(index < stops, [*range(axis), *range(axis + 2, x.ndim + 1)])
            x = reduce(jnp.take(x, index, axis, mode="clip"), axis + 1, real)
        return x


class AdaptiveMaxPool(_Adaptive):
    """The maximum of each bin, with `size` bins along each spatial axis, whatever its length.

    Bin `i` of `n` positions runs from `floor(i * n / size)` up to `ceil((i + 1) * n / size)`.
    """

    computes_in = "input"

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(x, _maximum)


class AdaptiveAveragePool(_Adaptive):
    """The mean of each bin. See `AdaptiveMaxPool` for the bins."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(x, _mean)


class AdaptiveLpPool(_LpNorm, _Adaptive):
    """The `p`-norm of each bin. See `AdaptiveMaxPool` for the bins."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.pool(x, functools.partial(_lp_norm, self.p))
