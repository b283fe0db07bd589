"""The file of a checkpoint's frozen parameters, which is a hard link wherever it has not changed.

Each checkpoint so stays whole by itself: it can be copied alone, and any other can be removed.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

NAME = "frozen.safetensors"


def write(folder: Path, arrays: Mapping[str, Any], earlier: Path | None) -> None:
    """Give a checkpoint these arrays, by a link to the file of an earlier one if that has them."""
    path = folder / NAME
    if earlier and _holds(earlier / NAME, arrays):
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(earlier / NAME, path)
            return
    safetensors.numpy.save_file({k: np.asarray(x, order="C") for k, x in arrays.items()}, path)
    with contextlib.suppress(OSError):  # safetensors leaves it to its owner alone.
        path.chmod(folder.stat().st_mode & 0o666)


def read(folder: Path, name: str) -> Any:
    """One array of a checkpoint's file."""
    with safetensors.safe_open(folder / NAME, "numpy") as file:
        return file.get_tensor(name)


def same_bits(first: Any, second: Any) -> bool:
    """Whether two arrays have the same dtype, shape and bytes."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    ours, theirs = (np.ravel(np.asarray(x)).view(np.uint8) for x in (first, second))
    return np.array_equal(ours, theirs)


def _holds(path: Path, arrays: Mapping[str, Any]) -> bool:
    """Compare the bytes: a handler may have changed a frozen weight, or the disk the file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            same_names = set(file.keys()) == set(arrays)
            return same_names and all(same_bits(file.get_tensor(k), x) for k, x in arrays.items())
    except Exception:  # Missing or damaged, and so to be written anew.
        return False
