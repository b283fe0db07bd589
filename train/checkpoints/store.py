"""A directory of checkpoints: each a folder of Orbax arrays and a manifest with their checksums.

A checkpoint is written under a hidden name, synced and renamed, so one that is visible was whole.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from axonal.atomic import local, replacing, sync
from axonal.errors import CheckpointError, ConfigError, brief
from axonal.train.checkpoints import arrays as array_files
from axonal.train.checkpoints import frozen_file, lock

# A checkpoint has the lowest version that can hold it. Version 2 may have its arrays in a
# safetensors file, and not Orbax's. Version 3 has a file of frozen parameters.
FORMAT, VERSION = "axonal-checkpoint", 3
MANIFEST, ARRAYS, PARTIAL = "checkpoint.json", "arrays", ".partial-"
_LARGE = 64 << 20
_NAME = re.compile(r"(\d{6,})-step-\d+(\.damaged)?")

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A checkpoint that is not as it was written."""


def as_directory(option: str, value: object) -> Path:
    """An option as an absolute path, which Orbax needs."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{option} must be the path of a local or mounted folder, got {value!r}.")
    path = Path(os.path.realpath(local(value)))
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
    if manifest.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{folder} has checkpoint format {manifest.get('version')!r}, and this Axonal reads "
            f"up to format {VERSION}.\nUpgrade Axonal to open it."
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


class Writer:
    """Writes a run's checkpoints in the background. Every process makes the same calls."""

    def __init__(self, directory: Path, is_main: bool, hosts: int = 1) -> None:
        self._directory, self._is_main = directory, is_main
        self._own_file = array_files.needs_own_file(hosts)
        self._serial = max((int(match[1]) for match in _entries(directory)), default=0)
        self._lock: contextlib.ExitStack | None = None
        self._saving: Future[None] | None = None
        self._pending, self._large = contextlib.ExitStack(), False
        if is_main:
            with self._reporting(), contextlib.ExitStack() as held:
                directory.mkdir(parents=True, exist_ok=True)
                if not os.access(directory, os.W_OK):
                    raise PermissionError("the directory is read-only")
                held.enter_context(lock.locked(directory))
                self._sweep()
                lock.require_renaming(directory / f"{PARTIAL}trial")
                self._lock = held.pop_all()

    def next_name(self, step: int) -> str:
        """The folder of the next checkpoint."""
        return f"{self._serial + 1:06d}-step-{step}"

    def save(
        self, arrays: dict[str, Any], frozen: dict[str, Any], manifest: Manifest, keep: int | None
    ) -> None:
        """Start to write. Once that has succeeded, all but the last `keep` and the best go."""
        self.wait()
        name = self.next_name(manifest["step"])
        self._serial += 1
        self._large = sum(array.nbytes for array in (arrays | frozen).values()) > _LARGE
        version = 3 if frozen else 2 if self._own_file else 1
        manifest = {"format": FORMAT, "version": version, **manifest, "arrays": list(arrays)}
        manifest |= {"frozen": list(frozen)} if frozen else {}

        def finish() -> None:
            finish_arrays()
            if self._is_main:
                if frozen:
                    earlier = next(iter(folders(self._directory)), None)
                    frozen_file.write(self._directory / f"{PARTIAL}{name}", frozen, earlier)
                self._seal(name, manifest)
                self._prune(keep, manifest["best"])

        self._pending.enter_context(array_files.quiet())
        with self._reporting():
            target = self._directory / f"{PARTIAL}{name}" / ARRAYS
            finish_arrays = array_files.start_writing(target, arrays, self._own_file)
        self._saving = self._pending.enter_context(ThreadPoolExecutor(1)).submit(finish)

    @property
    def is_busy(self) -> bool:
        """Whether a large save is still under way, and so holds its copy of the state."""
        return bool(self._saving and not self._saving.done() and self._large)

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
            if self._lock is not None:
                self._lock.close()
                self._lock = None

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
    for path in [*sorted((folder / ARRAYS).rglob("*")), folder / frozen_file.NAME]:
        if path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return checksums


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
