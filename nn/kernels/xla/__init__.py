"""A CPU's kernels in JAX, for what the native ones do not cover or where those were not built."""

from axonal.nn.kernels import blockwise
from axonal.nn.kernels.xla import batch_norm, convolution, dense, gelu, lstm, pooling

KERNELS = [
    blockwise.KERNEL,
    convolution.TRAINING,
    convolution.INFERENCE,
    dense.KERNEL,
    gelu.KERNEL,
    lstm.KERNEL,
    batch_norm.KERNEL,
    pooling.KERNEL,
]
