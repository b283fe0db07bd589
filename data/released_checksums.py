"""A dataset's checksum as checkpoints of formats 2 and 3 recorded it, for resuming those."""

import os
import zlib
from contextlib import suppress

import numpy as np

from axonal.data.batch import Array, Batch, leaves, row_bytes
from axonal.data.dataset import Dataset, pipeline
from axonal.data.images.image_dataset import Images
from axonal.data.sources import memory_maps
from axonal.data.sources.indexed import Indexed
from axonal.data.sources.sequences import Sequences
from axonal.data.splits import Ids, expand


def released_checksum(dataset: Dataset) -> str | None:
    """It covers 256 rows of data on disk, the sizes of image files, and nothing of a loader."""
    source = pipeline(dataset).source
    if isinstance(source, Images):
        sizes = np.zeros(len(source.ids), np.int64)
        for place, id in enumerate(expand(source.ids)):
            with suppress(OSError):  # A missing file is reported when it is read.
                sizes[place] = os.path.getsize(source.paths[id])
        return _crc32(sizes, np.frombuffer(_of_indexed(source).encode(), np.uint8))
    if isinstance(source, Sequences):
        inputs, targets, _ = source.axes[0].values
        return _of_batches(source.ids, Batch(next(iter(inputs.values())), targets), source.arrays)
    return _of_indexed(source) if isinstance(source, Indexed) else None


def _of_indexed(source: Indexed) -> str:
    if not source.on_disk:
        return _of_batches(source.ids, source.arrays)
    ids = expand(source.ids[:: max(1, len(source.ids) // 256)])
    return _of_batches(
        ids, memory_maps.read(source.arrays, source.gather, ids, row_bytes(source.arrays))
    )


def _of_batches(ids: Ids, *batches: Batch) -> str:
    arrays = (array for batch in batches for _, array in leaves(batch))
    return _crc32(expand(ids).astype(np.int64), *arrays)


def _crc32(*arrays: Array) -> str:
    value = zlib.crc32(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        step = max(1, (1 << 22) // max(1, array[:1].nbytes))
        for first in range(0, len(array), step):
            block = np.ascontiguousarray(array[first : first + step])
            value = zlib.crc32(block.reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"
