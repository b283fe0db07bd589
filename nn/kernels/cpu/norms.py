"""Batch and layer norm with their gradients in closed form, in fewer passes over memory.

If `g` is the gradient of the normalised `u`, the input has `(g - E[g] - u * E[g * u]) / std`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.kernels.cpu.short_channels import along, as_lines, channel_sums
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.normalization import BatchNorm, LayerNorm, RMSNorm

_Three = tuple[Array, Array, Array]


def along_last_axis(site: Site[LayerNorm | RMSNorm]) -> bool:
    """The last axis, without a mask on it."""
    mask = site.scope.mask()
    return site.layer.axis == -1 and (mask is None or mask.shape[-1] == 1)


def _layer_norm(site: Site[LayerNorm]) -> Array:
    layer, (x,) = site.layer, site.inputs
    scale, bias = scale_and_bias(site, x.shape[-1])
    y: Array = _by_row(x.reshape(-1, x.shape[-1]), scale, bias, layer.epsilon)
    return y.reshape(x.shape)


def _accepts_batch_norm(site: Site[BatchNorm]) -> bool:
    """The batch's own statistics, without a mask."""
    return site.scope.training and site.scope.mask() is None


def _batch_norm(site: Site[BatchNorm]) -> Array:
    layer, (x,) = site.layer, site.inputs
    y, *moments = _by_channel(as_lines(x), *scale_and_bias(site, x.shape[-1]), layer.epsilon)
    count = jnp.asarray(x.size // x.shape[-1], x.dtype)
    layer.track(site.scope, count, *jax.lax.stop_gradient(moments))
    return jnp.reshape(y, x.shape)


LAYER_NORM = Kernel("layer_norm", Chain(LayerNorm), _layer_norm, along_last_axis)
BATCH_NORM = Kernel(
    "batch_norm", Chain(BatchNorm), _batch_norm, _accepts_batch_norm, modes=("training",)
)


def scale_and_bias(
    site: Site[BatchNorm | LayerNorm | RMSNorm], channels: int
) -> tuple[Array, Array]:
    """A norm's parameters, with ones and zeros for those that it lacks."""
    layer, scope, shape = site.layer, site.scope, (channels,)
    scale = scope.param("scale", shape, "ones") if layer.use_scale else jnp.ones(shape, scope.dtype)
    bias = scope.param("bias", shape, "zeros") if layer.use_bias else jnp.zeros(shape, scope.dtype)
    return scale, bias


def _rows_forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, _Three]:
    x = barrier(x)
    centred = barrier(x - barrier(x.mean(1, keepdims=True)))
    factor = barrier(jax.lax.rsqrt(jnp.square(centred).mean(1, keepdims=True) + epsilon))
    return centred * factor * scale[None] + bias[None], (centred, factor, scale)


def _rows_backward(epsilon: float, saved: _Three, grad: Array) -> _Three:
    (centred, factor, scale), grad, count = saved, barrier(grad), grad.shape[1]
    both, scale = barrier(grad * centred * factor), scale[None]
    shift, slope = (jnp.sum(x * scale, 1, keepdims=True) for x in (grad, both))
    shift, slope = barrier((shift / count, slope * factor / count))
    return (grad * scale - shift - centred * slope) * factor, both.sum(0), grad.sum(0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _by_row(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return _rows_forward(x, scale, bias, epsilon)[0]


_by_row.defvjp(_rows_forward, _rows_backward)


def _channels_forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[_Three, _Three]:
    x, count = barrier(x), x.size // len(scale)
    mean = channel_sums(x, len(scale)) / count
    centred = barrier(x - along(x, mean))
    var = channel_sums(jnp.square(centred), len(scale)) / count
    factor = jax.lax.rsqrt(var + epsilon)
    y = centred * along(x, factor * scale) + along(x, bias)
    return (y, mean, var), (centred, factor, scale)


def _channels_backward(epsilon: float, saved: _Three, grads: _Three) -> _Three:
    (centred, factor, scale), grad = saved, barrier(grads[0])
    by_bias, count = channel_sums(grad, len(scale)), grad.size // len(scale)
    by_scale = channel_sums(grad * centred, len(scale)) * factor
    shift, slope, gain = (
        along(grad, x) for x in (by_bias / count, by_scale * factor / count, factor * scale)
    )
    return barrier((grad - shift - centred * slope) * gain), by_scale, by_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _by_channel(x: Array, scale: Array, bias: Array, epsilon: float) -> _Three:
    return _channels_forward(x, scale, bias, epsilon)[0]


_by_channel.defvjp(_channels_forward, _channels_backward)
