"""Finding a directory's good checkpoints, and reading a run or its weights from one."""

import contextlib
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from axonal.core.errors import CheckpointError, ConfigError, lookup, warn
from axonal.identity.differences import Difference, differences, table
from axonal.identity.facts import Fact
from axonal.nn import Weights
from axonal.train.checkpoints import contents, store
from axonal.train.checkpoints.arrays import StoredArrays
from axonal.train.checkpoints.store import Damaged, Manifest
from axonal.train.progress import Progress
from axonal.train.state import TrainState
from axonal.train.step.custom_program import CUSTOM_STEP
from axonal.train.step.program import Program


class Verified(NamedTuple):
    """A checkpoint whose files have passed their checksums."""

    folder: Path
    manifest: Manifest

    def restore(self, program: Program, template: TrainState) -> tuple[TrainState, Progress]:
        """The run, on the devices that a template of its state names."""
        arrays = StoredArrays(self.folder, self.manifest)
        unpacker = contents.Unpacker(template, arrays, program.placement.place)
        state = unpacker.tree("state", self.manifest["state"])
        program.validate(state)
        return state, contents.unpack(self.manifest, unpacker)

    def leaves(self, names: Container[str]) -> Iterator[tuple[str, Any]]:
        """The state's leaves that have these dotted names, on the host."""
        arrays = StoredArrays(self.folder, self.manifest)
        for record in self.manifest["state"]:
            if (name := ".".join(record["path"])) in names:
                yield name, contents.host_array(record, arrays)


def newest(directory: Path, *, between_epochs: bool = False) -> Verified | None:
    """The newest good checkpoint, of all or of those `between_epochs`. None if there are none."""
    folders = store.between_epochs(directory) if between_epochs else store.folders(directory)
    return _newest_good(folders) if folders else None


def set_aside_damaged(good: Verified) -> None:
    """Rename the checkpoints after the newest good one, so that none is deleted or counted."""
    folders = store.folders(good.folder.parent)
    for damaged in folders[: folders.index(good.folder)]:
        with contextlib.suppress(OSError):
            damaged.rename(damaged.with_name(f"{damaged.name}.damaged"))


def differing_leaves(manifest: Manifest, state: TrainState) -> list[Difference]:
    """The leaves whose dtype or shape is not the same in a checkpoint and a state."""
    saved = {".".join(r["path"]): f"{r['dtype']}{r['shape']}" for r in manifest["state"]}
    current = {".".join(path): f"{x.dtype}{list(x.shape)}" for path, x in contents.named(state)}
    return _differing(saved, current)


def checkpoint_weights(
    directory: str | os.PathLike[str],
    which: Literal["latest", "best"] = "latest",
    *,
    like: Any = None,
) -> Any:
    """The weights of a checkpoint, as NumPy arrays of the dtypes that they were saved in.

    Args:
        directory: Where `Checkpoint` or `resume=` wrote.
        which: The newest good checkpoint, or the best by the `monitor` of its `Checkpoint`.
        like: For a custom step: a state of your own, whose structure the result gets.
    """
    best = lookup("checkpoint", which, {"latest": False, "best": True})
    path = store.as_directory("directory", directory)
    if not (folders := store.folders(path)):
        raise CheckpointError(f"there is no checkpoint in {path}.")
    folder, manifest = _newest_good(folders)
    if best and manifest["best"] != folder.name:
        if manifest["best"] not in [other.name for other in folders]:
            raise CheckpointError(
                f"{path} has no best checkpoint. Train with Checkpoint(directory, "
                "monitor='val_loss') to keep one."
            )
        folder, manifest = _newest_good([path / manifest["best"]])
    records = [r | {"path": r["path"][1:]} for r in manifest["state"] if r["path"][0] == "weights"]
    arrays = StoredArrays(folder, manifest)
    by_path = {tuple(record["path"]): contents.host_array(record, arrays) for record in records}
    if like is not None:
        shapes = {".".join(key): str(leaf.shape) for key, leaf in by_path.items()}
        named = contents.named(like)
        expected = {".".join(key): str(np.shape(leaf)) for key, leaf in named}
        if rows := _differing(shapes, expected):
            raise CheckpointError(
                f"the checkpoint {folder} does not fit like=\n\n"
                f"{table(rows, 'checkpoint', 'like=')}\n\n"
                "Pass a state of the form that the run began with."
            )
        return jax.tree.unflatten(jax.tree.structure(like), [by_path[tuple(k)] for k, _ in named])
    if _is_custom(manifest):
        raise ConfigError(f"{path} holds the state of a custom step. Pass one of yours as like=.")
    weights = Weights({}, {})
    for (part, layer, name), array in by_path.items():
        getattr(weights, part).setdefault(layer, {})[name] = array
    return weights.with_encoding(manifest.get("encoding"))


def _newest_good(folders: list[Path]) -> Verified:
    problems = []
    for folder in folders:
        try:
            manifest = store.verify(folder)
        except Damaged as error:
            problems.append(f"{folder.name} is damaged: {error}")
            continue
        for problem in problems:
            warn(f"checkpoint {problem}. Using {folder} instead.")
        return Verified(folder, manifest)
    raise CheckpointError(
        f"no usable checkpoint in {folders[0].parent}:\n"
        + "".join(f"  {problem}\n" for problem in problems[:10])
        + "Restore a copy, or move the directory away to start afresh."
    )


def _is_custom(manifest: Manifest) -> bool:
    if "experiment" in manifest:
        return CUSTOM_STEP in manifest["experiment"]["facts"]
    return bool(manifest["description"].get("step") == "custom")


def _differing(saved: Mapping[str, str], current: Mapping[str, str]) -> list[Difference]:
    facts = ({name: Fact(text) for name, text in side.items()} for side in (saved, current))
    return differences(*facts)
