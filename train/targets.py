"""What a loss or metric needs of its target, and the checks that follow from that."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn import host_arrays
from axonal.nn.host_arrays import EitherArray, HostArray, Locate
from axonal.nn.precision import DType, is_float

Dims = tuple[int, ...]


class Target(NamedTuple):
    """The form and the valid values of a target.

    Attributes:
        shape: The shape in which the function receives it: the given one, up to axes of size 1.
        integer: True for labels, false for floating values, `None` for either as given.
        low: The least valid value.
        high: The greatest valid value.
        ignore: A label that marks positions which do not count.
        sums_to_one: Whether each row on the last axis is a probability distribution.
        choices: The only valid values, if there are just a few.
        fill: What stands in at positions that do not count, if not the usual value.
        advice: What a value out of range more likely means than a fault in the data.
    """

    shape: Dims
    integer: bool | None = False
    low: float = -math.inf
    high: float = math.inf
    ignore: int | None = None
    sums_to_one: bool = False
    choices: tuple[float, ...] = ()
    fill: float | None = None
    advice: str = ""


def matches(a: Dims, b: Dims) -> bool:
    """Whether two shapes are equal, but for a last axis of size 1."""
    return a == b or (*a, 1) == b or a == (*b, 1)


def like_prediction(prediction: Dims, given: Dims, **limits: Any) -> Target:
    """A value for each predicted value. Nothing is broadcast."""
    if not matches(prediction, given):
        raise ShapeError(
            f"it needs a target of the prediction's shape, {prediction}, but got {given}.\n"
            "Change the size of the last layer, or reshape the target."
        )
    return Target(prediction, **limits)


def classes(prediction: Dims, given: Dims, ignore: int | None = None) -> Target:
    """A label for each row of class scores, or a row of probabilities."""
    if len(prediction) < 2 or prediction[-1] < 2:
        raise ShapeError(
            f"it needs a score for each of two or more classes, but the prediction is {prediction}."
            "\nWith one output for two classes, use 'binary_cross_entropy'."
        )
    if given == prediction:
        return Target(prediction, low=0, high=1, sums_to_one=True)
    if given not in (prediction[:-1], (*prediction[:-1], 1)):
        raise ShapeError(
            f"for a prediction of {prediction} it needs labels of shape {prediction[:-1]} or "
            f"probabilities of shape {prediction}, but got {given}."
        )
    return Target(prediction[:-1], True, 0, prediction[-1] - 1, ignore)


def labels(prediction: Array, target: Array) -> Array:
    """The class at each position: the label, or the most probable one of a row."""
    return target if target.ndim < prediction.ndim else target.argmax(-1)


def line_up(array: EitherArray, ndim: int) -> EitherArray:
    """Reshape to `ndim` axes, by adding or removing axes of size 1 at the end."""
    return array.reshape((*array.shape, *(1,) * ndim)[:ndim])


def lines_up(shape: Dims, other: Dims, *, broadcast: bool = False) -> bool:
    """Whether an array of `shape` lines up with the leading axes of `other`."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return len(shape) <= len(other) and all(
        a == b or (broadcast and a == 1) for a, b in zip(shape, other, strict=False)
    )


_IGNORED = -100  # The label that PyTorch's losses leave out.


def check(y: HostArray, target: Target, what: str, locate: Locate) -> None:
    """Check the range of a finite target. Positions that do not count hold `filler`."""
    if target.integer:
        valid = f"the labels of {int(target.high) + 1} classes are 0 to {int(target.high)}."
        fix = f"{valid} Fix the label, or give the last layer more units."
        fix += "\nTo number a table's classes anew, read them with types={target: 'text'}."
        if (y == _IGNORED).any():
            fix = f"{valid} To leave {_IGNORED} out, use train.CrossEntropy(ignore={_IGNORED})."
    elif target.high == math.inf:
        fix = f"values must be {target.low:g} or more."
    else:
        fix = f"values must lie between {target.low:g} and {target.high:g}."
    fix = target.advice or fix
    if target.low > -math.inf or target.high < math.inf:
        host_arrays.refuse((y < target.low) | (y > target.high), y, what, locate, fix)
    if target.choices:
        fix = f"the valid values are {', '.join(f'{choice:g}' for choice in target.choices)}."
        host_arrays.refuse(~np.isin(y, target.choices), y, what, locate, target.advice or fix)
    if target.sums_to_one:
        sums = y.sum(-1, np.float64)
        fix = "each row of probabilities must sum to 1. For several labels a row, use "
        fix += "'binary_cross_entropy'."
        host_arrays.refuse(np.abs(sums - 1) > 0.02, sums, f"the sum of {what}", locate, fix)


def filler(target: Target) -> float:
    """A harmless value for positions that do not count: 1 is safe to divide by and to log."""
    if target.fill is not None:
        return target.fill
    if target.sums_to_one:
        return 1 / target.shape[-1]
    return 0 if target.integer else min(max(1, target.low), target.high)


def prepare(
    y: Array, target: Target, counted: Array | None, full: DType
) -> tuple[Array, Array | None]:
    """A traced target in the form that its function takes, and whether a label was invalid.

    Args:
        y: The target as it came.
        target: What the function needs.
        counted: False where the target does not count, and so may hold anything.
        full: The policy's full dtype.
    """
    y = y.reshape(target.shape)
    if target.integer is False or (target.integer is None and is_float(y.dtype)):
        y = y.astype(full)
    elif y.dtype.itemsize < 4:
        y = y.astype(full if is_float(y.dtype) else jnp.int32)
    if counted is not None:
        y = jnp.where(counted, y, jnp.asarray(filler(target)).astype(y.dtype))
    if not target.integer:
        return y, None
    low = max(int(target.low), 0) if y.dtype.kind == "u" else int(target.low)
    valid = (y >= low) & (y <= int(target.high))
    valid = valid & (y == jnp.round(y)) if is_float(y.dtype) else valid
    return jnp.where(valid, y, 0).astype(jnp.int32), ~valid.all()
