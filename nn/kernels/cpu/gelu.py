"""The exact GELU through `erf`, which costs a fraction of the `erfc` in its plain definition."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.activations import GELU


def _accepts(site: Site[GELU]) -> bool:
    """Not half precision, in which `1 + erf` would lose the negative tail."""
    return not site.layer.approximate and site.inputs[0].dtype.itemsize >= 4


def _run(site: Site[GELU]) -> Array:
    y: Array = _gelu(*site.inputs)
    return y


KERNEL = Kernel("gelu", Chain(GELU), _run, _accepts)


def _cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@jax.custom_vjp
def _gelu(x: Array) -> Array:
    return x * _cdf(x)


def _backward(x: Array, grad: Array) -> tuple[Array]:
    x, grad = barrier((x, grad))
    return (barrier(grad * (_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))),)


_gelu.defvjp(lambda x: (x * _cdf(x), x), _backward)
