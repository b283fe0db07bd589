"""A checkpoint's arrays in a safetensors file."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from axonal.nn.host_arrays import HostArray


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write arrays that this host holds whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({name: _storable(x) for name, x in arrays.items()}, path)
    with contextlib.suppress(OSError):  # safetensors leaves the file to its owner alone.
        path.chmod(path.parent.stat().st_mode & 0o666)


def link(path: Path, earlier: Path, arrays: Mapping[str, Any]) -> bool:
    """Make `path` a hard link to an earlier file, if that holds just these arrays."""
    try:
        with safetensors.safe_open(earlier, "numpy", backend="pread") as file:
            if set(file.keys()) != set(arrays):
                return False
            # A handler may have changed a frozen weight, or the disk the file.
            if not all(same_bytes(file.get_tensor(name), x) for name, x in arrays.items()):
                return False
        os.link(earlier, path)
    except (OSError, safetensors.SafetensorError):  # Missing, damaged, or no hard links here.
        return False
    return True


def read(path: Path, names: Iterable[str]) -> dict[str, HostArray]:
    """Some arrays of a file. One of a dtype that safetensors lacks comes back as its bytes."""
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        return {name: file.get_tensor(name) for name in names}


def same_bytes(first: Any, second: Any) -> bool:
    """Whether two arrays hold the same bytes."""
    return np.array_equal(_as_bytes(first), _as_bytes(second))


def _storable(array: Any) -> HostArray:
    is_plain = array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.itemsize <= 8
    if is_plain or array.dtype.name in ("bfloat16", "complex64"):
        # safetensors writes wrong data for an array that is not C-contiguous.
        return np.asarray(array, order="C")
    return _as_bytes(array)


def _as_bytes(array: Any) -> HostArray:
    return np.ravel(np.asarray(array)).view(np.uint8)
