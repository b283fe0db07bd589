"""Activation functions."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.initializers import Init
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


class ReLU6(Activation):
    """`min(max(x, 0), 6)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.relu6(x)


class LeakyReLU(Activation):
    """`x` above 0, and `negative_slope * x` elsewhere."""

    negative_slope: float = 0.01

    def check(self) -> None:
        self.require("negative_slope", math.isfinite(self.negative_slope), "finite")

    def forward(self, scope: Scope, x: Array) -> Array:
        return jnp.where(x > 0, x, self.negative_slope * x)


class PReLU(Activation):
    """A `LeakyReLU` that learns its slope: one per channel (the last axis), or one if `shared`.

    References:
        He et al., 2015: <https://arxiv.org/abs/1502.01852>
    """

    slope_init: Init = 0.25
    shared: bool = False

    def forward(self, scope: Scope, x: Array) -> Array:
        slope = scope.param("negative_slope", () if self.shared else x.shape[-1:], self.slope_init)
        return jnp.where(x > 0, x, slope * x)


class ELU(Activation):
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere.

    References:
        Clevert et al., 2015: <https://arxiv.org/abs/1511.07289>
    """

    alpha: float = 1.0

    def check(self) -> None:
        self.require("alpha", math.isfinite(self.alpha), "finite")

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.elu(x, self.alpha)


class CELU(Activation):
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    References:
        Barron, 2017: <https://arxiv.org/abs/1704.07483>
    """

    alpha: float = 1.0

    def check(self) -> None:
        self.require("alpha", 0 < self.alpha < math.inf, "finite and above 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.celu(x, self.alpha)


class SELU(Activation):
    """`1.0507 * ELU(alpha=1.6733)`, which draws values to mean 0 and variance 1.

    References:
        Klambauer et al., 2017: <https://arxiv.org/abs/1706.02515>
    """

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.selu(x)


class GELU(Activation):
    """`x * P(X <= x)` for a standard normal `X`; `approximate` uses the tanh formula.

    References:
        Hendrycks and Gimpel, 2016: <https://arxiv.org/abs/1606.08415>
    """

    approximate: bool = False

    def forward(self, scope: Scope, x: Array) -> Array:
        if not self.approximate:
            return jax.nn.gelu(x, approximate=False)
        # `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which keeps the digits of the negative tail.
        return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


class SiLU(Activation):
    """`x * sigmoid(x)`, also called swish."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.silu(x)


class Mish(Activation):
    """`x * tanh(softplus(x))`.

    References:
        Misra, 2019: <https://arxiv.org/abs/1908.08681>
    """

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.mish(x)


class Softplus(Activation):
    """`log(1 + exp(x))`, computed stably."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.softplus(x)


class Softsign(Activation):
    """`x / (1 + |x|)`."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.soft_sign(x)


class LogSigmoid(Activation):
    """The logarithm of `Sigmoid`, computed stably."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.log_sigmoid(x)


class HardSigmoid(Activation):
    """`x / 6 + 1 / 2`, clipped to between 0 and 1."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.hard_sigmoid(x)


class HardSiLU(Activation):
    """`x * HardSigmoid(x)`, also called hard swish."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.nn.hard_silu(x)


class HardTanh(Activation):
    """`x` clipped to between -1 and 1."""

    def forward(self, scope: Scope, x: Array) -> Array:
        return jnp.where(jnp.abs(x) < 1, x, jnp.sign(x))


class Exp(Activation):
    """`exp(x)`, in full precision: float16 would overflow from 11.1."""

    computes_in = "full"

    def forward(self, scope: Scope, x: Array) -> Array:
        return jnp.exp(x)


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


class LogSumExp(AlongAxis):
    """`log(sum(exp(x)))` over the real positions of an axis, computed stably; 0 if it has none."""

    keepdims: bool = False

    def forward(self, scope: Scope, x: Array) -> Array:
        axis, mask = scope.axis(self.axis), scope.mask()
        y = jax.nn.logsumexp(self.without_padding(scope, x), axis, keepdims=self.keepdims)
        return y if mask is None else jnp.where(mask.any(axis, keepdims=self.keepdims), y, 0)
