"""A batch as one loss or metric sees it: a prediction, a target and the positions that count."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.graph.shape_inference import explain
from axonal.nn.host_arrays import EitherArray
from axonal.train import targets, user_scores
from axonal.train.metrics import curves
from axonal.train.scores import BuiltIn, Metric, Score, weighted
from axonal.train.targets import Dims, Target, can_lead, lead
from axonal.train.totals import Moments


def counted(flags: Iterable[EitherArray], shape: Dims) -> EitherArray | None:
    """Where all the flags that line up with a target of this shape are true, or `None`."""
    fitting = [lead(f, len(shape)) for f in flags if can_lead(f.shape, shape, broadcast=True)]
    return functools.reduce(operator.and_, fitting) if fitting else None


class View:
    """Calls a score on a batch, and weighs its values.

    Attributes:
        target: The target in the score's form, with a harmless value where it does not count.
        invalid: Whether a label was out of range, or `None` if the target holds no labels.
    """

    def __init__(
        self,
        score: Score,
        prediction: Array,
        y: Array,
        need: Target,
        *,
        flags: list[Array],
        mask: Array | None,
        weight: Array | None,
        real: Array | None,
    ) -> None:
        """`flags` are false at masked and ignored positions, and `real` at padded rows."""
        self.score, self.prediction, self._full = score, prediction, prediction.dtype
        self._keywords = {"mask": mask} if score.reads_mask else {}
        self._weight = None if weight is None else weight.astype(self._full)
        self._flags = flags if real is None else [real, *flags]
        excused = flags if weight is None else [weight != 0, *flags]
        self.target, self.invalid = targets.enter(y, need, counted(excused, need.shape), self._full)

    def values(self) -> Array:
        """The score at each position."""
        values = self._call(self.score)
        return jnp.asarray(values).astype(self._full)

    def statistics(self, metric: Metric, exact: bool) -> dict[str, Any]:
        """What the batch adds to a metric's totals; with `exact`, also its samples."""
        if metric.is_mean:
            values = self.values()
            return weighted(values, self.weights(values.shape)[0])
        shape = metric.positions(self.prediction.shape, self.target.shape)
        weights = self.weights(shape)[0]
        weights = jnp.ones(shape, self._full) if weights is None else weights
        sums = self._call(metric.statistics, weights)
        if not isinstance(sums, dict):
            raise ConfigError(
                f"the statistics of {metric.label!r} must be a dict, not {type(sums).__name__}."
            )
        return {
            key: value if isinstance(value, Moments) else jnp.asarray(value).astype(self._full)
            for key, value in sums.items()
        } | (curves.samples(metric, self.prediction, self.target, weights) if exact else {})

    def weights(self, shape: Dims) -> tuple[Array | None, Array]:
        """The weight of each position, or `None` if all are 1, and the number of real ones."""
        label, weights = self.score.label, None
        for flags in self._flags:
            if not can_lead(flags.shape, shape, broadcast=True):
                raise ShapeError(
                    f"{label!r} gives values of shape {shape}, so it has mixed masked or ignored "
                    f"positions into them.\nIt needs a value for each position of {flags.shape}. "
                    "To choose among masked positions, end the graph in Softmax."
                )
            factor = jnp.broadcast_to(lead(flags, len(shape)), shape).astype(self._full)
            weights = factor if weights is None else weights * factor
        count = (
            jnp.asarray(float(math.prod(shape)), self._full) if weights is None else weights.sum()
        )
        if self._weight is not None:
            if not can_lead(self._weight.shape, shape):
                raise ShapeError(
                    f"the weights have shape {self._weight.shape}, but {label!r} gives values of "
                    f"shape {shape}.\nGive one weight for each example, or for each position."
                )
            factor = jnp.broadcast_to(lead(self._weight, len(shape)), shape)
            weights = factor if weights is None else weights * factor
        return weights, count

    def _call(self, function: Callable[..., Any], *rest: Array) -> Any:
        prediction, target = self.prediction, self.target
        try:
            result = function(prediction, target, *rest, **self._keywords)
            if not isinstance(self.score, BuiltIn):
                if not rest:
                    user_scores.check_values(result, prediction.shape, target.shape)
                if not self._keywords:
                    user_scores.check_broadcasts(function, prediction, target, *rest)
        except NotImplementedError as error:
            raise ConfigError(f"{error}.") from None
        except Exception as error:
            shapes = f"prediction {prediction.shape} and target {target.shape}"
            raise explain(error, f"{self.score.label!r} failed on {shapes}") from error
        return result
