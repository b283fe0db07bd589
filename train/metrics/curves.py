"""Areas under the ROC and precision-recall curves, from histograms of the scores."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal.train import targets
from axonal.train.metrics.counts import Averaged
from axonal.train.metrics.decisions import spoilt
from axonal.train.scores import is_number, library, share

# Bins are even in asinh(logit) from -50 to 50: finest near 0, yet confident scores stay apart.
_REACH = math.asinh(50)


class _Area(Averaged):
    """An area that is exact but for the order of scores within one bin.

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
        size = self.columns(prediction.shape)
        if self.is_binary(prediction.shape):
            scores, truth = prediction, target > 0.5
        else:
            scores = _log_odds(prediction) if self.task == "classes" else prediction
            truth = jax.nn.one_hot(targets.labels(prediction, target), size, dtype=bool)
            weight = weight[..., None]
        place = (1 - jnp.arcsinh(scores) / _REACH) * (self.bins / 2)
        index = jnp.clip(jnp.nan_to_num(place), 0, self.bins - 1).astype(jnp.int32)
        weight = spoilt(weight, jnp.isnan(scores))
        truth, index, weight = (x.reshape(-1, size) for x in (truth, index, weight))
        empty = jnp.zeros((2, size, self.bins), weight.dtype)
        cells = truth.astype(jnp.int32), jnp.arange(size)[None], index
        return {"histogram": empty.at[cells].add(weight)}

    def result(self, totals: Mapping[str, Any]) -> Any:
        counts = totals["histogram"]
        no, yes = counts.sum(1, keepdims=True) if self.average == "micro" else counts
        values, xp = self.area(no, yes)[self.error_bound], library(counts)
        value = self.combine(values, yes.sum(1), ~xp.isnan(values))
        return xp.where(xp.isnan(counts.sum()), xp.nan, value)


class RocAuc(_Area):
    """The chance that a positive scores above a negative, with ties counting half.

    Its error is at most half the share of such pairs that fall in one bin. A class that lacks
    positives or negatives has no area: it is NaN, and left out of an average.
    """

    def area(self, no: Any, yes: Any) -> tuple[Any, Any]:
        no, yes = no / no.sum(1, keepdims=True), yes / yes.sum(1, keepdims=True)
        tied = (no * yes).sum(1) / 2
        return (no * yes.cumsum(1)).sum(1) - tied, tied


class PrAuc(_Area):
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


def _log_odds(logits: Array) -> Array:
    """Each class's logit against all the others, exact even where its probability rounds to 1."""
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    others = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), -1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - others, log_p - jnp.log1p(-jnp.exp(log_p)))
