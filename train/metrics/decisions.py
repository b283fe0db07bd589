"""How a classifier's output becomes an answer, and the share of answers that are right."""

import dataclasses
import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.core.options import is_number
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.layer import Layer
from axonal.train import targets
from axonal.train.scores import SIGMOID, SOFTMAX, BuiltIn, Metric, Task
from axonal.train.targets import Dims, Target


class Classifying(BuiltIn, Metric):
    """A metric of a yes-or-no for each value, or of one class out of the last axis.

    Attributes:
        task: What the output holds, if neither the loss nor the last layer says so: `"binary"`
            or `"classes"` for logits, or `"values"` for probabilities.
    """

    task: Task | None = dataclasses.field(default=None, kw_only=True)
    _pooled: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    def check(self) -> None:
        valid = self.task in (None, *get_args(Task))
        self.require("task", valid, "'binary', 'classes', 'values' or None")

    @property
    def undoes(self) -> tuple[type[Layer], ...]:
        return SOFTMAX if self.task == "classes" else SIGMOID if self.task == "binary" else ()

    def for_output(self, task: Task | None, shape: tuple[int | str | None, ...]) -> Metric:
        # An axis of varying size holds positions, not labels.
        pooled = not isinstance(shape[-1], int)
        return dataclasses.replace(self, task=self.task or task, _pooled=pooled)

    def is_binary(self, prediction: Dims) -> bool:
        """Whether each value of such a prediction is a yes-or-no of its own."""
        if self.task in ("binary", "classes"):
            return self.task == "binary"
        return self._pooled or len(prediction) == 1 or prediction[-1] == 1

    def target(self, prediction: Dims, given: Dims) -> Target:
        if not self.is_binary(prediction):
            if self._pooled and not self.is_mean:
                raise ShapeError("it needs a fixed set of classes, but the last axis varies.")
            return targets.classes(prediction, given)
        # Soft labels are rounded only where the task is known to be a yes-or-no.
        choices = () if self.task == "binary" else (-1, 0, 1)
        spec = targets.like_prediction(prediction, given, low=-1, high=1, choices=choices)
        advice = (
            f"{self.label!r} is a metric of classes, and this output is one yes-or-no, 0 or 1.\n"
            "For a regression, use the metric 'mae', 'rmse' or 'r2'. For more classes, give the "
            "last layer a unit for each, and use 'cross_entropy'."
        )
        return spec._replace(advice=advice)

    def positions(self, prediction: Dims, target: Dims) -> Dims:
        return prediction if self.is_binary(prediction) else prediction[:-1]

    def columns(self, prediction: Dims) -> int:
        """The number of classes or labels."""
        return 1 if self._pooled or len(prediction) == 1 else prediction[-1]


class Deciding(Classifying):
    """A metric of hard answers: the top class, or yes above a probability.

    Attributes:
        threshold: The probability above which a yes-or-no is a yes.
    """

    threshold: float = dataclasses.field(default=0.5, kw_only=True)

    def check(self) -> None:
        super().check()
        valid = is_number(self.threshold) and 0 < self.threshold < 1
        self.require("threshold", valid, "a probability between 0 and 1")

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self.is_binary(prediction) and self.task is None:
            kind = type(self).__name__
            raise ConfigError(
                "nothing says whether the prediction holds logits or probabilities.\n"
                f"Pass train.{kind}(task='binary') for logits, or task='values' for probabilities."
            )
        if not self.is_binary(prediction) and self.threshold != 0.5:
            raise ConfigError("a threshold applies to a yes-or-no, but here the top class wins.")
        return super().target(prediction, given)

    def decide(self, prediction: Array, target: Array) -> tuple[Array, Array, Array]:
        """At each position: the predicted class, the true one, and whether a score is NaN."""
        if self.is_binary(prediction.shape):
            cut = float(self.threshold)
            cut = math.log(cut / (1 - cut)) if self.task == "binary" else cut
            return prediction > cut, target > 0.5, jnp.isnan(prediction)
        predicted = _top(prediction)
        return jnp.maximum(predicted, 0), targets.labels(prediction, target), predicted < 0


def _top(scores: Array) -> Array:
    """The first class with the highest score, or -1 where a score is NaN.

    On a CPU, `argmax` is a scalar loop on one core, while these reductions are vectorised.
    """
    # Without a barrier, XLA may compute a score twice, and the two need not compare equal.
    scores = barrier(scores)
    classes = scores.shape[-1]
    dtype = jnp.float32 if classes <= 2**24 else jnp.int32
    indices = jax.lax.broadcasted_iota(dtype, scores.shape, scores.ndim - 1)
    indices = jnp.where(scores == scores.max(-1, keepdims=True), indices, classes - 1)
    return jnp.where(jnp.isnan(scores), -1, indices).min(-1).astype(jnp.int32)


class Accuracy(Deciding):
    """The share of right answers: the top class, or a yes-or-no for each logit.

    Attributes:
        all_labels: With several labels a row, whether a row is right only if all of them are.
    """

    all_labels: bool = dataclasses.field(default=False, kw_only=True)

    def check(self) -> None:
        super().check()
        self.require("all_labels", isinstance(self.all_labels, bool), "True or False")

    def __call__(self, prediction: Array, target: Array) -> Array:
        predicted, truth, is_nan = self.decide(prediction, target)
        right = jnp.where(is_nan, jnp.nan, (predicted == truth).astype(prediction.dtype))
        several = self.is_binary(prediction.shape) and self.columns(prediction.shape) > 1
        return right.min(-1) if self.all_labels and several else right


class TopKAccuracy(Classifying):
    """The share of labels among the `k` top classes. Of tied classes, the first ranks higher."""

    k: int = 5

    def check(self) -> None:
        super().check()
        self.require("k", is_number(self.k, 1, whole=True), "a whole number above 0")

    @property
    def label(self) -> str:
        return self.name or f"top_{self.k}_accuracy"

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self.is_binary(prediction) or (prediction[-1] <= self.k and not self._pooled):
            raise ShapeError(f"it needs a choice of one among more than {self.k} classes.")
        return targets.classes(prediction, given)

    def __call__(self, prediction: Array, target: Array) -> Array:
        labels = targets.labels(prediction, target)[..., None]
        label_score = jnp.take_along_axis(prediction, labels, -1)
        earlier = jnp.broadcast_to(jnp.arange(prediction.shape[-1]), prediction.shape) < labels
        ahead = ((prediction > label_score) | ((prediction == label_score) & earlier)).sum(-1)
        right = (ahead < self.k).astype(prediction.dtype)
        return jnp.where(jnp.isnan(prediction).any(-1), jnp.nan, right)


def nan_where(weight: Array, is_nan: Array) -> Array:
    """Make the weight of a NaN prediction NaN, unless it is 0, so that the metric shows it."""
    return jnp.where(is_nan & (weight != 0), jnp.nan, weight)
