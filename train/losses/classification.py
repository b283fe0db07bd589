"""Cross-entropies and their relatives. All take logits."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from axonal.core.options import is_number
from axonal.train import targets
from axonal.train.scores import BuiltIn, Loss
from axonal.train.targets import Dims, Target


class OverClasses(BuiltIn, Loss):
    """A loss of logits `(..., classes)` against labels `(...)` or rows of probabilities."""

    task = "classes"

    def check(self) -> None:
        ignore = getattr(self, "ignore", None)
        valid = ignore is None or is_number(ignore, -(2**31), 2**31 - 1, whole=True)
        self.require("ignore", valid, "a whole number or None")

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.classes(prediction, given, getattr(self, "ignore", None))


def distribution(prediction: Array, target: Array) -> Array:
    """The target as probabilities `(..., classes)`, from those or from labels `(...)`."""
    if target.ndim == prediction.ndim:
        return target
    return jax.nn.one_hot(target, prediction.shape[-1], dtype=prediction.dtype)


def _expected(target: Array, values: Array) -> Array:
    # A class of probability 0 may have a logit of -inf.
    return jnp.where(target > 0, target * values, 0).sum(-1)


class CrossEntropy(OverClasses):
    """`-sum(target * log_softmax(logits))`, for labels `(...)` or rows of probabilities.

    Attributes:
        ignore: A label that marks positions which do not count, for the loss and the metrics.
        label_smoothing: The share of the target that is spread evenly over the classes.
    """

    ignore: int | None = None
    label_smoothing: float = 0.0

    def check(self) -> None:
        super().check()
        self.require("label_smoothing", is_number(self.label_smoothing, 0, 1), "from 0 to 1")

    def __call__(self, prediction: Array, target: Array) -> Array:
        target = distribution(prediction, target)
        if smoothing := float(self.label_smoothing):
            # Classes that a mask rules out get no share, or the loss would be infinite.
            allowed = (prediction > jnp.finfo(prediction.dtype).min / 8).astype(target.dtype)
            even = allowed / jnp.maximum(allowed.sum(-1, keepdims=True), 1)
            target = (1 - smoothing) * target + smoothing * even
        return -_expected(target, jax.nn.log_softmax(prediction))


class KLDivergence(OverClasses):
    """`sum(target * (log(target) - log_softmax(logits)))`, for rows of probabilities."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        target = distribution(prediction, target)
        log_target = jnp.log(jnp.where(target > 0, target, 1))
        return _expected(target, log_target - jax.nn.log_softmax(prediction))


class Focal(OverClasses):
    """Cross-entropy with each class's term scaled by `(1 - p)^gamma`, so easy rows count less.

    Attributes:
        ignore: A label that marks positions which do not count.

    References:
        Lin et al., 2017: <https://arxiv.org/abs/1708.02002>
    """

    gamma: float = 2.0
    ignore: int | None = None

    def check(self) -> None:
        super().check()
        self.require("gamma", is_number(self.gamma), "0 or more")

    def __call__(self, prediction: Array, target: Array) -> Array:
        target = distribution(prediction, target)
        log_p = jnp.where(target > 0, jax.nn.log_softmax(prediction), 0)
        # At p = 1 a power below 1 has an infinite slope.
        miss = jnp.where(log_p < 0, -jnp.expm1(log_p), 1)
        return -(target * miss ** float(self.gamma) * log_p).sum(-1)


class BinaryCrossEntropy(BuiltIn, Loss):
    """Cross-entropy of each logit against a target between 0 and 1.

    Attributes:
        label_smoothing: The share of the target that is replaced by 1/2.
    """

    label_smoothing: float = 0.0

    task = "binary"

    def check(self) -> None:
        self.require("label_smoothing", is_number(self.label_smoothing, 0, 1), "from 0 to 1")

    def __call__(self, prediction: Array, target: Array) -> Array:
        if smoothing := float(self.label_smoothing):
            target = (1 - smoothing) * target + smoothing / 2
        return jnp.asarray(optax.sigmoid_binary_cross_entropy(prediction, target))


class BinaryFocal(BuiltIn, Loss):
    """Binary cross-entropy times `(1 - p)^gamma`, where `p` is the right answer's probability.

    Attributes:
        alpha: If given, positives weigh `alpha` and negatives `1 - alpha`.
    """

    gamma: float = 2.0
    alpha: float | None = None

    task = "binary"

    def check(self) -> None:
        self.require("gamma", is_number(self.gamma), "0 or more")
        self.require("alpha", self.alpha is None or is_number(self.alpha, 0, 1), "from 0 to 1")

    def __call__(self, prediction: Array, target: Array) -> Array:
        alpha = None if self.alpha is None else float(self.alpha)
        gamma = float(self.gamma)
        return jnp.asarray(optax.sigmoid_focal_loss(prediction, target, alpha=alpha, gamma=gamma))
