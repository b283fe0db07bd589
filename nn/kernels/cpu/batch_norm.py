"""Batch norm with its gradient in closed form, in fewer passes over memory.

If `g` is the gradient of the normalised `u`, the input has `(g - E[g] - u * E[g * u]) / std`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.kernels.cpu.short_channels import along, as_lines, channel_sums
from axonal.nn.kernels.kernel import Kernel, Site, scale_and_bias
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.normalization import BatchNorm

_Three = tuple[Array, Array, Array]


def _accepts(site: Site[BatchNorm]) -> bool:
    """The batch's own statistics, without a mask."""
    return site.scope.training and site.scope.mask() is None


def _run(site: Site[BatchNorm]) -> Array:
    layer, (x,) = site.layer, site.inputs
    y, *moments = _by_channel(as_lines(x), *scale_and_bias(site, x.shape[-1]), layer.epsilon)
    count = jnp.asarray(x.size // x.shape[-1], x.dtype)
    layer.track(site.scope, count, *jax.lax.stop_gradient(moments))
    return jnp.reshape(y, x.shape)


KERNEL = Kernel("batch_norm", Chain(BatchNorm), _run, _accepts, modes=("training",))


def _forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[_Three, _Three]:
    x, count = barrier(x), x.size // len(scale)
    mean = channel_sums(x, len(scale)) / count
    centred = barrier(x - along(x, mean))
    var = channel_sums(jnp.square(centred), len(scale)) / count
    factor = jax.lax.rsqrt(var + epsilon)
    y = centred * along(x, factor * scale) + along(x, bias)
    return (y, mean, var), (centred, factor, scale)


def _backward(epsilon: float, saved: _Three, grads: _Three) -> _Three:
    (centred, factor, scale), grad = saved, barrier(grads[0])
    by_bias, count = channel_sums(grad, len(scale)), grad.size // len(scale)
    by_scale = channel_sums(grad * centred, len(scale)) * factor
    shift, slope, gain = (
        along(grad, x) for x in (by_bias / count, by_scale * factor / count, factor * scale)
    )
    return barrier((grad - shift - centred * slope) * gain), by_scale, by_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _by_channel(x: Array, scale: Array, bias: Array, epsilon: float) -> _Three:
    return _forward(x, scale, bias, epsilon)[0]


_by_channel.defvjp(_forward, _backward)
