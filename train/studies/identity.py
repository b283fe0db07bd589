"""Naming each member after all that decides it, so that no other is ever taken for it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence

import jax
import numpy as np

from axonal.data import Batch, Dataset
from axonal.data.batch import checksum
from axonal.mesh import is_key
from axonal.nn import Plan
from axonal.train.checkpoints.description import function_text
from axonal.train.loop.entry import Entry
from axonal.train.objective.batch_check import by_row
from axonal.train.state import AUGMENTATION, TrainState
from axonal.train.step.augmentation import augment, settled
from axonal.train.step.dtype_proof import abstract, named_leaves
from axonal.train.studies.trial import Trial


def names(trials: Sequence[Trial], rungs: Sequence[int]) -> dict[Trial, str]:
    """A different name for each trial, which is the same in any process."""
    folds = {trial.fold: trial for trial in trials}
    data = {k: [_data(t.training), _data(t.validation)] for k, t in folds.items()}
    first = {(id(trial.trainer), trial.setting): trial for trial in reversed(trials)}
    settings = {key: _digest(_setting(trial)) for key, trial in first.items()}
    # Under halving, how far a member trains depends on all the others.
    rivals = [rungs, [*settings.values()], data, [t.seed for t in trials]] if rungs[1:] else None
    found: dict[str, Trial] = {}
    for trial in trials:
        rules = trial.rules
        watched = (rules.patience or rivals) and rules.monitor.first_memory()["monitor"]
        own = settings[id(trial.trainer), trial.setting], data[trial.fold], trial.seed
        name = _digest([*own, rules.batch_size, rules.epochs, rules.patience, watched, rivals])
        while name in found:  # A setting that is listed twice.
            name = _digest(name)
        found[name] = trial
    return {trial: name for name, trial in found.items()}


def params_text(trial: Trial) -> dict[str, str]:
    """A trial's setting as text."""
    shown = {name: repr(value)[:1000] for name, value in trial.params.items()}
    return {name: re.sub(r" at 0x\w+", "", text) for name, text in shown.items()}


def _data(batches: Dataset) -> list[object]:
    """The examples and, since a checksum does not see through `map`, what that makes of some."""
    plain = batches.shuffle(None)
    first = checksum(*jax.tree.leaves(next(iter(plain))))
    return [plain.checksum(), plain.signature(), first, list(map(function_text, plain.maps))]


def _setting(trial: Trial) -> list[object]:
    """The text of the step, with the layers' plain definitions, and the first state."""
    trial.remake()
    trainer = dataclasses.replace(trial.trainer, plan=Plan())
    program, data = trainer.runner.program, trial.training.shuffle(None)
    state, augmentations = trainer.init(), settled(data, program)

    def step(state: TrainState, batch: Batch) -> object:
        if augmentations:
            batch = augment(state.step_key(AUGMENTATION), program.widen(batch), augmentations)
        return program.step(state, batch, None), program.measure(state.weights, batch, None)

    with program.precision.scope():
        batch = Entry(program, augmentations).check(next(iter(data)), by_row())
        traced = jax.jit(step).trace(abstract(state), abstract(batch))
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    arrays = {
        name: checksum(np.atleast_1d(jax.random.key_data(leaf) if is_key(leaf) else leaf))
        for name, leaf in named_leaves(state).items()
    }
    return [params_text(trial), text, arrays, list(program.log_names)]


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
