"""A lock on a folder, which ends with the process however that ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Hold a folder's lock, and yield whether its file system has locks at all.

    Raises:
        BlockingIOError: If someone else holds the lock.
    """
    with contextlib.ExitStack() as held:
        yield _acquire(folder, held)


def _acquire(folder: Path, held: contextlib.ExitStack) -> bool:
    if sys.platform == "win32":
        # Windows deletes a temporary file when its last handle closes.
        flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
        try:
            held.callback(os.close, os.open(folder / ".lock", flags))
        except FileExistsError:
            raise BlockingIOError(folder) from None
        return True
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    # A data loader's forked workers share the descriptor, and would keep the lock.
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    return True
