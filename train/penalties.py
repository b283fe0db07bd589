"""Penalties on weights, which are added to the loss."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from axonal.errors import ConfigError, unknown
from axonal.nn.graph import Graph


@dataclasses.dataclass(frozen=True)
class Penalty:
    """`l1 * sum(|w|) + l2 * sum(w^2)` over some parameters.

    Attributes:
        layers: Names of layers or blocks, or glob patterns.
        params: The names of the parameters within those layers.
    """

    l1: float = 0.0
    l2: float = 0.0
    layers: str | Sequence[str] = "*"
    params: str | Sequence[str] = ("kernel", "recurrent_kernel", "embedding")

    def __post_init__(self) -> None:
        for strength in (self.l1, self.l2):
            if not isinstance(strength, int | float) or not 0 <= strength < math.inf:
                raise ConfigError(f"a penalty's l1 and l2 must be 0 or more, not {strength!r}.")

    def select(self, graph: Graph) -> list[tuple[str, str]]:
        """The `(layer, parameter)` pairs that it applies to."""
        names = [self.params] if isinstance(self.params, str) else self.params
        layers = graph.select(self.layers)
        pairs = [
            (layer, p) for layer in graph.params if layer in layers for p in graph.params[layer]
        ]
        if chosen := [pair for pair in pairs if pair[1] in names]:
            return chosen
        raise ConfigError(unknown("parameter", ", ".join(names), {name for _, name in pairs}))

    def __call__(self, weight: Array) -> Array:
        """The penalty on one parameter."""
        # The slope of w * sign(w) at 0 is 0, so a weight that reaches zero can stay there.
        return jnp.sum(self.l1 * weight * jnp.sign(weight) + self.l2 * jnp.square(weight))
