"""Layers that change shapes and move values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Axis, Layer
from axonal.nn.precision import is_float
from axonal.nn.scope import Scope


def as_tuple(value: Any) -> tuple[Any, ...]:
    """An option that may be one value or several, as a tuple."""
    return value if isinstance(value, tuple) else (value,)


def distinct_axes(scope: Scope, axes: Axis | tuple[Axis, ...]) -> tuple[int, ...]:
    """The numbers of one or several non-batch axes, none of which may repeat."""
    numbers = tuple(map(scope.axis, as_tuple(axes)))
    if not numbers or len(set(numbers)) < len(numbers):
        raise ShapeError(f"give at least one axis, and none twice; got {axes!r}.")
    return numbers


def real_along(mask: Array | None, axis: int) -> Array | None:
    """The `(batch, size)` mask of one axis, or `None` if that axis has no padding."""
    if mask is None or mask.shape[axis] == 1:
        return None
    return mask.any(tuple(other for other in range(1, mask.ndim) if other != axis))


class Rearrange(Layer):
    """A layer that moves values within each row and computes nothing."""

    computes_in = "input"
    keeps_values = True
    mixes_rows = False


class Flatten(Rearrange):
    """Joins all axes after the batch axis: `(batch, a, b) -> (batch, a * b)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        batch = x.shape[: scope.batched()]
        return x.reshape(*batch, math.prod(x.shape[len(batch) :]))


class Reshape(Rearrange):
    """Gives each example a new shape: `Reshape((4, -1))` is `(batch, 12) -> (batch, 4, 3)`.

    Attributes:
        shape: The sizes after the batch axis. One may be -1, for whatever is left, and a name
            stands for the size of that axis of the input. A masked axis must stay whole.
    """

    shape: int | tuple[int | str, ...]

    def check(self) -> None:
        sizes = as_tuple(self.shape)
        self.require("shape", None not in sizes, "given without the batch axis")
        valid = all(type(s) is str or (type(s) is int and (s > 0 or s == -1)) for s in sizes)
        self.require("shape", valid and sizes.count(-1) < 2, "sizes, axis names and at most one -1")

    def forward(self, scope: Scope, x: Array) -> Array:
        batch = x.shape[: scope.batched()]
        sizes = [x.shape[scope.axis(s)] if isinstance(s, str) else s for s in as_tuple(self.shape)]
        total = math.prod(x.shape[len(batch) :])
        rest = total // math.prod(size for size in sizes if size != -1)
        shape = (*batch, *(rest if size == -1 else size for size in sizes))
        if math.prod(shape) != x.size:
            raise ShapeError("the new shape must hold exactly the values of one example.")
        # An axis stays whole if it keeps its size and as many positions come before it.
        kept = [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]
        mask = scope.mask()
        for axis in range(1, x.ndim):
            masked = mask is not None and mask.shape[axis] != 1
            if masked and (math.prod(x.shape[:axis]), x.shape[axis]) not in kept:
                raise ShapeError(
                    f"axis {axis} has a mask, so it must stay whole and in place. Name it in the "
                    "shape, as in ('time', -1), or move it with nn.Transpose."
                )
        return x.reshape(shape)


class Transpose(Rearrange):
    """Reorders the axes after the batch axis: `Transpose((2, 1))` swaps two. Masks follow."""

    axes: tuple[Axis, ...]

    mixed_axes = ()

    def forward(self, scope: Scope, x: Array) -> Array:
        batch = (0,) * scope.batched()
        order = (*batch, *distinct_axes(scope, self.axes))
        if len(order) != x.ndim:
            raise ShapeError(f"list each of the axes {tuple(range(len(batch), x.ndim))} once.")
        return x.transpose(order)


class _Cut(Rearrange):
    """Takes parts of one axis."""

    @property
    def mixed_axes(self) -> Sequence[Axis]:
        return (self.axis,)  # type: ignore[attr-defined]


class Slice(_Cut):
    """Keeps `start:stop:step` of an axis, as in Python, but a bound beyond the axis is an error."""

    start: int | None = None
    stop: int | None = None
    step: int = 1
    axis: Axis = -1

    def check(self) -> None:
        for option, bound in (("start", self.start), ("stop", self.stop)):
            self.require(option, bound is None or type(bound) is int, "a whole number or None")
        self.require("step", self.step != 0, "other than 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        axis = scope.axis(self.axis)
        for bound in (self.start, self.stop):
            if bound and abs(bound) > x.shape[axis]:
                raise ShapeError(f"{bound} is beyond axis {self.axis!r}, of size {x.shape[axis]}.")
        return x[(slice(None),) * axis + (slice(self.start, self.stop, self.step),)]


class Select(_Cut):
    """Keeps one position of an axis and drops the axis.

    On a masked axis only real positions count, so 0 is the first real one and -1 the last.
    """

    index: int
    axis: Axis = -1

    def forward(self, scope: Scope, x: Array) -> Array:
        axis = scope.axis(self.axis)
        if not -x.shape[axis] <= self.index < x.shape[axis]:
            raise ShapeError(f"axis {self.axis!r} has only {x.shape[axis]} positions.")
        real = real_along(scope.mask(), axis)
        if real is None:
            return x[(slice(None),) * axis + (self.index,)]
        counts = jnp.cumsum(real, 1, jnp.int32)
        chosen = real & (counts - 1 - (counts[:, -1:] if self.index < 0 else 0) == self.index)
        scope.require(chosen.any(1), f"a row has too few real positions for index {self.index}.")
        y: Array = jax.vmap(lambda row, at: row.take(at, axis - 1))(x, chosen.argmax(1))
        return y


class Split(_Cut):
    """Cuts an axis into parts, and gives a tuple of nodes.

    Attributes:
        parts: The number of equal parts, or the size of each.
    """

    parts: int | tuple[int, ...]
    axis: Axis = -1

    def check(self) -> None:
        self.require("parts", bool(self.parts), "a number of parts, or their sizes")
        self.require_positive("parts")
        count = len(self.parts) if isinstance(self.parts, tuple) else self.parts
        self.require("parts", count <= 4096, "at most 4096 in number")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, ...]:
        axis, parts = scope.axis(self.axis), self.parts
        sizes = parts if isinstance(parts, tuple) else (x.shape[axis] // parts,) * parts
        if sum(sizes) != x.shape[axis]:
            raise ShapeError(f"axis {self.axis!r}, of size {x.shape[axis]}, does not split so.")
        return tuple(jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis))


def _spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 3:
        raise ShapeError("it needs an axis between the batch and the channels, which come last.")
    return tuple(range(1, x.ndim - 1))


class Pad(Layer):
    """Adds positions at the ends of axes.

    Attributes:
        padding: One width for all ends, `(before, after)`, or such a pair for each axis.
        axis: One axis or several; by default those between the batch and the channels.
        mode: Fill with `value`, mirror the values, repeat the edge, or wrap around.
    """

    padding: int | tuple[int, int] | tuple[tuple[int, int], ...]
    axis: Axis | tuple[Axis, ...] | None = None
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value: float = 0

    computes_in = "input"
    mixes_rows = False

    @property
    def mixed_axes(self) -> Sequence[Axis] | None:
        return None if self.axis is None else as_tuple(self.axis)

    @property
    def _pairs(self) -> tuple[Any, ...]:
        widths = self.padding if isinstance(self.padding, tuple) else (self.padding,) * 2
        return widths if any(isinstance(pair, tuple) for pair in widths) else (widths,)

    def check(self) -> None:
        valid = all(
            len(pair) == 2 and all(type(width) is int and width >= 0 for width in pair)
            for pair in map(as_tuple, self._pairs)
        )
        self.require("padding", valid, "a width from 0 up, (before, after) or a pair for each axis")
        self.require("value", self.mode == "constant" or self.value == 0, "left out in this mode")

    def forward(self, scope: Scope, x: Array) -> Array:
        axes = _spatial_axes(x) if self.axis is None else distinct_axes(scope, self.axis)
        if len(self._pairs) not in (1, len(axes)):
            raise ShapeError(f"it pads the axes {axes}, so give one pair, or one for each.")
        by_axis = dict(zip(axes, itertools.cycle(self._pairs)))
        widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
        if self.mode == "reflect" and any(max(by_axis[a]) > 64 * x.shape[a] for a in axes):
            raise ShapeError("a reflection may be at most 64 times as wide as its axis.")
        if self.mode != "constant":
            return jnp.pad(x, widths, self.mode)
        fill = np.array(self.value).astype(x.dtype)
        if not is_float(x.dtype) and fill != self.value:
            raise ShapeError(f"the input is {x.dtype}, which cannot hold {self.value}.")
        return jnp.pad(x, widths, constant_values=fill)


class Resize(Layer):
    """Resamples the axes between the batch and the channels, with pixel centres at half steps.

    Attributes:
        size: The new size of all those axes, or of each.
        scale: A factor for all or for each, in place of `size`. Sizes are rounded down.
        antialias: Whether `"linear"` and `"cubic"` smooth the input when they shrink it.
    """

    size: int | tuple[int, ...] | None = None
    scale: float | tuple[float, ...] | None = None
    method: Literal["nearest", "linear", "cubic"] = "nearest"
    antialias: bool = False

    computes_in = "full"
    floats_only = True
    mixes_rows = False

    def check(self) -> None:
        self.require("size", (self.size is None) != (self.scale is None), "given, or else scale")
        self.require_positive("size")
        valid = all(type(s) in (int, float) and 0 < s < math.inf for s in as_tuple(self.scale))
        self.require("scale", self.scale is None or valid, "above 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        old = [x.shape[axis] for axis in _spatial_axes(x)]
        option: Any = self.scale if self.size is None else self.size
        new = option if isinstance(option, tuple) else (option,) * len(old)
        if len(new) != len(old):
            raise ShapeError(f"it resizes {len(old)} axes, so give one number, or one for each.")
        if self.size is None:
            # 0.29 * 100 falls just short of 29.
            new = tuple(math.floor(round(n * by, 6)) for n, by in zip(old, new, strict=True))
        y: Array = jax.image.resize(x, (x.shape[0], *new, x.shape[-1]), self.method, self.antialias)
        return y
