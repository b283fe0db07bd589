"""Training an ensemble on a table's rows, with each member stopped early."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from axonal import train
from axonal.core.errors import DataError
from axonal.data import Dataset
from axonal.data.dataset import subset
from axonal.nn.host_arrays import HostArray
from axonal.predictor import ensemble
from axonal.predictor.predictor import Predictor
from axonal.ready.members import Budget, best_epochs, runs_of

_LEAST_FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Stopping:
    """Which rows stop the training. By default, each member has a random fold of its own.

    Attributes:
        stratify: Whether each fold gets its share of every class.
        groups: Each row's group, which stays in one fold.
        times: Each row's time. The latest fifth gives the epochs, and then all rows train.
        validation: Other rows, so that all of these can train.
    """

    stratify: bool = False
    groups: HostArray | None = None
    times: HostArray | None = None
    validation: Dataset | None = None

    def of_rows(self, rows: HostArray) -> "Stopping":
        """The same for some of the rows."""
        groups, times = (None if x is None else x[rows] for x in (self.groups, self.times))
        return dataclasses.replace(self, groups=groups, times=times)


def trained(
    trainers: Sequence[train.Trainer],
    rows: Dataset,
    stopping: Stopping,
    budget: Budget,
    members: int,
    seed: int,
    progress: bool,
) -> tuple[Predictor, int]:
    """The ensemble, and the epochs of the member that trained longest.

    The members take the trainers in turn.
    """
    options = budget.settled(len(rows)) | {"stop_on": "validation", "progress": progress}
    seeds, runs = [(seed + member) % 2**31 for member in range(members)], []
    folds = _folds(rows, stopping, members, seed)
    for turn, trainer in enumerate(trainers[: min(members, len(folds) or members)]):
        own = slice(turn, None, len(trainers))
        if stopping.validation is not None:
            runs += runs_of(trainer, [(rows, stopping.validation)], seeds=seeds[own], **options)
        elif stopping.times is not None:
            earlier, later = _by_time(rows, stopping.times)
            trials = runs_of(trainer, [(earlier, later)], seeds=seeds[own][:2], **options)
            fixed = options | {"epochs": best_epochs(trials), "patience": None}
            runs += runs_of(trainer, [(rows, later)], seeds=seeds[own], **fixed)
        else:
            runs += runs_of(trainer, folds[own], seeds=[seeds[turn]], **options)
    predictor = ensemble.join([run.predictor() for run in runs], spread=False)
    return predictor, max(len(run.history.epochs) for run in runs)


def _folds(
    rows: Dataset, stopping: Stopping, members: int, seed: int
) -> Sequence[tuple[Dataset, Dataset]]:
    """A fold for each member, as far as the rows or groups go; none if other rows stop them."""
    if stopping.validation is not None or stopping.times is not None:
        return []
    units = len(rows) if stopping.groups is None else len(set(stopping.groups.tolist()))
    count = max(2, min(max(members, _LEAST_FOLDS), units))
    return rows.folds(count, stratify=stopping.stratify, group=stopping.groups, seed=seed)[:members]


def _by_time(rows: Dataset, times: HostArray) -> tuple[Dataset, Dataset]:
    """The rows before the latest fifth, and that fifth. Rows of one time stay together."""
    ordered = np.sort(times)
    if not (later_times := ordered[ordered > ordered[0]]).size:
        raise DataError("all rows have the same time, so none are later. Leave out time=.")
    is_later = times >= max(ordered[len(times) * 4 // 5], later_times[0])
    return subset(rows, np.flatnonzero(~is_later)), subset(rows, np.flatnonzero(is_later))
