"""Cheap random bits for masks and rounding, where one draw is needed per element."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: each input bit flips half of the output bits."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def bits(key: Array, rows: Array, shape: tuple[int, ...]) -> Array:
    """uint32 noise of shape `(len(rows), *shape)`, a function of the key, row and position.

    A keyed hash of the position fuses into whatever consumes it, which Threefry does not on a
    CPU, and it gives the same bits in 32-bit and 64-bit mode.
    """
    return bits_at(key, rows, places(shape))


def places(shape: tuple[int, ...]) -> Array:
    """The number of each position in an array of this shape."""
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def bits_at(key: Array, rows: Array, places: Array) -> Array:
    """`bits` at some of each row's `places`."""
    words = jax.random.key_data(key)
    row = rows.astype(jnp.uint32).reshape(-1, *(1,) * places.ndim)
    first = _mix(_mix(row ^ words[0]) + words[-1])
    second = _mix(_mix(row ^ words[-1]) - words[0])
    return _mix(_mix(places[None] ^ first) + second)
