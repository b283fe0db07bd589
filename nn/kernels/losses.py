"""The kernels that compute a loss. The lowering offers them, and the objective runs them."""

from collections.abc import Callable
from typing import NamedTuple

from axonal.nn.kernels.native import library


class LossKernel(NamedTuple):
    """A faster way from a layer's outputs to a loss. A plan allows it by naming that layer.

    Attributes:
        name: What traces and summaries call it.
        on_mesh: Whether it runs where several devices divide the batch.
        present: Whether this installation has it.
    """

    name: str
    on_mesh: bool = True
    present: Callable[[], bool] = lambda: True


BLOCKWISE_LOSS = LossKernel("blockwise_loss")
NATIVE_CROSS_ENTROPY = LossKernel("native_cross_entropy", False, library.available)
