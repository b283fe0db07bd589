"""The kernels for a CPU."""

from axonal.nn.kernels import blockwise
from axonal.nn.kernels.cpu import (
    attention,
    convolution,
    dense,
    folded_norm,
    gelu,
    lstm,
    norms,
    pooling,
    query_key_value,
)

KERNELS = [
    folded_norm.KERNEL,
    query_key_value.KERNEL,
    attention.LONG,
    blockwise.KERNEL,
    attention.KERNEL,
    convolution.TRAINING,
    convolution.INFERENCE,
    dense.KERNEL,
    gelu.KERNEL,
    lstm.KERNEL,
    norms.BATCH_NORM,
    norms.LAYER_NORM,
    pooling.KERNEL,
]
