"""Imported tensors whose shape fits, though their layout may not."""

import math
from collections import defaultdict

import numpy as np

from axonal.core.errors import ShapeError, listing
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Pointwise
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.layers.normalization import BatchNorm, LayerNorm
from axonal.nn.layers.recurrent import GRU
from axonal.nn.layers.shape import Flatten, Reshape
from axonal.nn.node import Node

_TRANSPOSED = (
    "ConvTranspose takes (*window, in, out). Keras has (*window, out, in), which needs "
    "lambda k: k.swapaxes(-1, -2), and Flax's kernel needs a flip along its window."
)
_GATES = (
    "GRU has its gates in the order r, z, n. Keras has z, r, n, which needs "
    "lambda w: np.concatenate([np.split(w, 3, -1)[i] for i in (1, 0, 2)], -1)."
)
_FLATTENED = (
    "Flatten puts the channels last, and PyTorch first. A PyTorch model needs lambda w: "
    "np.moveaxis(w.reshape(len(w), {channels}, -1), 1, 2).reshape(len(w), -1).T."
    "\n  A norm between the two needs its values in that order too."
)
_SQUARE = (
    "These square matrices were transposed, as PyTorch's Linear needs. But you converted others "
    "that were (in, out) already, as GPT-2's are, and then these are too."
)
_PROBLEM = "some tensors fit by shape, but may not by layout:"
_FIX = "Give each a function in convert={pattern: function}; np.asarray keeps it as it is."


class LayoutDoubts:
    """Collects what was done to each tensor, and refuses those that may now be wrong."""

    def __init__(self, graph: Graph) -> None:
        self._calls = {graph.name(call): call for call in graph.calls}
        self._keys_by_reason: dict[str, list[str]] = defaultdict(list)
        self._square: list[str] = []
        self._some_were_in_out = False

    def note_converted(self, original: HostArray, converted: HostArray) -> None:
        """A kernel called `weight` that the user's own function has converted."""
        self._some_were_in_out |= original.ndim == 2 and np.array_equal(original, converted)

    def note_transposed(self, layer: str, key: str, array: HostArray) -> None:
        """A kernel that was taken to have PyTorch's layout."""
        if array.ndim == 2 and len(array) == array.shape[1] > 1:
            self._square.append(key)
        if array.ndim == 2 and (channels := _flattened_channels(self._calls[layer].inputs[0])):
            self._keys_by_reason[_FLATTENED.format(channels=channels)].append(key)

    def note_unchanged(self, layer: str, variable: str, key: str) -> None:
        """A tensor from another framework that was taken as it is."""
        kind = self._calls[layer].layer
        if isinstance(kind, ConvTranspose) and variable == "kernel":
            self._keys_by_reason[_TRANSPOSED].append(key)
        elif isinstance(kind, GRU) and variable != "recurrent_bias":
            self._keys_by_reason[_GATES].append(key)

    def refuse(self) -> None:
        """Raise one error for all the tensors in doubt, if there are any."""
        doubts = self._keys_by_reason
        if self._square and self._some_were_in_out:
            doubts[_SQUARE] = self._square
        if lines := [f"  {listing(map(repr, keys), 4)}: {why}" for why, keys in doubts.items()]:
            raise ShapeError("\n".join([_PROBLEM, *lines, _FIX]))


def _flattened_channels(node: Node) -> int | None:
    """The channels of a convolution's result, if a node holds that flattened."""
    while node.call and isinstance(node.call.layer, Pointwise | BatchNorm | LayerNorm):
        batched = [source for source in node.call.inputs if source.shape[:1] == (None,)]
        if not batched:  # A constant or a parameter.
            return None
        node = batched[0]
    if not (node.call and isinstance(node.call.layer, Flatten | Reshape) and len(node.shape) == 2):
        return None
    image = node.call.inputs[0]
    *positions, channels = (1, *(size for size in image.shape[1:] if isinstance(size, int)))
    _, before = walk([image])
    convolved = any(isinstance(call.layer, Conv | ConvTranspose | DepthwiseConv) for call in before)
    return channels if convolved and channels > 1 and math.prod(positions) > 1 else None
