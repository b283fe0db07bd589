"""Claiming a directory for one run's checkpoints."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from axonal.errors import CheckpointError, brief, warn


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other runs out of a directory. The lock ends with the process, however that ends."""
    try:
        with contextlib.ExitStack() as held:
            _lock(directory, held)
            release = held.pop_all()
    except (BlockingIOError, FileExistsError):
        raise CheckpointError(
            f"another run is writing its checkpoints to {directory}.\n"
            "Stop that run, or choose another directory."
        ) from None
    with release:
        yield


def _lock(directory: Path, held: contextlib.ExitStack) -> None:
    if sys.platform == "win32":
        # Windows deletes a temporary file when its last handle closes.
        flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
        held.callback(os.close, os.open(directory / ".lock", flags))
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        warn(
            f"{directory} is on a mount without locks, so nothing keeps a second run out of it.\n"
            "Start only one, or use a local disk."
        )
    else:
        # A data loader's forked workers share the descriptor, and would keep the lock.
        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def require_renaming(trial: Path) -> None:
    """Raise unless a folder can be renamed here, which makes a checkpoint whole or absent."""
    renamed = trial.with_name(f"{trial.name}-renamed")
    trial.mkdir(exist_ok=True)
    try:
        (trial / "file").touch()
        try:
            trial.rename(renamed)
        except OSError as error:
            raise CheckpointError(
                f"{trial.parent} cannot rename a folder ({brief(error)}), as is usual for a "
                "mounted bucket, so a checkpoint there could be left half written.\n"
                "Checkpoint to a disk, and copy the folders from there."
            ) from None
    finally:
        for folder in (trial, renamed):
            shutil.rmtree(folder, ignore_errors=True)
