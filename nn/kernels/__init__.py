"""Faster equivalents of layers, by platform. The lowering chooses among them."""

from axonal.nn.kernels import blockwise, gpu, native, xla
from axonal.nn.kernels.kernel import Kernel
from axonal.nn.kernels.losses import BLOCKWISE_LOSS, NATIVE_CROSS_ENTROPY

KERNELS: dict[str, list[Kernel]] = {
    "cpu": [*native.KERNELS, *xla.KERNELS],
    "gpu": [*gpu.KERNELS, blockwise.KERNEL],
    "tpu": [blockwise.KERNEL],
}
"""Each platform's kernels. Where two match a layer, the earlier one is tried first."""

LOSS_KERNELS = {
    "cpu": [BLOCKWISE_LOSS, NATIVE_CROSS_ENTROPY],
    "gpu": [BLOCKWISE_LOSS],
    "tpu": [BLOCKWISE_LOSS],
}
