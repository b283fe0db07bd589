"""Normalisation. Statistics are computed in full precision, over real positions only."""

import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Axis, Layer
from axonal.nn.layers.shape import as_tuple
from axonal.nn.scope import Scope


def moments(x: Array, axes: tuple[int, ...], mask: Array | None) -> tuple[Array, Array, Array]:
    """The count, mean and biased variance of the real values along `axes`, keeping the rank."""
    if mask is None:
        count = jnp.asarray(math.prod(x.shape[axis] for axis in axes), x.dtype)
    else:
        count = jnp.sum(jnp.broadcast_to(mask, x.shape), axes, x.dtype, keepdims=True)

    def average(values: Array) -> Array:
        return jnp.sum(values, axes, keepdims=True, where=mask) / jnp.maximum(count, 1)

    # Two passes: E[x^2] - E[x]^2 loses every digit on data far from zero.
    mean = average(x)
    return count, mean, average(jnp.square(x - mean))


def normalize(
    x: Array, axes: tuple[int, ...], mask: Array | None, epsilon: float, centre: bool = True
) -> Array:
    """`x` over its standard deviation along `axes`, or its root mean square if not centred."""
    if mask is not None and all(mask.shape[axis] == 1 for axis in axes):
        mask = None
    if centre:
        _, mean, variance = moments(x, axes, mask)
        x = x - mean
    else:
        _, variance, _ = moments(jnp.square(x), axes, mask)
    # Padding has no part in the statistics, so scaling it by them could overflow.
    return (x if mask is None else jnp.where(mask, x, 0)) * jax.lax.rsqrt(variance + epsilon)


class _Norm(Layer):
    computes_in = "full"
    floats_only = True

    def require_epsilon(self, epsilon: float) -> None:
        # The upper bound catches a channel count, which PyTorch takes in this place.
        self.require("epsilon", 0 < epsilon < 1, "above 0 and below 1")


class BatchNorm(_Norm):
    """Normalises each channel (the last axis) over the batch and all other axes.

    Training uses the batch's statistics and keeps running ones, which inference and a frozen
    layer use. The running variance is unbiased, as in PyTorch.

    Attributes:
        momentum: The share of the running value that each step keeps.

    References:
        Ioffe and Szegedy, 2015: <https://arxiv.org/abs/1502.03167>
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    @property
    def mixes_rows_in_inference(self) -> bool:
        # A subclass with its own `forward` may use the batch's statistics in inference too.
        return type(self).forward is not BatchNorm.forward

    def check(self) -> None:
        self.require("momentum", 0 <= self.momentum <= 1, "between 0 and 1")
        self.require_epsilon(self.epsilon)

    def forward(self, scope: Scope, x: Array) -> Array:
        channels, mask = x.shape[-1:], scope.mask()
        if scope.training:
            count, mean, var = map(jnp.ravel, moments(x, tuple(range(x.ndim - 1)), mask))
            self.track(scope, count, mean, var)
        else:
            mean, var = self.running(scope, channels)
        factor = jax.lax.rsqrt(var + self.epsilon)
        if self.use_scale:
            factor = factor * scope.param("scale", channels, "ones")
        y = (x - mean) * factor
        return y + scope.param("bias", channels, "zeros") if self.use_bias else y

    def track(self, scope: Scope, count: Array, mean: Array, var: Array) -> None:
        """Move the running statistics towards a batch's mean and biased variance."""
        running_mean, running_var = self.running(scope, mean.shape)
        # A single value says nothing about the variance, and no value nothing about the mean.
        unbiased = jnp.where(count > 1, var * count / jnp.maximum(count - 1, 1), running_var)
        seen = jnp.where(count > 0, mean, running_mean)
        scope.update("mean", self.momentum * running_mean + (1 - self.momentum) * seen)
        scope.update("var", self.momentum * running_var + (1 - self.momentum) * unbiased)

    def folded(
        self, scope: Scope, scale: Array, shift: Array, bias: Array | None
    ) -> tuple[Array, Array]:
        """A preceding bias and this norm, in inference, as one scale and shift per channel."""
        mean, var = self.running(scope, scale.shape)
        factor = scale * jax.lax.rsqrt(var + self.epsilon)
        return factor, shift - (mean if bias is None else mean - bias) * factor

    def running(self, scope: Scope, channels: tuple[int, ...]) -> tuple[Array, Array]:
        """The running mean and variance."""
        return scope.state("mean", channels), scope.state("var", channels, "ones")


