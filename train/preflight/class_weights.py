"""Class weights that only the training data can settle: "balanced", and labels by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.core.errors import ConfigError, DataError, unknown
from axonal.data import Dataset
from axonal.nn.host_arrays import as_numbers
from axonal.nn.model import boundary_of
from axonal.train.objective.heads import Head
from axonal.train.objective.objective import Objective
from axonal.train.objective.scored_batch import counted


class ByNumber(dict[Any, float]):
    """Weights whose keys are known to be the classes' numbers."""


def settled(objective: Objective, dataset: Dataset) -> dict[str | None, Mapping[int, float]]:
    """The weights of each output that has some, by class number."""
    weights: dict[str | None, Mapping[int, float]] = {}
    for head in objective.heads:
        if isinstance(head.class_weight, str):
            weights[head.name] = ByNumber(_balanced(objective, head, dataset))
        elif head.class_weight is not None:
            ids = _ids(head, dataset) if head.awaits_data else {}
            named = head.class_weight.items()
            weights[head.name] = ByNumber((ids.get(label, label), w) for label, w in named)
    return weights


def _ids(head: Head, dataset: Dataset) -> dict[object, int]:
    """The class number of each label, once it is known that the head names no other."""
    words, schema = None, schema_of(dataset.encoding)
    if schema and not schema.mapped and len(columns := schema.target_of(head.name)) == 1:
        words = codec.words if (codec := schema.categories.get(columns[0])) else None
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
    schema = schema_of(dataset.encoding)
    has_large_rows = schema and (schema.images or schema.text)
    small_rows = dataset.examples and dataset.batched and not has_large_rows
    for batch in dataset.batch(4096) if small_rows else dataset:
        y = as_numbers(objective.part(batch.y, head, "y"), "the target")
        weight = objective.part(batch.weight, head, "weight")
        mask = head.host_mask(boundary_of(objective.model).by_name(batch.x))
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
