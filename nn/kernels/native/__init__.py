"""The kernels that are written in C++, for a CPU. Their source is in `native/`."""

from axonal.nn.kernels.native import attention, fused_layers, layer_norm, recurrence, stored_product

KERNELS = [
    fused_layers.CONVOLUTION,
    fused_layers.DENSE,
    stored_product.KERNEL,
    attention.KERNEL,
    layer_norm.KERNEL,
    recurrence.KERNEL,
]
