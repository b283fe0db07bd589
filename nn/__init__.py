"""Graphs of layers, models, weights and precision."""

from axonal.nn.composite import Block, Composite, Residual
from axonal.nn.layer import Layer, Pointwise
from axonal.nn.layers.activations import LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from axonal.nn.layers.arithmetic import Add, Divide, Multiply, Subtract
from axonal.nn.layers.dropout import Dropout
from axonal.nn.layers.linear import Dense, Embedding
from axonal.nn.layers.normalization import BatchNorm
from axonal.nn.layers.scaling import Standardize, Unstandardize
from axonal.nn.layers.shape import Flatten
from axonal.nn.model import Model
from axonal.nn.node import Input, Node
from axonal.nn.precision import Precision
from axonal.nn.saving.files import load, load_weights, read_metadata, save, save_weights
from axonal.nn.saving.registry import register
from axonal.nn.scope import Scope
from axonal.nn.summary import Summary
from axonal.nn.weights import Weights

__all__ = [
    "Add",
    "BatchNorm",
    "Block",
    "Composite",
    "Dense",
    "Divide",
    "Dropout",
    "Embedding",
    "Flatten",
    "Input",
    "Layer",
    "LogSoftmax",
    "Model",
    "Multiply",
    "Node",
    "Pointwise",
    "Precision",
    "ReLU",
    "Residual",
    "Scope",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "Subtract",
    "Summary",
    "Tanh",
    "Unstandardize",
    "Weights",
    "load",
    "load_weights",
    "read_metadata",
    "register",
    "save",
    "save_weights",
]
