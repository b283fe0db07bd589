"""The position embeddings of a vision transformer that was trained on images of another size."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.attention import OnSequences
from axonal.nn.scope import Scope

_SHARPNESS = -0.75  # PyTorch's constant for the cubic. `jax.image.resize` has -0.5.


class GridPositions(OnSequences):
    """Adds a learned vector to a class token, and to each of the patches that follow it.

    Attributes:
        trained: The rows and columns of patches that have a vector.
        grid: Those of the input, to which the vectors are resized by bicubic interpolation.
    """

    trained: tuple[int, ...]
    grid: tuple[int, ...]

    computes_in = "full"

    def check(self) -> None:
        self.require_positive("trained", "grid")

    def forward(self, scope: Scope, x: Array) -> Array:
        table = scope.param("value", (1, 1 + math.prod(self.trained), x.shape[2]), "uniform")
        rows, columns = (
            _bicubic(old, new).astype(table.dtype)
            for old, new in zip(self.trained, self.grid, strict=True)
        )
        patches = table[0, 1:].reshape(*self.trained, -1)
        resized = jnp.einsum("ih,jw,hwc->ijc", rows, columns, patches)
        return x + jnp.concatenate([table[:, :1], resized.reshape(1, -1, x.shape[2])], 1)


def _bicubic(old: int, new: int) -> HostArray:
    """`(new, old)`: the weights of cubic convolution, with the edge repeated (Keys, 1981)."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distances = np.abs(centres - taps)
    near = np.polyval([_SHARPNESS + 2, -_SHARPNESS - 3, 0, 1], distances)
    far = _SHARPNESS * np.polyval([1, -5, 8, -4], distances)
    weights = np.zeros((new, old))
    places = np.arange(new)[:, None], taps.clip(0, old - 1)
    np.add.at(weights, places, np.where(distances <= 1, near, far))
    return weights
