"""Scaling by statistics of the data: fitted and kept in the weights, or published with a model."""

from collections.abc import Collection
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.codecs.image import look_scaled
from axonal.core.errors import ConfigError, PrecisionError, ShapeError
from axonal.nn.host_arrays import EitherArray
from axonal.nn.layer import Axis, Layer, Pointwise
from axonal.nn.scope import Scope

UNFITTED = (
    "it has no statistics yet. Fit them with model.adapt(weights, dataset), or use the weights "
    "that fit returns."
)
_NO_GROUP = (
    "a group has no statistics, since the training rows lacked it. Train on that group too, or "
    "leave it out."
)
_ROUNDED = (
    "its input was rounded to float32, which lost the spread that it was fitted to. Pass it "
    "directly, as float64 NumPy values, to predict or a Trainer; or subtract an offset from it."
)
OFFSET_BITS = 16
"""An offset's significant bits. The rest are rounded off, so averaged weights keep it exactly."""
FLOAT32_EPS = float(np.finfo(np.float32).eps)


def float32_blurs(mean: EitherArray, std: EitherArray) -> EitherArray:
    """Whether rounding such values to float32 changes them by over a hundredth of their spread."""
    is_blurred: EitherArray = (abs(mean) * FLOAT32_EPS > std / 25) & (std != 0)
    return is_blurred


class Statistics(NamedTuple):
    """The mean is `offset + mean`. The offset is 0 unless one float cannot hold enough digits."""

    offset: Array
    mean: Array
    std: Array


def missing_offsets(names: Collection[str]) -> dict[str, str]:
    """For the arrays of an older file: the name of each offset that it lacks, with its mean's."""
    prefixes = [name.removesuffix("fitted") for name in names if name.endswith("fitted")]
    return {
        f"{prefix}offset": f"{prefix}mean"
        for prefix in prefixes
        if f"{prefix}mean" in names and f"{prefix}std" in names and f"{prefix}offset" not in names
    }


class Fitted(Layer):
    """A layer whose state is found from the training data, before the first step."""

    mixes_rows = False

    def require_fitted(self, scope: Scope) -> None:
        """Fail, unless that has been done."""
        scope.require(scope.state("fitted", (), dtype=bool), UNFITTED, ConfigError)

    def offset(self, scope: Scope, shape: tuple[int, ...]) -> Array:
        """The leading digits of a large mean, which one float could not hold with the rest."""
        offset = scope.state("offset", shape)
        exponent_bits = jnp.finfo(offset.dtype).nexp
        return jnp.asarray(jax.lax.reduce_precision(offset, exponent_bits, OFFSET_BITS - 1))


class Centring(Fitted):
    """A fitted layer that centres an input with all of its digits, before it is rounded.

    Attributes:
        spread_key: The name of the state that has the input's spread.
    """

    spread_key: ClassVar[str] = "std"
    computes_in = "full"
    floats_only = True

    def require_digits(self, scope: Scope, x: Array, offset: Array, spread: Array) -> None:
        """Fail if rounding has already taken the input's spread."""
        if scope.remainder is None and x.dtype == np.float32:
            scope.require(~float32_blurs(offset, spread).any(), _ROUNDED, PrecisionError)


class Scaling(Fitted, Pointwise):
    """The options and statistics that `Standardize` and `Unstandardize` share."""

    axis: Axis | None = -1
    groups: int | None = None

    computes_in = "full"
    floats_only = True

    def check(self) -> None:
        self.require_positive("groups")

    def statistics(self, scope: Scope, x: Array, group: Array | None) -> Statistics:
        """The statistics, broadcastable to `x`."""
        if (group is None) != (self.groups is None):
            raise ConfigError("groups=n and a second input of group ids go together.")
        shape = [1] * x.ndim
        features: tuple[int, ...] = ()
        if self.axis is not None and x.ndim > 1:
            axis = scope.axis(self.axis)
            features, shape[axis] = (x.shape[axis],), x.shape[axis]
        stored = (self.groups, *features) if self.groups else features
        mean, std = scope.state("mean", stored), scope.state("std", stored, "ones")
        offset = self.offset(scope, stored)
        if isinstance(self, Centring):
            self.require_digits(scope, x, offset, std)
        self.require_fitted(scope)
        if group is not None and self.groups:
            if group.size != x.shape[0]:
                raise ShapeError("the group input holds one id for each row.")
            ids = jnp.ravel(scope.index(group, self.groups))
            offset, mean, std = offset[ids], mean[ids], std[ids]
            has_rows = std != 0  # A group that fitting never saw is stored with 0.
            scope.require(has_rows, _NO_GROUP)
            std = jnp.where(has_rows, std, 1)
            shape[0] = x.shape[0]
        return Statistics(offset.reshape(shape), mean.reshape(shape), std.reshape(shape))


class Standardize(Scaling, Centring):
    """Scales an input to mean 0 and standard deviation 1, by statistics of the training data.

    `model.adapt` fits the statistics, and `fit` does so if they are still unfitted. An input whose
    spread float32 would round away, such as a timestamp, is centred with all of its digits.

    Attributes:
        axis: The axis whose entries each get their own statistics; `None` for one in all.
        groups: The number of groups with their own statistics. The layer then takes each row's
            group id as a second input: `Standardize(groups=n)(x, ids)`.
    """

    def forward(self, scope: Scope, x: Array, group: Array | None = None) -> Array:
        offset, mean, std = self.statistics(scope, x, group)
        # The nearest float to the whole mean, and what it lacks. Both differences are exact.
        centre = offset + mean
        if scope.remainder is None:
            return (x - centre) / std
        return (x - centre + (scope.remainder - (mean - (centre - offset)))) / std


class Unstandardize(Scaling):
    """Scales an output to the target's units; it takes the options of `Standardize`.

    The loss is then in standard units, while predictions and metrics are in the target's.

    Attributes:
        robust: Whether the statistics are of the target clipped at its 5th and 95th percentiles.
            Use it with an absolute or quantile loss, so that a few outliers do not set the scale.
    """

    robust: bool = False

    def check(self) -> None:
        super().check()
        self.require("robust", not (self.robust and self.groups), "False where there are groups")

    def forward(self, scope: Scope, x: Array, group: Array | None = None) -> Array:
        offset, mean, std = self.statistics(scope, x, group)
        return x * std + mean + offset


class ScalePixels(Pointwise):
    """`(x - mean) / std` by channel, for pixels from 0 to 255. It refuses scaled ones."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    computes_in = "full"
    floats_only = True

    def check(self) -> None:
        self.require("std", all(std > 0 for std in self.std), "above 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        if not len(self.mean) == len(self.std) == x.shape[-1]:
            raise ShapeError("it needs a mean and a std for each channel, on the last axis.")
        # Augmentation can make one dark image look scaled, so training refuses only a whole batch.
        looks_scaled = look_scaled(x)
        scope.require(
            ~looks_scaled.all() if scope.training else ~looks_scaled,
            "it takes pixels from 0 to 255 and normalises them itself, but these look scaled "
            "otherwise. Pass them as a file of 8 bits holds them.",
        )
        mean, std = (np.array(v, scope.full, ndmin=x.ndim) for v in (self.mean, self.std))
        return (x - mean) / std
