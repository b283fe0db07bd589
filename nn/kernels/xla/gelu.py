"""The exact GELU from one exponential, a fraction of the cost of its plain definition's `erfc`.

`1 + erf` would be cheaper still, but it loses every digit of the negative tail.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.layers.activations import GELU

# For `x <= 0`, the distribution function is the density times a polynomial in
# `1 / (1 + _RATE * |x|)`. `normal` in native/kernels/functions.h has the same fit, and its error.
_RATE = 0.295
_TERMS = (
    0.093641999,
    -0.433918507,
    0.624630772,
    -0.229339425,
    0.371534175,
    0.232098141,
    0.299942196,
    0.294724803,
)


def _accepts(site: Site[GELU]) -> bool:
    """Not half precision, in which the polynomial's terms would cancel."""
    return not site.layer.approximate and site.inputs[0].dtype.itemsize >= 4


def _run(site: Site[GELU]) -> Array:
    y: Array = _gelu(*site.inputs)
    return y


KERNEL = Kernel("gelu", Chain(GELU), _run, _accepts)


def _density(x: Array) -> Array:
    return jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _cdf(x: Array) -> Array:
    if x.dtype != jnp.float32:  # The fit has no more digits than float32.
        return 0.5 * jax.lax.erfc(x * -math.sqrt(0.5))
    t = 1 / (1 + _RATE * jnp.abs(x))
    series = _TERMS[0] * t
    for term in _TERMS[1:]:
        series = (series + term) * t
    tail = _density(x) * series
    return jnp.where(x < 0, tail, 1 - tail)


@jax.custom_vjp
def _gelu(x: Array) -> Array:
    return x * _cdf(x)


def _backward(x: Array, grad: Array) -> tuple[Array]:
    x, grad = barrier((x, grad))
    return (barrier(grad * (_cdf(x) + x * _density(x))),)


_gelu.defvjp(lambda x: (x * _cdf(x), x), _backward)
