"""Metrics of the counts of true and false positives and negatives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from axonal.core.options import is_number
from axonal.train.metrics.decisions import Classifying, Deciding, nan_where
from axonal.train.scores import array_module, safe_div
from axonal.train.targets import Dims, Target


class Averaged(Classifying):
    """A metric with a value for each class or label, each taken against the rest.

    Attributes:
        average: `"macro"` for their mean, `"weighted"` to weigh them by their true counts,
            `"micro"` for the value of the pooled counts, or `None` for a list.
        positive: Report this one class or label instead.
    """

    average: str | None = dataclasses.field(default="macro", kw_only=True)
    positive: int | None = dataclasses.field(default=None, kw_only=True)

    def check(self) -> None:
        super().check()
        valid = self.average in ("macro", "micro", "weighted", None)
        self.require("average", valid, "'macro', 'micro', 'weighted' or None")
        valid = self.positive is None or is_number(self.positive, whole=True)
        self.require("positive", valid, "a class, from 0 on")
        self.require("average", self.positive is None or self.average == "macro", "left out")

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self.positive is not None:
            size = self.columns(prediction)
            self.require("positive", size > 1, "left out for a single yes-or-no")
            self.require("positive", self.positive < size, f"from 0 to {size - 1}")
        return super().target(prediction, given)

    def combine(self, values: Any, support: Any, included: Any) -> Any:
        """Average `values`, by `support` or over those `included`. Each is `(columns,)`."""
        if self.positive is not None:
            return values[self.positive]
        if self.average is None:
            return values
        if len(values) == 1:
            return values[0]
        xp = array_module(values)
        weights = support if self.average == "weighted" else included
        return xp.where(weights != 0, weights * values, 0).sum() / weights.sum()


def _outcomes(metric: Deciding, prediction: Array, target: Array, weight: Array) -> Array:
    """`(4, columns)`: the summed weights of TN, FP, FN and TP."""
    predicted, truth, is_nan = metric.decide(prediction, target)
    weight = nan_where(weight, is_nan)
    size = metric.columns(prediction.shape)
    if metric.is_binary(prediction.shape):
        cells = (~truth & ~predicted, ~truth & predicted, truth & ~predicted, truth & predicted)
        return jnp.stack([(weight * cell).reshape(-1, size).sum(0) for cell in cells])
    right = predicted == truth
    fp, fn, tp = (
        jnp.zeros(size, weight.dtype).at[index].add(weight * flags)
        for index, flags in ((predicted, ~right), (truth, ~right), (truth, right))
    )
    return jnp.stack([jnp.maximum(weight.sum() - fp - fn - tp, 0), fp, fn, tp])


class _Ratio(Averaged, Deciding):
    """A ratio of counts. As in scikit-learn, it is 0 where its denominator is."""

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        raise NotImplementedError

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        key = "labels" if self.is_binary(prediction.shape) else "classes"
        return {key: _outcomes(self, prediction, target, weight)}

    def result(self, totals: Mapping[str, Any]) -> Any:
        ((key, counts),) = totals.items()
        if self.average == "micro":
            counts = counts.sum(1, keepdims=True)
        _, fp, fn, tp = counts
        # A class that is neither true nor predicted anywhere says nothing about the model.
        included = (fp + fn + tp != 0) | (key == "labels")
        value = self.combine(self.ratio(*counts), fn + tp, included)
        xp = array_module(counts)
        return xp.where(counts.sum() > 0, value, xp.nan)


class Precision(_Ratio):
    """The share of positive answers that are right."""

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return safe_div(tp, tp + fp)


class Recall(_Ratio):
    """The share of positives that are found."""

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return safe_div(tp, tp + fn)


class Specificity(_Ratio):
    """The share of negatives that are answered as such."""

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return safe_div(tn, tn + fp)


class F1(_Ratio):
    """The harmonic mean of precision and recall."""

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return safe_div(2 * tp, 2 * tp + fp + fn)


class Dice(F1):
    """`2 |A ∩ B| / (|A| + |B|)` of predicted and true regions, over all positions. It equals F1."""


class IoU(_Ratio):
    """Intersection over union of predicted and true regions, over all positions."""

    @property
    def label(self) -> str:
        return self.name or "iou"

    def ratio(self, tn: Any, fp: Any, fn: Any, tp: Any) -> Any:
        return safe_div(tp, tp + fp + fn)


class ConfusionMatrix(Deciding):
    """Summed weights, with a row for each true class and a column for each answer.

    With several labels a row it is `(labels, 2, 2)`.
    """

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        size = self.columns(prediction.shape)
        if self.is_binary(prediction.shape):
            matrices = _outcomes(self, prediction, target, weight).T.reshape(size, 2, 2)
            return {"matrix": matrices[0] if size == 1 else matrices}
        predicted, truth, is_nan = self.decide(prediction, target)
        empty = jnp.zeros((size, size), weight.dtype)
        return {"matrix": empty.at[truth, predicted].add(nan_where(weight, is_nan))}

    def result(self, totals: Mapping[str, Any]) -> Any:
        return totals["matrix"]
