"""Checks on the values of host arrays, made where data enters so that the hot loop needs none."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array
from numpy.typing import NDArray

from axonal.core.errors import DataError, brief
from axonal.core.extras import from_torch
from axonal.nn.precision import DType, is_float

HostArray = NDArray[Any]

EitherArray = TypeVar("EitherArray", Array, HostArray)
"""For code that works alike on the device and on the host."""

UNROUNDED = np.dtype(np.complex64)
"""A float32 with what rounding took from it. See `execution/unrounded.py`."""

Locate = Callable[[tuple[int, ...]], str]
"""Words where an element, given by its full index, came from."""


def locate_from(first_row: int = 0) -> Locate:
    """Words an index as a row, counted from `first_row`, and a column or position."""

    def locate(index: tuple[int, ...]) -> str:
        row, *rest = index
        within = f", position {tuple(rest)}" if rest[1:] else f", column {rest[0]}" if rest else ""
        return f"row {first_row + row}{within}"

    return locate


def as_numbers(value: object, what: str) -> HostArray:
    """`value` as a NumPy array of real numbers."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError(f"{what} has masked entries. Fill or drop them first.")
    try:
        array = np.asarray(from_torch(value))
    except TypeError as error:
        raise DataError(f"{what} is not an array ({brief(error)}).") from None
    except ValueError:
        raise DataError(f"{what} is not an array: its rows differ in length.") from None
    if array.dtype.kind not in "biuf" and not is_float(array.dtype):
        kind = "text" if array.dtype.kind in "SUT" else f"values of dtype {array.dtype}"
        raise DataError(
            f"{what} holds {kind}, not real numbers. Convert it first; data.from_table turns "
            "text columns into ids."
        )
    return array


def refuse(bad: HostArray, array: HostArray, what: str, locate: Locate, problem: str) -> None:
    """Raise a `DataError` about the first element of `array` where `bad` is true."""
    if bad.any():
        index = first(bad)
        raise DataError(f"{what} has {array[index]} at {locate(index)}: {problem}")


def first(flags: HostArray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def convert(array: HostArray, dtype: DType, what: str, locate: Locate) -> HostArray:
    """Check that every value is finite and survives in `dtype`, and narrow the array to it."""
    if array.dtype.kind not in "biu" and not np.isfinite(array).all():
        fix = "values must be finite. Drop or fill that row."
        refuse(~np.isfinite(array), array, what, locate, fix)
    if array.dtype == dtype or array.dtype.kind == "b":
        return narrow(array, dtype)
    if dtype.kind == "f":
        result = narrow(array, dtype)
        if result is not array and not np.isfinite(result).all():
            fix = f"it is too large for {dtype}. Scale the data, or use precision='float64'."
            refuse(~np.isfinite(result), array, what, locate, fix)
        return result
    if array.dtype.kind not in "iu":
        refuse(array != np.round(array), array, what, locate, "whole numbers are needed here.")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    outside = (array < low) | (array >= high + 1)
    refuse(outside, array, what, locate, f"{dtype} holds only {low} to {high}.")
    return narrow(array, dtype)


def narrow(array: HostArray, dtype: DType) -> HostArray:
    """Cast to `dtype`, unless the device can widen the array exactly: uint8 images stay uint8."""
    if array.dtype == dtype or (
        dtype.kind == "f" and array.dtype.itemsize < 4 and array.dtype.isnative
    ):
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if dtype == UNROUNDED:
            result.imag = array - result.real
    return result
