"""The base classes of losses and metrics."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, dataclass_transform

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ConfigError
from axonal.core.guidance import guided
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import LogSigmoid, LogSoftmax, Sigmoid, Softmax
from axonal.train import targets
from axonal.train.targets import Dims, Target

Task = Literal["values", "binary", "classes"]
"""What an output holds: plain values, a logit for each yes-or-no, or logits over classes."""

Refusal = tuple[int, str]
"""A row that cannot be scored, and the reason."""

SOFTMAX: tuple[type[Layer], ...] = (Softmax, LogSoftmax)
SIGMOID: tuple[type[Layer], ...] = (Sigmoid, LogSigmoid)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class _ScoreOptions:
    """Makes each subclass a frozen dataclass."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(frozen=True, init="__init__" not in vars(cls))(cls)
        guided(cls)


class Score(_ScoreOptions):
    """What losses and metrics share: they compare a prediction with a target.

    Attributes:
        name: The key in logs and history. The default is the class name in snake case.
        reads_mask: Whether it takes the prediction's mask as the keyword `mask`, because it
            reduces the masked axis itself.
    """

    name: str | None = dataclasses.field(default=None, kw_only=True)

    reads_mask: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.require("name", self.name is None or isinstance(self.name, str), "text")
        self.check()

    def check(self) -> None:
        """Validate the options, usually with `require`. Called on construction."""

    def require(self, option: str, valid: bool, expected: str) -> None:
        """Raise a `ConfigError` about an option unless `valid`."""
        if not valid:
            owner, value = type(self).__name__, getattr(self, option)
            raise ConfigError(f"{owner}: {option} must be {expected}, but is {value!r}.")

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's value depends on other rows. If not, a batch may be padded or tiled."""
        return True

    @property
    def undoes(self) -> tuple[type[Layer], ...]:
        """Final layers whose input, the logits, is read in place of their output."""
        return ()

    @property
    def label(self) -> str:
        """The key in logs and history."""
        words = re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z\d]+", type(self).__name__)
        return self.name or "_".join(words).lower()

    def target(self, prediction: Dims, given: Dims) -> Target:
        """The form and valid values of a target of shape `given`, or a `ShapeError`."""
        return targets.like_prediction(prediction, given)

    def refusal(
        self, prediction: Dims, target: HostArray, mask: HostArray | None
    ) -> Refusal | None:
        """The first row of a target on the host that is in range and yet cannot be scored."""
        return None

    def __call__(self, prediction: Array, target: Array) -> Array:
        """One value for each example or position: the leading axes of the prediction."""
        raise NotImplementedError(f"{type(self).__name__} needs __call__(prediction, target)")


class BuiltIn(Score):
    """One of Axonal's own scores. It mixes no rows, and skips the checks on users' code."""

    mixes_rows = False


class Loss(Score):
    """A loss. Subclasses define `__call__(prediction, target)`, with one value per position.

    Attributes:
        task: What the loss takes the prediction to be. Under `"binary"` and `"classes"` it gets
            logits and checked labels, takes class weights, and tells the metrics so.
        standardized: Whether it works in standard units after an `Unstandardize`.
    """

    task: ClassVar[Task | None] = None
    standardized: ClassVar[bool] = True

    @property
    def undoes(self) -> tuple[type[Layer], ...]:
        return SOFTMAX if self.task == "classes" else SIGMOID if self.task == "binary" else ()

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self.task == "classes":
            return targets.classes(prediction, given)
        limits = {"low": 0, "high": 1} if self.task == "binary" else {}
        return targets.like_prediction(prediction, given, **limits)


class Metric(Score):
    """A metric that is exact over an epoch.

    For a weighted mean, define `__call__(prediction, target)`. For anything else, define
    `statistics`, which are summed over the batches, and `result`.
    """

    def for_output(self, task: Task | None, shape: tuple[int | str | None, ...]) -> "Metric":
        """This metric, adapted to an output's task and declared shape."""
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
        """Whether its statistics are the weighted mean of `__call__`."""
        return type(self).statistics is Metric.statistics


def weighted(values: Array, weight: Array | None) -> dict[str, Array]:
    """The statistics of a weighted mean. A value at weight 0 is left out, even if it is NaN."""
    if weight is None:
        return {"mean": jnp.stack([values.sum(), jnp.asarray(values.size, values.dtype)])}
    return {"mean": jnp.stack([jnp.where(weight != 0, weight * values, 0).sum(), weight.sum()])}


def mean(totals: Mapping[str, Any]) -> Any:
    """The weighted mean from the sums of `weighted`. It is NaN if nothing counted."""
    return totals["mean"][0] / totals["mean"][1]


def array_module(value: Any) -> Any:
    """`jax.numpy` for a device array and else NumPy, so that an epoch's totals stay float64."""
    return jnp if isinstance(value, Array) else np


def safe_div(part: Any, whole: Any) -> Any:
    """`part / whole`, or 0 where both are 0."""
    return part / (whole + (whole == 0))
