"""A study's members on disk, one file each, so that a study that was killed goes on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from axonal.errors import CheckpointError, DivergenceError, brief, warn
from axonal.mesh import is_key
from axonal.nn.saving import container, files
from axonal.train.step.dtype_proof import named_leaves
from axonal.train.studies import identity
from axonal.train.studies.trial import Trial

VERSION = 1
_FILES = "member-*.safetensors"


class Saved:
    """The files of these trials in a directory."""

    def __init__(self, directory: Path, trials: Sequence[Trial], rungs: Sequence[int]) -> None:
        self._directory = directory
        names = identity.names(trials, rungs)
        self._paths = {t: directory / _FILES.replace("*", name) for t, name in names.items()}
        self._finished: set[Trial] = set()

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
        about = {"params": identity.params_text(trial), "fold": trial.fold, "seed": trial.seed}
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
