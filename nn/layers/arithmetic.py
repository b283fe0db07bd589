"""Elementwise arithmetic: what `+`, `-`, `*` and `/` on nodes add to the graph."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Pointwise
from axonal.nn.precision import is_float
from axonal.nn.scope import Scope

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def _operand(scope: Scope, x: Array, floating: bool) -> Array:
    """Integers are widened first, since arithmetic on narrow ids or on bools overflows."""
    if floating:
        return x.astype(scope.dtype)
    return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x


def check_broadcast(*inputs: Array) -> None:
    """Raise unless arrays have equal rank, and on each axis equal sizes or 1."""
    if len({x.ndim for x in inputs}) > 1:
        raise ShapeError("the inputs need equal rank. Add axes of size 1 with nn.Reshape.")
    if any(len(set(sizes) - {1}) > 1 for sizes in zip(*(x.shape for x in inputs), strict=True)):
        raise ShapeError("on each axis the sizes must be equal, or 1.")


class _Combine(Pointwise):
    # Keeping the inputs' width lets data be shifted or scaled before it is rounded.
    computes_in = "input"
    symbol: ClassVar[str]

    def forward(self, scope: Scope, first: Array, second: Array, *rest: Array) -> Array:
        inputs = first, second, *rest
        check_broadcast(*inputs)
        floating = self.symbol == "/" or any(is_float(x.dtype) for x in inputs)
        operands = [_operand(scope, x, floating) for x in inputs]
        return functools.reduce(_OPERATORS[self.symbol], operands)


class Add(_Combine):
    """The sum of two or more nodes of equal rank; axes of size 1 broadcast."""

    symbol = "+"


class Subtract(_Combine):
    """The first node minus the others."""

    symbol = "-"


class Multiply(_Combine):
    """The elementwise product of two or more nodes."""

    symbol = "*"


class Divide(_Combine):
    """The first node divided by the others."""

    symbol = "/"


BY_SYMBOL = {layer.symbol: layer for layer in (Add, Subtract, Multiply, Divide)}


class Arithmetic(Pointwise):
    """A node combined with a scalar: `x - 1`, or `1 - x` if `reflected`."""

    symbol: Literal["+", "-", "*", "/"]
    scalar: float
    reflected: bool = False
    computes_in = "input"

    def check(self) -> None:
        self.require("scalar", math.isfinite(self.scalar), "finite")
        by_zero = self.symbol == "/" and not self.reflected and self.scalar == 0
        self.require("scalar", not by_zero, "a divisor other than 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        floating = self.symbol == "/" or is_float(x.dtype) or isinstance(self.scalar, float)
        operands = _operand(scope, x, floating), float(self.scalar) if floating else self.scalar
        result: Array = _OPERATORS[self.symbol](*(operands[::-1] if self.reflected else operands))
        return result
