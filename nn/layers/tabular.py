"""Layers for a table's columns. Their state is fitted to the training data, as a scaler's is."""

import itertools

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layers.scaling import FLOAT32_EPS, Centring, Fitted
from axonal.nn.scope import Scope

_SOFT_LIMIT = 2.0
_BIN_GAIN = 0.5  # A step of Adam moves all of a column's bins at once.


class NumberEmbedding(Centring):
    """A learned vector for each number: `(batch, columns) -> (batch, columns, features)`.

    A number is first clipped to the training's range, less up to five outliers at each end. So no
    value is out of range for the layers that follow. Its vector is then the sum of three parts:

    - A linear function of the number, scaled by its median and quartiles, and softly clipped at 2.
    - A piecewise-linear function, with knots at the column's quantiles. It starts at zero.
    - A flag, where a table's missing value was filled. The number then counts as the median.

    `fit` and `model.adapt` find the range and the quantiles.

    Attributes:
        features: The size of each column's vector.
        bins: The most pieces of a column's function.

    References:
        Gorishniy et al., 2022: <https://arxiv.org/abs/2203.05556>
    """

    features: int = 8
    bins: int = 64

    mixed_axes = (-1,)
    spread_key = "spread"

    def check(self) -> None:
        self.require_positive("features", "bins")

    def forward(self, scope: Scope, x: Array) -> Array:
        if x.ndim != 2:
            raise ShapeError("it takes (batch, columns). Put nn.Reshape(-1) before it.")
        columns = x.shape[1]
        self.require_fitted(scope)
        # All of these are relative to the offset. Edges that a column does not need repeat.
        edges = scope.state("edges", (columns, self.bins + 1))
        median = scope.state("median", (columns,))
        spread = scope.state("spread", (columns,), "ones")
        offset = self.offset(scope, (columns,))
        self.require_digits(scope, x, offset, spread)
        x = x - offset if scope.remainder is None else x - offset + scope.remainder
        is_gap = self._is_fill(scope, x, offset)
        x = jnp.where(is_gap, median, jnp.clip(x, edges[:, 0], edges[:, -1]))

        scaled = jnp.clip((x - median) / spread, -1e4, 1e4)
        scaled = scaled / jnp.sqrt(1 + jnp.square(scaled / _SOFT_LIMIT))
        slope = scope.param("slope", (columns, self.features))
        flag = scope.param("flag", (columns, self.features), "zeros")
        linear = scaled[..., None] * slope + jnp.where(is_gap[..., None], flag, 0)
        return linear + self._piecewise(scope, x, edges)

    def _is_fill(self, scope: Scope, x: Array, offset: Array) -> Array:
        """Where a number is the table's substitute for a missing one, to within rounding."""
        fill = scope.state("fill", x.shape[1:])
        has_fill = scope.state("has_fill", x.shape[1:], dtype=bool)
        is_rounded = scope.remainder is None and x.dtype == jnp.float32
        size = jnp.abs(fill) + jnp.abs(offset) * is_rounded
        return has_fill & (jnp.abs(x - fill) <= 2 * FLOAT32_EPS * size)

    def _piecewise(self, scope: Scope, x: Array, edges: Array) -> Array:
        low, width = edges[:, None, :-1], jnp.diff(edges)[:, None]  # (columns, 1, bins)
        passed = jnp.clip((x.T[..., None] - low) * (1 / jnp.where(width > 0, width, 1)), 0, 1)
        basis = (passed - 0.5) * jnp.where(width > 0, _BIN_GAIN, 0).astype(x.dtype)
        rises = scope.param("rises", (x.shape[1], self.bins, self.features), "zeros")
        return jnp.einsum("cbk,ckf->bcf", basis, rises)


class PoolCategories(Fitted):
    """Joins columns of ids for one `Embedding`, and gives each column's rare ones its id 0.

    It takes a `(batch,)` of ids for each column, and gives `(batch, columns)`. Each column gets
    ids of its own, so the `Embedding` has `sum(sizes)` rows. Id 0 is also that of a table's unseen
    categories, which thus get a vector that was trained.

    Attributes:
        sizes: The number of ids in each column.
        min_count: An id is rare if fewer training rows have it, and under one in a hundred.
    """

    sizes: tuple[int, ...]
    min_count: int = 5

    mixed_axes = None

    def check(self) -> None:
        self.require("sizes", isinstance(self.sizes, tuple) and bool(self.sizes), "a list")
        self.require_positive("sizes", "min_count")

    @property
    def starts(self) -> list[int]:
        """The first joint id of each column."""
        return [0, *itertools.accumulate(self.sizes[:-1])]

    def forward(self, scope: Scope, first: Array, *rest: Array) -> Array:
        columns = first, *rest
        if len(columns) != len(self.sizes) or any(ids.ndim != 1 for ids in columns):
            raise ShapeError(f"it takes {len(self.sizes)} inputs of (batch,), one for each size.")
        self.require_fitted(scope)
        is_common = scope.state("is_common", (sum(self.sizes),), dtype=bool)
        ids = jnp.stack(list(map(scope.index, columns, self.sizes)), 1)
        starts = jnp.array([self.starts], jnp.int32)
        return starts + jnp.where(is_common.at[starts + ids].get(mode="promise_in_bounds"), ids, 0)
