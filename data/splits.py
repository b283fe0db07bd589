"""Dividing examples in two: in order, at random, or class by class."""

from typing import Any, TypeAlias

import numpy as np

from axonal.core.errors import ConfigError, DataError
from axonal.data.batch import Array
from axonal.data.source import Splitting

# A range stands for consecutive ids, so that a huge memory map needs no index in memory.
Ids: TypeAlias = range | Array


def expand(ids: Ids) -> Array:
    """Ids as an array."""
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def divide(ids: Ids, targets: Any, cut: Splitting) -> tuple[Ids, Ids]:
    """The ids of the first part and of the rest, each in their natural order."""
    size = cut.size(len(ids))
    if cut.gap:
        raise ConfigError("gap= is for windows, which are split by time. These examples have none.")
    if cut.fraction is None or (cut.seed is None and cut.stratify is None):
        return ids[:size], ids[size:]
    ids = expand(ids)
    order = np.arange(len(ids))
    if cut.seed is not None:
        order = np.random.default_rng(cut.seed).permutation(order)
    chosen = np.zeros(len(ids), bool)
    if cut.stratify is None:
        chosen[order[:size]] = True
    else:
        classes = classes_of(ids, targets, cut.stratify)
        order = order[np.argsort(classes[order], kind="stable")]
        counts = np.bincount(classes)
        rank = np.arange(len(ids)) - np.repeat(np.cumsum(counts) - counts, counts)
        chosen[order] = rank < np.repeat(_quotas(counts, cut.fraction, size), counts)
    return ids[chosen], ids[~chosen]


def sorted_classes(y: Any) -> Array | None:
    """Each example's class, if the targets are labels that come grouped by class.

    That is, if the label changes at most a tenth as often as it would in a random order.
    """
    if not isinstance(y, np.ndarray) or y.ndim > 2 or y.dtype.kind not in "biuf":
        return None
    labels = y.reshape(len(y), -1)  # (examples, 1), or one-hot rows
    starts = np.r_[0, 1 + np.flatnonzero((labels[1:] != labels[:-1]).any(1))]
    if not 1 < len(starts) <= len(y) // 10 or (labels[starts] % 1).any():
        return None
    of_run = np.unique(labels[starts], axis=0, return_inverse=True)[1].reshape(-1)
    classes = np.repeat(of_run, np.diff(np.r_[starts, len(y)]))
    by_chance = len(y) * (1 - np.square(np.bincount(classes) / len(y)).sum())
    return classes if 10 * (len(starts) - 1) <= by_chance else None


def refuse_split_by_class(targets: Any, size: int) -> None:
    """Raise if the first `size` examples, or the rest, lack a class since they are sorted by it."""
    for y in targets.values() if isinstance(targets, dict) else [targets]:
        if (classes := sorted_classes(y)) is None or not 0 < size < len(classes):
            continue
        if len(lacking := np.setxor1d(classes[:size], classes[size:])):
            raise DataError(
                f"the examples are sorted by their target, so {len(lacking)} of its "
                f"{classes.max() + 1} values would be in only one part of the split.\nShuffle "
                f"first, or pass stratify=True. To cut them as they stand, use split(at={size})."
            )


def _quotas(counts: Array, fraction: float, total: int) -> Array:
    """How many of each class go first: by largest remainder, and at least one."""
    exact = counts * fraction
    quotas: Array = np.maximum(exact.astype(int), 1)
    spare = max(0, total - int(quotas.sum()))
    quotas[np.argsort(quotas - exact, kind="stable")[:spare]] += 1
    return quotas


def classes_of(ids: Array, targets: Any, stratify: Any) -> Array:
    """Number the class of each example from 0."""
    if stratify is not True:
        labels = np.asarray(stratify)
        if labels.shape[:1] != ids.shape:
            raise ConfigError(
                f"stratify must be True, or hold one class for each of the {len(ids)} examples; "
                f"got {stratify!r:.60} of shape {labels.shape}."
            )
    elif isinstance(targets, np.ndarray):
        labels = targets[ids]
    else:
        raise ConfigError("stratify=True needs one target array. Pass stratify=classes instead.")
    if labels.dtype.kind == "f" and not np.array_equal(labels, np.round(labels)):
        raise DataError(
            "a stratified split needs classes, but found values that are not whole numbers.\n"
            "Bin them, and pass the bins: stratify=np.digitize(y, edges)."
        )
    labels = labels.astype(str) if labels.dtype == object else labels
    classes = np.unique(labels, axis=0 if labels.ndim > 1 else None, return_inverse=True)[1]
    return classes.reshape(-1)
