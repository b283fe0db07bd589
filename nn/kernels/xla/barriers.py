"""Barriers, which decide what XLA's CPU backend writes to memory and what it fuses."""

from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")


def barrier(value: T) -> T:
    """`value`, computed once. Without a barrier, XLA may compute it again for each consumer."""
    result: T = jax.lax.optimization_barrier(value)
    return result


def transposed(x: Array, axes: tuple[int, ...] = (1, 0)) -> Array:
    """A transpose that copies the values, so that no consumer has to read them with a stride."""
    moved = barrier(x).transpose(axes)
    return barrier(moved.reshape(-1)).reshape(moved.shape)
