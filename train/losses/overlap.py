"""Losses on the overlap of predicted and true regions, for segmentation."""

import jax
from jax import Array

from axonal.core.errors import ShapeError
from axonal.core.options import is_number
from axonal.train.losses.classification import OverClasses, distribution
from axonal.train.scores import BuiltIn, Loss
from axonal.train.targets import Dims, Target


class _SoftDice(BuiltIn, Loss):
    smooth: float = 1.0

    def check(self) -> None:
        self.require("smooth", is_number(self.smooth) and self.smooth > 0, "above 0")

    def target(self, prediction: Dims, given: Dims) -> Target:
        if len(prediction) < 3:
            raise ShapeError(
                f"it needs a prediction of (batch, positions..., channels), but got {prediction}."
            )
        return super().target(prediction, given)

    def _loss(self, predicted: Array, true: Array) -> Array:
        """`(batch, positions..., channels) -> (batch,)`, for probabilities."""
        positions = tuple(range(1, predicted.ndim - 1))
        overlap = (predicted * true).sum(positions)
        sizes = (predicted + true).sum(positions)
        smooth = float(self.smooth)
        return 1 - ((2 * overlap + smooth) / (sizes + smooth)).mean(-1)


class DiceLoss(_SoftDice, OverClasses):
    """`1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth)`, with `p = softmax(logits)`.

    The sums are over one example's positions, and the result is the mean over the classes.

    Attributes:
        smooth: Gives a class that is neither there nor predicted a loss of 0.
    """

    def __call__(self, prediction: Array, target: Array) -> Array:
        return self._loss(jax.nn.softmax(prediction), distribution(prediction, target))


class BinaryDiceLoss(_SoftDice):
    """`DiceLoss` with `p = sigmoid(logits)`, for a yes-or-no in each channel."""

    task = "binary"

    def __call__(self, prediction: Array, target: Array) -> Array:
        return self._loss(jax.nn.sigmoid(prediction), target)
