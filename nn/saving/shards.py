"""The tensors of a safetensors file, or of its shards, each read only when it is asked for."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from axonal.core.errors import CheckpointError, brief, listing
from axonal.nn.host_arrays import HostArray
from axonal.nn.saving import container

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_AGAIN = "Copy or download the whole folder again."


class Shards(Mapping[str, HostArray]):
    """Tensors by name, from a file, an index of shards, or a folder with either."""

    def __init__(self, path: container.FilePath) -> None:
        entry = find(container.check_path(path))
        index = read_index(entry) if entry.suffix == ".json" else {}
        files = [entry.parent / name for name in sorted(set(index.values()))] or [entry]
        if index and (absent := [file.name for file in files if not file.is_file()]):
            raise CheckpointError(
                f"cannot load {entry}: {len(absent)} of its {len(files)} shards are missing: "
                f"{listing(map(repr, absent), 4)}.\n{_AGAIN}"
            )
        self._files: dict[str, Path] = {}
        for file in files:
            with container.reading(file) as opened:
                for name in opened.keys():  # noqa: SIM118  It is no dict.
                    if (first := self._files.setdefault(name, file)) != file:
                        raise CheckpointError(f"{first.name!r} has the tensor {name!r} too.")
        if lost := [name for name in index if name not in self._files]:
            raise CheckpointError(
                f"cannot load {entry}: no shard has {listing(map(repr, lost), 4)}.\n{_AGAIN}"
            )

    def __getitem__(self, name: str) -> HostArray:
        with container.reading(self._files[name]) as file:
            tensor: HostArray = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def find(path: Path) -> Path:
    """The file that a folder's weights start from. Any other path is that file already."""
    if not path.is_dir():
        return path
    if (path / SINGLE).is_file() and (path / INDEX).is_file():
        names = set(read_index(path / INDEX).values())
        if names != {SINGLE} and all((path / name).is_file() for name in names):
            raise CheckpointError(
                f"cannot load {path}: it holds two sets of weights, {SINGLE} and the shards of "
                f"{INDEX}.\nMove away the one that is out of date."
            )
    for name in SINGLE, INDEX:
        if (path / name).is_file():
            return path / name
    pickles = [file.name for file in sorted(path.iterdir()) if file.suffix in (".bin", ".pth")]
    fix = "Name the safetensors file itself."
    if any(path.glob("*-of-*.safetensors")):
        fix = f"Its shards need their index. {_AGAIN}"
    elif pickles:
        fix = f"{pickles[0]!r} is a pickle, which could run code. Convert it to safetensors."
    raise CheckpointError(f"cannot load {path}: it has neither {SINGLE} nor {INDEX}.\n{fix}")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot load {path}: {brief(error)}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"cannot load {path}: it holds no JSON object.")
    return value


def read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's shard, which lies beside the index."""
    index = read_json(path).get("weight_map")
    if not (isinstance(index, dict) and index):
        raise CheckpointError(f"cannot load {path}: it has no weight_map, so it is no index.")
    for name in index.values():
        if not (isinstance(name, str) and Path(name).name == name):
            raise CheckpointError(f"cannot load {path}: {name!r:.100} is no file beside it.")
    return index
