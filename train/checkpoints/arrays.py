"""A checkpoint's arrays on disk."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from axonal.errors import CheckpointError, brief
from axonal.train.checkpoints import frozen_file

_OWN_FILE = "arrays.safetensors"
_GROUP_BYTES = 64 << 20


def needs_own_file(hosts: int) -> bool:
    """Whether a run has one process of several. Orbax writes NumPy arrays only from process 0."""
    return hosts < int(jax.process_count())


def start_writing(folder: Path, arrays: dict[str, Any], own_file: bool) -> Callable[[], None]:
    """Begin to write, and give the function that finishes, which may run in another thread."""
    if own_file:
        on_host = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        folder.mkdir(parents=True)
        return lambda: safetensors.numpy.save_file(on_host, folder / _OWN_FILE)
    import orbax.checkpoint as ocp

    # Nothing changes these arrays, so Orbax need not copy them. Compressing would, for little gain.
    kinds = ocp.type_handlers
    registry = kinds.create_type_handler_registry(
        (np.ndarray, kinds.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, kinds.get_type_handler(jax.Array)),
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
    checkpointer = ocp.AsyncCheckpointer(handler, timeout_secs=3600)
    checkpointer.save(folder, args=ocp.args.PyTreeSave(arrays))
    finish: Callable[[], None] = checkpointer.close
    return finish


class StoredArrays(Mapping[str, Any]):
    """A checkpoint's arrays. They are read a few at a time, so the host never holds them all."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self._folder, self._sizes = folder, dict(_sizes(manifest))
        self._names: list[str] = manifest["arrays"]
        self._frozen = dict.fromkeys(manifest.get("frozen", ()))
        self._read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            try:
                if name in self._frozen:
                    return frozen_file.read(self._folder.parent, name)
                later, self._read = self._names[self._names.index(name) :], {}
                ends = np.cumsum([self._sizes[each] for each in later])
                self._read = _read(self._folder, later[: max(1, int(np.sum(ends <= _GROUP_BYTES)))])
            except Exception as error:
                raise CheckpointError(
                    f"cannot read the arrays of {self._folder.parent} ({brief(error)})."
                ) from error
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._names, *self._frozen])

    def __len__(self) -> int:
        return len(self._names) + len(self._frozen)


def _sizes(value: object) -> Iterator[tuple[str, int]]:
    """About how many bytes each array takes, from the records anywhere in a manifest."""
    if isinstance(value, dict) and isinstance(value.get("array"), str):
        yield value["array"], 4 * math.prod(value["shape"])
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _sizes(part)


def _read(folder: Path, names: Sequence[str]) -> dict[str, Any]:
    """The arrays in NumPy, which keeps their dtypes whatever JAX's mode. No other process waits."""
    if (folder / _OWN_FILE).exists():
        with safetensors.safe_open(folder / _OWN_FILE, "numpy") as file:
            return {name: file.get_tensor(name) for name in names}
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    how = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    with quiet():
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
        some = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), how, partial_restore=True)
        return dict(checkpointer.restore(folder, some))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop Orbax's log of a failure, which is raised anyway, and leave logging as it was."""

    def drop(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname or record.levelno < logging.WARNING

    logger = logging.getLogger("absl")
    logger.addFilter(drop)
    # absl calls `logging.basicConfig` if the root has no handler, which disables the user's call.
    stand_in = None if logging.root.handlers else logging.StreamHandler()
    if stand_in:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logger.removeFilter(drop)
        if stand_in:
            logging.root.removeHandler(stand_in)