class _AlongAxes(_Norm):
    axis: Axis | tuple[Axis, ...] = -1
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    centres: ClassVar[bool]
    mixes_rows = False

    @property
    def mixed_axes(self) -> Sequence[Axis]:
        return as_tuple(self.axis)

    def check(self) -> None:
        self.require("axis", self.axis != (), "at least one axis")
        self.require_epsilon(self.epsilon)

    def forward(self, scope: Scope, x: Array) -> Array:
        axes = tuple(sorted(map(scope.axis, self.mixed_axes)))
        if len(set(axes)) < len(axes):
            raise ShapeError("an axis is given twice.")
        y = normalize(x, axes, scope.mask(), self.epsilon, self.centres)
        return _affine(self, scope, y, axes)


class LayerNorm(_AlongAxes):
    """Gives each position mean 0 and variance 1 along `axis`, then a learned scale and bias.

    Attributes:
        axis: One axis or several. The scale and the bias have their shape.

    References:
        Ba et al., 2016: <https://arxiv.org/abs/1607.06450>
    """

    centres = True


class RMSNorm(_AlongAxes):
    """Divides by the root mean square along `axis`, then applies a learned scale.

    References:
        Zhang and Sennrich, 2019: <https://arxiv.org/abs/1910.07467>
    """

    use_bias: bool = False

    centres = False


class GroupNorm(_Norm):
    """Normalises each example's groups of adjacent channels (the last axis) over all positions.

    References:
        Wu and He, 2018: <https://arxiv.org/abs/1803.08494>
    """

    groups: int = 32
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    mixes_rows = False

    def check(self) -> None:
        self.require_positive("groups")
        self.require_epsilon(self.epsilon)

    def forward(self, scope: Scope, x: Array) -> Array:
        channels, mask = x.shape[scope.axis(-1)], scope.mask()
        if channels % self.groups:
            raise ShapeError(f"{channels} channels do not divide into {self.groups} groups.")
        grouped = x.reshape(*x.shape[:-1], self.groups, channels // self.groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
        y = normalize(grouped, axes, None if mask is None else mask[..., None], self.epsilon)
        return _affine(self, scope, y.reshape(x.shape), (x.ndim - 1,))


class InstanceNorm(_Norm):
    """Normalises each channel (the last axis) of each example over its positions.

    References:
        Ulyanov et al., 2016: <https://arxiv.org/abs/1607.08022>
    """

    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    mixes_rows = False

    def check(self) -> None:
        self.require_epsilon(self.epsilon)

    def forward(self, scope: Scope, x: Array) -> Array:
        if x.ndim < 3:
            raise ShapeError(
                "the input must be (batch, *positions, channels). For vectors, use nn.LayerNorm."
            )
        y = normalize(x, tuple(range(1, x.ndim - 1)), scope.mask(), self.epsilon)
        return _affine(self, scope, y, (x.ndim - 1,))


def _affine(
    layer: _AlongAxes | GroupNorm | InstanceNorm, scope: Scope, y: Array, axes: tuple[int, ...]
) -> Array:
    """`y` with the layer's scale and bias, which have the shape of `axes`."""
    shape = [y.shape[axis] for axis in axes]
    others = [axis for axis in range(y.ndim) if axis not in axes]
    if layer.use_scale:
        y = y * jnp.expand_dims(scope.param("scale", shape, "ones"), others)
    return y + jnp.expand_dims(scope.param("bias", shape, "zeros"), others) if layer.use_bias else y
