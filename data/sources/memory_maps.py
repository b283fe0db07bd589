"""Reading memory maps in large blocks, so that memory does not grow with the file."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from axonal.data.batch import Array, Batch, each, leaves, take
from axonal.data.source import Batching
from axonal.data.splits import Ids, expand
from axonal.identity.digests import as_bytes, bytes_digest, digest

BLOCKS = 128  # How many stretches of the file meet in one shuffle buffer.
READ_BYTES = 1 << 20
MARGIN = 2 << 20  # Touching one page may map its neighbours this far away.
ID_BYTES = 48  # The index arrays that order a buffer, per row.


def memory_map(array: Any) -> "np.memmap[Any, Any] | None":
    """The memory map that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def pools(ids: Ids, batching: Batching, epoch: int, row_bytes: int) -> Iterator[Array]:
    """An epoch's ids, a buffer at a time: random blocks of neighbours, mixed together."""
    rows = max(1, batching.buffer_bytes // (row_bytes + ID_BYTES))
    if batching.seed is None:
        rows = max(1, min(rows, 4 * READ_BYTES // (row_bytes + ID_BYTES)))
        yield from (expand(ids[i : i + rows]) for i in range(0, len(ids), rows))
        return
    block = max(1, rows // BLOCKS)
    starts = batching.random(epoch, 1).permutation(np.arange(0, len(ids), block))
    random = batching.random(epoch)
    # Buffers of equal size: a small last one would be poorly mixed.
    for chosen in np.array_split(starts, min(len(starts), -(-len(ids) // rows))):
        blocks = [expand(ids[start : start + block]) for start in np.sort(chosen)]
        yield random.permutation(np.concatenate(blocks))


def read(arrays: Batch, gather: Callable[[Batch, Any], Batch], ids: Array, row_bytes: int) -> Batch:
    """Copy the examples of ascending `ids` into memory, giving back the pages as it goes."""
    empty = gather(arrays, ids[:0])
    pool = each(lambda a: np.empty((len(ids), *a.shape[1:]), a.dtype.newbyteorder("=")), empty)
    maps = [(a, m) for _, a in leaves(arrays) if (m := memory_map(a)) is not None]
    step, first = max(1, READ_BYTES // row_bytes), 0
    while first < len(ids):
        end = int(np.searchsorted(ids, ids[first] + step))
        stretch = slice(ids[first], ids[end - 1] + 1)
        dense = gather is take and stretch.stop - stretch.start == end - first
        part = gather(arrays, stretch if dense else ids[first:end])
        for (_, into), (_, values) in zip(leaves(pool), leaves(part), strict=True):
            into[first:end] = values
        for array, owner in maps:
            _release(array[stretch], owner)
        first = end
    return pool


def blocks(array: Array, rows: Ids) -> Iterator[Array]:
    """Copies of the given rows of an array, a few megabytes at a time."""
    size = max(1, array[:1].nbytes)
    step = max(1, 4 * READ_BYTES // (size + 8))
    for first in range(0, len(rows), step):
        yield read(Batch(array), take, expand(rows[first : first + step]), size).x


def rows_digest(array: Array, rows: Ids) -> str:
    """A digest of the given rows of an array, in memory or on disk."""
    is_one_run = rows[-1] - rows[0] + 1 == len(rows)
    parts = _views(array[rows[0] : rows[-1] + 1]) if is_one_run else blocks(array, rows)
    return digest(array.dtype.name, array.shape[1:], bytes_digest(map(as_bytes, parts)))


def _views(array: Array) -> Iterator[Array]:
    """An array a few megabytes at a time, without a copy, giving back the pages as it goes."""
    owner, step = memory_map(array), max(1, 16 * READ_BYTES // max(1, array[:1].nbytes))
    for first in range(0, len(array), step):
        yield array[first : first + step]
        if owner is not None:
            _release(array[first : first + step], owner)


def _release(view: Array, owner: "np.memmap[Any, Any]") -> None:
    """Unmap the pages round a view. The system still caches them."""
    mapping = owner.base
    # A copy-on-write map would lose its edits.
    if owner.mode == "c" or not isinstance(mapping, mmap.mmap) or not hasattr(mapping, "madvise"):
        return
    origin = byte_bounds(owner)[0] - owner.offset % mmap.ALLOCATIONGRANULARITY
    low, high = (address - origin for address in byte_bounds(view))
    start = max(0, low // MARGIN - 1) * MARGIN
    with suppress(OSError):
        mapping.madvise(mmap.MADV_DONTNEED, start, high + MARGIN - start)
