"""Scaling each window of a series by its own statistics, and scaling a forecast back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.nn.scope import Scope

_CONSTANT_SPREAD = 0.1  # Of its value, for a window that shows no spread of its own.


class Window(NamedTuple):
    """Past values `(batch, time, ...)`, and where they were observed."""

    values: Array
    observed: Array

    def moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation over time, each `(batch, 1, ...)`."""
        count = jnp.maximum(self.observed.sum(1, keepdims=True), 1).astype(self.values.dtype)
        # Measured from one of its own values, a constant window has a spread of exactly 0.
        peak = jnp.where(self.observed, self.values, -jnp.inf).max(1, keepdims=True)
        peak = jnp.where(self.observed.any(1, keepdims=True), peak, 0)
        depths = jnp.where(self.observed, peak - self.values, 0)
        # As shares of the range, the squares neither overflow nor vanish.
        extent = depths.max(1, keepdims=True)
        shares = depths / jnp.where(extent > 0, extent, 1)
        mean = shares.sum(1, keepdims=True) / count
        squares = jnp.where(self.observed, jnp.square(shares - mean), 0).sum(1, keepdims=True)
        std = extent * jnp.sqrt(jnp.where(extent > 0, squares / count, 1))
        return peak - extent * mean, jnp.where(extent > 0, std, _CONSTANT_SPREAD * jnp.abs(peak))

    def naive_error(self, season: int) -> Array:
        """The mean absolute change over so many steps, `(batch, 1, ...)`; 0 if none was seen."""
        counts = self.observed[:, season:] & self.observed[:, :-season]
        changes = jnp.where(counts, jnp.abs(self.values[:, season:] - self.values[:, :-season]), 0)
        count = jnp.maximum(counts.sum(1, keepdims=True), 1).astype(changes.dtype)
        return changes.sum(1, keepdims=True) / count


def window_of(scope: Scope, position: int, values: Array, observed: Array | None) -> Window:
    """A layer's input at this position as a window. Masked steps count as not observed."""
    if values.ndim not in (2, 3) or values.dtype.kind != "f":
        raise ShapeError("a window holds floats, as (batch, time) or (batch, time, columns).")
    counts = jnp.ones(values.shape, bool)
    if observed is not None:
        if observed.dtype != bool or observed.shape not in (values.shape, values.shape[:2]):
            raise ShapeError("`observed` holds bools, as (batch, time) or in the window's shape.")
        counts &= jnp.expand_dims(observed, range(observed.ndim, values.ndim))
    mask = scope.mask(position)
    return Window(values, counts if mask is None else counts & mask)


class StandardizeWindow(Layer):
    """Scales each window by its own mean and standard deviation over time, column by column.

    It takes `(batch, time)` or `(batch, time, columns)`. It stores no statistics, so it serves
    series of any scale, and those that training never saw. An optional second input of bools says
    which steps were observed: only those give the statistics. A constant window takes a tenth of
    its value for its deviation.

    Examples:
        >>> past = nn.Input("past", (None, 2))
        >>> forecast = past >> nn.StandardizeWindow() >> nn.Slice(-1, None)
        >>> model = nn.Model(nn.UnstandardizeWindow()(2 * forecast, past))
        >>> model.predict(model.init(), [[1.0, 3.0], [100.0, 300.0]]).tolist()
        [[4.0], [400.0]]

    References:
        Kim et al., 2022: <https://openreview.net/forum?id=cGDAkQo1C0p>
    """

    computes_in = "full"
    floats_only = True
    mixes_rows = False
    mixed_axes = (1,)

    def forward(self, scope: Scope, x: Array, observed: Array | None = None) -> Array:
        mean, std = window_of(scope, 0, x, observed).moments()
        return jnp.where(std > 0, (x - mean) / jnp.where(std > 0, std, 1), 0)


class UnstandardizeWindow(Layer):
    """Scales a forecast to its window's units: `UnstandardizeWindow()(forecast, window)`.

    The window holds the past of the target's columns alone, unscaled. A third input says which of
    its steps were observed. As an output's last layer, this puts the loss in each window's own
    units, so that large series do not outweigh small ones. It also gives `train.MASE` its scale.
    A window of zeros forecasts zero, and adds nothing to the loss.

    Attributes:
        axis: The forecast's axis of columns, if the window has several.
    """

    axis: int = -1

    computes_in = "full"
    floats_only = True
    mixes_rows = False

    def forward(
        self, scope: Scope, y: Array, window: Array, observed: Array | None = None
    ) -> Array:
        mean, std = window_of(scope, 1, window, observed).moments()
        return y * self.aligned(scope, std, y) + self.aligned(scope, mean, y)

    def aligned(self, scope: Scope, statistic: Array, y: Array) -> Array:
        """A window's statistic, `(batch, 1, ...)`, in a shape that broadcasts to the forecast."""
        columns = statistic.shape[2] if statistic.ndim == 3 else 1
        shape = [y.shape[0], *[1] * (y.ndim - 1)]
        if columns > 1:
            axis = scope.axis(self.axis)
            if y.shape[axis] != columns:
                raise ShapeError(
                    f"the window has {columns} columns, but axis {self.axis} of the forecast has "
                    f"{y.shape[axis]}. Pass the target's columns alone, as with nn.Select, or name "
                    "the forecast's axis of columns with axis=."
                )
            shape[axis] = columns
        return statistic.reshape(shape)
