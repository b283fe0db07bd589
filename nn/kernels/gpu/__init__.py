"""The kernels for an NVIDIA GPU."""

from axonal.nn.kernels.gpu import attention, recurrence

KERNELS = [attention.KERNEL, recurrence.KERNEL]
