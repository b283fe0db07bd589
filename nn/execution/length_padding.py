"""Padding a masked axis to one of a few lengths, so that `predict` seldom compiles again."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from axonal.core.errors import ShapeError
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.attention_pairs import kind_of
from axonal.nn.layers.padding_ids import IsNotPadding
from axonal.nn.layers.pooling import GlobalAveragePool, GlobalMaxPool
from axonal.nn.layers.positions import LearnedPositions, RotaryPositions
from axonal.nn.layers.recurrent import GRU, LSTM, SimpleRNN
from axonal.nn.layers.reductions import Max, Mean, Min, Sum
from axonal.nn.layers.shape import Select
from axonal.nn.node import Call, Node, aliases

# They mix positions, and give the same whatever number of masked ones follows. A stride would not.
_UNAFFECTED = {Attention, LearnedPositions, RotaryPositions, GRU, LSTM, SimpleRNN, Select}
_UNAFFECTED |= {GlobalAveragePool, GlobalMaxPool, Max, Mean, Min, Sum}
_SHORT_LENGTHS = 8, 16, 24, 32, 48, 64, 96, 128

_Batch = dict[str, HostArray]
Predictions = HostArray | dict[str, HostArray]


class LengthPadding:
    """The padding of those named axes whose masks every layer of a graph honours."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        masked = dict.fromkeys(axis for node in graph.inputs.values() for axis in node.masks)
        self.axes = [a for a in masked if all(_allows(call, a) for call in graph.calls)]
        tables = (call.layer for call in graph.calls if isinstance(call.layer, LearnedPositions))
        self._longest = min((layer.max_length for layer in tables), default=math.inf)
        self._refused: set[tuple[tuple[str, int], ...]] = set()

    def run_padded(self, run: Callable[[_Batch], Predictions], batch: _Batch) -> Predictions:
        """The outputs of `run` for a batch, which it gets padded if the layers can take that."""
        lengths = self._lengths(batch) if self.axes else {}
        if lengths and (key := tuple(lengths.items())) not in self._refused:
            try:
                return self._cut(run(self._pad(batch, lengths)), lengths)
            except ShapeError:  # As from a user's own table of positions, which is too short.
                self._refused.add(key)
        return run(batch)

    def _lengths(self, batch: Mapping[str, HostArray]) -> dict[str, int]:
        """The length that a batch has on each of those axes."""
        return {
            axis: size
            for name, x in batch.items()
            for axis, size in zip(self._graph.inputs[name].shape, x.shape, strict=True)
            if isinstance(axis, str) and axis in self.axes
        }

    def _pad(self, batch: _Batch, lengths: Mapping[str, int]) -> _Batch:
        """A batch with its last positions repeated, and masked."""
        rows, padded = len(next(iter(batch.values()))), {}
        added = {
            axis: max(0, min(rounded_length(n), self._longest) - n) for axis, n in lengths.items()
        }
        for name, node in self._graph.inputs.items():
            x, is_mask = batch.get(name), node in self._graph.masks
            if x is None and is_mask and node.shape[1] in lengths:
                x = np.full((rows, lengths[str(node.shape[1])]), node.default, bool)
            if x is None:
                continue
            for position, axis in enumerate(node.shape):
                if more := int(added.get(str(axis), 0)):
                    end = x.take([-1] * more, position)
                    x = np.concatenate([x, np.zeros_like(end) if is_mask else end], position)
            padded[name] = x
        return padded

    def _cut(self, outputs: Predictions, lengths: Mapping[str, int]) -> Predictions:
        """The outputs less the positions that were added."""

        def cut(y: HostArray, name: str | None) -> HostArray:
            axes = self._graph.outputs[name].shape
            return np.ascontiguousarray(y[tuple(slice(lengths.get(str(a))) for a in axes)])

        if isinstance(outputs, dict):
            return {name: cut(y, name) for name, y in outputs.items()}
        return cut(outputs, None)


def rounded_length(length: int) -> int:
    """One of eight lengths up to 128, and then of four in each doubling."""
    step = 1 << max(0, (length - 1).bit_length() - 3)
    return next((short for short in _SHORT_LENGTHS if short >= length), -(-length // step) * step)


def _allows(call: Call, axis: str) -> bool:
    """Whether masked positions at the end of an axis leave a call's other results as they are."""
    nodes, mixed = [node for node in call.inputs if axis in node.shape], call.layer.mixed_axes
    if mixed is not None and not any(aliases(node, axis).intersection(mixed) for node in nodes):
        return True
    if isinstance(call.layer, Attention | LearnedPositions):  # The sequences' masks cover these.
        nodes = [node for node in nodes if kind_of(node) is None]
    is_masked = (axis in node.masks and _follows_input(node.masks[axis]) for node in nodes)
    return not nodes or (type(call.layer) in _UNAFFECTED and all(is_masked))


def _follows_input(mask: Node) -> bool:
    """Whether a mask is false wherever an input's is. One that the graph computes need not be."""
    return mask.call is None or isinstance(mask.call.layer, IsNotPadding)
