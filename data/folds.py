"""Dealing examples into folds: at random, class by class, by group, or forward in time."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from axonal.core.errors import ConfigError, DataError
from axonal.data.batch import Array
from axonal.data.dataset import Folding
from axonal.data.splits import classes_of

Pairs = list[tuple[Array, Array]]
"""The ids of each fold's training and validation examples, in their natural order."""


def deal(
    ids: Array, targets: Any, folding: Folding, column: Callable[[str], Array] | None = None
) -> Pairs:
    """Folds in which every example is validated once. `column` reads a column of their table."""
    count, seed = folding.count, folding.seed
    if folding.gap:
        raise ConfigError("gap= is for windows, whose folds follow time. These examples have none.")
    classes = np.zeros(len(ids), int)
    if folding.stratify is not None:
        by = folding.stratify
        by = _read(by, "stratify", column)[ids] if isinstance(by, str) else by
        classes = classes_of(ids, targets, by)
    groups = np.arange(len(ids)) if folding.group is None else _groups(ids, folding.group, column)
    if (known := int(groups.max()) + 1) < count:
        kind = "examples" if folding.group is None else "groups"
        raise DataError(f"{count} folds need as many {kind}, but there are {known}. Use fewer.")
    order = np.arange(known) if seed is None else np.random.default_rng(seed).permutation(known)
    fold = np.empty(known, int)
    if folding.group is not None:
        fold = _balanced(groups, classes, order, count)[groups]
    elif folding.stratify is None:
        fold[order] = np.arange(known) * count // known
    else:
        # Dealing in turn gives each fold its share of every class, and of all examples.
        order = order[np.argsort(classes[order], kind="stable")]
        turns = np.arange(known) % count
        fold[order] = turns[np.lexsort((turns, classes[order]))]
    return [(ids[fold != number], ids[fold == number]) for number in range(count)]


def walk_forward(ids: Array, times: Array, ahead: Array, folding: Folding) -> Pairs:
    """Folds of windows, each of which validates on a later stretch than it trains on.

    Args:
        ids: Each window's first row.
        times: Each row's time.
        ahead: The rows of a window's targets, counted from its first.
    """
    if folding.stratify is not None or folding.group is not None:
        raise ConfigError(
            "windows are folded by time, since any other fold leaks the future.\n"
            "Leave out stratify= and group=."
        )
    places = np.unique(times, return_inverse=True)[1]  # On the timeline that all groups share.
    first, last = places[ids + ahead.min()], places[ids + ahead.max()]
    starts, count = np.unique(first), folding.count
    edges = [*starts[np.arange(1, count + 1) * len(starts) // (count + 1)], starts[-1] + 1]
    pairs = [
        (ids[last < start - folding.gap], ids[(first >= start) & (first < stop)])
        for start, stop in itertools.pairwise(edges)
    ]
    if not all(len(part) for pair in pairs for part in pair):
        raise DataError(
            f"the windows' targets begin at {len(starts)} times, too few for {count} folds with "
            f"gap={folding.gap}: a fold would have no windows.\nUse fewer folds, or a smaller gap."
        )
    return pairs


def _read(name: str, option: str, column: Callable[[str], Array] | None) -> Array:
    if column is None:
        raise ConfigError(
            f"{option}={name!r} names a column, but this dataset is not from data.from_table.\n"
            "Pass an array with a value for each example."
        )
    return column(name)


def _groups(ids: Array, group: Any, column: Callable[[str], Array] | None) -> Array:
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
    held, totals, fold = np.zeros((count, shares.shape[1])), np.zeros(count), np.empty_like(order)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fold[group] = chosen = np.lexsort((totals, held @ shares[group]))[0]
        held[chosen] += shares[group]
        totals[chosen] += sizes[group]
    return fold
