"""The exact GELU through `erf`, which costs a fraction of the `erfc` in its plain definition."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.layers.activations import GELU
from axonal.nn.scope import Scope


def gelu(layer: GELU, scope: Scope, x: Array) -> Array | None:
    """`GELU.forward`, but not in half precision, where `1 + erf` would lose the negative tail."""
    return None if layer.approximate or x.dtype.itemsize < 4 else _gelu(x)


def _cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@jax.custom_vjp
def _gelu(x: Array) -> Array:
    return x * _cdf(x)


def _backward(x: Array, grad: Array) -> tuple[Array]:
    x, grad = barrier((x, grad))
    return (barrier(grad * (_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))),)


_gelu.defvjp(lambda x: (x * _cdf(x), x), _backward)
