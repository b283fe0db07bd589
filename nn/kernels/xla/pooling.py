"""Max pooling over windows that do not overlap, as elementwise selects."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.kernels.xla.im2col import Dims
from axonal.nn.kernels.xla.short_channels import barrier_as_lines
from axonal.nn.layers.pooling import MaxPool

MOST_POSITIONS = 27
"""Each position of the window is one operand of a fused loop."""


def _accepts(site: Site[MaxPool]) -> bool:
    """Small windows that do not overlap, without padding or a mask."""
    geometry = site.layer.geometry(site.inputs[0].shape)
    plain = geometry.window == geometry.strides and not any(map(sum, geometry.padding))
    return plain and math.prod(geometry.window) <= MOST_POSITIONS and site.scope.mask() is None


def _run(site: Site[MaxPool]) -> Array:
    (x,) = site.inputs
    y: Array = _pool(x, site.layer.geometry(x.shape).window, x.shape)
    return y


# In inference XLA fuses the plain pool with the convolution before it.
KERNEL = Kernel("max_pool", Chain(MaxPool), _run, _accepts, modes=("training",))


def _corners(window: Dims) -> list[Dims]:
    return list(itertools.product(*map(range, window)))


def _interleave(sizes: Dims, window: Dims) -> Dims:
    return tuple(itertools.chain(*zip(sizes, window, strict=True)))


def _forward(x: Array, window: Dims, shape: Dims) -> tuple[Array, Array]:
    sizes = tuple(size // width for size, width in zip(shape[1:], window, strict=False))
    x = barrier_as_lines(x)[:, *(slice(s * w) for s, w in zip(sizes, window, strict=True))]
    split = x.reshape(x.shape[0], *_interleave(sizes, window), x.shape[-1])
    whole = (slice(None),) * len(window)
    views = [split[:, *_interleave(whole, corner)] for corner in _corners(window)]  # type: ignore[arg-type]
    best, first = views[0], jnp.zeros(views[0].shape, jnp.int32)
    for number, view in enumerate(views[1:], 1):
        # A tie leaves the earlier position, which is where the reference sends the gradient.
        first, best = jnp.where(view > best, number, first), jnp.maximum(best, view)
    return barrier(best), barrier(first)


def _backward(window: Dims, shape: Dims, first: Array, grad: Array) -> tuple[Array]:
    grad, (rows, *sizes, channels) = barrier(grad), grad.shape
    ones = (1,) * len(window)
    spread = rows, *_interleave(tuple(sizes), ones), channels
    numbers = jnp.arange(len(_corners(window)), dtype=first.dtype)
    chosen = first.reshape(spread) == numbers.reshape(1, *_interleave(ones, window), 1)
    whole = (size * width for size, width in zip(sizes, window, strict=True))
    used = jnp.where(chosen, grad.reshape(spread), 0).reshape(rows, *whole, channels)
    return (
        jnp.pad(used, [(0, size - part) for size, part in zip(shape, used.shape, strict=True)]),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool(x: Array, window: Dims, shape: Dims) -> Array:
    return _forward(x, window, shape)[0]


_pool.defvjp(_forward, _backward)
