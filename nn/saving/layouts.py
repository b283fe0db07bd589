"""Imported tensors whose shape fits, though their layout may not."""

import math
from collections import defaultdict

import numpy as np

from axonal.core.errors import listing, warn
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Pointwise
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.layers.dropout import Dropout
from axonal.nn.layers.normalization import BatchNorm, LayerNorm
from axonal.nn.layers.recurrent import GRU
from axonal.nn.layers.shape import Flatten, Reshape
from axonal.nn.node import Call, Node

_TRANSPOSED = (
    "ConvTranspose takes (*window, in, out). Keras has (*window, out, in), which needs "
    "lambda k: k.swapaxes(-1, -2), and Flax's kernel needs a flip along its window."
)
_GATES = "GRU has its gates in the order r, z, n, and Keras has z, r, n."
_FLATTENED = (
    "Flatten puts the channels last, and PyTorch first. A PyTorch model needs lambda w: "
    "np.moveaxis(w.reshape(len(w), {channels}, -1), 1, 2).reshape(len(w), -1).T."
    "\n  A norm between the two needs its values in that order too."
)
_SQUARE = (
    "These square matrices were transposed, as PyTorch's Linear needs. But you converted others "
    "that were (in, out) already, as GPT-2's are, and then these are too."
)


class Layouts:
    """Collects what was done to each tensor, and warns of those that may now be wrong."""

    def __init__(self, graph: Graph) -> None:
        self._calls = {graph.name(call): call for call in graph.calls}
        self._doubts: dict[str, list[str]] = defaultdict(list)
        self._square: list[str] = []
        self._others_were_ours = False

    def note_converted(self, given: HostArray, converted: HostArray) -> None:
        """A kernel called `weight` that the user's own function has converted."""
        self._others_were_ours |= given.ndim == 2 and np.array_equal(given, converted)

    def note_transposed(self, layer: str, key: str, array: HostArray) -> None:
        """A kernel that was taken to have PyTorch's layout."""
        if array.ndim == 2 and len(array) == array.shape[1] > 1:
            self._square.append(key)
        if array.ndim == 2 and (channels := _flattened_channels(self._calls[layer].inputs[0])):
            self._doubts[_FLATTENED.format(channels=channels)].append(key)

    def note_unchanged(self, layer: str, variable: str, key: str) -> None:
        """A tensor from another framework that was taken as it is."""
        kind = self._calls[layer].layer
        if isinstance(kind, ConvTranspose) and variable == "kernel":
            self._doubts[_TRANSPOSED].append(key)
        elif isinstance(kind, GRU) and variable != "recurrent_bias":
            self._doubts[_GATES].append(key)

    def tell(self) -> None:
        doubts = self._doubts | ({_SQUARE: self._square} if self._others_were_ours else {})
        if lines := [
            f"  {listing(map(repr, keys), 4)}: {why}" for why, keys in doubts.items() if keys
        ]:
            fix = (
                "Give each a function in convert={pattern: function}; np.asarray keeps it as it is."
            )
            warn("\n".join(["Some tensors fit by shape, but may not by layout:", *lines, fix]))


def _flattened_channels(node: Node) -> int | None:
    """The channels of a convolution's result, if a node holds that flattened."""
    while node.call and isinstance(node.call.layer, Pointwise | Dropout | BatchNorm | LayerNorm):
        node = node.call.inputs[0]
    if not (node.call and isinstance(node.call.layer, Flatten | Reshape) and len(node.shape) == 2):
        return None
    image = node.call.inputs[0]
    *positions, channels = (1, *(size for size in image.shape[1:] if isinstance(size, int)))
    before: list[Call] = list(walk([image])[1])
    convolved = any(isinstance(call.layer, Conv | ConvTranspose | DepthwiseConv) for call in before)
    return channels if convolved and channels > 1 and math.prod(positions) > 1 else None
