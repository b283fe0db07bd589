"""Layers that change shapes and move values."""

import math

from jax import Array

from axonal.nn.layer import Layer
from axonal.nn.scope import Scope


class Rearrange(Layer):
    """A layer that moves values within each row and computes nothing."""

    computes_in = "input"
    keeps_values = True
    mixes_rows = False


class Flatten(Rearrange):
    """Joins all axes after the batch axis: `(batch, a, b) -> (batch, a * b)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
