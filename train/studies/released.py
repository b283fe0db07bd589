"""Finding a study's members among files of version 1, which do not describe their experiment.

Such a file has its setting, fold and seed, its history and its weights. It is taken for a trial
only if the trial's first epoch gives the logged loss, and its weights give their logged scores.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from axonal.core.errors import AxonalError, DivergenceError
from axonal.train.step.optimizer_settings import is_constant
from axonal.train.studies import member_file
from axonal.train.studies.trial import Trial
from axonal.train.trainer import program_of

_NAME = re.compile(r"member-[0-9a-f]{24}\.safetensors")
# Other processors and versions of XLA round otherwise. A metric may also count a row otherwise.
_TOLERANCE, _HALF_TOLERANCE, _METRIC_TOLERANCE = 1e-4, 1e-2, 1e-3


class ReleasedMembers:
    """A directory's files of version 1."""

    def __init__(self, directory: Path, rungs: Sequence[int]) -> None:
        paths = sorted(path for path in directory.iterdir() if _NAME.fullmatch(path.name))
        documents = {path: member_file.read_document(path) for path in paths}
        self._documents = {path: document for path, document in documents.items() if document}
        self._rungs = rungs

    def find(self, group: Sequence[Trial]) -> dict[Trial, Path]:
        """The files of trials that depend on each other: one alone, or all under halving."""
        files = {}
        for trial in group:
            about = {"params": _params_text(trial), "fold": trial.fold, "seed": trial.seed}
            paths = [path for path, doc in self._documents.items() if doc["metadata"] == about]
            if path := next((path for path in paths if self._is_of(path, trial)), None):
                files[trial] = path
        # Who went on after the first round depends on the rivals, so those must be the same.
        same_rivals = len(files) == len(group) == len(self._documents)
        depends_on_rivals = self._rungs[1:] and any(map(self._is_past_first_round, files.values()))
        return {} if depends_on_rivals and not same_rivals else files

    def _is_past_first_round(self, path: Path) -> bool:
        member = self._documents[path]["member"]
        return "steps" in member or len(member["history"].get("loss", ())) > self._rungs[0]

    def _is_of(self, path: Path, trial: Trial) -> bool:
        member = self._documents[path]["member"]
        trial.remake()
        loaded = dataclasses.replace(trial, history={})
        try:
            if not (self._has_the_epochs(member, trial) and member_file.load(path, loaded)):
                return False
            return _scores_as_logged(loaded, trial) and _begins_as_logged(member, trial)
        except (AxonalError, KeyError):  # Its weights or its logs are those of another model.
            return False

    def _has_the_epochs(self, member: Mapping[str, Any], trial: Trial) -> bool:
        """Whether the trial's options would have stopped where this member did."""
        history, replay = member["history"], dataclasses.replace(trial, history={})
        for row in zip(*history.values(), strict=True):
            if replay.epochs_ahead(trial.options.epochs) <= 0:
                return False
            replay.record(dict(zip(history, row, strict=True)))
        is_over = replay.epochs_ahead(trial.options.epochs) <= 0
        return "error" in member or is_over or replay.epoch in self._rungs


def _scores_as_logged(loaded: Trial, trial: Trial) -> bool:
    if loaded.member and loaded.member.run:
        weights, epoch = loaded.member.run.weights, loaded.kept_epoch or loaded.epoch
    elif loaded.state:
        weights, epoch = loaded.state.weights, loaded.epoch
    else:
        return True  # It diverged, and has no weights.
    scores = trial.trainer.evaluate(weights, trial.validation)
    logged = {name: values[epoch - 1] for name, values in loaded.history.items()}
    if {f"val_{name}" for name in scores} != {name for name in logged if name.startswith("val_")}:
        return False
    return all(
        _is_close(name, score, logged[f"val_{name}"], trial) for name, score in scores.items()
    )


def _begins_as_logged(member: Mapping[str, Any], trial: Trial) -> bool:
    losses = member["history"].get("loss", [])
    _, rate = program_of(trial.trainer).optimizer_facts()
    # Two schedules may agree for any number of epochs.
    epochs = 1 if is_constant(rate) else max(1, len(losses))
    try:
        run = trial.trainer.fit(
            trial.training, epochs, seed=trial.seed, weights=trial.first_weights, progress=False
        )
    except DivergenceError:
        return not losses
    return bool(losses) and _is_close("loss", run.history["loss"], losses[:epochs], trial)


def _is_close(name: str, value: Any, logged: Any, trial: Trial) -> bool:
    is_half = trial.trainer.model.precision.compute.itemsize < 4
    relative = _HALF_TOLERANCE if is_half else _TOLERANCE
    absolute = 0 if name == "loss" else _METRIC_TOLERANCE
    same_shape = np.shape(value) == np.shape(logged)
    return same_shape and np.allclose(value, logged, relative, absolute, equal_nan=True)


def _params_text(trial: Trial) -> dict[str, str]:
    shown = {name: repr(value)[:1000] for name, value in trial.params.items()}
    return {name: re.sub(r" at 0x\w+", "", text) for name, text in shown.items()}
