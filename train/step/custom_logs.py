"""From what a custom step returns as logs to statistics, its metrics among them, and back."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ConfigError, listing
from axonal.data import Batch
from axonal.nn.node import Input
from axonal.nn.precision import DType
from axonal.train import metrics
from axonal.train.objective.heads import Head, HeadValues
from axonal.train.objective.scored_batch import Supervision
from axonal.train.step.step import SKIPPED
from axonal.train.totals import KEPT, Statistics

_PREDICTION, _TARGET = "prediction", "target"


class CustomLogs:
    """The means that a step or `measure` reports, and the metrics of its prediction."""

    def __init__(self, option: object, full: DType) -> None:
        self.metrics = metrics.by_label(option)
        self._full = full

    def statistics(self, source: str, logs: object, batch: Batch) -> tuple[Statistics, Statistics]:
        """The statistics of the logged means, and of the metrics. `source` names the function."""
        if not isinstance(logs, Mapping) or not all(
            isinstance(name, str) and isinstance(value, int | float | np.number | Array)
            for name, value in logs.items()
        ):
            raise ConfigError(
                f"the logs of {source} must be a flat dict of numbers, as in {{'loss': loss}}; "
                f"got {jax.tree.structure(logs)}."
            )
        rows = jnp.asarray(len(jax.tree.leaves(batch)[0]), self._full)
        means = {
            name: {"total": jnp.asarray(value).astype(rows.dtype).mean() * rows, "rows": rows}
            for name, value in logs.items()
            if not (self.metrics and name in (_PREDICTION, _TARGET))
        }
        if taken := [name for name in means if name in self.metrics]:
            raise ConfigError(f"{source} logs {listing(taken)}, as a metric does. Rename either.")
        return means, self._scored(source, logs, batch) if self.metrics else {}

    def _scored(self, source: str, logs: Mapping[str, Array], batch: Batch) -> Statistics:
        prediction, target = logs.get(_PREDICTION), logs.get(_TARGET, batch.y)
        if prediction is None or not jnp.ndim(prediction):
            raise ConfigError(
                f"metrics need the model's output among the logs of {source}, as in "
                "{'loss': loss, 'prediction': logits}."
            )
        if not isinstance(target, Array) or isinstance(batch.weight, Mapping):
            raise ConfigError(
                "metrics need one array as the batch's y, and at most one as its weight.\n"
                f"For another target, add 'target' to the logs of {source}."
            )
        prediction = prediction.astype(self._full)
        node = Input(_PREDICTION, (None, *prediction.shape[1:]))
        head = Head(None, node, None, self.metrics, None, self._full)
        supervision = Supervision(target, batch.weight, None)
        keep_as = "samples" if source == "measure" else KEPT
        return head.statistics(HeadValues(prediction, prediction), supervision, keep_as)

    def value(self, name: str, totals: Statistics) -> object:
        """One log, from summed statistics."""
        sums = totals[name]
        if name in self.metrics:
            return self.metrics[name].result(sums)
        if name == SKIPPED and "count" in sums:
            return sums["count"]
        return sums["total"] / sums["rows"]
