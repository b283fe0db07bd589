"""Arrays built a block at a time, in memory or in a temporary file."""

import tempfile
from typing import IO

import numpy as np

from axonal.core.errors import DataError, brief
from axonal.data.batch import Array
from axonal.data.sources.memory_maps import blocks


class Spool:
    """Collects blocks of rows. The file has no name, so it vanishes with the array."""

    def __init__(self, on_disk: bool) -> None:
        self.on_disk = on_disk
        self.blocks: list[Array] = []
        self.file: IO[bytes] | None = None
        self.rows = 0

    def add(self, block: Array) -> None:
        if self.file and block.dtype != self.blocks[0].dtype:
            block = block.astype(np.result_type(block, self.blocks[0]))
            self._widen(block.dtype)
        self.rows += len(block)
        if not self.on_disk:
            self.blocks.append(block)
            return
        self.blocks = [block[:0].copy()]
        try:
            self.file = self.file or tempfile.TemporaryFile(prefix="axonal-")  # noqa: SIM115
            self.file.write(np.ascontiguousarray(block).data)
            self.file.flush()
        except OSError as error:
            raise DataError(
                f"cannot keep the streamed table in {tempfile.gettempdir()} ({brief(error)}).\n"
                "Set TMPDIR to a folder on a disk with room for its numbers."
            ) from None

    def _widen(self, dtype: np.dtype[np.generic]) -> None:
        """A file has one dtype, so a wider block has the earlier ones written again."""
        if dtype != self.blocks[0].dtype:
            earlier, self.file, self.rows = self.finish(), None, 0
            for block in blocks(earlier, range(len(earlier))):
                self.add(block.astype(dtype))

    def finish(self) -> Array:
        if self.file is None:
            return self.blocks[0] if len(self.blocks) == 1 else np.concatenate(self.blocks)
        with self.file:
            like = self.blocks[0]
            shape = (self.rows, *like.shape[1:])
            return np.asarray(np.memmap(self.file, like.dtype, "r", shape=shape))
