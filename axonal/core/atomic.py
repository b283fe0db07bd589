"""Writing a file so that a crash leaves either the old one or the new one, whole."""

import contextlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from axonal.core.errors import ConfigError
from axonal.core.locks import locking

_STAGING_SUFFIX = ".axonal-partial"


def local(path: str | os.PathLike[str]) -> Path:
    """A path on this machine. A URL is refused: it would become a folder named `gs:`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path)):
        raise ConfigError(
            f"{os.fspath(path)!r:.200} is a URL, and Axonal takes the path of a local or mounted "
            "file or folder.\nUse a local path, and copy the files to or from there."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which durably replaces `path` when the block succeeds.

    Missing folders are made, and a symbolic link is followed. The file keeps the permissions of
    the one that it replaces; a new file gets those of the umask. What killed saves have left in the
    same folder is removed first.
    """
    target = Path(os.path.realpath(local(path)))
    if target.exists() and not target.is_file():
        raise OSError("it exists and is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    with _staging_folder(target) as staging:
        temporary = staging / target.name
        temporary.touch()
        # Read before the writer runs, as some writers make the file anew with mode 0600.
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        sync(temporary)
        with contextlib.suppress(PermissionError):  # Some file systems have no permissions.
            temporary.chmod(mode)
        temporary.replace(target)
    sync(target.parent)


@contextlib.contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target, locked while it is in use.

    A writer may put temporary files of its own next to the one that it is given, as safetensors
    does. In this folder, a later save can tell whose they are.
    """
    staging = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}{_STAGING_SUFFIX}")
    staging.mkdir()
    try:
        with locking(staging):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove the staging folders of saves that were killed."""
    for staging in folder.glob(f".*{_STAGING_SUFFIX}"):
        with contextlib.suppress(OSError):  # It is in use, or not ours to remove.
            # An empty one may belong to a save that is just about to lock it.
            if any(staging.iterdir()):
                with locking(staging) as has_locks:
                    if has_locks:
                        shutil.rmtree(staging)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if not path.is_dir():
        _sync(path, os.O_RDWR)
        return
    with contextlib.suppress(OSError):  # Windows and some network mounts cannot sync a folder.
        _sync(path, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
