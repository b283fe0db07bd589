"""A directory of checkpoints: each a folder of Orbax arrays and a manifest with their checksums.

A checkpoint is written under a hidden name, synced and renamed, so one that is visible was whole.
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from axonal.atomic import replacing, sync
from axonal.errors import CheckpointError, ConfigError, brief

FORMAT, VERSION = "axonal-checkpoint", 1
MANIFEST, ARRAYS, PARTIAL = "checkpoint.json", "arrays", ".partial-"
_NAME = re.compile(r"(\d{6,})-step-\d+(\.damaged)?")

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A checkpoint that is not as it was written."""


def as_directory(option: str, value: object) -> Path:
    """An option as an absolute path, which Orbax needs."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in str(value):
        raise ConfigError(f"{option} must be the path of a local or mounted folder, got {value!r}.")
    path = Path(os.path.realpath(Path(value).expanduser()))
    if os.path.isfile(path):
        raise CheckpointError(
            f"{path} is a file, but {option} takes a directory of checkpoints.\n"
            "A model file opens with nn.load."
        )
    if os.path.isfile(path / MANIFEST):
        raise CheckpointError(f"{path} is one checkpoint. Give its directory, {path.parent}.")
    return path


def _entries(directory: Path) -> list[re.Match[str]]:
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(f"cannot read {directory} ({brief(error)}).") from None
    return sorted(filter(None, map(_NAME.fullmatch, names)), key=lambda m: -int(m[1]))


def folders(directory: Path) -> list[Path]:
    """The checkpoints in a directory, newest first."""
    return [directory / match[0] for match in _entries(directory) if not match[2]]


def read_manifest(folder: Path) -> Manifest:
    """A checkpoint's manifest, which has passed its own checksum."""
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        sound = manifest.pop("sha256") == _digest(manifest) and manifest["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{MANIFEST} cannot be read ({brief(error)})") from None
    if not sound:
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if manifest.get("version") != VERSION:
        raise CheckpointError(
            f"{folder} has checkpoint format {manifest.get('version')!r}, and this Axonal reads "
            f"format {VERSION}.\nUpgrade Axonal to open it."
        )
    return manifest


def verify(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose every file matches its checksum."""
    manifest = read_manifest(folder)
    try:
        found = _checksums(folder)
    except OSError as error:
        raise Damaged(f"a file cannot be read ({brief(error)})") from None
    for name, checksum in manifest["files"].items():
        if found.get(name) != checksum:
            problem = "does not match its checksum" if name in found else "is missing"
            raise Damaged(f"{name} {problem}")
    return manifest


def read_arrays(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """A verified checkpoint's arrays in NumPy, which keeps their dtypes whatever JAX's mode."""
    import orbax.checkpoint as ocp

    how = dict.fromkeys(manifest["arrays"], ocp.RestoreArgs(restore_type=np.ndarray))
    try:
        with _quiet():
            return dict(ocp.PyTreeCheckpointer().restore(folder / ARRAYS, restore_args=how))
    except Exception as error:
        raise CheckpointError(f"Orbax cannot read {folder} ({brief(error)}).") from error


class Writer:
    """Writes a run's checkpoints in the background. Every process makes the same calls."""

    def __init__(self, directory: Path, is_main: bool) -> None:
        self._directory, self._is_main = directory, is_main
        self._serial = max((int(match[1]) for match in _entries(directory)), default=0)
        self._lock: int | None = None
        self._saving: Future[None] | None = None
        self._pending = contextlib.ExitStack()
        if is_main:
            with self._reporting():
                directory.mkdir(parents=True, exist_ok=True)
                if not os.access(directory, os.W_OK):
                    raise PermissionError("the directory is read-only")
                self._take_lock()
                self._sweep()

    def next_name(self, step: int) -> str:
        """The folder of the next checkpoint."""
        return f"{self._serial + 1:06d}-step-{step}"

    def save(self, arrays: dict[str, Any], manifest: Manifest, keep: int | None) -> None:
        """Start to write. Once that has succeeded, all but the last `keep` and the best go."""
        import orbax.checkpoint as ocp

        self.wait()
        name = self.next_name(manifest["step"])
        self._serial += 1
        manifest = {"format": FORMAT, "version": VERSION, **manifest, "arrays": list(arrays)}

        def finish() -> None:
            checkpointer.close()
            if self._is_main:
                self._seal(name, manifest)
                self._prune(keep, manifest["best"])

        self._pending.enter_context(_quiet())
        with self._reporting():
            checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=3600)
            target = self._directory / f"{PARTIAL}{name}" / ARRAYS
            checkpointer.save(target, args=ocp.args.PyTreeSave(arrays))
        self._saving = self._pending.enter_context(ThreadPoolExecutor(1)).submit(finish)

    def check(self) -> None:
        """Raise if the save in the background has failed, without waiting for it."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in the background, and raise if it has failed."""
        saving, self._saving = self._saving, None
        with self._pending, self._reporting():
            if saving:
                saving.result()

    def close(self) -> None:
        """Finish writing, and leave the directory to others."""
        try:
            self.wait()
        finally:
            if self._lock is not None and sys.platform != "win32":
                import fcntl

                # A data loader's forked workers share the descriptor, and would keep the lock.
                with contextlib.suppress(OSError):
                    fcntl.flock(self._lock, fcntl.LOCK_UN)
                os.close(self._lock)
                self._lock = None

    def _take_lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            self._lock = os.open(self._directory, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._lock)
                raise CheckpointError(
                    f"another run is writing its checkpoints to {self._directory}.\n"
                    "Stop that run, or choose another directory."
                ) from None
            except OSError:
                pass  # Some network mounts have no locks.

    def _seal(self, name: str, manifest: Manifest) -> None:
        folder = self._directory / f"{PARTIAL}{name}"
        for path in folder.rglob("*"):
            sync(path)
        manifest = manifest | {"files": _checksums(folder)}
        with replacing(folder / MANIFEST) as temporary:
            temporary.write_text(json.dumps(manifest | {"sha256": _digest(manifest)}), "ascii")
        folder.rename(self._directory / name)
        sync(self._directory)

    def _prune(self, keep: int | None, best: str | None) -> None:
        for folder in folders(self._directory)[keep:] if keep else ():
            if folder.name != best:
                # Hide it first, so that a crash cannot leave a half-deleted checkpoint visible.
                shutil.rmtree(folder.rename(folder.with_name(PARTIAL + folder.name)), True)

    def _sweep(self) -> None:
        for folder in self._directory.glob(f"{PARTIAL}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            if self._lock is not None:
                self._sweep()
            # Orbax passes on the system's message, but not its error number.
            full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
            advice = " Free some space or choose another directory." if full else ""
            raise CheckpointError(
                f"cannot write a checkpoint in {self._directory} ({brief(error)}).\n"
                f"Earlier checkpoints are intact.{advice}\n"
                "train.interrupted_run() has the run so far."
            ) from None


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in sorted((folder / ARRAYS).rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return checksums


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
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
