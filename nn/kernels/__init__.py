"""Faster equivalents of some layers on a CPU. A `Plan` says which layers use them.

A kernel is called as `kernel(layer, scope, *inputs)`. It returns what the layer's own `forward`
would, or `None` for options and shapes that it does not cover.
"""

from collections.abc import Callable
from typing import Any

from axonal.nn.kernels.cpu import attention, convolution, dense, gelu, lstm, norms, pooling
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import GELU
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.convolution import Conv
from axonal.nn.layers.linear import Dense
from axonal.nn.layers.normalization import BatchNorm, LayerNorm
from axonal.nn.layers.pooling import MaxPool
from axonal.nn.layers.recurrent import LSTM

# By exact class: a user's subclass may compute something else.
KERNELS: dict[type[Layer], Callable[..., Any]] = {
    Attention: attention.attention,
    BatchNorm: norms.batch_norm,
    Conv: convolution.convolution,
    Dense: dense.dense,
    GELU: gelu.gelu,
    LayerNorm: norms.layer_norm,
    LSTM: lstm.lstm,
    MaxPool: pooling.max_pool,
}
