"""Losses on plain values. `e` is `prediction - target`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from axonal.core.errors import ShapeError
from axonal.core.options import is_number
from axonal.train import targets
from axonal.train.scores import BuiltIn, Loss
from axonal.train.targets import Dims, Target


class _OnValues(BuiltIn, Loss):
    task = "values"


class MSE(_OnValues):
    """`e^2`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.square(prediction - target)


class MAE(_OnValues):
    """`|e|`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        # The slope of jnp.abs at 0 is 1, which would push an exact answer away.
        error = prediction - target
        return error * jnp.sign(error)


class Huber(_OnValues):
    """`e^2 / 2` while `|e| <= delta`, and `delta * (|e| - delta / 2)` beyond."""

    delta: float = 1.0

    def check(self) -> None:
        self.require("delta", is_number(self.delta) and self.delta > 0, "a number above 0")

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.asarray(optax.huber_loss(prediction, target, delta=float(self.delta)))


class LogCosh(_OnValues):
    """`log(cosh(e))`."""

    def __call__(self, prediction: Array, target: Array) -> Array:
        # Optax subtracts log 2, which in float32 leaves nothing of an error below 1e-4.
        error = prediction - target
        small = jnp.abs(error) < 1
        exact = jnp.log1p(2 * jnp.square(jnp.sinh(jnp.where(small, error, 0) / 2)))
        return jnp.where(small, exact, optax.log_cosh(error))


class Quantile(_OnValues):
    """The pinball loss, `max(-q * e, (1 - q) * e)`, whose minimum is the quantile `q`.

    Attributes:
        q: A level between 0 and 1, or several. With several, the prediction's last axis holds
            one value for each, and the target has no such axis.
    """

    q: float | Sequence[float] = 0.5

    def check(self) -> None:
        if isinstance(self.q, list | np.ndarray):
            object.__setattr__(self, "q", tuple(np.ravel(self.q).tolist()))
        levels = self.q if isinstance(self.q, tuple) else (self.q,)
        valid = bool(levels) and all(is_number(q) and 0 < q < 1 for q in levels)
        self.require("q", valid, "one or more numbers between 0 and 1")

    def target(self, prediction: Dims, given: Dims) -> Target:
        if not isinstance(self.q, tuple):
            return super().target(prediction, given)
        shape = (*prediction[:-1], 1)
        has_levels = len(prediction) >= 2 and prediction[-1] == len(self.q)
        if not (has_levels and targets.matches(shape, given)):
            raise ShapeError(
                f"it needs a prediction of (..., {len(self.q)}), a value for each quantile, and a "
                f"target of (...), but got {prediction} and {given}."
            )
        return Target(shape)

    def __call__(self, prediction: Array, target: Array) -> Array:
        q = targets.line_up(jnp.asarray(self.q, prediction.dtype), prediction.ndim).T
        error = prediction - targets.line_up(target, prediction.ndim)
        return jnp.multiply(error, jnp.where(error > 0, 1 - q, jnp.where(error < 0, -q, 0)))


class Poisson(_OnValues):
    """`rate - target * log(rate)`: the negative log-likelihood of counts, less a constant.

    The prediction is the rate, so end the graph in `Exp` or `Softplus`. A negative one gives NaN.

    Attributes:
        log_input: Whether the prediction is the logarithm of the rate instead.
    """

    log_input: bool = False

    standardized = False

    def check(self) -> None:
        self.require("log_input", isinstance(self.log_input, bool), "True or False")

    def target(self, prediction: Dims, given: Dims) -> Target:
        return targets.like_prediction(prediction, given, low=0)

    def __call__(self, prediction: Array, target: Array) -> Array:
        if self.log_input:
            return jnp.exp(prediction) - target * prediction
        return prediction - target * jnp.log(prediction + 1e-8)


class Cosine(_OnValues):
    """One minus the cosine of the angle between vectors on the last axis: `(..., n) -> (...)`."""

    standardized = False

    def target(self, prediction: Dims, given: Dims) -> Target:
        if len(prediction) < 2 or prediction[-1] < 2:
            raise ShapeError(f"it needs vectors of two or more values, but got {prediction}.")
        return super().target(prediction, given)

    def __call__(self, prediction: Array, target: Array) -> Array:
        return jnp.asarray(optax.cosine_distance(prediction, target, epsilon=1e-16))
