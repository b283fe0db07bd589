"""The check of each host batch, in the shapes that the step will see."""

import functools
from typing import Any

import jax
import numpy as np

from axonal.core.errors import DataError, ShapeError
from axonal.data import Batch
from axonal.nn.host_arrays import Locate
from axonal.train.objective.batch_check import Where, narrowed
from axonal.train.step.augmentation import Augmentations, with_fixed_key
from axonal.train.step.program import Program


class BatchValidator:
    """Checks batches for a program: as they are or, if augmentation changes shapes, after it."""

    def __init__(self, program: Program, augmentations: Augmentations) -> None:
        self._program, self._augmentations = program, augmentations
        self._augment = jax.jit(functools.partial(with_fixed_key, program, augmentations))
        self._reshapes = functools.cache(self._trace_reshapes)

    def check(self, batch: Batch, where: Where) -> Batch:
        """Check a batch, and narrow its arrays to the dtypes in which they enter the device."""
        if not self._changes_shape(batch):
            return self._program.check(batch, where)
        with self._program.precision.scope():
            batch = narrowed(batch, self._program.precision.full, where)
        try:
            self._program.check(self.as_seen(batch), lambda *part: _whole_row(where(*part)))
        except (DataError, ShapeError) as error:
            raise type(error)(f"after augmentation: {error}") from None
        return batch

    def as_seen(self, batch: Batch) -> Batch:
        """A batch in the shapes that the step sees."""
        if not self._changes_shape(batch):
            return batch
        with self._program.precision.scope():  # This may run in another thread.
            seen: Batch = jax.tree.map(np.asarray, self._augment(batch))
        return seen

    def _changes_shape(self, batch: Batch) -> bool:
        if not self._augmentations:
            return False
        leaves, structure = jax.tree.flatten(batch)
        return self._reshapes(structure, tuple((x.shape[1:], x.dtype) for x in leaves))

    def _trace_reshapes(self, structure: Any, rows: tuple[Any, ...]) -> bool:
        with self._program.precision.scope():
            canonical = jax.dtypes.canonicalize_dtype
            specs = [jax.ShapeDtypeStruct((1, *shape), canonical(dtype)) for shape, dtype in rows]
            after = jax.eval_shape(self._augment, structure.unflatten(specs))
        return [x.shape for x in jax.tree.leaves(after)] != [x.shape for x in specs]


def _whole_row(locate: Locate) -> Locate:
    """Positions within an augmented example are not those of the data."""
    return lambda index: locate(index[:1])
