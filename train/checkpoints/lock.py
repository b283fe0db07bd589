"""Claiming a directory for one run's checkpoints."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from axonal.core.errors import CheckpointError, brief
from axonal.core.locks import locking


class Unavailable(CheckpointError):
    """A directory that this run cannot use."""


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[Callable[[], None]]:
    """Keep other runs out of a directory, and give a check to make before each change to it.

    On a mount without locks, the latest run takes the directory over, and that check stops others.
    """
    with contextlib.ExitStack() as held:
        try:
            has_locks = held.enter_context(locking(directory))
        except BlockingIOError:
            raise Unavailable(
                f"another run is writing its checkpoints to {directory}.\n"
                "Stop that run, or choose another directory."
            ) from None
        yield (lambda: None) if has_locks else _claim(directory / ".owner")


def _claim(owner: Path) -> Callable[[], None]:
    token = secrets.token_hex(16)
    owner.write_text(token)

    def check() -> None:
        if owner.read_text() != token:
            raise Unavailable(
                f"another run has begun to write its checkpoints to {owner.parent}.\n"
                "Give each run a directory of its own."
            )

    return check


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
