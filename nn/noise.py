"""Cheap random bits for masks and rounding, where one draw is needed per element."""

import math
from typing import NamedTuple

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
    return bits_at(row_keys(key, rows), places(shape))


def places(shape: tuple[int, ...]) -> Array:
    """The flat index of each position in an array of this shape."""
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def row_keys(key: Array, rows: Array) -> Array:
    """The two uint32 words from which each row's bits come, as `(len(rows), 2)`."""
    words, row = jax.random.key_data(key), rows.astype(jnp.uint32)
    first = _mix(_mix(row ^ words[0]) + words[-1])
    second = _mix(_mix(row ^ words[-1]) - words[0])
    return jnp.stack([first, second], 1)


def bits_at(keys: Array, places: Array) -> Array:
    """`bits` at some flat indices of each row, as `(len(keys), *places.shape)`.

    `native/kernels/sequence/dropout.h` computes the same.
    """
    first, second = (words.reshape(-1, *(1,) * places.ndim) for words in keys.T)
    return _mix(_mix(places[None] ^ first) + second)


class Coins(NamedTuple):
    """Random bools for each row, as a function of the places in it that are wanted.

    Attributes:
        keys: As from `row_keys`.
        threshold: A coin is true if its bits are below this.
    """

    keys: Array
    threshold: int

    def __call__(self, places: Array) -> Array:
        return bits_at(self.keys, places) < np.uint32(self.threshold)
