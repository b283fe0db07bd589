"""Reading and writing the rows of a table. Every index is checked."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.nn.layers.combining import in_one_dtype
from axonal.nn.layers.shape import real_along
from axonal.nn.scope import Scope


def _read(table: Array, rows: Array) -> Array:
    return table.at[rows].get(mode="promise_in_bounds")


def _checked_rows(
    scope: Scope, table: Array, indices: Array, wrap: bool, unique: bool = False
) -> Array:
    """Checked indices into a table's rows. The table and the indices are inputs 0 and 1."""
    axis = int(scope.batched(0))
    if table.ndim <= axis:
        raise ShapeError("the table, which comes first, has no axis to index.")
    rows = scope.index(indices, table.shape[axis], wrap=wrap, unique=unique)
    if axis and not scope.batched(1):
        rows = jnp.broadcast_to(rows, (table.shape[0], *rows.shape))
    real = real_along(scope.mask(0), axis)
    index_mask = scope.mask(1)
    if real is not None:
        valid = jax.vmap(_read)(real, rows)
        valid = valid if index_mask is None else valid | ~index_mask
        scope.require(valid, "an index points at the table's padding.")
    return rows


class Gather(Layer):
    """Reads rows of a table: `Gather()(table, indices)` is `table[indices]`.

    The table is a constant or a parameter of shape `(rows, ...)`, and the result has the shape
    of the indices followed by that of a row.

    Attributes:
        batched: Whether each example has a table of its own, `(batch, rows, ...)`.
        wrap: Whether a negative index counts from the end. Otherwise it is an error.
    """

    batched: bool = False
    wrap: bool = False

    computes_in = "input"
    mixes_rows = False

    def forward(self, scope: Scope, table: Array, indices: Array) -> Array:
        if self.batched != scope.batched(0):
            raise ShapeError(
                "its table has no batch axis, so leave batched=True out."
                if self.batched
                else "it takes (table, indices), and this table has a batch axis. For one table "
                "per example, pass batched=True."
            )
        rows = _checked_rows(scope, table, indices, self.wrap)
        return jax.vmap(_read)(table, rows) if self.batched else _read(table, rows)


class Scatter(Layer):
    """Writes into each example's copy of a table: `Scatter()(table, indices, updates)`.

    The table is `(batch, rows, ...)`, or `(rows, ...)` for a constant or a parameter. The updates
    have the shape of the indices followed by that of a row, and the result is `(batch, rows, ...)`.

    Attributes:
        mode: `"add"` adds the updates, repeats included, and skips masked ones. `"overwrite"`
            needs the indices of an example to differ.
        wrap: Whether a negative index counts from the end. Otherwise it is an error.
    """

    mode: Literal["add", "overwrite"] = "add"
    wrap: bool = False

    computes_in = "full"
    mixes_rows = False

    def forward(self, scope: Scope, table: Array, indices: Array, updates: Array) -> Array:
        if not (scope.batched(1) and scope.batched(2)):
            raise ShapeError("it takes (table, indices, updates); the last two need a batch axis.")
        overwrite = self.mode == "overwrite"
        rows = _checked_rows(scope, table, indices, self.wrap, unique=overwrite)
        row_shape = table.shape[1 + scope.batched(0) :]
        if updates.shape != indices.shape + row_shape:
            raise ShapeError(f"the updates need the shape of the indices, followed by {row_shape}.")
        table, updates = in_one_dtype(scope, table, updates)
        if not overwrite and table.dtype.kind in "biu" and table.dtype.itemsize < 4:
            table, updates = table.astype(jnp.int32), updates.astype(jnp.int32)
        for mask in (scope.mask(1), scope.mask(2)):
            if mask is not None:
                if overwrite:
                    raise ShapeError("padding cannot overwrite. Use mode='add', which skips it.")
                mask = jnp.expand_dims(mask, range(mask.ndim, updates.ndim))
                updates = jnp.where(mask, updates, 0)

        def write(table: Array, rows: Array, updates: Array) -> Array:
            return table.at[rows].set(updates) if overwrite else table.at[rows].add(updates)

        return jax.vmap(write, (0 if scope.batched(0) else None, 0, 0))(table, rows, updates)
