"""A model as a Flax module. This is imported on use, since linen and nnx are slow to import."""

from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import linen, nnx

from axonal.core.errors import ConfigError
from axonal.nn.execution.result import Outputs
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights
from axonal.nn.weights_encoding import StaticEncoding

T = TypeVar("T")


class Pure(Protocol):
    """The pure functions of a `Model`, which the modules call."""

    @property
    def precision(self) -> Precision: ...

    def apply(self, weights: Weights, inputs: object) -> Outputs: ...

    def forward(
        self, weights: Weights, inputs: object, key: jax.Array
    ) -> tuple[Outputs, Weights]: ...


def to_linen(model: Pure, weights: Weights) -> linen.Module:
    """See `Model.to_linen`."""

    # A closure, unlike a field that holds arrays, leaves the module hashable.
    class AxonalModel(linen.Module):
        @linen.compact
        def __call__(self, inputs: object, train: bool = False) -> Outputs:
            params, state = (
                {layer: self.variable(collection, layer, _copy, tree[layer]) for layer in tree}
                for collection, tree in (("params", weights.params), ("batch_stats", weights.state))
            )
            current = weights.replace(
                params={layer: variable.value for layer, variable in params.items()},
                state={layer: variable.value for layer, variable in state.items()},
            )
            if not train or self.is_initializing():
                return model.apply(current, inputs)
            outputs, updated = model.forward(current, inputs, self.make_rng("dropout"))
            for layer, variable in state.items():
                variable.value = updated.state[layer]
            return outputs

    return AxonalModel()


class AxonalModule(nnx.Module):
    """See `Model.to_nnx`."""

    def __init__(self, model: Pure, weights: Weights, rngs: nnx.Rngs | None) -> None:
        self.model = model
        self._encoding = nnx.static(StaticEncoding(weights.encoding))
        with model.precision.scope():
            self.params = nnx.data(jax.tree.map(nnx.Param, _copy(weights.params)))
            self.state = nnx.data(jax.tree.map(nnx.BatchStat, _copy(weights.state)))
        self.rngs = nnx.data(None if rngs is None else rngs["dropout"].fork())
        self.deterministic = rngs is None

    @property
    def weights(self) -> Weights:
        """The current values, for use with the Axonal model."""
        parts = self.params, self.state
        params, state = jax.tree.map(lambda v: v.get_value(), parts, is_leaf=_is_variable)
        return Weights(params, state, self._encoding.encoding)

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, inputs: object) -> Outputs:
        if self.deterministic:
            return self.model.apply(self.weights, inputs)
        if self.rngs is None:
            raise ConfigError("training needs random keys: model.to_nnx(weights, nnx.Rngs(0)).")
        outputs, updated = self.model.forward(self.weights, inputs, self.rngs())
        for layer, variables in self.state.items():
            for name, variable in variables.items():
                variable.set_value(updated.state[layer][name])
        return outputs


def _copy(tree: T) -> T:
    """Fresh buffers, so that a Flax loop which donates them cannot invalidate the caller's."""
    copied: T = jax.tree.map(jnp.array, tree)
    return copied


def _is_variable(value: object) -> bool:
    return isinstance(value, nnx.Variable)
