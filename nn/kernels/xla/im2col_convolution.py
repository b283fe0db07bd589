"""Convolution by im2col: a matrix of the input's patches times the weights, in microbatches.

With more than one microbatch, the backward pass gathers the patches again, so that a layer holds
only one microbatch's at a time.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.xla.barriers import barrier, transposed
from axonal.nn.kernels.xla.dense import transposed_product
from axonal.nn.kernels.xla.im2col import gather, matrix, row_numbers, tables
from axonal.nn.kernels.xla.short_channels import barrier_as_lines
from axonal.nn.layers.geometry import Geometry
from axonal.nn.microbatches import microbatch_size, over_microbatches

MICROBATCH_BYTES = 6 << 20
"""The size of a microbatch's patch matrix, unless one example's is larger."""

MOST_BYTES = 32 << 20
"""The bound on a patch matrix."""

# With more terms than this, a sum of gathers becomes one gather and a reduction.
_MOST_TERMS = 9

_Saved = tuple[Array, Array, Array | None]


def covers(geometry: Geometry, x: Array) -> bool:
    """Whether one example's patches stay within the bound, and an int32 can index `x`."""
    sizes, taps = x.shape[1:-1], math.prod(geometry.window)
    positions = max(math.prod(sizes), math.prod(geometry.outputs(sizes)))
    return positions * taps * x.shape[-1] * x.dtype.itemsize <= MOST_BYTES and x.size < 2**31


def _rows_at_once(x: Array, values: int) -> int:
    """The size of a microbatch, if each row gives so many patch values."""
    return microbatch_size(len(x), MICROBATCH_BYTES // (values * x.dtype.itemsize))


class _Filter:
    """The products of a `(rows, taps * channels)` patch matrix with a kernel, in groups."""

    def __init__(self, kernel: Array, groups: int) -> None:
        *window, self.width, filters = kernel.shape
        self.taps, self.groups = math.prod(window), groups
        self.kernel = kernel.reshape(self.taps, self.width, groups, filters // groups)
        self.matrix = kernel.reshape(-1, filters)
        # With one channel and one filter in each group, there is no product worth a library call.
        self.depthwise = self.width == 1 and filters == groups

    def _split(self, patches: Array) -> Array:
        return patches.reshape(-1, self.taps, self.groups, self.width)

    def apply(self, patches: Array) -> Array:
        if self.groups == 1:
            return patches @ self.matrix
        if self.depthwise:
            taps = jnp.split(patches, self.taps, 1), jnp.split(self.matrix, self.taps)
            return functools.reduce(jnp.add, map(jnp.multiply, *taps))
        y = jnp.einsum("mtgc,tcgf->mgf", self._split(patches), self.kernel)
        return y.reshape(len(patches), -1)

    def by_kernel(self, patches: Array, grad: Array) -> Array:
        if self.groups == 1:
            return transposed_product(patches, grad)
        if self.depthwise:
            terms = barrier(self._split(patches)[..., 0] * barrier(grad)[:, None])
            return terms.reshape(len(grad), -1).sum(0)
        grad = grad.reshape(len(grad), self.groups, -1)
        return jnp.einsum("mtgc,mgf->tcgf", self._split(patches), grad)

    def by_patches(self, grad: Array) -> Array:
        if self.groups == 1:
            return grad @ self.matrix.T
        if self.depthwise:
            return barrier(barrier(grad)[:, None] * self.matrix[None])
        grad = grad.reshape(len(grad), self.groups, -1)
        return jnp.einsum("mgf,tcgf->mtgc", grad, self.kernel)


def _forward(x: Array, kernel: Array, geometry: Geometry) -> tuple[Array, _Saved]:
    x, sizes, weights = barrier_as_lines(x), x.shape[1:-1], _Filter(kernel, geometry.groups)
    sources = tables(sizes, geometry).sources
    size = _rows_at_once(x, sources.size * x.shape[-1])

    def microbatch(rows: Array) -> tuple[Array | None, Array]:
        patches = matrix(x, rows, sources)
        return patches if size == len(x) else None, weights.apply(patches)

    kept, y = over_microbatches(microbatch, row_numbers(x), size)
    return jnp.reshape(y, (len(x), *geometry.outputs(sizes), -1)), (x, kernel, kept)


def _backward(geometry: Geometry, saved: _Saved, grad: Array) -> tuple[Array, Array]:
    (x, kernel, kept), grad = saved, barrier(grad)
    # Gather whichever side gives the smaller patch matrix.
    if geometry.groups == 1 and x.size / x.shape[-1] ** 2 <= grad.size / grad.shape[-1] ** 2:
        by_kernel, by_x = _from_gradient(x, kernel, grad, geometry)
    else:
        by_kernel, by_x = _from_input(x, kernel, grad, geometry, kept)
    return by_x.reshape(x.shape), by_kernel.reshape(kernel.shape).astype(kernel.dtype)


def _summand(by_kernel: Array) -> Array:
    """The microbatches' gradients add up in at least float32."""
    return by_kernel.astype(jnp.promote_types(by_kernel.dtype, jnp.float32))


def _from_gradient(x: Array, kernel: Array, grad: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Both gradients from one matrix: the patches of the output's gradient."""
    readers, (channels, filters) = tables(x.shape[1:-1], geometry).readers, kernel.shape[-2:]
    turned = transposed(kernel.reshape(-1, channels, filters), (0, 2, 1)).reshape(-1, channels)

    def microbatch(part: tuple[Array, Array]) -> tuple[Array, Array]:
        patches = matrix(grad, part[0], readers)
        by_kernel = transposed_product(part[1].reshape(-1, channels), patches)
        return _summand(by_kernel), patches @ turned

    by_kernel, by_x = over_microbatches(
        microbatch, (row_numbers(x), x), _rows_at_once(x, readers.size * filters)
    )
    return by_kernel.reshape(channels, -1, filters).swapaxes(0, 1), by_x


def _from_input(
    x: Array, kernel: Array, grad: Array, geometry: Geometry, kept: Array | None
) -> tuple[Array, Array]:
    """The kernel's gradient from the input's patches, and the input's from theirs."""
    (sources, readers), channels = tables(x.shape[1:-1], geometry), x.shape[-1]
    weights = _Filter(kernel, geometry.groups)
    # For each input position, the patch entries that hold it. A stride leaves most taps empty.
    entries = np.where(readers < 0, -1, readers * weights.taps + np.arange(weights.taps))
    entries = -np.sort(-entries.astype(np.int32), axis=1)[:, : max(1, (readers >= 0).sum(1).max())]

    def microbatch(part: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, flat = part[0], part[1].reshape(-1, grad.shape[-1])
        by_kernel = weights.by_kernel(matrix(x, rows, sources) if kept is None else kept, flat)
        by_patches = barrier(weights.by_patches(flat)).reshape(len(rows), -1, channels)
        pick = functools.partial(gather, by_patches, row_numbers(rows))
        if entries.shape[1] > _MOST_TERMS:
            return _summand(by_kernel), pick(entries).reshape(len(rows), *entries.shape, -1).sum(2)
        terms = (pick(column[:, None]) for column in entries.T)
        return _summand(by_kernel), functools.reduce(jnp.add, terms)

    return over_microbatches(
        microbatch, (row_numbers(x), grad), _rows_at_once(x, sources.size * channels)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """The convolution of `x`, for a geometry that `covers` accepts."""
    return _forward(x, kernel, geometry)[0]


convolve.defvjp(_forward, _backward)
