"""Where the windows of a convolution or a pool fall on `(batch, *positions, channels)`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from axonal.core.errors import ConfigError, ShapeError, unknown
from axonal.nn.layer import Layer
from axonal.nn.layers.shape import as_tuple

Size = int | tuple[int, ...]
"""One number for every spatial axis, or one for each."""

Padding = Literal["valid", "same", "causal"] | int | tuple[int | tuple[int, int], ...]
"""A mode, a width for every side, or a width or a `(before, after)` pair for each axis."""

PadWidths = tuple[tuple[int, int], ...]
"""The `(before, after)` padding of each spatial axis."""

_MODES = ("valid", "same", "causal")


class Geometry(NamedTuple):
    """A layer's windows on one input shape, with an entry for each spatial axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: PadWidths
    groups: int

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the window once it is dilated."""
        return tuple((w - 1) * d + 1 for w, d in zip(self.window, self.dilations, strict=True))

    def outputs(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The number of windows on each axis, for an input of these spatial sizes."""
        axes = zip(sizes, self.padding, self.spans, self.strides, strict=True)
        return tuple((size + sum(pads) - span) // stride + 1 for size, pads, span, stride in axes)


def check_sizes(layer: Layer, *options: str) -> None:
    """Require each option to be a positive `Size`."""
    for option in options:
        layer.require(option, getattr(layer, option) not in (None, ()), "a whole number above 0")
    layer.require_positive(*options)


def check_padding(layer: Layer, padding: Any) -> None:
    """Require a layer's `padding` to be a `Padding`."""
    if isinstance(padding, str):
        if padding not in _MODES:
            raise ConfigError(f"{layer.title}: {unknown('padding', padding, _MODES)}")
        return
    pairs = [width if isinstance(width, tuple) else (width, width) for width in as_tuple(padding)]
    valid = all(len(pair) == 2 and all(type(n) is int and n >= 0 for n in pair) for pair in pairs)
    expected = "'valid', 'same', 'causal', a width from 0 up, or a width or a pair for each axis"
    layer.require("padding", valid and bool(pairs), expected)


def spatial_rank(shape: Sequence[int]) -> int:
    """The number of axes between the batch and the channels."""
    if not 3 <= len(shape) <= 5:
        raise ShapeError(
            "the input must be (batch, *positions, channels), with 1 to 3 axes of positions. "
            "Data with one channel needs a last axis of size 1."
        )
    return len(shape) - 2


def per_axis(option: str, value: Any, rank: int) -> tuple[Any, ...]:
    """An option with one entry for each spatial axis."""
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        pair = f" For one (before, after) pair, write ({value},)." * (option == "padding")
        raise ShapeError(
            f"{option} has {len(value)} entries, but the input has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'} between the batch and the channels.{pair}"
        )
    return value


def pad_widths(padding: Padding, totals: Sequence[int]) -> PadWidths:
    """Explicit padding, where `totals` is what `"same"` adds to each axis.

    The odd position goes at the end. `"causal"` is `"same"` here; the caller moves the first axis.
    """
    if padding in ("same", "causal"):
        return tuple((total // 2, total - total // 2) for total in totals)
    widths = per_axis("padding", 0 if padding == "valid" else padding, len(totals))
    return tuple(width if isinstance(width, tuple) else (width, width) for width in widths)


def unpadded(shape: Sequence[int], groups: int, **sizes: Size) -> Geometry:
    """A geometry from the window, the stride and the dilation, in that order, by option name."""
    rank = spatial_rank(shape)
    window, strides, dilations = (per_axis(name, size, rank) for name, size in sizes.items())
    return Geometry(window, strides, dilations, ((0, 0),) * rank, groups)


def padded(geometry: Geometry, shape: Sequence[int], padding: Padding) -> Geometry:
    """`geometry` with its padding worked out for an input that must hold at least one window."""
    sizes, spans = shape[1:-1], geometry.spans
    # With `//` and not `%`, JAX can simplify the sizes of an export.
    totals = [
        max((size - 1) // stride * stride + span - size, 0) if span > 1 else 0
        for size, span, stride in zip(sizes, spans, geometry.strides, strict=True)
    ]
    widths = pad_widths(padding, totals)
    if padding == "causal":
        widths = ((spans[0] - 1, 0), *widths[1:])
    for axis, (size, span, width) in enumerate(zip(sizes, spans, widths, strict=True), 1):
        # A size is symbolic while a model is exported, and then cannot be compared.
        if isinstance(size, int) and size + sum(width) < span:
            raise ShapeError(
                f"its window spans {span} positions, but axis {axis} has only "
                f"{size + sum(width)}, padding included. Use a smaller window or padding='same', "
                "and check that the channels are the last axis."
            )
    return geometry._replace(padding=widths)
