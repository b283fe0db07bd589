"""Dividing examples in two: in order, at random, or class by class."""

from typing import Any, TypeAlias

import numpy as np

from axonal.core.errors import ConfigError, DataError
from axonal.core.extras import require
from axonal.data.batch import Array
from axonal.data.dataset import Cut

# A range stands for consecutive ids, so that a huge memory map needs no index in memory.
Ids: TypeAlias = range | Array


def expand(ids: Ids) -> Array:
    """Ids as an array."""
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def row_keys(ids: Ids) -> Any:
    """Ids as an Arrow table."""
    return require("pyarrow", "tables").table({"row": expand(ids)})


def divide(ids: Ids, targets: Any, cut: Cut) -> tuple[Ids, Ids]:
    """The ids of the first part and of the rest, each in their natural order."""
    size = cut.size(len(ids))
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


def need_both(first: int, rest: int, cut: Cut) -> None:
    """Refuse a split that leaves a part empty."""
    if not (first and rest):
        asked = f"at={cut.at!r}" if cut.fraction is None else cut.fraction
        raise DataError(
            f"split({asked}) leaves {first} examples in the first part and {rest} in the rest.\n"
            "Move the cut so that both parts have some."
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
