"""Metrics of an output that holds quantiles. They see them sorted, as a predictor gives them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, listing
from axonal.core.options import is_number
from axonal.train import targets
from axonal.train.losses.regression import Quantile
from axonal.train.metrics.errors import MASE, R2, RMSE, LossMetric
from axonal.train.scores import BuiltIn, Loss, Metric
from axonal.train.targets import Dims, Target


class _Interval(BuiltIn, Metric):
    low: float | None = None
    high: float | None = None
    _levels: tuple[float, ...] = dataclasses.field(default=(), kw_only=True, repr=False)

    def check(self) -> None:
        for option, level in (("low", self.low), ("high", self.high)):
            valid = level is None or (is_number(level) and 0 < level < 1)
            self.require(option, valid, "a quantile between 0 and 1, or None")

    def target(self, prediction: Dims, given: Dims) -> Target:
        return Quantile(self._levels).target(prediction, given)

    def of(self, levels: tuple[float, ...]) -> "_Interval":
        """This metric for an output with these quantiles."""
        if len(levels) < 2:
            raise ConfigError(
                f"{self.label!r} needs a loss of several quantiles, as in "
                "train.Quantile([0.1, 0.5, 0.9])."
            )
        low, high = self.low or min(levels), self.high or max(levels)
        if not (low < high and {low, high} <= set(levels)):
            raise ConfigError(
                f"{self.label!r} needs a lower and a higher one of the loss's quantiles, "
                f"{listing(levels)}, but got {low} and {high}."
            )
        return dataclasses.replace(self, low=low, high=high, _levels=levels)

    def ends(self, prediction: Array) -> tuple[Array, Array]:
        """The interval's lower and upper end."""
        low = _level(prediction, self._levels, self.low)
        return low, _level(prediction, self._levels, self.high)


class Coverage(_Interval):
    """The share of targets that lie between two quantiles of a `Quantile` loss, ends included.

    Attributes:
        low: The lower quantile, and `high` the upper one. By default, the loss's outermost.
    """

    def __call__(self, prediction: Array, target: Array) -> Array:
        low, high = self.ends(prediction)
        # 0 * low keeps a NaN.
        return ((low <= target[..., 0]) & (target[..., 0] <= high)) + 0 * (low + high)


class Width(_Interval):
    """The mean distance between two quantiles of a `Quantile` loss, chosen as in `Coverage`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        low, high = self.ends(prediction)
        return high - low


class OnMedian(BuiltIn, Metric):
    """A metric of single values, given the median of an output's quantiles."""

    metric: Metric
    levels: tuple[float, ...]

    @property
    def is_mean(self) -> bool:
        return self.metric.is_mean

    @property
    def label(self) -> str:
        return self.metric.label

    def target(self, prediction: Dims, given: Dims) -> Target:
        Quantile(self.levels).target(prediction, given)
        return self.metric.target(_without_levels(prediction), _without_levels(prediction))

    def positions(self, prediction: Dims, target: Dims) -> Dims:
        return self.metric.positions(_without_levels(prediction), target)

    def __call__(self, prediction: Array, target: Array) -> Array:
        return self.metric(self._median(prediction), target)

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        return self.metric.statistics(self._median(prediction), target, weight)

    def result(self, totals: Mapping[str, Any]) -> Any:
        return self.metric.result(totals)

    def _median(self, prediction: Array) -> Array:
        median = _level(prediction, self.levels, 0.5)
        return targets.line_up(median, max(2, median.ndim))


def for_loss(loss: Loss | None, metric: Metric, shape: tuple[Any, ...]) -> Metric:
    """A metric adapted to the quantiles of the loss, if any, on an output of this shape."""
    levels = loss.q if isinstance(loss, Quantile) and isinstance(loss.q, tuple) else ()
    if isinstance(metric, _Interval):
        return metric.of(levels)
    as_loss = metric.loss if isinstance(metric, LossMetric) else None
    of_values = isinstance(as_loss, BuiltIn) and as_loss.task == "values"
    takes_levels = isinstance(as_loss, Quantile) and isinstance(as_loss.q, tuple)
    if len(levels) < 2 or takes_levels or not (of_values or isinstance(metric, MASE | RMSE | R2)):
        return metric
    if 0.5 not in levels:
        raise ConfigError(
            f"{metric.label!r} scores the median, but the loss has the quantiles {listing(levels)}."
            "\nAdd 0.5 to them, and a unit to the last layer."
        )
    return OnMedian(metric.for_output("values", _without_levels(shape)), levels)


def _level(prediction: Array, levels: tuple[float, ...], level: float | None) -> Array:
    return jnp.sort(prediction, axis=-1)[..., sorted(levels).index(level or 0)]


def _without_levels(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return shape[:-1] if len(shape) > 2 else (shape[0], 1)
