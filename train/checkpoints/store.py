"""A directory of checkpoints: each a folder of arrays, and a manifest with their checksums.

A checkpoint is written under a hidden name, synced, read back and renamed. So one that is visible
was whole and readable, and only then does an older one go.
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

from axonal.core.atomic import local, sync
from axonal.core.errors import CheckpointError, ConfigError, brief
from axonal.core.hardware.mesh import spans_hosts
from axonal.nn.layers.scaling import missing_offsets
from axonal.train.checkpoints import arrays as array_files
from axonal.train.checkpoints import lock, orbax_files, tensor_file

FORMAT, VERSION = "axonal-checkpoint", 4
MANIFEST, PARTIAL = "checkpoint.json", ".partial-"
_LARGE_BYTES = 64 << 20
_NAME = re.compile(r"(\d{6,})-step-\d+(\.damaged)?")

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A checkpoint that is not as it was written."""


def as_directory(option: str, value: object) -> Path:
    """An option as an absolute path."""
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


def between_epochs(directory: Path) -> list[Path]:
    """The checkpoints in a directory that are not within an epoch, newest first."""
    chosen = []
    for folder in folders(directory):
        with contextlib.suppress(Damaged):
            if read_manifest(folder)["batch"] == 0:
                chosen.append(folder)
    return chosen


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
    if manifest["version"] < 4:
        _add_offsets(manifest)
    return manifest


def _add_offsets(part: object) -> None:
    """Give each scaler its offset of 0, in every list of leaves within a part of a manifest."""
    if isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            _add_offsets(item)
    if isinstance(part, list):
        leaves = {".".join(r["path"]): r for r in part if isinstance(r, dict) and "path" in r}
        for mean in map(leaves.__getitem__, missing_offsets(leaves).values()):
            part.append(mean | {"path": [*mean["path"][:-1], "offset"], "array": None})


def verify(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose every file matches its checksum."""
    manifest = read_manifest(folder)
    try:
        checksums = _checksums(folder)
    except OSError as error:
        raise Damaged(f"a file cannot be read ({brief(error)})") from None
    for name, checksum in manifest["files"].items():
        if checksums.get(name) != checksum:
            problem = "does not match its checksum" if name in checksums else "is missing"
            raise Damaged(f"{name} {problem}")
    return manifest


class Writer:
    """Writes a run's checkpoints in the background. Every process makes the same calls."""

    def __init__(self, directory: Path, is_main: bool) -> None:
        self._directory, self._is_main = directory, is_main
        self._serial = max((int(match[1]) for match in _entries(directory)), default=0)
        self._lock: contextlib.ExitStack | None = None
        self._saving: Future[None] | None = None
        self._thread = contextlib.ExitStack()
        self._is_large = False
        if is_main:
            with self._reporting(), contextlib.ExitStack() as held:
                directory.mkdir(parents=True, exist_ok=True)
                if not os.access(directory, os.W_OK):
                    raise PermissionError("the directory is read-only")
                self._require_directory = held.enter_context(lock.locked(directory))
                self._remove_partial()
                lock.require_renaming(directory / f"{PARTIAL}trial")
                self._lock = held.pop_all()

    def next_name(self, step: int) -> str:
        """The folder of the next checkpoint."""
        return f"{self._serial + 1:06d}-step-{step}"

    def save(
        self, arrays: dict[str, Any], frozen: dict[str, Any], manifest: Manifest, keep: int | None
    ) -> None:
        """Start to write. On success, delete all checkpoints but the last `keep` and the best."""
        self.wait()
        name = self.next_name(manifest["step"])
        self._serial += 1
        self._is_large = sum(array.nbytes for array in (arrays | frozen).values()) > _LARGE_BYTES
        partial = self._directory / f"{PARTIAL}{name}"
        header = {"format": FORMAT, "version": VERSION}
        manifest = header | manifest | {"arrays": list(arrays), "frozen": list(frozen)}
        is_divided = any(map(spans_hosts, arrays.values()))
        by_all_hosts = contextlib.ExitStack()
        if is_divided:
            with self._reporting():
                by_all_hosts.enter_context(
                    orbax_files.writing(partial / array_files.FOLDER, arrays)
                )

        def finish() -> None:
            by_all_hosts.close()
            if not self._is_main:
                return
            if not is_divided:
                tensor_file.write(partial / array_files.FILE, arrays)
            written = arrays | self._add_frozen(partial, frozen)
            _seal(partial, manifest)
            _read_back(partial, written)
            self._require_directory()
            partial.rename(self._directory / name)
            sync(self._directory)
            self._prune(keep, manifest)

        self._saving = self._thread.enter_context(ThreadPoolExecutor(1)).submit(finish)

    @property
    def is_busy(self) -> bool:
        """Whether a large save is still under way, and so holds its copy of the state."""
        return bool(self._saving and not self._saving.done() and self._is_large)

    def check(self) -> None:
        """Raise if the save in the background has failed, without waiting for it."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in the background, and raise if it has failed."""
        saving, self._saving = self._saving, None
        with self._thread, self._reporting():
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

    def _add_frozen(self, partial: Path, frozen: dict[str, Any]) -> dict[str, Any]:
        """Give a checkpoint its frozen parameters, and return those that had to be written.

        While they stay the same, their file is a hard link. Each checkpoint so stays whole by
        itself: it can be copied alone, and any other can be removed.
        """
        name = array_files.FROZEN_FILE
        latest = next(iter(folders(self._directory)), None)
        if not frozen or (latest and tensor_file.link(partial / name, latest / name, frozen)):
            return {}
        tensor_file.write(partial / name, frozen)
        return frozen

    def _prune(self, keep: int | None, newest: Manifest) -> None:
        if not keep:
            return
        # If a loader does not repeat its order, the run must go back to where an epoch began.
        fallback = between_epochs(self._directory)[:1] if newest["order"] else []
        for folder in folders(self._directory)[keep:]:
            if folder.name != newest["best"] and folder not in fallback:
                # Hide it first, so that a crash cannot leave a half-deleted checkpoint visible.
                hidden = folder.rename(folder.with_name(PARTIAL + folder.name))
                shutil.rmtree(hidden, ignore_errors=True)

    def _remove_partial(self) -> None:
        for folder in self._directory.glob(f"{PARTIAL}*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except lock.Unavailable:
            raise
        except Exception as error:
            if self._lock is not None:
                self._remove_partial()
            # Orbax and safetensors pass on the system's message, but not its error number.
            full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
            advice = " Free some space or choose another directory." if full else ""
            raise CheckpointError(
                f"cannot write a checkpoint in {self._directory} ({brief(error)}).\n"
                f"Earlier checkpoints are intact.{advice}\n"
                "train.interrupted_run() has the run so far."
            ) from None


def _seal(folder: Path, manifest: Manifest) -> None:
    """Add the manifest, with the files' checksums, and wait until all is on the disk."""
    manifest = manifest | {"files": _checksums(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"sha256": _digest(manifest)}), "ascii")
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def _read_back(folder: Path, arrays: dict[str, Any]) -> None:
    """Raise unless the code that resumes a run finds these arrays in a checkpoint."""
    stored = array_files.StoredArrays(folder, read_manifest(folder))
    if not all(stored.holds(name, array) for name, array in arrays.items()):
        raise OSError("an array that was read back is not what was written")


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != MANIFEST:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return checksums


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
