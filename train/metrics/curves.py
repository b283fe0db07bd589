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
from axonal.train.metrics.decisions import spoilt
from axonal.train.scores import Metric, library, share
from axonal.train.totals import Samples, Statistics

# Bins are even in asinh(logit) from -50 to 50: finest near 0, yet confident scores stay apart.
_REACH = math.asinh(50)


_WIDE = 0.05


class Area(Averaged):
    """An area that is exact in evaluation, and in training but for the order within one bin.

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

    def area(self, no: Any, yes: Any) -> tuple[Any, Any]:
        """Each column's area and error bound, from histograms `(columns, bins)`, best first."""
        raise NotImplementedError

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        scores, truth, weight = self._by_column(prediction, target, weight)
        place = (1 - jnp.arcsinh(scores) / _REACH) * (self.bins / 2)
        index = jnp.clip(jnp.nan_to_num(place), 0, self.bins - 1).astype(jnp.int32)
        empty = jnp.zeros((2, scores.shape[1], self.bins), weight.dtype)
        cells = truth.astype(jnp.int32), jnp.arange(scores.shape[1])[None], index
        return {"histogram": empty.at[cells].add(weight)}

    def _samples(self, prediction: Array, target: Array, weight: Array) -> Samples:
        scores, truth, weight = self._by_column(prediction, target, weight)
        return Samples(scores, jnp.where(truth, weight, -weight))

    def _by_column(self, prediction: Array, target: Array, weight: Array) -> list[Array]:
        """The score, the truth and the weight of each position and column."""
        size = self.columns(prediction.shape)
        if self.is_binary(prediction.shape):
            scores, truth = prediction, target > 0.5
        else:
            scores = _log_odds(prediction) if self.task == "classes" else prediction
            truth = jax.nn.one_hot(targets.labels(prediction, target), size, dtype=bool)
            weight = weight[..., None]
        return [x.reshape(-1, size) for x in (scores, truth, spoilt(weight, jnp.isnan(scores)))]

    def result(self, totals: Mapping[str, Any]) -> Any:
        counts = totals["histogram"]
        no, yes = counts.sum(1, keepdims=True) if self.average == "micro" else counts
        values, xp = self.area(no, yes)[self.error_bound], library(counts)
        if "samples" in totals and not np.isnan(counts.sum()):
            scores, weights = (x.reshape(-1, len(no)).T for x in totals["samples"])
            exact = [self.area(*_ranked(*pair))[0][0] for pair in zip(scores, weights, strict=True)]
            values = np.array(exact) * (not self.error_bound)
        value = self.combine(values, yes.sum(1), ~xp.isnan(values))
        return xp.where(xp.isnan(counts.sum()), xp.nan, value)


class RocAuc(Area):
    """The chance that a positive scores above a negative, with ties counting half.

    Its error is at most half the share of such pairs that fall in one bin. A class that lacks
    positives or negatives has no area: it is NaN, and left out of an average.
    """

    def area(self, no: Any, yes: Any) -> tuple[Any, Any]:
        no, yes = no / no.sum(1, keepdims=True), yes / yes.sum(1, keepdims=True)
        tied = (no * yes).sum(1) / 2
        return (no * yes.cumsum(1)).sum(1) - tied, tied


class PrAuc(Area):
    """Average precision: the mean, over the positives, of the precision at their score.

    Its error is at most the mean change in that precision when a bin's positives come first or
    last. A class without positives has no area: it is NaN, and left out of an average.
    """

    def area(self, no: Any, yes: Any) -> tuple[Any, Any]:
        xp, tp, fp = library(no), yes.cumsum(1), no.cumsum(1)
        precision = share(tp, tp + fp)
        most, least = share(tp, tp + fp - no), 1 - share(fp, tp - yes + fp)
        gap, recall = xp.maximum(most - precision, precision - least), yes / tp[:, -1:]
        return (recall * precision).sum(1), (recall * gap).sum(1)


def samples(metric: Metric, prediction: Array, target: Array, weight: Array) -> dict[str, Samples]:
    """What an evaluation keeps of a batch, so that an area comes out exact."""
    own = isinstance(metric, Area) and type(metric).statistics is Area.statistics
    return {"samples": metric._samples(prediction, target, weight)} if own else {}  # type: ignore[attr-defined]


def doubt(metric: Metric, totals: Mapping[str, Any], logged: Iterable[Metric]) -> str | None:
    """A warning, if an area from histograms may be far from the exact one and no log says so."""
    if not isinstance(metric, Area) or "samples" in totals:
        return None
    if any(isinstance(other, type(metric)) and other.error_bound for other in logged):
        return None
    bound = dataclasses.replace(metric, error_bound=True).result(totals)
    if not (np.asarray(bound) > _WIDE).any():
        return None
    return (
        f"may be off by {np.nanmax(bound):.2g}: it comes from histograms, and many scores share a "
        "bin. That does no harm where they are equal.\nIt is exact in validation and evaluate, for "
        f"up to 16 million scores. Raise bins=, or add train.{type(metric).__name__}"
        "(error_bound=True) to the metrics, which logs the bound in place of this warning."
    )


def _ranked(scores: Any, weights: Any) -> tuple[Any, Any]:
    """One column as histograms of the noes and the yeses, with a bin for each distinct score."""
    ranks = np.unique(-np.nan_to_num(scores), return_inverse=True)[1]
    weights = weights.astype(np.float64)
    no, yes = (np.bincount(ranks, np.maximum(sign * weights, 0))[None] for sign in (-1, 1))
    return no, yes


def _log_odds(logits: Array) -> Array:
    """Each class's logit against all the others, exact even where its probability rounds to 1."""
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    others = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), -1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - others, log_p - jnp.log1p(-jnp.exp(log_p)))


def doubts(metrics: Mapping[str, Metric], totals: Statistics) -> dict[str, str]:
    """The `doubt` of each of these metrics that has one, by its key in the logs."""
    found = {key: doubt(metric, totals[key], metrics.values()) for key, metric in metrics.items()}
    return {key: text for key, text in found.items() if text}
