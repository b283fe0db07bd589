"""Users' functions as losses and metrics, and the checks on what users' code returns."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.layer import Layer
from axonal.train import targets
from axonal.train.scores import SIGMOID, SOFTMAX, Loss, Metric, Score
from axonal.train.targets import Dims, Target

# A batch size that no other axis is likely to have, and that any small group size divides.
_ROWS = 55440


@dataclasses.dataclass(frozen=True)
class _RowWise:
    func: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.func(*arguments)


def row_wise(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Declare that each row's value of `fn(prediction, target)` depends on that row alone.

    A batch may then be padded or tiled, which is faster. It also serves as a decorator, and for
    the function of a `JointLoss`.
    """
    if not callable(fn):
        raise ConfigError(f"row_wise takes a function of (prediction, target), not {fn!r}.")
    return fn if isinstance(fn, Score | _RowWise) else _RowWise(fn)


class _Function(Score):
    """A user's `fn(prediction, target)`."""

    fn: Callable[..., Any]

    @property
    def mixes_rows(self) -> bool:
        return not isinstance(self.fn, _RowWise)

    @property
    def undoes(self) -> tuple[type[Layer], ...]:
        # Optax's losses name what they take. Given probabilities, they would quietly be wrong.
        try:
            signature = inspect.signature(self.fn if self.mixes_rows else self.fn.func)  # type: ignore[attr-defined]
        except (TypeError, ValueError):
            return ()
        if list(signature.parameters)[:1] != ["logits"]:
            return ()
        name = self._name
        return SOFTMAX if "softmax" in name else SIGMOID if "sigmoid" in name else SOFTMAX + SIGMOID

    @property
    def _name(self) -> str:
        fn = self.fn
        while hasattr(fn, "func"):
            fn = fn.func
        return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")

    @property
    def label(self) -> str:
        return self.name or self._name

    def target(self, prediction: Dims, given: Dims) -> Target:
        if self._name.endswith("with_integer_labels"):
            # Optax would read a label of -1 as the last class.
            return targets.classes(prediction, given)
        # (n,) against (n, 1) would broadcast to (n, n) and give a plausible, wrong number.
        if targets.matches(prediction, given):
            return Target(prediction)
        return Target(given, integer=None)

    def __call__(self, prediction: Array, target: Array) -> Array:
        values: Array = self.fn(prediction, target)
        return values


class FunctionLoss(_Function, Loss):
    """A function used as a loss."""


class FunctionMetric(_Function, Metric):
    """A function used as a metric: the weighted mean of its values."""


def check_values(values: Any, *arguments: Dims) -> None:
    """Refuse a result that is not one value for each example or position."""
    if not hasattr(values, "shape"):
        raise ShapeError(f"it returned {type(values).__name__}, but must give one array.")
    if not values.shape or not any(targets.lines_up(values.shape, s) for s in arguments):
        fix = "Leave the mean over the batch out: Axonal takes it, with the weights."
        raise ShapeError(
            f"it returned shape {values.shape}, but must give one value for each example or "
            f"position.\n{'Look for an unintended broadcast.' if values.shape[1:] else fix}"
        )


def check_broadcasts(function: Callable[..., Any], *arguments: Array) -> None:
    """Refuse a function in which implicit broadcasting lines the batch axis up with another."""

    def trace(rows: int) -> str | None:
        specs = (jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype) for a in arguments)
        try:
            return str(jax.make_jaxpr(lambda *values: function(*values))(*specs))
        except (TypeError, ValueError):
            return None

    with jax.numpy_rank_promotion("raise"):
        if trace(len(arguments[0])) is not None:
            return
    jaxpr = trace(_ROWS)
    if jaxpr is None or f"{_ROWS},{_ROWS}" in jaxpr:
        raise ShapeError(
            "it broadcasts the batch axis against another axis, as (n,) - (n, 1) gives (n, n).\n"
            "Give both sides the same rank, with [:, None] or [:, 0]."
        )
