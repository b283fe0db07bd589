"""The layers that join an ensemble's members into one model."""

import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Pointwise
from axonal.nn.layers.shape import Rearrange
from axonal.nn.scope import Scope


class StackMembers(Rearrange):
    """Puts nodes of one shape along a new axis after the batch axis."""

    mixed_axes = ()

    def forward(self, scope: Scope, first: Array, *rest: Array) -> Array:
        return jnp.stack([first, *rest], 1)


class Recode(Pointwise):
    """Replaces ids by others, from a table in its state.

    Attributes:
        size: The number of ids that a column may hold.
        columns: The number of columns on the last axis, each with its own part of the table.
    """

    size: int
    columns: int = 1

    def check(self) -> None:
        self.require_positive("size", "columns")

    def forward(self, scope: Scope, ids: Array) -> Array:
        table = scope.state("table", (self.columns * self.size,), dtype=jnp.int32)
        rows = scope.index(ids, self.size)
        if self.columns > 1:
            rows += jnp.broadcast_to(
                jnp.arange(self.columns, dtype=jnp.int32) * self.size, ids.shape
            )
        return jnp.asarray(table).at[rows].get(mode="promise_in_bounds")
