"""Digests of text and arrays. They tell values apart, and are no defence against forgery."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

_BLOCK_BYTES = 4 << 20


def digest(*parts: object) -> str:
    """A digest of literals, which may be nested in tuples, lists and dicts."""
    return "#" + xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace"))


def array_digest(array: NDArray[Any]) -> str:
    """A digest of an array's dtype, shape and values."""
    rows = np.atleast_1d(array)
    step = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
    blocks = (as_bytes(rows[first : first + step]) for first in range(0, len(rows), step))
    return digest(array.dtype.name, array.shape, bytes_digest(blocks))


def bytes_digest(blocks: Iterable[bytes | memoryview]) -> str:
    """A digest of some bytes, however they are cut into blocks."""
    hasher = xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
    return "#" + hasher.hexdigest()


def as_bytes(array: NDArray[Any]) -> memoryview:
    """An array's values in C order and the machine's byte order, copied only if need be."""
    plain = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return plain.reshape(-1).view(np.uint8).data
