"""Writing a file so that a crash leaves either the old one or the new one, whole."""

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from axonal.errors import ConfigError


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
    the one that it replaces; a new file gets those of the umask.
    """
    target = Path(os.path.realpath(local(path)))
    if target.exists() and not target.is_file():
        raise OSError("it exists and is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    temporary.touch(exist_ok=False)
    try:
        # Read before the writer runs, as some writers make the file anew with mode 0600.
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        sync(temporary)
        with contextlib.suppress(PermissionError):  # Some file systems have no permissions.
            temporary.chmod(mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)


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
