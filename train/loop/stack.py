"""Gathering a stream's batches, so that one call to the device runs many steps."""

import time

import jax
import numpy as np

from axonal.data import Batch
from axonal.data.batch import count, row_bytes
from axonal.train.devices import host_batches
from axonal.train.loop.capacity import zeros


class BatchStack:
    """A stream's batches of one shape, copied into buffers of a fixed capacity.

    Attributes:
        arrays: The buffers, each `(capacity, rows, ...)`. Short batches are padded to `size` rows.
        rows: The real rows of each batch, `(capacity,)`.
        steps: The number of batches so far.
    """

    def __init__(self, first: Batch, size: int | None) -> None:
        self.padded = size is not None
        self._size = size or 0
        self._form = self._form_of(first)
        rows = max(count(first), self._size)
        capacity = host_batches.capacity(row_bytes(first) * rows)
        self.arrays = jax.tree.map(lambda x: zeros((capacity, rows, *x.shape[1:]), x.dtype), first)
        self.rows = np.zeros(capacity, np.int32)
        self.steps = 0
        self._deadline = time.monotonic() + host_batches.CHUNK_SECONDS

    def _form_of(self, batch: Batch) -> object:
        leaves, structure = jax.tree.flatten(batch)
        return structure, [(max(len(x), self._size), x.shape[1:], x.dtype) for x in leaves]

    def takes(self, batch: Batch) -> bool:
        return bool(self._form_of(batch) == self._form)

    def add(self, batch: Batch) -> None:
        for buffer, x in zip(jax.tree.leaves(self.arrays), jax.tree.leaves(batch), strict=True):
            slot = buffer[self.steps]
            slot[...] = x if len(x) == len(slot) else x[np.arange(len(slot)) % len(x)]
        self.rows[self.steps] = count(batch)
        self.steps += 1

    def is_due(self) -> bool:
        return self.steps == len(self.rows) or time.monotonic() > self._deadline
