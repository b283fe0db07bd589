"""Claiming a directory for one run's checkpoints."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from axonal.core.errors import CheckpointError, brief, warn
from axonal.core.locks import locking


class Unavailable(CheckpointError):
    """A directory that this run cannot use."""


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other runs out of a directory."""
    with contextlib.ExitStack() as held:
        try:
            has_locks = held.enter_context(locking(directory))
        except BlockingIOError:
            raise Unavailable(
                f"another run is writing its checkpoints to {directory}.\n"
                "Stop that run, or choose another directory."
            ) from None
        if not has_locks:
            warn(
                f"{directory} is on a mount without locks, so nothing keeps a second run out of "
                "it.\nStart only one, or use a local disk."
            )
        yield


def require_renaming(trial: Path) -> None:
    """Raise unless a folder can be renamed here, which makes a checkpoint whole or absent."""
    renamed = trial.with_name(f"{trial.name}-renamed")
    trial.mkdir(exist_ok=True)
    try:
        (trial / "file").touch()
        try:
            trial.rename(renamed)
        except OSError as error:
            raise Unavailable(
                f"{trial.parent} cannot rename a folder ({brief(error)}), as is usual for a "
                "mounted bucket, so a checkpoint there could be left half written.\n"
                "Checkpoint to a disk, and copy the folders from there."
            ) from None
    finally:
        for folder in (trial, renamed):
            shutil.rmtree(folder, ignore_errors=True)
