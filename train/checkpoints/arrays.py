"""A checkpoint's arrays on disk."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

_OWN_FILE = "arrays.safetensors"


def needs_own_file(hosts: int) -> bool:
    """Whether a run has one process of several. Orbax writes NumPy arrays only from process 0."""
    return hosts < int(jax.process_count())


def start_writing(folder: Path, arrays: dict[str, Any], own_file: bool) -> Callable[[], None]:
    """Begin to write, and give the function that finishes, which may run in another thread."""
    if own_file:
        on_host = {name: np.array(array, order="C") for name, array in arrays.items()}
        folder.mkdir(parents=True)
        return lambda: safetensors.numpy.save_file(on_host, folder / _OWN_FILE)
    import orbax.checkpoint as ocp

    checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=3600)
    checkpointer.save(folder, args=ocp.args.PyTreeSave(arrays))
    finish: Callable[[], None] = checkpointer.close
    return finish


def read(folder: Path, names: Sequence[str]) -> dict[str, Any]:
    """The arrays in NumPy, which keeps their dtypes whatever JAX's mode. No other process waits."""
    if (folder / _OWN_FILE).exists():
        return safetensors.numpy.load_file(folder / _OWN_FILE)
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    how = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    with quiet():
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
        return dict(checkpointer.restore(folder, restore_args=how))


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
