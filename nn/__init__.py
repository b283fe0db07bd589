"""Graphs of layers, models, weights and precision."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from axonal.core import guidance as _guidance
from axonal.nn.checks.backend_check import check_backends
from axonal.nn.checks.precision_check import compare_precision
from axonal.nn.generation.generate import generate
from axonal.nn.graph.composite import Block, Composite
from axonal.nn.layer import Layer, Pointwise
from axonal.nn.layers.activations import (
    CELU,
    ELU,
    GELU,
    SELU,
    Exp,
    HardSigmoid,
    HardSiLU,
    HardTanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    LogSumExp,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softsign,
    Tanh,
)
from axonal.nn.layers.arithmetic import Add, Divide, Multiply, Subtract
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.combining import (
    Concatenate,
    Constant,
    GaussianSample,
    Lambda,
    Parameter,
    StopGradient,
    Where,
)
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv, SeparableConv
from axonal.nn.layers.dropout import (
    AlphaDropout,
    Dropout,
    FeatureAlphaDropout,
    SpatialDropout,
    StochasticDepth,
)
from axonal.nn.layers.flax import FlaxLayer
from axonal.nn.layers.indexing import Gather, Scatter
from axonal.nn.layers.linear import (
    Bias,
    Bilinear,
    Dense,
    Embedding,
    EmbeddingBag,
    Scale,
    TiedProjection,
)
from axonal.nn.layers.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from axonal.nn.layers.pooling import (
    AdaptiveAveragePool,
    AdaptiveLpPool,
    AdaptiveMaxPool,
    AveragePool,
    BlurPool,
    GlobalAveragePool,
    GlobalLpPool,
    GlobalMaxPool,
    LpPool,
    MaxPool,
)
from axonal.nn.layers.positions import LearnedPositions, RelativePositionBias, RotaryPositions
from axonal.nn.layers.recurrent import GRU, LSTM, Bidirectional, ConvLSTM, SimpleRNN
from axonal.nn.layers.reductions import ArgMax, Max, Mean, Min, Product, Sum, Variance
from axonal.nn.layers.residual import Residual
from axonal.nn.layers.scaling import Standardize, Unstandardize
from axonal.nn.layers.shape import Flatten, Pad, Reshape, Resize, Select, Slice, Split, Transpose
from axonal.nn.layers.tabular import NumberEmbedding, PoolCategories
from axonal.nn.layers.transformer import MultiHeadAttention, TransformerBlock
from axonal.nn.layers.window_scaling import StandardizeWindow, UnstandardizeWindow
from axonal.nn.model import Model
from axonal.nn.node import Input, Node
from axonal.nn.plan import Plan
from axonal.nn.precision import Precision
from axonal.nn.published.loading import pretrained
from axonal.nn.published.writing import save_pretrained
from axonal.nn.reports.summary import Summary
from axonal.nn.saving.export import export
from axonal.nn.saving.files import load, load_weights, read_metadata, save, save_weights
from axonal.nn.saving.foreign import import_weights
from axonal.nn.saving.registry import register
from axonal.nn.scope import Scope
from axonal.nn.transforms.lora import add_lora, merge_lora
from axonal.nn.transforms.quantization import quantize
from axonal.nn.weights import Weights

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "SELU",
    "AdaptiveAveragePool",
    "AdaptiveLpPool",
    "AdaptiveMaxPool",
    "Add",
    "AlphaDropout",
    "ArgMax",
    "Attention",
    "AveragePool",
    "BatchNorm",
    "Bias",
    "Bidirectional",
    "Bilinear",
    "Block",
    "BlurPool",
    "Composite",
    "Concatenate",
    "Constant",
    "Conv",
    "ConvLSTM",
    "ConvTranspose",
    "Dense",
    "DepthwiseConv",
    "Divide",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Exp",
    "FeatureAlphaDropout",
    "Flatten",
    "FlaxLayer",
    "Gather",
    "GaussianSample",
    "GlobalAveragePool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GroupNorm",
    "HardSiLU",
    "HardSigmoid",
    "HardTanh",
    "Input",
    "InstanceNorm",
    "Lambda",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LearnedPositions",
    "LogSigmoid",
    "LogSoftmax",
    "LogSumExp",
    "LpPool",
    "Max",
    "MaxPool",
    "Mean",
    "Min",
    "Mish",
    "Model",
    "MultiHeadAttention",
    "Multiply",
    "Node",
    "NumberEmbedding",
    "PReLU",
    "Pad",
    "Parameter",
    "Plan",
    "Pointwise",
    "PoolCategories",
    "Precision",
    "Product",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "RelativePositionBias",
    "Reshape",
    "Residual",
    "Resize",
    "RotaryPositions",
    "Scale",
    "Scatter",
    "Scope",
    "Select",
    "SeparableConv",
    "SiLU",
    "Sigmoid",
    "SimpleRNN",
    "Slice",
    "Softmax",
    "Softplus",
    "Softsign",
    "SpatialDropout",
    "Split",
    "Standardize",
    "StandardizeWindow",
    "StochasticDepth",
    "StopGradient",
    "Subtract",
    "Sum",
    "Summary",
    "Tanh",
    "TiedProjection",
    "TransformerBlock",
    "Transpose",
    "Unstandardize",
    "UnstandardizeWindow",
    "Variance",
    "Weights",
    "Where",
    "add_lora",
    "check_backends",
    "compare_precision",
    "export",
    "generate",
    "import_weights",
    "load",
    "load_weights",
    "merge_lora",
    "pretrained",
    "quantize",
    "read_metadata",
    "register",
    "save",
    "save_pretrained",
    "save_weights",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _guidance.missing(__name__, name)
