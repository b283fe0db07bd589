"""Batch and layer norm with their gradients in closed form, in fewer passes over memory.

If `g` is the gradient of the normalised `u`, the input has `(g - E[g] - u * E[g * u]) / std`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.kernels.cpu.short_channels import along, as_lines, channel_sums
from axonal.nn.layers.normalization import BatchNorm, LayerNorm
from axonal.nn.scope import Scope

_Three = tuple[Array, Array, Array]


def layer_norm(layer: LayerNorm, scope: Scope, x: Array) -> Array | None:
    """`LayerNorm.forward` over the last axis, unless that has a mask."""
    mask = scope.mask()
    if layer.axis != -1 or (mask is not None and mask.shape[-1] > 1):
        return None
    y: Array = _by_row(x.reshape(-1, x.shape[-1]), *_affine(layer, scope, x), layer.epsilon)
    return y.reshape(x.shape)


def batch_norm(layer: BatchNorm, scope: Scope, x: Array) -> Array | None:
    """`BatchNorm.forward` in training, without a mask."""
    if not scope.training or scope.mask() is not None:
        return None
    y, *moments = _by_channel(as_lines(x), *_affine(layer, scope, x), layer.epsilon)
    count = jnp.asarray(x.size // x.shape[-1], x.dtype)
    layer.track(scope, count, *jax.lax.stop_gradient(moments))
    return jnp.reshape(y, x.shape)


def _affine(layer: BatchNorm | LayerNorm, scope: Scope, x: Array) -> tuple[Array, Array]:
    shape = x.shape[-1:]
    scale = scope.param("scale", shape, "ones") if layer.use_scale else jnp.ones(shape, x.dtype)
    bias = scope.param("bias", shape, "zeros") if layer.use_bias else jnp.zeros(shape, x.dtype)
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
