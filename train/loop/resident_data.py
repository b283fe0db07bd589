"""The arrays of datasets in memory that a run keeps on its devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from axonal.core.hardware import memory
from axonal.data import Batch
from axonal.nn import host_arrays
from axonal.nn.host_arrays import HostArray
from axonal.train.devices.placement import Placement
from axonal.train.loop import capacity

_MOST_OF_DEVICE = 1 / 3  # The state and the step need the rest of its memory.


class ResidentData:
    """Places each array once, however many datasets read it, as both parts of a split do."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # Holding the host's array keeps its id from being used again.
        self._placed: dict[tuple[int, np.dtype[Any]], tuple[HostArray, Any]] = {}

    @property
    def nbytes(self) -> int:
        """The bytes that the arrays take on each device, less their spare rows."""
        return sum(array.size * placed.itemsize for array, placed in self._placed.values())

    def place(self, arrays: Batch, checked: Batch) -> Batch | None:
        """The arrays in the dtypes of a checked batch, or None if they would take too much room."""
        leaves, structure = jax.tree.flatten(arrays)
        dtypes = jax.tree.leaves([*map(_dtypes, arrays, checked)])
        keys = [(id(array), dtype) for array, dtype in zip(leaves, dtypes, strict=True)]
        new = {key: x for key, x in zip(keys, leaves, strict=True) if key not in self._placed}
        size = self.nbytes + sum(array.size * dtype.itemsize for (_, dtype), array in new.items())
        if (room := memory.capacity(self._placement.devices[0])) and size > _MOST_OF_DEVICE * room:
            return None
        # Spare rows can double an array, so they are kept only where there is room for that.
        spare = not room or 2 * size <= _MOST_OF_DEVICE * room
        for key, array in new.items():
            rows = capacity.data_rows(array, key[1]) if spare else len(array)
            self._placed[key] = array, self._placement.place(capacity.padded(array, rows, key[1]))
        placed: Batch = jax.tree.unflatten(structure, [self._placed[key][1] for key in keys])
        return placed


def _dtypes(base: Any, like: Any) -> Any:
    if isinstance(base, Mapping):
        return {key: _dtypes(base[key], (like or {}).get(key)) for key in base}
    if base is None:
        return None
    return base.dtype if like is None else host_arrays.narrow(base[:0], like.dtype).dtype
