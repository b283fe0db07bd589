"""A study's members on disk, one file each, so that a study that was killed goes on.

A file is named after all that decides its member. One of another model, loss, optimizer, fold or
option is therefore never taken for it, and a grid that has grown finds those that it had.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from axonal.data import Dataset
from axonal.errors import CheckpointError, DivergenceError, brief, warn
from axonal.mesh import is_key
from axonal.nn.saving import container, files
from axonal.train.checkpoints import description
from axonal.train.step.dtype_proof import named_leaves
from axonal.train.studies.trial import Trial

VERSION = 1
_FILES = "member-*.safetensors"


class Saved:
    """The files of these trials in a directory."""

    def __init__(self, directory: Path, trials: Sequence[Trial], rungs: Sequence[int]) -> None:
        self._directory = directory
        folds = {trial.fold: trial.data for trial in trials}
        data = {fold: list(map(_data_facts, pair)) for fold, pair in folds.items()}
        trainers = {(id(trial.trainer), trial.setting): trial for trial in trials}
        settings = {key: _digest(_setting_facts(trial)) for key, trial in trainers.items()}
        # Under halving, how far a member trains depends on all the others.
        rivals = [list(rungs), [*settings.values()], data, [t.seed for t in trials]] * (
            len(rungs) > 1
        )
        self._paths: dict[Trial, Path] = {}
        self._finished: set[Trial] = set()
        taken: set[str] = set()
        for trial in trials:
            rules = trial.rules
            stopping = rules.patience and [rules.patience, rules.monitor.first_memory()["monitor"]]
            own = settings[id(trial.trainer), trial.setting], data[trial.fold], trial.seed
            name = _digest([*own, rules.batch_size, rules.epochs, stopping, rivals])
            while name in taken:  # Settings that differ in nothing that can be written down.
                name = _digest(name)
            taken.add(name)
            self._paths[trial] = directory / _FILES.replace("*", name)

    def read_all(self) -> int:
        """Give each trial what its file holds, and count those that have one."""
        found = 0
        for trial, path in self._paths.items():
            if path.exists():
                found += self._read(trial, path)
        self._finished = {trial for trial in self._paths if trial.member}
        if not any(map(Path.exists, self._paths.values())) and any(self._directory.glob(_FILES)):
            warn(
                f"{self._directory} holds members of another study, with other models, data or "
                "options, so this one starts afresh. Their files stay.\n"
                "If you meant to go on, undo the change. Otherwise choose another directory."
            )
        return found

    def write(self, trial: Trial) -> None:
        """Keep a trial that is over, or that waits for the others of its rung."""
        member, tensors = trial.member, dict[str, Any]()
        facts: dict[str, Any] = {"version": VERSION, "history": trial.history}
        weights = member.run.weights if member and member.run else trial.best
        if member and member.error:
            facts["error"] = [str(member.error), member.error.step, member.error.layer]
        elif member and member.run:
            facts["steps"] = int(member.run.state.step)
        else:
            for name, leaf in named_leaves(trial.state).items():
                tensors[f"options/{name}"] = jax.random.key_data(leaf) if is_key(leaf) else leaf
        tensors |= files.flatten(weights) if weights else {}
        encoding = trial.data[0].encoding
        about = {"params": _params_text(trial), "fold": trial.fold, "seed": trial.seed}
        document = {"member": facts, "metadata": about, "encoding": encoding}
        container.write(self._paths[trial], document, tensors)
        self._finished.update([trial] * bool(member))

    def write_finished(self) -> None:
        """Keep those that were over when an interrupt came, and had not yet been written."""
        for trial in self._paths.keys() - self._finished:
            if trial.member:
                self.write(trial)

    def _read(self, trial: Trial, path: Path) -> bool:
        try:
            with container.reading(path) as file:
                document = container.read_document(file)
                tensors, facts = container.read_tensors(file, document), document["member"]
        except CheckpointError as error:
            warn(f"A member is trained again, as its file is damaged ({brief(error)}).")
            return False
        if facts["version"] != VERSION:
            raise CheckpointError(
                f"{path} has version {facts['version']!r:.20}, and this Axonal reads {VERSION}.\n"
                "Upgrade Axonal."
            )
        weights, history = files.nest(tensors), facts["history"]
        for row in zip(*history.values(), strict=True):
            trial.record(dict(zip(history, row, strict=True)), lambda: weights)
        if "error" in facts:
            told, step, layer = facts["error"]
            trial.fail(DivergenceError(told, step=step, layer=layer))
        elif "steps" in facts:
            trial.conclude(weights, facts["steps"])
        else:
            like = trial.trainer.init()
            leaves = (_as(tensors[f"options/{n}"], leaf) for n, leaf in named_leaves(like).items())
            trial.pause(jax.tree.unflatten(jax.tree.structure(like), leaves))
        return True


def _as(array: Any, like: Any) -> Any:
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_key(like) else array
    )


def _data_facts(dataset: Dataset) -> list[object]:
    functions = map(description.function_text, dataset.functions())
    return [dataset.checksum(), dataset.signature(), list(functions)]


def _setting_facts(trial: Trial) -> list[object]:
    program = trial.trainer.runner.program
    facts = program.describe() | program.purpose()
    functions = list(map(description.functions, facts.values()))
    state = trial.trainer.init()
    # The optimizer is told by its numbers and its state, and the initialisers by what they draw.
    arrays = [x for x in jax.tree.leaves((program.numbers, state)) if not is_key(x)]
    values = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()
    return [
        _params_text(trial),
        description.to_text(facts),
        functions,
        values,
        [*named_leaves(state)],
    ]


def _params_text(trial: Trial) -> dict[str, str]:
    return {
        name: re.sub(r" at 0x\w+", "", repr(value))[:1000] for name, value in trial.params.items()
    }


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
