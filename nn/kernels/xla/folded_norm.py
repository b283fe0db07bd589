"""Batch norm in inference, folded into the weights of the dense layer or convolution before it.

With running statistics, the norm is `y * factor + shift` for each channel. Scaling the weights and
shifting the bias gives the same, without a pass over the activations.
"""

import math

import jax
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site, scale_and_bias
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla import convolution, dense
from axonal.nn.kernels.xla.barriers import barrier
from axonal.nn.layers.convolution import Conv, DepthwiseConv, zero_masked
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.normalization import BatchNorm

_FEW = 1 << 13

_Linear = Site[Dense | Conv | DepthwiseConv]


def _accepts(linear: _Linear, norm: Site[BatchNorm]) -> bool:
    """Weights that are few beside their product, and that scaling would not round again."""
    (x,), (kernel, _) = linear.inputs, _weights(linear)
    repays = kernel.size <= _FEW or math.prod(x.shape[:-1]) >= kernel.size // kernel.shape[-1]
    return repays and linear.scope.dtype == norm.scope.dtype


def _weights(linear: _Linear) -> tuple[Array, Array | None]:
    layer, scope, (x,) = linear.layer, linear.scope, linear.inputs
    if isinstance(layer, Dense):
        return layer.kernel(scope, x), layer.read_bias(scope)
    return layer.variables(scope, x)


def _run(linear: _Linear, norm: Site[BatchNorm]) -> Array:
    layer, (x,), (kernel, bias) = linear.layer, linear.inputs, _weights(linear)
    factor, bias = norm.layer.folded(norm.scope, *scale_and_bias(norm, kernel.shape[-1]), bias)
    kernel, bias = barrier((kernel * jax.lax.broadcast(factor, kernel.shape[:-1]), bias))
    if isinstance(layer, Dense):
        return dense.affine(x, kernel, bias)
    return convolution.convolve(zero_masked(linear.scope, x), kernel, bias, layer.geometry(x.shape))


KERNEL = Kernel(
    "folded_batch_norm",
    Chain((Dense, Conv, DepthwiseConv), BatchNorm),
    _run,
    _accepts,
    modes=("inference",),
    by_device=True,
)
