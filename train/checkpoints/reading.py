"""Resuming from a directory of checkpoints, and reading weights from one."""

import contextlib
import os
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from axonal.errors import CheckpointError, ConfigError, columns, lookup, warn
from axonal.nn import Weights
from axonal.train.checkpoints import contents, description, store
from axonal.train.checkpoints.arrays import StoredArrays
from axonal.train.checkpoints.store import Damaged, Manifest
from axonal.train.progress import Progress
from axonal.train.state import TrainState
from axonal.train.step.program import Program


def resume(
    directory: Path, program: Program, fresh: TrainState, key: Any, ours: description.Description
) -> tuple[TrainState, Progress]:
    """The run in a directory's newest good checkpoint, which must fit this description.

    `fresh` is the template of a first state, and `key` its random key.
    """
    folders, placement = store.folders(directory), program.placement
    folder, manifest = _newest_good(folders)
    facts = description.differences(manifest["description"], ours)
    leaves = description.differences(_forms(manifest["state"]), _forms(_records(fresh)))
    # The description comes first, since a change in it explains many changed leaves.
    _refuse(folder, facts + leaves, "this run")
    arrays = StoredArrays(folder, manifest)
    unpacker = contents.Unpacker(fresh, arrays, placement.place)
    state = unpacker.tree("state", manifest["state"])
    program.validate(state)
    if not np.array_equal(state.key, key):
        warn(
            f"{directory} holds a run with another seed, which goes on with that seed. "
            "Give each run a directory of its own.",
        )
    progress = contents.unpack(manifest, unpacker)
    # Rename the newer, damaged checkpoints, so that they are neither deleted nor counted as kept.
    for damaged in folders[: folders.index(folder)] if placement.hosts.is_main else ():
        with contextlib.suppress(OSError):
            damaged.rename(damaged.with_name(f"{damaged.name}.damaged"))
    return state, progress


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
    found = {tuple(record["path"]): contents.host_array(record, arrays) for record in records}
    if like is not None:
        shapes = {".".join(key): str(leaf.shape) for key, leaf in found.items()}
        named = contents.named(like)
        ours = {".".join(key): str(np.shape(leaf)) for key, leaf in named}
        _refuse(folder, description.differences(shapes, ours), "like=")
        return jax.tree.unflatten(jax.tree.structure(like), [found[tuple(k)] for k, _ in named])
    if manifest["description"].get("step") == "custom":
        raise ConfigError(f"{path} holds the state of a custom step. Pass one of yours as like=.")
    weights = Weights({}, {})
    for (part, layer, name), array in found.items():
        getattr(weights, part).setdefault(layer, {})[name] = array
    return weights.with_encoding(manifest.get("encoding"))


def _newest_good(folders: list[Path]) -> tuple[Path, Manifest]:
    problems = []
    for folder in folders:
        try:
            manifest = store.verify(folder)
        except Damaged as error:
            problems.append(f"{folder.name} is damaged: {error}")
            continue
        for problem in problems:
            warn(f"checkpoint {problem}. Using {folder} instead.")
        return folder, manifest
    raise CheckpointError(
        f"no usable checkpoint in {folders[0].parent}:\n"
        + "".join(f"  {problem}\n" for problem in problems[:10])
        + "Restore a copy, or move the directory away to start afresh."
    )


def _records(state: TrainState) -> list[contents.Record]:
    return [{"path": p, "shape": x.shape, "dtype": x.dtype} for p, x in contents.named(state)]


def _forms(records: list[contents.Record]) -> dict[str, str]:
    return {".".join(r["path"]): f"{r['dtype']}{list(r['shape'])}" for r in records}


def _refuse(folder: Path, differences: list[tuple[str, str, str]], side: str) -> None:
    if rows := [(name, *_shortened(*sides)) for name, *sides in differences]:
        raise CheckpointError(
            f"the checkpoint {folder} does not fit {side}\n\n"
            f"{columns([('what differs', 'checkpoint', side), *rows], 12)}\n\n"
            "Undo the change to resume, or choose another directory for a new run.\n"
            "train.checkpoint_weights(directory) gives the weights alone, to start from."
        )


def _shortened(first: str, second: str) -> tuple[str, ...]:
    """Two long texts, cut down to where they begin to differ."""
    if max(len(first), len(second)) <= 44:
        return first, second
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    start = first[:same][: len(second)].rfind(" ") + 1
    texts = ("..." * bool(start) + text[start:] for text in (first, second))
    return tuple(text if len(text) <= 44 else f"{text[:41]}..." for text in texts)
