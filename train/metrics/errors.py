"""Metrics that follow from a loss."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.train import targets
from axonal.train.losses.classification import CrossEntropy
from axonal.train.scores import BuiltIn, Loss, Metric, Refusal, Task, array_module, mean, safe_div
from axonal.train.targets import Dims, Target
from axonal.train.totals import Moments


class LossMetric(Metric):
    """A loss reported as a metric."""

    loss: Loss

    @property
    def undoes(self) -> tuple[type[Layer], ...]:
        return self.loss.undoes

    @property
    def reads_mask(self) -> bool:  # type: ignore[override]
        return self.loss.reads_mask

    @property
    def mixes_rows(self) -> bool:
        return self.loss.mixes_rows

    @property
    def label(self) -> str:
        return self.name or self.loss.label

    def target(self, prediction: Dims, given: Dims) -> Target:
        return self.loss.target(prediction, given)

    def refusal(
        self, prediction: Dims, target: HostArray, mask: HostArray | None
    ) -> Refusal | None:
        return self.loss.refusal(prediction, target, mask)

    def __call__(self, prediction: Array, target: Array, **mask: Any) -> Array:
        return self.loss(prediction, target, **mask)


class RMSE(BuiltIn, Metric):
    """The root of the mean squared error over all values."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.square(prediction - target)

    def result(self, totals: Mapping[str, Any]) -> Any:
        return mean(totals) ** 0.5


class MASE(BuiltIn, Metric):
    """The mean absolute scaled error of a forecast that ends in `nn.UnstandardizeWindow`.

    Each error is divided by that of the seasonal naive forecast within its window, so below 1 is
    better than repeating the last season. A window in which that makes no error is not counted.

    Attributes:
        season: The steps of a season. With 1, the scale is the mean change from step to step.

    References:
        Hyndman and Koehler, 2006: <https://doi.org/10.1016/j.ijforecast.2006.03.001>
    """

    season: int = 1

    def check(self) -> None:
        self.require("season", type(self.season) is int and self.season > 0, "1 or more steps")

    def __call__(self, prediction: Array, target: Array) -> Array:
        """The error of values that are already divided by their scale."""
        return jnp.abs(prediction - target)


class Perplexity(BuiltIn, Metric):
    """The exponential of the mean cross-entropy, without label smoothing."""

    undoes = CrossEntropy().undoes

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.classes(prediction, given)

    def __call__(self, prediction: Array, target: Array) -> Array:
        return CrossEntropy()(prediction, target)

    def result(self, totals: Mapping[str, Any]) -> Any:
        entropy = mean(totals)
        return array_module(entropy).exp(entropy)


class R2(BuiltIn, Metric):
    """One minus the squared error over the target's variance, for each column of the last axis.

    A constant column scores 1 if it is predicted exactly, and else 0.

    Attributes:
        average: `"macro"` for the columns' mean, `"weighted"` to weigh them by their variance,
            or `None` for a list.
    """

    average: str | None = dataclasses.field(default="macro", kw_only=True)
    _pooled: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    def check(self) -> None:
        valid = self.average in ("macro", "weighted", None)
        self.require("average", valid, "'macro', 'weighted' or None")

    def for_output(self, task: Task | None, shape: tuple[int | str | None, ...]) -> Metric:
        return dataclasses.replace(self, _pooled=not isinstance(shape[-1], int))

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        columns = 1 if self._pooled else prediction.shape[-1]
        prediction, target, weight = (x.reshape(-1, columns) for x in (prediction, target, weight))
        errors = jnp.where(weight != 0, weight * jnp.square(prediction - target), 0)
        return {"errors": errors.sum(0), "target": Moments.of(target, weight, 0)}

    def result(self, totals: Mapping[str, Any]) -> Any:
        errors = totals["errors"]
        weight, _, spread = totals["target"]
        xp = array_module(errors)
        # 0 * errors keeps a NaN.
        scores = xp.where(spread > 0, 1 - safe_div(errors, spread), (errors == 0) + 0 * errors)
        scores = xp.where(weight > 0, scores, xp.nan)
        if self.average == "weighted":
            weighed = safe_div((scores * spread).sum(), spread.sum())
            return xp.where(spread.sum() > 0, weighed, scores.mean())
        return scores.mean() if self.average else scores
