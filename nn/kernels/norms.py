"""Batch and layer norm with their gradients in closed form, in fewer passes over memory."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.blocks import stored
from axonal.nn.layers.normalization import BatchNorm, LayerNorm
from axonal.nn.scope import Scope

_Three = tuple[Array, Array, Array]


def layer_norm(layer: LayerNorm, scope: Scope, x: Array) -> Array | None:
    """`LayerNorm.forward` over the last axis, unless that has a mask."""
    mask = scope.mask()
    if layer.axis != -1 or (mask is not None and mask.shape[-1] > 1):
        return None
    return _apply(layer, scope, x, 1)[0]


def batch_norm(layer: BatchNorm, scope: Scope, x: Array) -> Array | None:
    """`BatchNorm.forward` in training, without a mask."""
    if not scope.training or scope.mask() is not None:
        return None
    y, mean, var = _apply(layer, scope, x, 0)
    layer.track(scope, jnp.asarray(x.size // x.shape[-1], x.dtype), mean[0], var[0])
    return y


def _apply(layer: BatchNorm | LayerNorm, scope: Scope, x: Array, axis: int) -> _Three:
    shape = x.shape[-1:]
    scale = scope.param("scale", shape, "ones") if layer.use_scale else jnp.ones(shape, x.dtype)
    bias = scope.param("bias", shape, "zeros") if layer.use_bias else jnp.zeros(shape, x.dtype)
    y, mean, var = _normalize(x.reshape(-1, *shape), scale[None], bias[None], axis, layer.epsilon)
    return y.reshape(x.shape), *jax.lax.stop_gradient((mean, var))


def _forward(
    x: Array, scale: Array, bias: Array, axis: int, epsilon: float
) -> tuple[_Three, _Three]:
    x = stored(x)
    mean = stored(x.mean(axis, keepdims=True))
    centred = stored(x - mean)
    var = jnp.square(centred).mean(axis, keepdims=True)
    factor = stored(jax.lax.rsqrt(var + epsilon))
    return (centred * factor * scale + bias, mean, var), (centred, factor, scale)


def _backward(axis: int, epsilon: float, saved: _Three, grads: _Three) -> _Three:
    """With `u` the normalised input and `g` its gradient: `factor * (g - E[g] - u * E[g * u])`."""
    (centred, factor, scale), grad = saved, stored(grads[0])
    by_bias, count = grad.sum(0, keepdims=True), grad.shape[axis]
    if axis == 0:
        by_scale = (grad * centred).sum(0, keepdims=True) * factor
        shift, along = by_bias * scale, by_scale * scale
    else:
        both = stored(grad * centred * factor)
        by_scale = both.sum(0, keepdims=True)
        shift, along = (jnp.sum(x * scale, 1, keepdims=True) for x in (grad, both))
    shift, along = stored((shift / count, along * factor / count))
    return (grad * scale - shift - centred * along) * factor, by_scale, by_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _normalize(x: Array, scale: Array, bias: Array, axis: int, epsilon: float) -> _Three:
    return _forward(x, scale, bias, axis, epsilon)[0]


_normalize.defvjp(_forward, _backward)
