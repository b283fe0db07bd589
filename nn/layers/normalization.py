"""Normalisation. Statistics are computed in full precision, over real positions only."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Layer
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


class BatchNorm(Layer):
    """Normalises each channel (the last axis) over the batch and all other axes.

    Training uses the batch's statistics and keeps running ones, which inference and a frozen
    layer use. The running variance is unbiased, as in PyTorch.

    Attributes:
        momentum: The share of the running value that each step keeps.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True

    computes_in = "full"
    floats_only = True

    def check(self) -> None:
        self.require("momentum", 0 <= self.momentum <= 1, "between 0 and 1")
        self.require("epsilon", self.epsilon > 0, "above 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        channels, mask = x.shape[-1:], scope.mask()
        mean, var = scope.state("mean", channels), scope.state("var", channels, "ones")
        if scope.training:
            running_mean, running_var = mean, var
            count, mean, var = map(jnp.ravel, moments(x, tuple(range(x.ndim - 1)), mask))
            # A single value says nothing about the variance, and no value nothing about the mean.
            unbiased = jnp.where(count > 1, var * count / jnp.maximum(count - 1, 1), running_var)
            seen = jnp.where(count > 0, mean, running_mean)
            scope.update("mean", self.momentum * running_mean + (1 - self.momentum) * seen)
            scope.update("var", self.momentum * running_var + (1 - self.momentum) * unbiased)
        factor = jax.lax.rsqrt(var + self.epsilon)
        if self.use_scale:
            factor = factor * scope.param("scale", channels, "ones")
        y = (x - mean) * factor
        return y + scope.param("bias", channels, "zeros") if self.use_bias else y
