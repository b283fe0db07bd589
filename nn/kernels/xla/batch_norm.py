"""Batch norm with its gradient in closed form, in fewer passes over memory.

If `g` is the gradient of the normalised `u`, the input has `(g - E[g] - u * E[g * u]) / std`.
That sums to 0 over the batch. The layer before multiplies any excess by the mean of its own input,
so `u` is also centred by the mean's remainder: what rounding left out of the mean.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site, scale_and_bias
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.kernels.xla.short_channels import along, as_lines, channel_sums
from axonal.nn.layers.normalization import BatchNorm

_Three = tuple[Array, Array, Array]
_Saved = tuple[Array, Array, Array, Array]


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


def _forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[_Three, _Saved]:
    x, count = barrier(x), x.size // len(scale)
    mean = channel_sums(x, len(scale)) / count
    centred = barrier(x - along(x, mean))
    remainder = channel_sums(centred, len(scale)) / count
    squares = channel_sums(jnp.square(centred), len(scale)) / count
    var = jnp.maximum(squares - jnp.square(remainder), 0)
    factor = jax.lax.rsqrt(var + epsilon)
    gain = factor * scale
    y = centred * along(x, gain) + along(x, bias - remainder * gain)
    return (y, mean, var), (centred, remainder, factor, gain)


def _backward(epsilon: float, saved: _Saved, grads: _Three) -> _Three:
    (centred, remainder, factor, gain), grad = saved, barrier(grads[0])
    by_bias, count = channel_sums(grad, len(gain)), grad.size // len(gain)
    by_scale = (channel_sums(grad * centred, len(gain)) - remainder * by_bias) * factor
    slope = by_scale * factor / count
    shift = by_bias / count - remainder * slope
    shift, slope, gain = (along(grad, x) for x in (shift, slope, gain))
    return barrier((grad - shift - centred * slope) * gain), by_scale, by_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _by_channel(x: Array, scale: Array, bias: Array, epsilon: float) -> _Three:
    return _forward(x, scale, bias, epsilon)[0]


_by_channel.defvjp(_forward, _backward)
