"""Dropout. It acts in training only."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Pointwise
from axonal.nn.scope import Scope

# The limit of SELU far below 0.
_SELU_FLOOR = -1.7580993408473766


class _Dropout(Pointwise):
    rate: float = 0.5

    shared_axes: ClassVar[slice] = slice(0)  # The axes over which the mask is broadcast.
    computes_in = "input"
    floats_only = True

    def check(self) -> None:
        self.require("rate", 0 <= self.rate < 1, "at least 0 and below 1")

    def drop(self, x: Array, keep: Array) -> Array:
        return jnp.where(keep, x / (1 - self.rate), 0)

    def forward(self, scope: Scope, x: Array) -> Array:
        if not scope.training or self.rate == 0:
            return x
        shape = list(x.shape)
        shape[self.shared_axes] = [1] * len(shape[self.shared_axes])
        return self.drop(x, scope.bernoulli(1 - self.rate, shape))


class Dropout(_Dropout):
    """Zeroes each value with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    References:
        Hinton et al., 2012: <https://arxiv.org/abs/1207.0580>
    """


class SpatialDropout(_Dropout):
    """Dropout of whole channels (the last axis): one draw serves all positions of an example."""

    shared_axes = slice(1, -1)


class StochasticDepth(_Dropout):
    """Dropout of whole examples. At the end of a residual branch, it leaves the branch out.

    References:
        Huang et al., 2016: <https://arxiv.org/abs/1603.09382>
    """

    shared_axes = slice(1, None)


class AlphaDropout(_Dropout):
    """Dropout for `SELU` networks: it keeps a mean of 0 and a variance of 1."""

    def drop(self, x: Array, keep: Array) -> Array:
        scale: float = ((1 - self.rate) * (1 + self.rate * _SELU_FLOOR**2)) ** -0.5
        return scale * (jnp.where(keep, x, _SELU_FLOOR) - self.rate * _SELU_FLOOR)


class FeatureAlphaDropout(AlphaDropout):
    """`AlphaDropout` of whole channels (the last axis)."""

    shared_axes = slice(1, -1)
