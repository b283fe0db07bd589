"""Reductions over axes given by number or by name. Masked positions take no part."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Axis, Layer
from axonal.nn.layers.normalization import moments
from axonal.nn.layers.shape import as_tuple, distinct_axes
from axonal.nn.precision import is_float
from axonal.nn.scope import Scope

Axes = tuple[int, ...]


class Reduction(Layer):
    """Reduces one axis or several.

    Attributes:
        keepdims: Whether the axes stay, with size 1.
    """

    axis: Axis | tuple[Axis, ...] = -1
    keepdims: bool = False

    computes_in: ClassVar[Literal["compute", "full", "input"]] = "full"
    mixes_rows = False

    @property
    def mixed_axes(self) -> Sequence[Axis]:
        return as_tuple(self.axis)

    def forward(self, scope: Scope, x: Array) -> Array:
        axes = distinct_axes(scope, self.axis)
        x = x.astype(scope.dtype) if self.computes_in == "full" else x
        y = self.reduce(x, axes, scope.mask())
        return y if self.keepdims else y.squeeze(axes)

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        """The result over the real positions, with the rank of `x`."""
        raise NotImplementedError


class Sum(Reduction):
    """The sum along axes, in full precision."""

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return jnp.sum(x, axes, keepdims=True, where=mask)


class Product(Reduction):
    """The product along axes, in full precision."""

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return jnp.prod(x, axes, keepdims=True, where=mask)


class Mean(Reduction):
    """The mean along axes, in full precision; 0 where no position is real."""

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return moments(x, axes, mask)[1]


class Variance(Reduction):
    """The mean squared distance from the mean along axes; 0 where no position is real."""

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return moments(x, axes, mask)[2]


def _extreme(x: Array, axes: Axes, mask: Array | None, largest: bool) -> Array:
    pick = jnp.max if largest else jnp.min
    if mask is None:
        return pick(x, axes, keepdims=True)
    if is_float(x.dtype) or x.dtype == jnp.bool_:
        low, high = (-np.inf, np.inf) if is_float(x.dtype) else (0, 1)
    else:
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    y = pick(jnp.where(mask, x, np.array(low if largest else high, x.dtype)), axes, keepdims=True)
    return jnp.where(mask.any(axes, keepdims=True), y, np.zeros((), x.dtype))


class Max(Reduction):
    """The largest value along axes; 0 where no position is real. Ties share the gradient."""

    computes_in = "input"

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return _extreme(x, axes, mask, largest=True)


class Min(Reduction):
    """The smallest value along axes; 0 where no position is real. Ties share the gradient."""

    computes_in = "input"

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        return _extreme(x, axes, mask, largest=False)


class ArgMax(Reduction):
    """The position of the first largest real value along one axis, as int32."""

    computes_in = "input"
    floats_only = True

    def reduce(self, x: Array, axes: Axes, mask: Array | None) -> Array:
        if len(axes) > 1:
            raise ShapeError("it takes one axis. Join several with nn.Reshape first.")
        x = x if mask is None else jnp.where(mask, x, -jnp.inf)
        return jnp.argmax(x, axes[0], keepdims=True).astype(jnp.int32)
