"""Arrays in Orbax's format: those that several hosts divide, and those of older checkpoints."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from axonal.nn.host_arrays import HostArray

_INDEX, _PROCESS_PREFIX = "manifest.ocdbt", "ocdbt.process_"


@contextlib.contextmanager
def writing(folder: Path, arrays: Mapping[str, Any]) -> Iterator[None]:
    """Begin to write. Leaving the block, in any thread, waits for the end. Every host calls it."""
    folder.parent.mkdir(exist_ok=True)
    with _quiet(), _plain_path(folder.parent) as parent:
        import orbax.checkpoint as ocp

        # Nothing changes these arrays, so Orbax need not copy them. Compressing would.
        kinds = ocp.type_handlers
        registry = kinds.create_type_handler_registry(
            (np.ndarray, kinds.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, kinds.get_type_handler(jax.Array)),
        )
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
        with contextlib.closing(ocp.AsyncCheckpointer(handler, timeout_secs=3600)) as checkpointer:
            checkpointer.save(parent / folder.name, args=ocp.args.PyTreeSave(dict(arrays)))
            yield
    if jax.process_index() == 0:
        (folder / "commit_success.txt").write_text("")  # Orbax put the folder's path there.


def read(folder: Path, names: Sequence[str]) -> dict[str, HostArray]:
    """Some arrays in NumPy, which keeps their dtypes whatever JAX's mode. No other host waits."""
    with _quiet(), _readable(folder) as path:
        import orbax.checkpoint as ocp

        process = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        request = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), as_numpy, partial_restore=True)
        return dict(ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path, request))


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Another path to a folder, if Orbax would take `[` for a pattern or `\\` for a separator."""
    if not {"[", "\\"} & set(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (alias := Path(scratch, folder.name)).symlink_to(folder)
        yield alias


@contextlib.contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """The folder in a form that Orbax reads.

    Formats 1 to 3 were written without `_plain_path`. Under a path with `[`, they have each
    process's files and lack the index that joins them, which is then made in a scratch folder.
    """
    if (folder / _INDEX).exists():
        with _plain_path(folder) as path:
            yield path
        return
    import tensorstore

    context = tensorstore.Context()  # Only databases of one context can refer to each other.

    def database(path: Path) -> Any:
        spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
        return tensorstore.KvStore.open(spec, context=context).result()

    with tempfile.TemporaryDirectory() as scratch:
        joined = Path(scratch)
        for name in os.listdir(folder):
            (joined / name).symlink_to(folder / name)
        for part in joined.glob(f"{_PROCESS_PREFIX}*"):
            database(part).experimental_copy_range_to(database(joined)).result()
        yield joined


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop Orbax's log of a failure, which is raised anyway, and leave logging as it was."""

    def drop(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname or record.levelno < logging.WARNING

    # absl calls `logging.basicConfig` if the root has no handler, which disables the user's call.
    stand_in = None if logging.root.handlers else logging.StreamHandler()
    if stand_in:
        logging.root.addHandler(stand_in)
    logger = logging.getLogger("absl")
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
        if stand_in:
            logging.root.removeHandler(stand_in)
