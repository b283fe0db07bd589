"""Arrays with few channels, seen as matrices whose lines hold the channels of many positions.

XLA's CPU backend unrolls a loop over a short last axis into scalar code, which is seven times as
slow as the vector code that a long axis gets. A fused loop takes its shape from its result.
"""

import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.xla.barriers import barrier

_SHORT = 48


def as_lines(x: Array) -> Array:
    """`x`, with channels last, as a matrix. A short channel axis is joined to the one before it."""
    joins = x.ndim > 2 and x.shape[-1] <= _SHORT
    return x.reshape(-1, x.shape[-1] * (x.shape[-2] if joins else 1))


def barrier_as_lines(x: Array) -> Array:
    """`barrier`, for the result of elementwise work with channels last."""
    return barrier(as_lines(x)).reshape(x.shape)


def along(lines: Array, vector: Array) -> Array:
    """A value for each channel, repeated to fill one line."""
    return barrier(jnp.tile(vector[None], (1, lines.shape[1] // len(vector))))


def channel_sums(lines: Array, channels: int) -> Array:
    """The sum of each channel."""
    return barrier(lines.sum(0)).reshape(-1, channels).sum(0)
