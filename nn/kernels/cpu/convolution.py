"""The choice between two ways to convolve: by patch matrices, or by XLA's libraries directly."""

import math

import jax
from jax import Array

from axonal.nn.kernels.cpu import direct_convolution, im2col_convolution
from axonal.nn.kernels.cpu.short_channels import along, as_lines
from axonal.nn.layers.convolution import Conv, zero_masked
from axonal.nn.layers.geometry import Geometry
from axonal.nn.scope import Scope

# Before JAX 0.11, XLA runs most 2-D convolutions on one core.
_THREADS_2D = jax.__version_info__ >= (0, 11)


def convolution(layer: Conv, scope: Scope, x: Array) -> Array | None:
    """`Conv.forward`, unless neither way covers it."""
    geometry, (kernel, bias) = layer.geometry(x.shape), layer.variables(scope, x)
    ways = (
        (direct_convolution, im2col_convolution)
        if _direct_is_faster(geometry, *kernel.shape[-2:])
        else (im2col_convolution, direct_convolution)
    )
    way = next((way for way in ways if way.covers(geometry, x)), None)
    if way is None:
        return None
    y: Array = way.convolve(zero_masked(scope, x), kernel, geometry)
    lines = as_lines(y)
    return y if bias is None else (lines + along(lines, bias)).reshape(y.shape)


def _direct_is_faster(geometry: Geometry, channels: int, filters: int) -> bool:
    """Patches cost a copy for each tap. XLA transposes instead, which long patches repay."""
    rank, taps = len(geometry.window), math.prod(geometry.window)
    if taps <= 9 and max(geometry.strides) > 1:
        # XLA multiplies by the zeros that it puts between the gradient's values.
        return rank == 2 and _THREADS_2D and taps * channels >= 512
    if rank == 2 and not _THREADS_2D:
        # Its matrix product is also slow if both of the kernel's sides are very short.
        return (taps > 9 and taps * channels >= 1024) or max(taps * channels, filters) < 8
    return rank < 3 and taps > 1 and taps * channels >= 100
