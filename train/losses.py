"""The built-in losses. Each gives one value per example or position."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from axonal.errors import ConfigError, lookup
from axonal.nn.layers.activations import Sigmoid, Softmax
from axonal.train import targets
from axonal.train.scores import FunctionLoss, Loss
from axonal.train.targets import Dims, Target

LossLike = str | Loss | Callable[[Any, Any], Any]


class _RowWise(Loss):
    mixes_rows = False


class MSE(_RowWise):
    """`(prediction - target)^2`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.square(prediction - target)


class MAE(_RowWise):
    """`|prediction - target|`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.abs(prediction - target)


class CrossEntropy(_RowWise):
    """Cross-entropy of logits `(..., classes)` against labels `(...)` or rows of probabilities.

    Attributes:
        ignore: A label that marks positions which do not count, for the loss and the metrics.
    """

    ignore: int | None = None

    task = "classes"
    undoes = (Softmax,)

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.classes(prediction, given, self.ignore)

    def __call__(self, prediction: Array, target: Array) -> Array:
        if target.ndim < prediction.ndim:
            target = jax.nn.one_hot(target, prediction.shape[-1], dtype=prediction.dtype)
        return -jnp.where(target > 0, target * jax.nn.log_softmax(prediction), 0).sum(-1)


class BinaryCrossEntropy(_RowWise):
    """Cross-entropy of each logit against a target between 0 and 1."""

    task = "binary"
    undoes = (Sigmoid,)

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.like_prediction(prediction, given, low=0, high=1)

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.asarray(optax.sigmoid_binary_cross_entropy(prediction, target))


NAMED: dict[str, Loss] = {
    loss.label: loss for loss in (MSE(), MAE(), CrossEntropy(), BinaryCrossEntropy())
}


def resolve(loss: LossLike) -> Loss:
    """The loss that a name, an object or a function stands for."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise ConfigError(f"{loss.__name__} is a class. Write {loss.__name__}(), with parentheses.")
    return FunctionLoss(loss) if callable(loss) else lookup("loss", loss, NAMED)
