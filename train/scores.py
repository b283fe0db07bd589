"""The base classes of losses and metrics, and how names and functions become them."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, dataclass_transform

import jax.numpy as jnp
from jax import Array

from axonal.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.train import targets
from axonal.train.targets import Dims, Target

Task = Literal["values", "binary", "classes"]
"""What an output holds: plain values, a logit for each yes-or-no, or logits over classes."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class _Options:
    """Makes each subclass a frozen dataclass."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(frozen=True)(cls)


class Score(_Options):
    """What losses and metrics share: they compare a prediction with a target.

    Attributes:
        name: The key in logs and history. The default is the class name in snake case.
        undoes: Final layers whose input, the logits, is read in place of their output.
        reads_mask: Whether it takes the prediction's mask as the keyword `mask`, because it
            reduces the masked axis itself.
    """

    name: str | None = dataclasses.field(default=None, kw_only=True)

    undoes: ClassVar[tuple[type[Layer], ...]] = ()
    reads_mask: ClassVar[bool] = False

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's value depends on other rows. If not, a batch may be padded or tiled."""
        return True

    @property
    def label(self) -> str:
        """The key in logs and history."""
        snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", type(self).__name__)
        return self.name or snake.lower()

    def target(self, prediction: Dims, given: Dims) -> Target:
        """What it needs of a target of the given shape; a `ShapeError` if that cannot fit."""
        return targets.like_prediction(prediction, given)

    def __call__(self, prediction: Array, target: Array) -> Array:
        """One value for each example or position: the leading axes of the prediction."""
        raise NotImplementedError(f"{type(self).__name__} needs __call__(prediction, target)")


class Loss(Score):
    """A loss. Subclasses define `__call__(prediction, target)`, with one value per position.

    Attributes:
        task: What the loss takes the prediction to be, which metrics follow.
    """

    task: ClassVar[Task] = "values"


class Metric(Score):
    """A metric that is exact over an epoch.

    For a weighted mean, define `__call__(prediction, target)`. For anything else, define
    `statistics`, which are summed over the batches, and `result`.
    """

    def for_task(self, task: Task) -> "Metric":
        """The form of this metric for an output that holds this."""
        return self

    def positions(self, prediction: Dims, target: Dims) -> Dims:
        """The shape of the weights that `statistics` takes: one for each position that counts."""
        return target

    def statistics(self, prediction: Array, target: Array, weight: Array) -> dict[str, Any]:
        """One batch's sums: arrays of a fixed shape, or `Moments`.

        `weight` has the shape of `positions`, and is 0 for padded, masked and ignored ones.
        """
        raise NotImplementedError(f"{type(self).__name__} needs __call__ or statistics")

    def result(self, totals: Mapping[str, Any]) -> Any:
        """The metric from the summed statistics: float64 NumPy, or traced arrays in `step`."""
        return mean(totals)

    @property
    def is_mean(self) -> bool:
        """Whether it is the weighted mean of `__call__`."""
        return type(self).statistics is Metric.statistics


def weighted(values: Array, weight: Array | None) -> dict[str, Array]:
    """The statistics of a weighted mean. A value at weight 0 is left out, even if it is NaN."""
    if weight is None:
        return {"mean": jnp.stack([values.sum(), jnp.asarray(values.size, values.dtype)])}
    return {"mean": jnp.stack([jnp.where(weight != 0, weight * values, 0).sum(), weight.sum()])}


def mean(totals: Mapping[str, Any]) -> Any:
    """The weighted mean from the sums of `weighted`."""
    return totals["mean"][0] / totals["mean"][1]


class _Function(Score):
    """A user's `fn(prediction, target)`."""

    fn: Callable[..., Any]

    @property
    def label(self) -> str:
        name = getattr(getattr(self.fn, "func", self.fn), "__name__", type(self.fn).__name__)
        return self.name or name.strip("<>")

    def target(self, prediction: Dims, given: Dims) -> Target:
        # (n,) against (n, 1) would broadcast to (n, n) and give a plausible, wrong number.
        return Target(prediction if targets.matches(prediction, given) else given, integer=None)

    def __call__(self, prediction: Array, target: Array) -> Array:
        values = jnp.asarray(self.fn(prediction, target))
        if values.ndim == 0 or not any(
            targets.can_lead(values.shape, shape) for shape in (prediction.shape, target.shape)
        ):
            raise ShapeError(
                f"it returned shape {values.shape}, but must give one value for each example or "
                "position.\nLeave the mean over the batch out: Axonal takes it, with the weights."
            )
        return values


class FunctionLoss(_Function, Loss):
    """A function used as a loss."""


class FunctionMetric(_Function, Metric):
    """A function used as a metric: the weighted mean of its values."""


class LossMetric(Metric):
    """A loss reported as a metric."""

    loss: Loss

    @property
    def undoes(self) -> tuple[type[Layer], ...]:  # type: ignore[override]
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

    def __call__(self, prediction: Array, target: Array, **mask: Any) -> Array:
        return self.loss(prediction, target, **mask)
