"""Plain values as text that is equal only for equal values."""

import enum
import os
from typing import Any

import jax
import numpy as np

from axonal.core.hardware.mesh import is_key
from axonal.identity.digests import array_digest

_PLAIN = type(None), bool, int, float, complex, str, bytes, range, type(...)


def literal_text(value: object) -> str | None:
    """A number, string, dtype or array as text, and None for anything else.

    Unlike `==`, the text tells 1 from 1.0 and True, and 0.0 from -0.0. An absolute path is no
    literal: it says where something is, and no file that Axonal writes may hold one.
    """
    if isinstance(value, str) and os.path.isabs(value):
        return None
    if type(value) in _PLAIN or isinstance(value, np.generic | enum.Enum):
        return repr(value)
    if isinstance(value, np.dtype):
        return repr(value.name)
    if is_array(value):
        return _array_text(value)
    return None


def is_array(value: object) -> bool:
    """Whether this is an array whose values can be read here."""
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return False
    if isinstance(value, jax.Array):
        return not value.is_deleted() and value.is_fully_addressable
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _array_text(array: Any) -> str:
    values = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    if not values.ndim:
        return f"{array.dtype.name}({values.item()!r})"
    return f"{array.dtype.name}{list(array.shape)} {array_digest(values)}"
