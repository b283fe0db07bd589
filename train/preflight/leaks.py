"""Refusing a target at each position that the model can read from its inputs."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np

from axonal.core.errors import DataError
from axonal.data import Batch, Dataset
from axonal.data.augment.augmentation import Spatial
from axonal.data.augment.mixing import Mix
from axonal.data.batch import count
from axonal.data.dataset import pipeline
from axonal.nn.generation.sight import sight
from axonal.nn.host_arrays import HostArray
from axonal.nn.model import boundary_of
from axonal.train.objective.heads import Head
from axonal.train.objective.objective import Objective
from axonal.train.objective.scored_batch import counted
from axonal.train.step.augmentation import with_fixed_key
from axonal.train.step.program import Program

_ROWS, _COLUMNS, _LONGEST_SHIFT = 8, 64, 64
_FEWEST_CHANGES = 8  # A target that changes less often may match an input by chance.


class _Sample(NamedTuple):
    """An input `(rows, time, columns)`, a target `(rows, time, 1)`, and where that counts."""

    x: HostArray
    y: HostArray
    real: HostArray


def refuse_leaks(program: Program, dataset: Dataset, trains: bool, batch: Batch) -> None:
    """Raise if a checked batch has targets that later or equal positions of an input hold."""
    objective = program.objective
    heads = [head for head in objective.heads if _has_positions(head)] if objective else []
    if not (objective and heads):
        return
    given = seen = _enough_rows(dataset, batch)
    own = [f for f in dataset.augmentations if trains and not isinstance(f, Spatial | Mix)]
    if own:
        functions = tuple(f for f in dataset.augmentations if not isinstance(f, Mix))
        with program.precision.scope():
            apply = jax.jit(functools.partial(with_fixed_key, program, functions))
            seen = [jax.device_get(apply(batch))]
    windows = pipeline(dataset).signature()
    is_forecast = windows.get("per_step") and windows.get("horizon") and not dataset.maps
    rows = {name: x[:2] for name, x in boundary_of(objective.model).by_name(seen[0].x).items()}
    graph = objective.model.graph
    for head in heads:
        shifts = _shifts(objective, head, seen)
        # Noise on an input hides the match, but not the leak.
        is_alike = own and _shapes(given[0]) == _shapes(seen[0])
        before = _shifts(objective, head, given) if is_alike else {}
        later = [name for name in shifts if is_forecast or shifts[name] or before.get(name)]
        same = [name for name in shifts if shifts[name] == 0 and head.task == "classes"]
        if later and (layer := sight(graph, head.node, rows, later).looks_ahead_in):
            raise DataError(
                f"each position's target lies in the future, which later positions of {later[0]!r} "
                f"show, and layer {layer!r} sees later positions.\nMake it causal, as with "
                "causal=True or padding='causal', or predict one target a window."
            )
        if same and not later and sight(graph, head.node, rows, same) == (True, None):
            raise DataError(
                f"the targets equal the ids in {same[0]!r}, so this causal model would only copy "
                "them. Axonal does not shift labels.\nPass ids[:, :-1] with the targets "
                "ids[:, 1:], or use data.windows(ids, length, per_step=True)."
            )


def _has_positions(head: Head) -> bool:
    """Whether an output's second axis could be one of positions, and is not its classes."""
    shape = head.node.shape
    return shape[1:2] not in ((), (1,)) and not (head.task == "classes" and len(shape) == 2)


def _enough_rows(dataset: Dataset, first: Batch) -> list[Batch]:
    """The first batch and, if that is small and the data can be read again, the next ones."""
    if count(first) >= _ROWS or pipeline(dataset).host_code:
        return [first]
    with closing(dataset.batches()) as batches:
        return [first, *islice(batches, 1, _ROWS)]


def _shapes(batch: Batch) -> object:
    return jax.tree.map(np.shape, batch[:2])


def _shifts(objective: Objective, head: Head, batches: Sequence[Batch]) -> dict[str, int | None]:
    """For each input that has the target's positions, by how many it runs ahead, if it does."""
    graph, samples = objective.model.graph, dict[str, list[_Sample]]()
    for batch in batches:
        inputs = boundary_of(objective.model).by_name(batch.x)
        y, size = objective.part(batch.y, head, "y"), head.node.shape[1]
        if y.ndim < 2 or y.shape[1] < 2 or (isinstance(size, int) and size != y.shape[1]):
            continue
        real = _real(head, y, objective.part(batch.weight, head, "weight"), inputs)
        for name, x in inputs.items():
            if x.shape[1:2] == y.shape[1:2] and graph.inputs[name] not in graph.masks:
                sample = _Sample(_columns(x), _columns(y)[..., :1], real[:_ROWS, :, None])
                samples.setdefault(name, []).append(sample)
    return {name: _shift(parts) for name, parts in samples.items()}


def _columns(array: HostArray) -> HostArray:
    """The first rows and columns, as `(rows, time, columns)`. One-hot vectors become their ids."""
    rows = array[:_ROWS].reshape(*array[:_ROWS].shape[:2], -1)
    is_one_hot = rows.shape[2] > 2 and np.isin(rows, (0, 1)).all() and rows.sum(2).max() == 1
    return rows.argmax(2)[..., None] if is_one_hot else rows[..., :_COLUMNS]


def _real(
    head: Head, y: HostArray, weight: HostArray | None, inputs: Mapping[str, HostArray]
) -> HostArray:
    """Where the target counts, as `(rows, time)`."""
    flags = [head.host_mask(inputs), None if weight is None else weight != 0]
    if (ignored := getattr(head.loss, "ignore", None)) is not None:
        flags.append(y != ignored)
    real = counted([flag for flag in flags if flag is not None], y.shape)
    spread = np.broadcast_to(True if real is None else real, y.shape)
    return spread.reshape(*y.shape[:2], -1)[..., 0]


def _shift(samples: Sequence[_Sample]) -> int | None:
    """By how many positions a column of an input runs ahead of the target, if one does."""
    for shift in range(_LONGEST_SHIFT):
        changes, matches = 0, True
        for x, y, real in samples:
            end = max(y.shape[1] - shift, 0)
            counts = real[:, :end] & real[:, shift:]  # A row's last target is in no input.
            changes += int(np.count_nonzero(np.diff(y[:, :end][counts])))
            matches &= ((x[:, shift:] == y[:, :end]) | ~counts).all((0, 1))
        if changes < _FEWEST_CHANGES:
            return None
        if np.any(matches):
            return shift
    return None
