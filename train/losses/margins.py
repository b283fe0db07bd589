"""Losses that ask for the right answer to lead by a margin."""

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.core.options import is_number
from axonal.train import targets
from axonal.train.losses.classification import OverClasses, distribution
from axonal.train.scores import BuiltIn, Loss
from axonal.train.targets import Dims, Target


class Signed(BuiltIn, Loss):
    """A loss of scores whose sign is the answer. A target is 1 for yes, and -1 or 0 for no."""

    task = "binary"

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.like_prediction(prediction, given, choices=(-1, 0, 1))


class Hinge(Signed):
    """`max(0, margin - sign * score)`, where the target gives the sign: 1, or -1 or 0."""

    margin: float = 1.0

    def check(self) -> None:
        self.require("margin", is_number(self.margin), "0 or more")

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jax.nn.relu(float(self.margin) - jnp.where(target > 0, prediction, -prediction))


class SoftMargin(Signed):
    """`log(1 + exp(-sign * score))`, where the target gives the sign: 1, or -1 or 0."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jax.nn.softplus(jnp.where(target > 0, -prediction, prediction))


class CategoricalHinge(OverClasses):
    """`max(0, margin + best wrong score - right score)`, for labels or one-hot rows.

    Attributes:
        ignore: A label that marks positions which do not count.
    """

    margin: float = 1.0
    ignore: int | None = None

    def check(self) -> None:
        super().check()
        self.require("margin", is_number(self.margin), "0 or more")

    def __call__(self, prediction: Array, target: Array) -> Array:
        right = distribution(prediction, targets.labels(prediction, target)) > 0
        right_score = jnp.where(right, prediction, 0).sum(-1)
        best_wrong = jnp.where(right, -jnp.inf, prediction).max(-1)
        return jax.nn.relu(float(self.margin) + best_wrong - right_score)


class MarginRanking(BuiltIn, Loss):
    """`max(0, margin - target * (first - second))` for pairs of scores: `(..., 2) -> (...)`.

    The target is 1 where the first should rank higher, and -1 where the second should.
    """

    margin: float = 0.0

    standardized = False

    def check(self) -> None:
        self.require("margin", is_number(self.margin), "0 or more")

    def target(self, prediction: Dims, given: Dims) -> Target:
        holds_pairs = len(prediction) >= 2 and prediction[-1] == 2
        if not (holds_pairs and targets.matches(prediction[:-1], given)):
            raise ShapeError(
                "it needs a prediction of (..., 2), the two scores of each pair, and a target of "
                f"(...), but got {prediction} and {given}.\nJoin the scores with Concatenate."
            )
        return Target(prediction[:-1], choices=(-1, 1))

    def __call__(self, prediction: Array, target: Array) -> Array:
        # At a tie the slope is not 0, so equal scores move apart even without a margin.
        shortfall = float(self.margin) - target * (prediction[..., 0] - prediction[..., 1])
        return jnp.where(shortfall < 0, 0, shortfall)
