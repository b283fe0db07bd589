"""Where a loss is computed by a native kernel in place of its definition."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from axonal.nn.execution import marks
from axonal.nn.kernels.losses import NATIVE_CROSS_ENTROPY, LossKernel
from axonal.nn.kernels.native.cross_entropy import cross_entropy
from axonal.train.losses.classification import CrossEntropy
from axonal.train.objective.scored_batch import ScoredBatch


def values(batch: ScoredBatch, kernels: Sequence[LossKernel]) -> Array:
    """The loss at each position, by one of the offered kernels if that covers it."""
    loss, logits, labels = batch.score, batch.prediction, batch.target
    covered = type(loss) is CrossEntropy and not loss.label_smoothing
    fits = labels.ndim < logits.ndim and logits.dtype == jnp.float32
    if not (NATIVE_CROSS_ENTROPY in kernels and covered and fits):
        return batch.values()
    with marks.marked(marks.Mark((), NATIVE_CROSS_ENTROPY.name)):
        return cross_entropy(logits, labels)
