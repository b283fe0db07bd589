"""The file itself: safetensors, with a versioned JSON document and checksums in its header."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from axonal.core.atomic import local, replacing
from axonal.core.errors import AxonalError, CheckpointError, ConfigError, brief
from axonal.core.report import printable
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.scaling import missing_offsets
from axonal.nn.saving import limits

FilePath = str | os.PathLike[str]
Tensors = dict[str, HostArray]

VERSION = 3
# These may be too long for the header, where version 1 kept them, so they go in a tensor.
_NOTES, _NOTES_TENSOR = ("metadata", "encoding"), "axonal.notes"
_VERSION, _DOCUMENT, _CHECKSUM = "axonal.version", "axonal.document", "axonal.checksum"
_RESTORE = "Copy or download it again, or use an earlier save."


def check_path(path: object) -> Path:
    """The path, or an error for the usual slip of arguments in the wrong order."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"the first argument is the file's path, but got {type(path).__name__}.")
    return local(path)


@contextlib.contextmanager
def writing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, or raise a `CheckpointError`."""
    try:
        with replacing(check_path(path)) as temporary:
            yield temporary
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"cannot write {path}: {brief(error)}\n"
            "Any earlier file is untouched. Check the path, its permissions and the free space."
        ) from error


def write(path: FilePath, document: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Write a document and tensors, atomically and durably."""
    # safetensors writes wrong data for an array that is not C-contiguous.
    arrays = {
        name: np.asarray(value, value.dtype.newbyteorder("="), order="C")
        for name, value in tensors.items()
    }
    document = {**document, "tensors": _digest(arrays)}
    limits.check_nesting(document)
    notes = json.dumps({key: document.pop(key, None) for key in _NOTES})
    arrays[_NOTES_TENSOR] = np.frombuffer(notes.encode(), np.uint8)
    text = json.dumps(document | {"notes": _checksum(notes)}, separators=(",", ":"))
    limits.check(len(text), "bytes of header")
    header = {_VERSION: str(VERSION), _DOCUMENT: text, _CHECKSUM: _checksum(text)}
    with writing(path) as temporary:
        safetensors.numpy.save_file(arrays, temporary, header)


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[safe_open]:
    """Open any safetensors file. Whatever goes wrong inside becomes a `CheckpointError`."""
    resolved = check_path(path)
    try:
        if not resolved.is_file():
            raise CheckpointError("it is not a file." if resolved.exists() else "no such file.")
        try:
            handle = safe_open(resolved, "np", backend="pread")  # A map would double the memory.
        except (SafetensorError, OSError) as error:
            raise CheckpointError(_diagnose(resolved, error)) from None
        with handle as file:
            yield file
    except CheckpointError as error:
        raise CheckpointError(_message(path, str(error))) from None
    except OSError as error:
        raise CheckpointError(_message(path, brief(error))) from error
    except Exception as error:
        cause = str(error) if isinstance(error, AxonalError) else brief(error)
        raise CheckpointError(_message(path, f"its contents are not valid: {cause}")) from error


def is_axonal_file(file: safe_open) -> bool:
    """Whether an open file claims to come from Axonal."""
    return bool({_VERSION, _DOCUMENT, _CHECKSUM} & set(file.metadata() or ()))


def read_document(file: safe_open) -> dict[str, Any]:
    """The verified document of an open file."""
    if not is_axonal_file(file):
        raise CheckpointError(
            "it is a foreign safetensors file, not written by Axonal.\n"
            "Take its weights by name with nn.import_weights(path, model)."
        )
    header = file.metadata()
    version, text = header.get(_VERSION, ""), header.get(_DOCUMENT, "")
    if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
        raise CheckpointError(
            f"it has format version {version}, newer than the {VERSION} that this Axonal reads.\n"
            "Upgrade Axonal."
        )
    limits.check(len(text), "bytes of header")
    if version not in ("1", "2", "3") or header.get(_CHECKSUM) != _checksum(text):
        raise CheckpointError(f"its header was altered: the checksum differs.\n{_RESTORE}")
    try:
        document: dict[str, Any] = json.loads(text)
        if (version == "1") == ("notes" in document):
            raise CheckpointError(f"its header was altered: the version differs.\n{_RESTORE}")
        if "notes" in document:
            notes = file.get_tensor(_NOTES_TENSOR).tobytes().decode("ascii", "replace")
            if _checksum(notes) != document["notes"]:
                raise CheckpointError(
                    f"its metadata was altered: the checksum differs.\n{_RESTORE}"
                )
            document |= {key: value for key, value in json.loads(notes).items() if key in _NOTES}
    except RecursionError:
        raise CheckpointError("its header is beyond the limit on levels of nesting.") from None
    limits.check_nesting(document)
    return document


def read_tensors(file: safe_open, document: Mapping[str, Any]) -> Tensors:
    """The verified tensors of an open file."""
    names = set(file.keys()) - ({_NOTES_TENSOR} if "notes" in document else set())
    tensors = {name: file.get_tensor(name) for name in sorted(names)}
    if _digest(tensors) != document["tensors"]:
        raise CheckpointError(f"its tensors were altered: the checksum differs.\n{_RESTORE}")
    if file.metadata()[_VERSION] in ("1", "2"):
        tensors |= {
            name: np.zeros_like(tensors[mean]) for name, mean in missing_offsets(names).items()
        }
    return tensors


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _message(path: FilePath, problem: str) -> str:
    """The error's text, cut short and made printable, as parts of it come from the file."""
    lines = [line[:400] for line in f"cannot load {path}: {problem}".split("\n")[:20]]
    return printable("\n".join(lines))


def _diagnose(path: Path, error: Exception) -> str:
    """Why safetensors refuses a file."""
    with path.open("rb") as file:
        start = file.read(9)
        size = path.stat().st_size
        length = int.from_bytes(start[:8], "little")
        if size < 9:
            return f"it is truncated, to {size} bytes.\n{_RESTORE}"
        if start[8:] != b"{":
            return "it is a foreign file, not in the safetensors format."
        limits.check(length, "bytes of header")
        needed = 8 + length
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            entries = json.loads(b"{" + file.read(max(length - 1, 0)))
            entries.pop("__metadata__", None)
            needed += max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if size < needed:
        return f"it is truncated: it has {size:,} bytes and needs {needed:,}.\n{_RESTORE}"
    return f"it was altered and is no longer valid safetensors ({brief(error)}).\n{_RESTORE}"
