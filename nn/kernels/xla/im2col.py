"""im2col: the patches of a convolution, gathered through tables of positions.

A table serves every rank, stride, dilation and padding alike, and a gather of whole channel vectors
runs at the speed of a copy, which slices joined on the last axis do not.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.host_arrays import HostArray
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.layers.geometry import Geometry

Dims = tuple[int, ...]


class Tables(NamedTuple):
    """How flat input and output positions meet. An entry of -1 stands for none.

    Attributes:
        sources: `(outputs, taps)`: the input position that each tap of each output reads.
        readers: `(inputs, taps)`: the output that reads each input position through each tap.
    """

    sources: HostArray
    readers: HostArray


@functools.lru_cache(16)
def tables(sizes: Dims, geometry: Geometry) -> Tables:
    """The tables for an input of these spatial sizes."""

    def column(values: object) -> HostArray:
        return np.array(values).reshape(-1, 1, 1)

    corners = np.indices(geometry.outputs(sizes)).reshape(len(sizes), -1, 1)
    offsets = np.indices(geometry.window).reshape(len(sizes), 1, -1)
    places = corners * column(geometry.strides) + offsets * column(geometry.dilations)
    places -= column([before for before, _ in geometry.padding])
    inside = ((places >= 0) & (places < column(sizes))).all(0)
    sources = np.where(inside, np.ravel_multi_index(tuple(places), sizes, mode="clip"), -1)
    readers = np.full((math.prod(sizes) + 1, sources.shape[1]), -1)  # Index -1 is a spare row.
    readers[sources, np.arange(sources.shape[1])] = np.arange(len(sources))[:, None]
    return Tables(sources.astype(np.int32), readers[:-1].astype(np.int32))


def row_numbers(x: Array) -> Array:
    """The numbers of all rows of `x`, as `gather` takes them."""
    return jnp.arange(len(x), dtype=jnp.int32)


def gather(x: Array, rows: Array, table: HostArray) -> Array:
    """`(len(rows), table.size, channels)` from `x`: `(batch, *positions, channels)`."""
    positions, channels = math.prod(x.shape[1:-1]), x.shape[-1]
    index = positions * rows[:, None] + np.maximum(table, 0).reshape(1, -1)
    vectors = x.reshape(-1, channels).at[index]
    picked = vectors.get(mode="promise_in_bounds", wrap_negative_indices=False)
    if (table < 0).any():
        picked = jnp.where((table >= 0).reshape(1, -1, 1), picked, 0)
    return picked


def matrix(x: Array, rows: Array, table: HostArray) -> Array:
    """The patch matrix of these rows of `x`: `(len(rows) * len(table), taps * channels)`."""
    if np.array_equal(table.ravel(), np.arange(math.prod(x.shape[1:-1]))) and len(rows) == len(x):
        return x.reshape(len(rows) * len(table), -1)  # Each value is read once, in order.
    # A reshape inside the gather's loop would make it copy value by value, five times as slowly.
    return barrier(gather(x, rows, table)).reshape(len(rows) * len(table), -1)
