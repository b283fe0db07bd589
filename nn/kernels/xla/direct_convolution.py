"""XLA's own convolution, with gradients that stay fast inside a loop.

On a CPU, XLA runs a convolution in a library only if the batch axis comes first and the channels
last. It rearranges the gradients' convolutions into that form, but not those in a loop. Here they
are in that form from the start.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.kernels.xla.short_channels import barrier_as_lines
from axonal.nn.layers import convolution
from axonal.nn.layers.geometry import Geometry

SCOPE = "direct_convolution"
"""The named scope by which a plan knows that these convolutions may run in a loop."""


def covers(geometry: Geometry, x: Array) -> bool:
    """Whether the libraries take all three convolutions."""
    pads = zip(geometry.padding, geometry.spans, strict=True)
    plain = geometry.groups == 1 and x.dtype == jnp.float32
    return plain and all(max(pad) < span for pad, span in pads)


@jax.named_scope(SCOPE)
def _slide(x: Array, kernel: Array, geometry: Geometry, spread: tuple[int, ...] = ()) -> Array:
    return barrier(convolution.convolve(x, kernel, geometry, spread))


def _rearranged(x: Array, axes: tuple[int, ...]) -> Array:
    """A transpose as one library copy, which at these sizes beats the loop of `transposed`."""
    moved: Array = with_layout_constraint(x.transpose(axes), Layout(tuple(range(x.ndim))))
    return barrier(moved)


def _forward(x: Array, kernel: Array, geometry: Geometry) -> tuple[Array, tuple[Array, Array]]:
    x = barrier_as_lines(x)
    return _slide(x, kernel, geometry), (x, kernel)


def _backward(geometry: Geometry, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    (x, kernel), grad, last = saved, barrier(grad), grad.ndim - 1
    space = range(1, last)
    turned = barrier(jnp.flip(kernel, range(last - 1)).swapaxes(-1, -2))
    axes = zip(space, geometry.padding, geometry.spans, geometry.strides, strict=True)
    outer = tuple(
        (span - 1 - before, x.shape[axis] - 1 + before - (grad.shape[axis] - 1) * stride)
        for axis, (before, _), span, stride in axes
    )
    dense = geometry._replace(strides=(1,) * len(space), padding=outer)
    by_x = _slide(grad, turned, dense, geometry.strides)
    # The weights' gradient is a convolution too: of the input with the output's gradient, with
    # the batch axis in the role of the channels.
    by_kernel = _slide(
        _rearranged(x, (last, *space, 0)),
        _rearranged(grad, (*space, 0, last)),
        geometry._replace(strides=geometry.dilations, dilations=geometry.strides),
    )
    # With a stride that result can be larger than the window, so it is cropped.
    return by_x, jnp.moveaxis(by_kernel, 0, -2)[*map(slice, geometry.window)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """The convolution of `x`, for a geometry that `covers` accepts."""
    return _forward(x, kernel, geometry)[0]


convolve.defvjp(_forward, _backward)
