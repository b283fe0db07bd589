"""Training the members of an ensemble side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from axonal import train
from axonal.data import Dataset
from axonal.train.run import Run


def runs_of(
    trainer: train.Trainer, folds: Sequence[tuple[Dataset, Dataset]], **options: Any
) -> list[Run]:
    """A run for each fold and seed, in that order. The options are those of `search`."""
    members = train.search(lambda: trainer, {}, folds, **options).members
    for member in members:
        if member.error:
            raise member.error
    return [member.run for member in members if member.run]


def best_epochs(runs: Sequence[Run]) -> int:
    """How long to train, by the epochs that early stopping kept."""
    return math.ceil(np.mean([run.history.kept_epoch or len(run.history.epochs) for run in runs]))
