"""Areas under the ROC and precision-recall curves: exact, or from histograms of the scores."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.options import is_number
from axonal.train import targets
from axonal.train.metrics.counts import Averaged
from axonal.train.metrics.decisions import nan_where
from axonal.train.scores import Metric, array_module, safe_div
from axonal.train.totals import KEPT, Samples, Statistics

# Bins are even in asinh(logit) from -50 to 50: finest near 0, yet confident scores stay apart.
_ASINH_LIMIT = math.asinh(50)
_NEGLIGIBLE_ERROR, _TOLERATED_ERROR = 0.001, 0.05


class Area(Averaged):
    """An area that is exact in evaluation, and in training within 0.001 if the scores can be kept.

    Attributes:
        bins: The number of bins. One is `9.2 * sqrt(1 + logit^2) / bins` logits wide.
        error_bound: Report how far the exact area can lie from this metric's, on the same data.
    """

    bins: int = dataclasses.field(default=4096, kw_only=True)
    error_bound: bool = dataclasses.field(default=False, kw_only=True)

    def check(self) -> None:
        super().check()
        self.require("bins", is_number(self.bins, 2, 2**22, whole=True), "from 2 to 4,194,304")
        self.require("error_bound", isinstance(self.error_bound, bool), "True or False")

    @property
    def label(self) -> str:
        return self.name or super().label + "_error_bound" * self.error_bound

    def area(self, negatives: Any, positives: Any) -> tuple[Any, Any]:
        """Each column's area and error bound, from histograms `(columns, bins)`, best first."""
        raise NotImplementedError

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        scores, truth, weight = self._by_column(prediction, target, weight)
        place = (1 - jnp.arcsinh(scores) / _ASINH_LIMIT) * (self.bins / 2)
        index = jnp.clip(jnp.nan_to_num(place), 0, self.bins - 1).astype(jnp.int32)
        empty = jnp.zeros((2, scores.shape[1], self.bins), weight.dtype)
        cells = truth.astype(jnp.int32), jnp.arange(scores.shape[1])[None], index
        return {"histogram": empty.at[cells].add(weight)}

    def _by_column(self, prediction: Array, target: Array, weight: Array) -> list[Array]:
        """The scores, the labels and the weights, each as `(positions, columns)`."""
        size = self.columns(prediction.shape)
        if self.is_binary(prediction.shape):
            scores, truth = prediction, target > 0.5
        else:
            scores = _log_odds(prediction) if self.task == "classes" else prediction
            truth = jax.nn.one_hot(targets.labels(prediction, target), size, dtype=bool)
            weight = weight[..., None]
        return [x.reshape(-1, size) for x in (scores, truth, nan_where(weight, jnp.isnan(scores)))]

    def result(self, totals: Mapping[str, Any]) -> Any:
        counts = totals["histogram"]
        negatives, positives = counts.sum(1, keepdims=True) if self.average == "micro" else counts
        areas, bounds = self.area(negatives, positives)
        values = bounds if self.error_bound else areas
        xp = array_module(counts)
        if xp is np and (whole := _all_samples(totals, bounds)) and not np.isnan(counts.sum()):
            scores, weights = (x.reshape(-1, len(negatives)).T for x in whole)
            exact = [self.area(*_ranked(*pair))[0][0] for pair in zip(scores, weights, strict=True)]
            values = np.array(exact) * (not self.error_bound)
        value = self.combine(values, positives.sum(1), ~xp.isnan(values))
        return xp.where(xp.isnan(counts.sum()), xp.nan, value)


class RocAuc(Area):
    """The chance that a positive scores above a negative, with ties counting half.

    Its error is at most half the share of such pairs that fall in one bin. A class that lacks
    positives or negatives has no area: it is NaN, and left out of an average.
    """

    def area(self, negatives: Any, positives: Any) -> tuple[Any, Any]:
        negatives = negatives / negatives.sum(1, keepdims=True)
        positives = positives / positives.sum(1, keepdims=True)
        tied = (negatives * positives).sum(1) / 2
        return (negatives * positives.cumsum(1)).sum(1) - tied, tied


class PrAuc(Area):
    """Average precision: the mean, over the positives, of the precision at their score.

    Its error is at most the mean change in that precision when a bin's positives come first or
    last. A class without positives has no area: it is NaN, and left out of an average.
    """

    def area(self, negatives: Any, positives: Any) -> tuple[Any, Any]:
        tp, fp = positives.cumsum(1), negatives.cumsum(1)
        precision = safe_div(tp, tp + fp)
        highest = safe_div(tp, tp + fp - negatives)
        lowest = 1 - safe_div(fp, tp - positives + fp)
        gap = array_module(negatives).maximum(highest - precision, precision - lowest)
        recall = positives / tp[:, -1:]
        return (recall * precision).sum(1), (recall * gap).sum(1)


def _all_samples(totals: Mapping[str, Any], bounds: Any) -> Samples | None:
    """Every score of a pass, if they were kept. A training's are sorted only where that matters."""
    whole: Samples | None = totals.get("samples")
    if (kept := totals.get(KEPT)) and (bounds > _NEGLIGIBLE_ERROR).any():
        weight = np.abs(kept.weights).sum(dtype=np.float64)
        whole = kept if np.isclose(weight, totals["histogram"].sum(), 1e-6, 0) else None
    return whole


def samples(metric: Metric, prediction: Array, target: Array, weight: Array) -> Samples | None:
    """What is kept of a batch, so that an area comes out exact."""
    if not isinstance(metric, Area) or type(metric).statistics is not Area.statistics:
        return None
    scores, truth, weight = metric._by_column(prediction, target, weight)
    return Samples(scores, jnp.where(truth, weight, -weight))


def doubt(metric: Metric, totals: Mapping[str, Any], logged: Iterable[Metric]) -> str | None:
    """A warning, if an area from histograms may be far from the exact one and no log says so."""
    if not isinstance(metric, Area) or "samples" in totals:
        return None
    if any(isinstance(other, type(metric)) and other.error_bound for other in logged):
        return None
    bound = dataclasses.replace(metric, error_bound=True).result(totals)
    if not (np.asarray(bound) > _TOLERATED_ERROR).any():
        return None
    return (
        f"is NaN, as it could be off by {np.nanmax(bound):.2g}: the scores are too many to keep, "
        "and many share a bin of their histogram.\nRaise bins=, or add "
        f"train.{type(metric).__name__}(error_bound=True) to log the estimate with its bound."
    )


def _ranked(scores: Any, weights: Any) -> tuple[Any, Any]:
    """One column as histograms of negatives and positives, with a bin for each distinct score."""
    ranks = np.unique(-np.nan_to_num(scores), return_inverse=True)[1]
    weights = weights.astype(np.float64)
    negatives = np.bincount(ranks, np.maximum(-weights, 0))
    positives = np.bincount(ranks, np.maximum(weights, 0))
    return negatives[None], positives[None]


def _log_odds(logits: Array) -> Array:
    """Each class's logit against all the others, exact even where its probability rounds to 1."""
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    others = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), -1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - others, log_p - jnp.log1p(-jnp.exp(log_p)))


def doubts(metrics: Mapping[str, Metric], totals: Statistics) -> dict[str, str]:
    """The `doubt` of each of these metrics that has one, by its key in the logs."""
    texts = {key: doubt(metric, totals[key], metrics.values()) for key, metric in metrics.items()}
    return {key: text for key, text in texts.items() if text}
