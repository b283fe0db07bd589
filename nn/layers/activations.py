"""Activation functions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.layer import Axis, Layer, Pointwise
from axonal.nn.scope import Scope


class Activation(Pointwise):
    """An elementwise function of one floating input."""

    floats_only = True


class ReLU(Activation):
    """`max(x, 0)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.relu(x)


class Tanh(Activation):
    """The hyperbolic tangent."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jnp.tanh(x)


class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`. As a graph's last layer, cross-entropy reads the logits before it."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.sigmoid(x)


class AlongAxis(Layer):
    """A function of one whole axis, computed in full precision."""

    axis: Axis = -1

    computes_in = "full"
    floats_only = True
    mixes_rows = False

    @property
    def mixed_axes(self) -> Sequence[Axis]:
        return (self.axis,)

    def without_padding(self, scope: Scope, x: Array) -> Array:
        """`x` with masked positions so low that they vanish in `exp`, yet still finite."""
        mask = scope.mask()
        return x if mask is None else jnp.where(mask, x, jnp.finfo(x.dtype).min / 4)


class Softmax(AlongAxis):
    """Probabilities along an axis. As a last layer, cross-entropy reads the logits before it."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.softmax(self.without_padding(scope, x), scope.axis(self.axis))


class LogSoftmax(AlongAxis):
    """The logarithm of `Softmax`, computed stably."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.log_softmax(self.without_padding(scope, x), scope.axis(self.axis))
