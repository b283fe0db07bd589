"""A batch as one loss or metric sees it: a prediction, a target and the positions that count."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.graph.shape_inference import explain
from axonal.nn.host_arrays import EitherArray
from axonal.train import targets, user_scores
from axonal.train.metrics import curves
from axonal.train.scores import BuiltIn, Metric, Score, weighted
from axonal.train.targets import Dims, Target, line_up, lines_up
from axonal.train.totals import Moments


class Supervision(NamedTuple):
    """What a batch says about one output.

    Attributes:
        y: The target as it came, `(batch, ...)`.
        weight: The sample weights, `(batch,)` or one for each position.
        real: `(batch,)`, false at the rows that are padding. `None` means that none is.
    """

    y: Array
    weight: Array | None
    real: Array | None


def counted(flags: Iterable[EitherArray], shape: Dims) -> EitherArray | None:
    """Where all the flags that line up with a target of this shape are true, or `None`."""
    aligned = [line_up(f, len(shape)) for f in flags if lines_up(f.shape, shape, broadcast=True)]
    return functools.reduce(operator.and_, aligned) if aligned else None


class ScoredBatch:
    """Calls a score on a batch, and weighs its values.

    Attributes:
        target: The target in the score's form, with a harmless value where it does not count.
        invalid: Whether a label was out of range, or `None` if the target holds no labels.
    """

    def __init__(
        self,
        score: Score,
        prediction: Array,
        spec: Target,
        supervision: Supervision,
        flags: list[Array],
        mask: Array | None = None,
    ) -> None:
        """`flags` are false at masked and ignored positions."""
        y, weight, real = supervision
        self.score, self.prediction, self._full = score, prediction, prediction.dtype
        self._keywords = {"mask": mask} if score.reads_mask else {}
        self._weight = None if weight is None else weight.astype(self._full)
        self._flags = flags if real is None else [real, *flags]
        conditions = flags if weight is None else [weight != 0, *flags]
        counts = counted(conditions, spec.shape)
        self.target, self.invalid = targets.prepare(y, spec, counts, self._full)

    def where_positive(self, scale: Array) -> Array:
        """Count only the positions that have a scale, and return it with 1 at the others."""
        is_positive = scale > 0
        # Quantiles share a scale, and a metric of them has no axis for them.
        shares_target = self.target.size < scale.size
        self._flags = [*self._flags, is_positive[..., 0] if shares_target else is_positive]
        return jnp.where(is_positive, scale, 1)

    def divide_by(self, scale: Array) -> None:
        """Score in the units of a scale, which has the prediction's shape."""
        scale = self.where_positive(scale)
        self.prediction = self.prediction / scale
        scale = scale[..., 0] if self.target.size < scale.size else scale
        self.target = self.target / scale.reshape(self.target.shape)

    def values(self) -> Array:
        """The score at each position."""
        values = self._call(self.score)
        return jnp.asarray(values).astype(self._full)

    def statistics(self, metric: Metric, keep_as: str | None) -> dict[str, Any]:
        """What the batch adds to a metric's totals, with its samples under the key `keep_as`."""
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
        samples = curves.samples(metric, self.prediction, self.target, weights) if keep_as else None
        return {
            key: value if isinstance(value, Moments) else jnp.asarray(value).astype(self._full)
            for key, value in sums.items()
        } | ({keep_as: samples} if keep_as and samples else {})

    def weights(self, shape: Dims) -> tuple[Array | None, Array]:
        """The weight of each position, or `None` if all are 1, and the number of real ones."""
        label = self.score.label
        weights = None
        for flags in self._flags:
            if not lines_up(flags.shape, shape, broadcast=True):
                raise ShapeError(
                    f"{label!r} gives values of shape {shape}, so it has mixed masked or ignored "
                    f"positions into them.\nIt needs a value for each position of {flags.shape}. "
                    "To choose among masked positions, end the graph in Softmax."
                )
            factor = jnp.broadcast_to(line_up(flags, len(shape)), shape).astype(self._full)
            weights = factor if weights is None else weights * factor
        size = float(math.prod(shape))
        count = jnp.asarray(size, self._full) if weights is None else weights.sum()
        if self._weight is not None:
            if not lines_up(self._weight.shape, shape):
                raise ShapeError(
                    f"the weights have shape {self._weight.shape}, but {label!r} gives values of "
                    f"shape {shape}.\nGive one weight for each example, or for each position."
                )
            factor = jnp.broadcast_to(line_up(self._weight, len(shape)), shape)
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
