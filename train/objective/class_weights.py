"""Class weights that only the training data can settle: "balanced", and labels by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axonal.codecs.encoding import Encoding, arrays
from axonal.core.errors import ConfigError, DataError, unknown, warn
from axonal.data import Dataset
from axonal.nn.host_arrays import as_numbers
from axonal.train.objective.heads import Head
from axonal.train.objective.objective import Objective
from axonal.train.objective.scored_batch import counted


class ByNumber(dict[Any, float]):
    """Weights whose keys are known to be the classes' numbers."""


def check_digits(objective: Objective, dataset: Dataset) -> None:
    """Warn of a class given by number, if that number spells another class's label."""
    for head in objective.heads:
        if isinstance(given := head.class_weight, Mapping) and not isinstance(given, ByNumber):
            words = _words(head, dataset.plain_encoding()) or []
            for i in (i for i in given if not isinstance(i, str) and str(i) in words):
                if i < len(words) and words[i] != str(i):
                    warn(
                        f"class_weight's key {i} is a class's number, and means the label "
                        f"{words[i]!r}.\nWrite labels as text, as in {{{str(i)!r}: ...}}."
                    )
                    break


def settled(objective: Objective, dataset: Dataset) -> dict[str | None, Mapping[int, float]]:
    """The weights of each output that has some, by class number."""
    weights: dict[str | None, Mapping[int, float]] = {}
    for head in objective.heads:
        if isinstance(head.class_weight, str):
            weights[head.name] = ByNumber(_balanced(objective, head, dataset))
        elif head.class_weight is not None:
            ids = _ids(head, dataset.plain_encoding()) if head.awaits_data else {}
            named = head.class_weight.items()
            weights[head.name] = ByNumber((ids.get(label, label), w) for label, w in named)
    return weights


def _words(head: Head, encoding: Encoding | None) -> Sequence[str] | None:
    targets = arrays(encoding["target"]) if encoding else {}
    columns = next(iter(targets.values())) if len(targets) == 1 else targets.get(head.name, [])
    return encoding["vocabularies"].get(columns[0]) if encoding and len(columns) == 1 else None


def _ids(head: Head, encoding: Encoding | None) -> dict[object, int]:
    words = _words(head, encoding)
    for label in head.class_weight or ():
        if isinstance(label, str) and words is None:
            raise ConfigError(
                f"class_weight names the label {label!r}, but the target is not a table's text.\n"
                "Give the classes by number, as in {1: 5.0}."
            )
        if isinstance(label, str) and label not in (words or ()):
            raise ConfigError(f"class_weight: {unknown('label', label, words or ())}")
    return {word: i for i, word in enumerate(words or ())}


def _balanced(objective: Objective, head: Head, dataset: Dataset) -> dict[int, float]:
    """As in scikit-learn: all the counted labels, over the classes present times the class's."""
    assert head.loss
    counts = np.zeros(head.classes)
    has_images = dataset.encoding and dataset.encoding["images"]
    small_rows = dataset.examples and dataset.batched and not has_images
    for batch in dataset.batch(4096) if small_rows else dataset:
        y = as_numbers(objective.part(batch.y, head, "y"), "the target")
        weight = objective.part(batch.weight, head, "weight")
        mask = head.host_mask(objective.model.boundary.by_name(batch.x))
        flags = [
            flag for flag in (mask, weight if weight is None else weight != 0) if flag is not None
        ]
        real = counted(flags, y.shape)
        real = np.broadcast_to(True if real is None else real, y.shape)
        if head.task == "binary":
            share = np.clip(y[real], 0, 1)
            counts += (1 - share).sum(), share.sum()
        elif y.ndim == len(head.node.shape) and y.shape[-1] == head.classes:
            counts += np.where(real, y, 0).reshape(-1, head.classes).sum(0)
        else:
            # A label out of range is refused when training starts.
            known = real & (y >= 0) & (y < head.classes) & (y != getattr(head.loss, "ignore", None))
            counts += np.bincount(y[known].astype(np.int64), minlength=head.classes)
    if not (np.isfinite(counts).all() and counts.any()):
        raise DataError(f'class_weight="balanced" found no valid labels to count for {head.title}.')
    present = np.flatnonzero(counts)
    return {int(i): float(counts.sum() / (len(present) * counts[i])) for i in present}
