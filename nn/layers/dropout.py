"""Dropout. It acts in training only."""

import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Pointwise
from axonal.nn.scope import Scope


class Dropout(Pointwise):
    """Zeroes each value with probability `rate`, and scales the rest by `1 / (1 - rate)`."""

    rate: float = 0.5

    computes_in = "input"
    floats_only = True

    def check(self) -> None:
        self.require("rate", 0 <= self.rate < 1, "at least 0 and below 1")

    def forward(self, scope: Scope, x: Array) -> Array:
        if not scope.training or self.rate == 0:
            return x
        return jnp.where(scope.bernoulli(1 - self.rate, x.shape), x / (1 - self.rate), 0)
