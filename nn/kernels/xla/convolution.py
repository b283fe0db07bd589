"""The choice between two ways to convolve: by im2col, or by XLA's own convolution."""

import math
from collections.abc import Callable

import jax
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla import direct_convolution, im2col_convolution
from axonal.nn.kernels.xla.short_channels import along, as_lines
from axonal.nn.layers.convolution import Conv, DepthwiseConv, zero_masked
from axonal.nn.layers.geometry import Geometry

# Before JAX 0.11, XLA runs most 2-D convolutions on one core.
_THREADS_2D = jax.__version_info__ >= (0, 11)


def _method(x: Array, kernel: Array, geometry: Geometry) -> Callable[..., Array]:
    """The faster of the methods that cover a convolution, of which there is at least one."""
    direct, im2col = direct_convolution.covers(geometry, x), im2col_convolution.covers(geometry, x)
    if direct and (not im2col or _direct_is_faster(geometry, *kernel.shape[-2:])):
        return direct_convolution.convolve
    return im2col_convolution.convolve


def _direct_is_faster(geometry: Geometry, channels: int, filters: int) -> bool:
    """im2col copies the input once for each tap, and XLA only transposes it, but at a fixed cost.

    So XLA wins where a patch, `taps * channels`, is long.
    """
    rank, taps = len(geometry.window), math.prod(geometry.window)
    if taps <= 9 and max(geometry.strides) > 1:
        # For a stride, XLA puts zeros between the gradient's values and multiplies by them too.
        return rank == 2 and _THREADS_2D and taps * channels >= 512
    if rank == 2 and not _THREADS_2D:
        # im2col's matrix product is also slow if both the patch and the filters are very few.
        return (taps > 9 and taps * channels >= 1024) or max(taps * channels, filters) < 8
    return rank < 3 and taps > 1 and taps * channels >= 100


def _accepts(site: Site[Conv]) -> bool:
    (x,) = site.inputs
    geometry = site.layer.geometry(x.shape)
    return direct_convolution.covers(geometry, x) or im2col_convolution.covers(geometry, x)


def _accepts_in_inference(site: Site[Conv | DepthwiseConv]) -> bool:
    """Only what XLA does badly: many groups, three axes, or tiny patches with few filters.

    With no gradient to keep values for, XLA fuses the other convolutions with the layers around
    them, which a kernel would prevent.
    """
    (x,) = site.inputs
    geometry, (kernel, _) = site.layer.geometry(x.shape), site.layer.variables(site.scope, x)
    tiny = math.prod(kernel.shape[:-1]) < 32 and kernel.shape[-1] <= 16 and x.shape[-1] < 8
    slow = geometry.groups > 2 or len(geometry.window) == 3 or tiny
    return slow and im2col_convolution.covers(geometry, x)


def _run(site: Site[Conv | DepthwiseConv]) -> Array:
    layer, scope, (x,) = site.layer, site.scope, site.inputs
    kernel, bias = layer.variables(scope, x)
    geometry = layer.geometry(x.shape)
    y = _method(x, kernel, geometry)(zero_masked(scope, x), kernel.astype(x.dtype), geometry)
    lines = as_lines(y)
    return y if bias is None else (lines + along(lines, bias)).reshape(y.shape)


TRAINING = Kernel("convolution", Chain(Conv), _run, _accepts, ("training",), by_device=True)
INFERENCE = Kernel(
    "im2col",
    Chain((Conv, DepthwiseConv)),
    _run,
    _accepts_in_inference,
    ("inference",),
    by_device=True,
    widens=True,
)
