"""Convolutions of `(batch, *positions, channels)`, in 1, 2 or 3 dimensions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import AxonalError, ShapeError
from axonal.nn.graph.composite import Composite
from axonal.nn.graph.shape_inference import explain
from axonal.nn.initializers import Init
from axonal.nn.layers.geometry import (
    Geometry,
    Padding,
    PadWidths,
    Size,
    check_padding,
    check_sizes,
    pad_widths,
    padded,
    per_axis,
    unpadded,
)
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.shape import as_tuple
from axonal.nn.node import Node
from axonal.nn.scope import Scope
from axonal.nn.storage import Storable


def convolve(x: Array, kernel: Array, geometry: Geometry, x_dilation: Sequence[int] = ()) -> Array:
    """Cross-correlate `(batch, *positions, in)` with a `(*window, in / groups, out)` kernel."""
    positions = "DHW"[2 - x.ndim :]
    padding = geometry.padding
    if not all(isinstance(width, int) for pair in padding for width in pair):
        # In an exported model the widths can depend on a varying size, which only a pad allows.
        x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
        padding = ((0, 0),) * len(positions)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        padding,
        x_dilation or None,
        geometry.dilations,
        (f"N{positions}C", f"{positions}IO", f"N{positions}C"),
        geometry.groups,
    )


def zero_masked(scope: Scope, x: Array) -> Array:
    """`x` with masked positions at 0, so that they act as the padding beyond its end does."""
    mask = scope.mask()
    return x if mask is None else jnp.where(mask, x, 0)


class _Filters(Storable):
    """The options and weights of a convolution or its transpose."""

    filters: int
    kernel_size: Size
    stride: Size = 1
    padding: Padding = "valid"
    dilation: Size = 1
    groups: int = 1
    use_bias: bool = True
    kernel_init: Init = "glorot_uniform"
    bias_init: Init = "zeros"

    floats_only = True
    mixes_rows = False

    def check(self) -> None:
        check_sizes(self, "filters", "kernel_size", "stride", "dilation", "groups")
        check_padding(self, self.padding)
        divides = self.filters % self.groups == 0
        self.require("groups", divides, f"a divisor of filters ({self.filters})")

    def variables(self, scope: Scope, x: Array) -> tuple[Array, Array | None]:
        """The kernel, `(*window, in / groups, filters)`, and the bias or `None`."""
        channels = x.shape[-1]
        if channels % self.groups:
            raise ShapeError(f"{channels} channels do not divide into {self.groups} groups.")
        window = _unpadded(x.shape, self.groups, self).window
        return _variables(scope, (*window, channels // self.groups, self.filters), self)


class Conv(_Filters):
    """A convolution: `(batch, *positions, in) -> (batch, *positions, filters)`.

    The input's rank decides between 1, 2 and 3 dimensions. As in other frameworks, the kernel is
    not flipped. Masked positions count as zeros.

    Attributes:
        kernel_size: One number, or one for each spatial axis; `stride` and `dilation` likewise.
        padding: `"valid"` for none. `"same"` gives `ceil(size / stride)` positions. `"causal"`
            lets no output see a later position of the first spatial axis, and is `"same"` on
            the others. Or a width, or a width or `(before, after)` pair for each axis.
        groups: Splits the channels and the filters into groups that do not mix.

    Examples:
        >>> images = nn.Input("image", (None, 32, 32, 3))
        >>> (images >> nn.Conv(16, 3, stride=2, padding="same")).shape
        (None, 16, 16, 16)
    """

    def geometry(self, shape: Sequence[int]) -> Geometry:
        """The windows on an input of this shape."""
        return padded(_unpadded(shape, self.groups, self), shape, self.padding)

    def forward(self, scope: Scope, x: Array) -> Array:
        return _forward(self, scope, x)


class ConvTranspose(_Filters):
    """The transpose of a `Conv`, which upsamples: each position adds a copy of the kernel.

    An axis grows to `(size - 1) * stride + span`, where `span` is the dilated kernel's extent,
    and `padding` then crops it. `"same"` and `"causal"` give `size * stride`. The kernel is
    `(*window, in / groups, filters)`.

    Attributes:
        output_padding: Positions added at the end of each axis, fewer than the stride, to reach
            a size that the strided `Conv` rounded down.
    """

    output_padding: Size = 0

    def check(self) -> None:
        super().check()
        valid = all(type(n) is int and n >= 0 for n in as_tuple(self.output_padding))
        self.require("output_padding", valid, "a whole number from 0 up")

    def forward(self, scope: Scope, x: Array) -> Array:
        rank = x.ndim - 2
        geometry = _unpadded(x.shape, self.groups, self)
        plain = geometry._replace(strides=(1,) * rank, padding=self._widths(geometry, x.shape))
        kernel, bias = self.variables(scope, x)
        flipped = jnp.flip(kernel, tuple(range(rank)))
        return _add_bias(convolve(zero_masked(scope, x), flipped, plain, geometry.strides), bias)

    def _widths(self, geometry: Geometry, shape: Sequence[int]) -> PadWidths:
        """The padding of the plain convolution that runs over the dilated input."""
        spans, strides = geometry.spans, geometry.strides
        output_padding = per_axis("output_padding", self.output_padding, len(spans))
        overlaps = [span - stride for span, stride in zip(spans, strides, strict=True)]
        widths = []
        for axis, (before, after) in enumerate(pad_widths(self.padding, overlaps)):
            if before < 0 or (axis == 0 and self.padding == "causal"):
                before, after = 0, overlaps[axis]
            if output_padding[axis] >= strides[axis]:
                raise ShapeError("output_padding must be less than the stride.")
            after -= output_padding[axis]
            size = shape[axis + 1] * strides[axis] + overlaps[axis]
            if isinstance(size, int) and size <= before + after:
                raise ShapeError(
                    f"axis {axis + 1} grows to {size}, which padding would leave empty."
                )
            widths.append((spans[axis] - 1 - before, spans[axis] - 1 - after))
        return tuple(widths)


class DepthwiseConv(Storable):
    """Convolves each channel with `multiplier` kernels of its own. See `Conv` for the options.

    Input channel `c` gives the output channels from `c * multiplier` on.
    """

    kernel_size: Size
    stride: Size = 1
    padding: Padding = "valid"
    dilation: Size = 1
    multiplier: int = 1
    use_bias: bool = True
    kernel_init: Init = "glorot_uniform"
    bias_init: Init = "zeros"

    floats_only = True
    mixes_rows = False

    def check(self) -> None:
        check_sizes(self, "kernel_size", "stride", "dilation", "multiplier")
        check_padding(self, self.padding)

    def geometry(self, shape: Sequence[int]) -> Geometry:
        """The windows on an input of this shape, with a group for each channel."""
        return padded(_unpadded(shape, shape[-1], self), shape, self.padding)

    def variables(self, scope: Scope, x: Array) -> tuple[Array, Array | None]:
        """The kernel, `(*window, 1, in * multiplier)`, and the bias or `None`."""
        shape = (*self.geometry(x.shape).window, 1, x.shape[-1] * self.multiplier)
        return _variables(scope, shape, self)

    def forward(self, scope: Scope, x: Array) -> Array:
        return _forward(self, scope, x)


class SeparableConv(Composite):
    """A `DepthwiseConv` named `depthwise`, then a `Dense` over the channels named `pointwise`."""

    filters: int
    kernel_size: Size
    stride: Size = 1
    padding: Padding = "valid"
    dilation: Size = 1
    multiplier: int = 1
    use_bias: bool = True
    kernel_init: Init = "glorot_uniform"
    bias_init: Init = "zeros"

    def check(self) -> None:
        check_sizes(self, "filters", "kernel_size", "stride", "dilation", "multiplier")
        check_padding(self, self.padding)

    def build(self, x: Node) -> Node:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.multiplier
        depthwise = DepthwiseConv(*options, False, self.kernel_init, name="depthwise")
        pointwise = Dense(
            self.filters, self.use_bias, self.kernel_init, self.bias_init, name="pointwise"
        )
        try:
            return x >> depthwise >> pointwise
        except AxonalError as error:
            raise explain(error, f"in {self.title}") from None


def _unpadded(shape: Sequence[int], groups: int, layer: _Filters | DepthwiseConv) -> Geometry:
    return unpadded(
        shape, groups, kernel_size=layer.kernel_size, stride=layer.stride, dilation=layer.dilation
    )


def _variables(
    scope: Scope, shape: tuple[int, ...], layer: _Filters | DepthwiseConv
) -> tuple[Array, Array | None]:
    kernel = scope.param("kernel", shape, layer.kernel_init)
    return kernel, scope.param("bias", shape[-1:], layer.bias_init) if layer.use_bias else None


def _forward(layer: Conv | DepthwiseConv, scope: Scope, x: Array) -> Array:
    geometry = layer.geometry(x.shape)
    kernel, bias = layer.variables(scope, x)
    return _add_bias(convolve(zero_masked(scope, x), kernel, geometry), bias)


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias
