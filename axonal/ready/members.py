"""Training the members of an ensemble side by side."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from axonal import train
from axonal.data import Dataset
from axonal.train.run import Run

_MOST_STEPS, _PATIENCE_STEPS = 6000, 800


class Budget(NamedTuple):
    """How long to train. What is None follows from the number of rows."""

    batch_size: int | None
    epochs: int | None
    patience: int | None

    def settled(self, rows: int) -> dict[str, Any]:
        """The options of `search`. Epochs are counted so that the steps are about the same."""
        # About a hundred steps an epoch, within the sizes that suit a table.
        usual = int(np.clip(1 << (rows // 128).bit_length(), 64, 256))
        steps = math.ceil(rows / usual)
        defaults = {
            "batch_size": usual,
            "epochs": int(np.clip(_MOST_STEPS // steps, 20, 300)),
            "patience": int(np.clip(_PATIENCE_STEPS // steps, 4, 50)),
        }
        return defaults | {key: value for key, value in self._asdict().items() if value is not None}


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
