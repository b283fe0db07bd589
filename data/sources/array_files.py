"""IDX files, the format of MNIST, and `.npy` files."""

import gzip
import math
import os
import zlib
from pathlib import Path

import numpy as np

from axonal.core.errors import DataError, brief
from axonal.data.batch import Array

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_array(path: str | os.PathLike[str], *, stream: bool = False) -> Array:
    """Read a `.npy` or IDX file, gzipped or not, keeping its dtype.

    With `stream=True` the file is mapped rather than loaded, so it may be larger than memory.
    """
    path = Path(path).expanduser()
    try:
        with path.open("rb") as raw:
            is_gzipped = raw.read(2) == b"\x1f\x8b"
        if is_gzipped and stream:
            raise DataError(f"{path} is gzipped, so it cannot be streamed. Unpack it first.")
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
            magic = file.read(4)
            if magic == b"\x93NUM":
                file.seek(0)
                array: Array = np.load(path, "r") if stream else np.load(file)
                file.read(1)  # A gzip file's checksum is at its end.
                return array
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
                raise DataError(
                    f"{path} is not a .npy or IDX file: it starts with {magic!r}.\n"
                    "Use data.from_table for CSV and Parquet, and numpy.load for .npz."
                )
            dtype = np.dtype(_IDX_TYPES[magic[2]])
            shape = tuple(map(int, np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3])))
            body, offset = b"" if stream else file.read(), 4 + 4 * len(shape)
        size = path.stat().st_size - offset if stream else len(body)
        if size != (expected := math.prod(shape) * dtype.itemsize):
            raise ValueError(f"the shape {shape} takes {expected:,} bytes, found {size:,}")
        if stream:
            return np.memmap(path, dtype, "r", offset, shape)
        return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except (OSError, EOFError, ValueError, MemoryError, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read ({brief(error)}).\n"
            "It must be a whole file of numbers; if it is cut short or corrupt, copy it again."
        ) from None
