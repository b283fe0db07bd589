"""The kernels that are written in C++, for float32 on a CPU. Their source is in `native/`."""

from axonal.nn.kernels.native import attention, few_rows, fused_layers, layer_norm, recurrence

KERNELS = [
    fused_layers.CONVOLUTION,
    fused_layers.DENSE,
    few_rows.KERNEL,
    attention.KERNEL,
    layer_norm.KERNEL,
    recurrence.KERNEL,
]
