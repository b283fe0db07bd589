"""Penalties on weights, which are added to the loss."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, unknown
from axonal.core.options import is_number
from axonal.nn.graph.graph import Graph
from axonal.train.selection import Parameter, parameters

_MATRICES = ("kernel", "embedding")


@dataclasses.dataclass(frozen=True)
class Penalty:
    """`l1 * sum(|w|) + l2 * sum(w^2)` over some parameters.

    Attributes:
        layers: Names of layers or blocks, or glob patterns.
        params: The names of the parameters within those layers. By default the kernels of all
            kinds and the embeddings, but no biases or norm scales.
    """

    l1: float = 0.0
    l2: float = 0.0
    layers: str | Sequence[str] = "*"
    params: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for strength in (self.l1, self.l2):
            if not is_number(strength):
                raise ConfigError(f"a penalty's l1 and l2 must be 0 or more, not {strength!r}.")

    def select(self, graph: Graph) -> list[Parameter]:
        """The `(layer, parameter)` pairs that it applies to."""
        layers = graph.select(self.layers)
        pairs = [(layer, name) for layer, name in parameters(graph.params) if layer in layers]
        known = sorted({name for _, name in pairs})
        names = [self.params] if isinstance(self.params, str) else self.params
        names = names or [name for name in known if name.endswith(_MATRICES)] or ["kernel"]
        for name in names:
            if name not in known:
                raise ConfigError(f"in a penalty: {unknown('parameter', name, known)}")
        return [pair for pair in pairs if pair[1] in names]

    def __call__(self, weight: Array) -> Array:
        """The penalty on one parameter."""
        # The slope of w * sign(w) at 0 is 0, so a weight that reaches zero can stay there.
        l1, l2 = float(self.l1), float(self.l2)
        return jnp.sum(l1 * weight * jnp.sign(weight) + l2 * jnp.square(weight))
