"""Arrays with room to spare, so that data of another length fits the same compiled program."""

import math
from typing import Any

import numpy as np

from axonal.nn.host_arrays import UNROUNDED, HostArray, narrow

_LEAST_ROWS, _LEAST_BYTES = 1 << 17, 8 << 20
_DOUBLING_BYTES = 256 << 20
_LEAST_IDS, _MOST_IDS = 1 << 16, 1 << 20
_LEAST_STEPS = 64


def rounded(count: int, doubling: int) -> int:
    """Round up to a power of two. Above `doubling`, use eight sizes between two powers."""
    power = 1 << max(count - 1, 0).bit_length()
    step = power if count <= doubling else max(1, power // 16)
    return -(-count // step) * step


def data_rows(array: HostArray, dtype: np.dtype[Any]) -> int:
    """The rows to allocate for a dataset's array. No batch reads the spare ones."""
    row = max(1, math.prod(array.shape[1:]) * dtype.itemsize)
    return max(min(_LEAST_ROWS, _LEAST_BYTES // row), rounded(len(array), _DOUBLING_BYTES // row))


def batch_rows(size: int, examples: int) -> int:
    """The rows of a padded batch: its `size`, or fewer if the dataset is smaller than that."""
    return min(size, rounded(examples, 128))


def chunk_steps(size: int) -> int:
    """The batches for which a chunk has room: enough that its fixed cost does not count."""
    return max(1, min(max(_LEAST_IDS // size, _LEAST_STEPS), _MOST_IDS // size))


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """An array that a CPU takes over without a copy, so that unwritten rows take no memory."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


def padded(array: HostArray, rows: int, dtype: np.dtype[Any] | None = None) -> HostArray:
    """A copy of an array, followed by rows of zeros."""
    result = zeros((rows, *array.shape[1:]), dtype or array.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result[: len(array)] = narrow(array, UNROUNDED) if result.dtype == UNROUNDED else array
    return result
