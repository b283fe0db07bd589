"""The kernels that are written in C++, for float32 on a CPU. Their source is in `native/`."""

from axonal.nn.kernels.native import attention, fused_layers, layer_norm, recurrence

KERNELS = [
    fused_layers.CONVOLUTION,
    fused_layers.DENSE,
    attention.KERNEL,
    layer_norm.KERNEL,
    recurrence.KERNEL,
]
