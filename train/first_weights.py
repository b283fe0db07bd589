"""Telling a run's first weights from others, to within rounding.

A script draws its first weights again at each restart, and another processor may round them
otherwise. So each array is reduced to its norm and one random projection, and not to a digest.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from axonal.core.hardware.mesh import is_key
from axonal.identity.differences import Difference
from axonal.nn.host_arrays import HostArray
from axonal.nn.precision import is_float

Sketches = dict[str, list[float]]
"""For each array by name: its norm, its projection, and how far those may be off."""

_BLOCK = 1 << 16
# Shares of the norm. In half precision, a value that is rounded the other way moves much further.
_TOLERANCE, _HALF_TOLERANCE = 1e-6, 1e-4


def differences(saved: Mapping[str, Sequence[float]], current: Sketches) -> list[Difference]:
    """A row for the arrays of the same name whose values differ, if any do."""
    changed = [
        name for name in current if name in saved and not _is_close(saved[name], current[name])
    ]
    if not changed:
        return []
    more = f" and {len(changed) - 1} more" * (len(changed) > 1)
    sides = (f"norm {side[changed[0]][0]:.7g}" for side in (saved, current))
    return [Difference(f"first weights: {changed[0]}{more}", *sides)]


def sketch(array: Any) -> list[float]:
    """One entry of `Sketches`, for an array that this host holds whole."""
    values = np.asarray(jax.random.key_data(array) if is_key(array) else array).reshape(-1)
    is_half = is_float(values.dtype) and values.itemsize < 4
    squares = projection = 0.0
    for number, first in enumerate(range(0, len(values), _BLOCK)):
        part = values[first : first + _BLOCK]
        block = (part.real + math.pi * part.imag if part.dtype.kind == "c" else part).astype(float)
        if not np.isfinite(block).all():  # As for a best loss so far.
            block = np.nan_to_num(block, nan=1, posinf=2, neginf=-2)
        squares += float(np.einsum("i,i", block, block))
        projection += math.cos(number) * float(np.einsum("i,i", block, _direction()[: len(block)]))
    norm = math.sqrt(squares)
    return [norm, projection, norm * (_HALF_TOLERANCE if is_half else _TOLERANCE)]


@functools.cache
def _direction() -> HostArray:
    return np.random.RandomState(0).standard_normal(_BLOCK)  # NumPy never changes this stream.


def _is_close(saved: Sequence[float], current: Sequence[float]) -> bool:
    *numbers, tolerance = saved
    return bool(np.allclose(numbers, current[:-1], rtol=0, atol=tolerance))
