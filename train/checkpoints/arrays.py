"""Reading a checkpoint's arrays, whichever files hold them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from axonal.core.errors import CheckpointError, brief
from axonal.nn.host_arrays import HostArray
from axonal.train.checkpoints import orbax_files, tensor_file

FOLDER, FILE, FROZEN_FILE = "arrays", "arrays/arrays.safetensors", "frozen.safetensors"
_GROUP_BYTES = 64 << 20


class StoredArrays:
    """A checkpoint's arrays. They are read a few at a time, so the host never holds them all."""

    def __init__(self, checkpoint: Path, manifest: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._sizes = dict(_sizes(manifest))
        self._changing: list[str] = manifest["arrays"]
        self._frozen: list[str] = manifest.get("frozen", [])
        self._groups: dict[bool, dict[str, HostArray]] = {}

    def __getitem__(self, name: str) -> HostArray:
        is_frozen = name in self._frozen
        if name not in self._groups.get(is_frozen, ()):
            self._groups.pop(is_frozen, None)
            try:
                self._groups[is_frozen] = self._read(name, is_frozen)
            except Exception as error:
                raise CheckpointError(
                    f"cannot read the arrays of {self._checkpoint} ({brief(error)})."
                ) from error
        return self._groups[is_frozen][name]

    def holds(self, name: str, array: Any) -> bool:
        """Whether the stored array of this name equals all that this host has of an array."""
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            shards = array.addressable_shards
            return all(tensor_file.same_bytes(self[name][s.index], s.data) for s in shards)
        return tensor_file.same_bytes(self[name], array)

    def _read(self, first: str, is_frozen: bool) -> dict[str, HostArray]:
        names = self._group(self._frozen if is_frozen else self._changing, first)
        if is_frozen:
            return tensor_file.read(self._checkpoint / FROZEN_FILE, names)
        if (self._checkpoint / FILE).exists():
            return tensor_file.read(self._checkpoint / FILE, names)
        return orbax_files.read(self._checkpoint / FOLDER, names)

    def _group(self, names: Sequence[str], first: str) -> Sequence[str]:
        """An array's name, and those after it that fit in the same read."""
        later = names[names.index(first) :]
        ends = np.cumsum([self._sizes[name] for name in later])
        return later[: max(1, int(np.sum(ends <= _GROUP_BYTES)))]


def _sizes(value: object) -> Iterator[tuple[str, int]]:
    """About how many bytes each array takes, from the records anywhere in a manifest."""
    if isinstance(value, dict) and isinstance(value.get("array"), str):
        yield value["array"], 4 * math.prod(value["shape"])
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _sizes(part)
