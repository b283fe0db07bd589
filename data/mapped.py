"""Reading memory maps in large blocks, so that memory does not grow with the file."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from axonal.data.batch import Array, Batch, each, leaves
from axonal.data.dataset import Plan
from axonal.data.splits import Ids, expand

BLOCKS = 128  # How many stretches of the file meet in one shuffle buffer.
READ_BYTES = 1 << 20
ID_BYTES = 48  # The index arrays that order a buffer, per row.


def memory_map(array: Any) -> "np.memmap[Any, Any] | None":
    """The memory map that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def pools(ids: Ids, plan: Plan, epoch: int, row_bytes: int) -> Iterator[Array]:
    """An epoch's ids, a buffer at a time: random blocks of neighbours, mixed together."""
    rows = max(1, plan.buffer_bytes // (row_bytes + ID_BYTES))
    if plan.seed is None:
        rows = max(1, min(rows, 4 * READ_BYTES // (row_bytes + ID_BYTES)))
        yield from (expand(ids[i : i + rows]) for i in range(0, len(ids), rows))
        return
    block = max(1, rows // BLOCKS)
    starts = plan.random(epoch, 1).permutation(np.arange(0, len(ids), block))
    random = plan.random(epoch)
    # Buffers of equal size: a small last one would be poorly mixed.
    for chosen in np.array_split(starts, min(len(starts), -(-len(ids) // rows))):
        blocks = [expand(ids[start : start + block]) for start in np.sort(chosen)]
        yield random.permutation(np.concatenate(blocks))


def read(arrays: Batch, gather: Callable[[Batch, Any], Batch], ids: Array, row_bytes: int) -> Batch:
    """Copy the examples of ascending `ids` into memory, giving back the pages as it goes."""
    empty = gather(arrays, ids[:0])
    pool = each(lambda a: np.empty((len(ids), *a.shape[1:]), a.dtype.newbyteorder("=")), empty)
    maps = [m for _, array in leaves(arrays) if (m := memory_map(array)) is not None]
    step = max(1, READ_BYTES // row_bytes)
    for first in range(0, len(ids), step):
        part = gather(arrays, ids[first : first + step])
        for (_, into), (_, values) in zip(leaves(pool), leaves(part), strict=True):
            into[first : first + step] = values
        for mapping in maps:
            _release(mapping)
    return pool


def _release(array: "np.memmap[Any, Any]") -> None:
    # The system still caches the pages. A copy-on-write map would lose its edits.
    if array.mode != "c" and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):
            array.base.madvise(mmap.MADV_DONTNEED)
