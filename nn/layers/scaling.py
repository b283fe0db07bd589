"""Scaling by statistics of the data: fitted and kept in the weights, or published with a model."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.codecs.image import look_scaled
from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.layer import Axis, Pointwise
from axonal.nn.scope import Scope

UNFITTED = (
    "it has no statistics yet. Fit them with model.adapt(weights, dataset), or use the weights "
    "that fit returns."
)
_NO_GROUP = (
    "a group has no statistics, since the training rows lacked it. Train on that group too, or "
    "leave it out."
)


class Scaling(Pointwise):
    """The options and statistics that `Standardize` and `Unstandardize` share."""

    axis: Axis | None = -1
    groups: int | None = None

    computes_in = "full"
    floats_only = True

    def check(self) -> None:
        self.require_positive("groups")

    def statistics(self, scope: Scope, x: Array, group: Array | None) -> tuple[Array, Array]:
        """The mean and standard deviation, broadcastable to `x`."""
        if (group is None) != (self.groups is None):
            raise ConfigError("groups=n and a second input of group ids go together.")
        shape = [1] * x.ndim
        features: tuple[int, ...] = ()
        if self.axis is not None and x.ndim > 1:
            axis = scope.axis(self.axis)
            features, shape[axis] = (x.shape[axis],), x.shape[axis]
        stored = (self.groups, *features) if self.groups else features
        mean, std = scope.state("mean", stored), scope.state("std", stored, "ones")
        scope.require(scope.state("fitted", (), dtype=bool), UNFITTED, ConfigError)
        if group is not None and self.groups:
            if group.size != x.shape[0]:
                raise ShapeError("the group input holds one id for each row.")
            ids = jnp.ravel(scope.index(group, self.groups))
            mean, std = mean[ids], std[ids]
            has_rows = std != 0  # A group that fitting never saw is stored with 0.
            scope.require(has_rows, _NO_GROUP)
            std = jnp.where(has_rows, std, 1)
            shape[0] = x.shape[0]
        return mean.reshape(shape), std.reshape(shape)


class Standardize(Scaling):
    """Scales an input to mean 0 and standard deviation 1, by statistics of the training data.

    `model.adapt` fits the statistics, and `fit` does so if they are still unfitted.

    Attributes:
        axis: The axis whose entries each get their own statistics; `None` for one in all.
        groups: The number of groups with their own statistics. The layer then takes each row's
            group id as a second input: `Standardize(groups=n)(x, ids)`.
    """

    def forward(self, scope: Scope, x: Array, group: Array | None = None) -> Array:
        mean, std = self.statistics(scope, x, group)
        return (x - mean) / std


class Unstandardize(Scaling):
    """Scales an output to the target's units; it takes the options of `Standardize`.

    The loss is then in standard units, while predictions and metrics are in the target's.
    """

    def forward(self, scope: Scope, x: Array, group: Array | None = None) -> Array:
        mean, std = self.statistics(scope, x, group)
        return x * std + mean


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
