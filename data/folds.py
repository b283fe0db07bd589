"""Dealing examples into folds: at random, class by class, by group, or forward in time."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from axonal.core.errors import ConfigError, DataError
from axonal.data.batch import Array
from axonal.data.source import Folding
from axonal.data.splits import classes_of

FoldIds = list[tuple[Array, Array]]
"""The ids of each fold's training and validation examples, in their natural order."""


def deal(
    ids: Array, targets: Any, folding: Folding, column: Callable[[str], Array] | None = None
) -> FoldIds:
    """Folds in which every example is validated once. `column` reads a column of their table."""
    count, seed = folding.count, folding.seed
    if folding.gap:
        raise ConfigError("gap= is for windows, whose folds follow time. These examples have none.")
    classes = np.zeros(len(ids), int)
    if folding.stratify is not None:
        by = folding.stratify
        by = _read(by, "stratify", column)[ids] if isinstance(by, str) else by
        classes = classes_of(ids, targets, by)
    groups = (
        np.arange(len(ids))
        if folding.group is None
        else numbered_groups(ids, folding.group, column)
    )
    if (group_count := int(groups.max()) + 1) < count:
        kind = "examples" if folding.group is None else "groups"
        raise DataError(
            f"{count} folds need as many {kind}, but there are {group_count}. Use fewer."
        )
    order = np.arange(group_count)
    if seed is not None:
        order = np.random.default_rng(seed).permutation(group_count)
    fold = np.empty(group_count, int)
    if folding.group is not None:
        fold = _balanced(groups, classes, order, count)[groups]
    elif folding.stratify is None:
        fold[order] = np.arange(group_count) * count // group_count
    else:
        # Dealing in turn gives each fold its share of every class, and of all examples.
        order = order[np.argsort(classes[order], kind="stable")]
        turns = np.arange(group_count) % count
        fold[order] = turns[np.lexsort((turns, classes[order]))]
    return [(ids[fold != number], ids[fold == number]) for number in range(count)]


class WindowTimes(NamedTuple):
    """Each row's time, and the rows of a window's origin and targets, counted from its first."""

    times: Array
    origin: int
    first_target: int
    last_target: int

    def before(self, ids: Array, later: Array, start: Any, gap: int | None) -> Array:
        """The windows that may train a model which is validated on the `later` ones.

        Their targets end `gap` steps before `start`. Without a gap, they were all known when the
        first of the later windows was forecast.
        """
        last = self.times[ids + self.last_target]
        if gap is not None:
            timeline = np.unique(self.times)  # All groups share it.
            return np.asarray(ids[timeline.searchsorted(last) + gap < timeline.searchsorted(start)])
        if not len(later):
            return np.asarray(ids[last < start])
        first = self.times[later + self.first_target]
        origin = self.times[later[first == first.min()] + self.origin].max()
        return np.asarray(ids[(last < start) & (last <= origin)])


def walk_forward(ids: Array, windows: WindowTimes, folding: Folding) -> FoldIds:
    """Folds of the windows that start at `ids`. Each validates on a stretch after its training."""
    if folding.stratify is not None or folding.group is not None:
        raise ConfigError(
            "windows are folded by time, since any other fold leaks the future.\n"
            "Leave out stratify= and group=."
        )
    first = windows.times[ids + windows.first_target]
    starts, stretch = np.unique(first, return_inverse=True)
    count, pairs = folding.count, []
    for low, high in itertools.pairwise(np.arange(1, count + 2) * len(starts) // (count + 1)):
        later = ids[(stretch >= low) & (stretch < high)]
        pairs.append((windows.before(ids, later, starts[low], folding.gap), later))
    if not all(len(part) for pair in pairs for part in pair):
        raise DataError(
            f"the windows' targets begin at {len(starts)} times, too few for {count} folds: "
            "a fold would have no windows.\nUse fewer folds, or a smaller gap=."
        )
    return pairs


def _read(name: str, option: str, column: Callable[[str], Array] | None) -> Array:
    if column is None:
        raise ConfigError(
            f"{option}={name!r} names a column, but this dataset is not from data.from_table.\n"
            "Pass an array with a value for each example."
        )
    return column(name)


def numbered_groups(ids: Array, group: Any, column: Callable[[str], Array] | None) -> Array:
    """Number the group of each example from 0."""
    if isinstance(group, str):
        values = _read(group, "group", column)[ids]
    elif (values := np.asarray(group)).shape != ids.shape:
        raise ConfigError(
            f"group is a column's name, or holds one group for each of the {len(ids)} examples; "
            f"got {group!r:.60} of shape {values.shape}."
        )
    words = values.astype(str)
    for row in np.flatnonzero(np.isin(words, ("None", "nan", "NaT", "<NA>"))):
        if not isinstance(values[row], str):
            raise DataError(f"row {ids[row]} has no group. Give it one, or leave it out.")
    return np.unique(words if values.dtype == object else values, return_inverse=True)[1]


def _balanced(groups: Array, classes: Array, order: Array, count: int) -> Array:
    """Each group's fold. From the largest down, each goes where its classes are most lacking."""
    shares = np.zeros((len(order), classes.max() + 1))
    np.add.at(shares, (groups, classes), 1 / np.bincount(classes)[classes])
    sizes = np.bincount(groups)
    fold_shares, fold_sizes = np.zeros((count, shares.shape[1])), np.zeros(count)
    fold = np.empty_like(order)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fold[group] = chosen = np.lexsort((fold_sizes, fold_shares @ shares[group]))[0]
        fold_shares[chosen] += shares[group]
        fold_sizes[chosen] += sizes[group]
    return fold
