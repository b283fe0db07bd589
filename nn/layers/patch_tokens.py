"""The tokens of a vision transformer that takes images of any size."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Layer
from axonal.nn.precision import DType
from axonal.nn.scope import Scope

_SHARPNESS = -0.75  # PyTorch's constant for the cubic. `jax.image.resize` has -0.5.


class PatchTokens(Layer):
    """A class token and then the patches, each with a learned vector for its position.

    It is `(batch, rows, columns, features) -> (batch, 1 + rows * columns, features)`.

    Attributes:
        grid: The rows and columns that have a vector. For other sizes, they are interpolated.
    """

    grid: tuple[int, ...]

    computes_in = "full"
    floats_only = True
    mixes_rows = False

    def check(self) -> None:
        self.require_positive("grid")

    def forward(self, scope: Scope, x: Array) -> Array:
        batch, rows, columns, width = x.shape
        token = scope.param("token", (1, 1, width), "uniform")
        table = scope.param("positions", (1, 1 + math.prod(self.grid), width), "uniform")
        positions = jnp.einsum(
            "ih,jw,hwc->ijc",
            _bicubic(self.grid[0], rows, table.dtype),
            _bicubic(self.grid[1], columns, table.dtype),
            table[0, 1:].reshape(*self.grid, width),
            optimize=[(0, 2), (0, 1)],
        )
        first = jnp.broadcast_to(token + table[:, :1], (batch, 1, width))
        patches = (x + positions[None]).reshape(batch, rows * columns, width)
        return jnp.concatenate([first, patches], 1)


def _bicubic(old: int, new: int, dtype: DType) -> Array:
    """`(new, old)`: the weights of cubic convolution, with the edge repeated (Keys, 1981)."""
    centres = (jax.lax.iota(dtype, new) + 0.5) * old / jnp.asarray(new).astype(dtype) - 0.5
    taps = jnp.floor(centres)[:, None] + jnp.arange(-1, 3, dtype=dtype)[None]
    d = jnp.abs(centres[:, None] - taps)
    near = (_SHARPNESS + 2) * d**3 - (_SHARPNESS + 3) * d**2 + 1
    far = _SHARPNESS * (d**3 - 5 * d**2 + 8 * d - 4)
    reads = taps.clip(0, old - 1)[..., None] == jnp.arange(old, dtype=dtype)[None, None]
    return jnp.where(reads, jnp.where(d <= 1, near, far)[..., None], 0).sum(1)
