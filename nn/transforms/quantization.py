"""`quantize`: weights as int8, with a scale for each channel."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from axonal.core.errors import ConfigError, PrecisionError, listing
from axonal.core.report import Report, Table, size
from axonal.nn import weights as _weights
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.layers.linear import Dense, Embedding
from axonal.nn.layers.scaling import ScalePixels
from axonal.nn.model import Model, check_pair
from axonal.nn.storage import FORMATS, STORED, storage_of, stored_as, tied_to
from axonal.nn.weights import Weights

# A user's subclass may read its weights in another way.
_LAYERS = Dense, Conv, ConvTranspose, DepthwiseConv, Embedding
_MOST_LOST = 0.1
ADAPTERS = "*/lora"
"""The pattern of the layers that `add_lora` adds."""


class Rounding(NamedTuple):
    """What quantizing did to one layer.

    Attributes:
        error: The root of the weights' mean squared change, over the root of their mean square.
        largest: The largest change of a weight.
        worst_input: That relative error for the weights of the input channel that fares worst.
    """

    error: float
    largest: float
    bytes_before: int
    bytes_after: int
    worst_input: float


class Quantized(Report, tuple[Model, Weights]):
    """The pair `(model, weights)`. It prints as a table of each layer's error.

    Attributes:
        layers: By layer: its relative `error`, that of its `worst_input`, the `largest` change of
            a weight, and its `bytes_before` and `bytes_after`.
    """

    layers: Mapping[str, Rounding]

    def table(self) -> Table:
        rows = [
            (
                name,
                f"{r.error:.2%}",
                f"{r.worst_input:.2%}",
                f"{r.largest:.2g}",
                f"{r.bytes_before:,}",
                f"{r.bytes_after:,}",
            )
            for name, r in self.layers.items()
        ]
        after = self[0].summary().param_bytes
        before = after + sum(r.bytes_before - r.bytes_after for r in self.layers.values())
        errors = "Relative error", "Worst input", "Largest change"
        header = "Layer", *errors, "Bytes before", "Bytes after"
        total = f"All weights: {size(after)}, which is {after / before:.1%} of {size(before)}"
        return Table("Weights in int8", header, rows, [total])


def quantize(
    model: Model, weights: Weights, layers: str | Sequence[str] | None = None
) -> Quantized:
    """Store the weights of dense, convolution and embedding layers as int8, scaled by channel.

    Gives `(model, weights)`, and prints as a table of each layer's error. The model takes about a
    quarter of the bytes, and still computes in floating point. Those weights no longer train.

    Args:
        model: A trained model.
        weights: Its weights.
        layers: Names of layers or blocks, or glob patterns. By default all, except adapters, the
            new head of a pretrained model, and a layer that reads unscaled inputs and would lose
            the small weights of one.

    Examples:
        >>> model = nn.Model(nn.Input("x", (None, 64)) >> nn.Dense(64, name="fc"))
        >>> small, weights = nn.quantize(model, model.init())
        >>> weights.state["fc"]["kernel"].dtype.name
        'int8'
    """
    check_pair("quantize", model, weights)
    graph = model.graph
    names = graph.select(layers) if layers is not None else frozenset(graph.names.values())
    if layers is None:
        names -= graph.matching(ADAPTERS)
        names -= {name for layer, name in graph.names.items() if layer in _weights.NEW_HEADS}
    chosen = {
        layer: name
        for layer, name in graph.names.items()
        if name in names and type(layer) in _LAYERS and storage_of(layer) == "float"
    }
    if not chosen:
        raise ConfigError(
            "there is no dense, convolution or embedding layer that is not yet int8 among "
            f"{listing(sorted(names))}."
        )
    params = {name: dict(arrays) for name, arrays in weights.params.items()}
    state: dict[str, Any] = dict(weights.state)
    roundings = {}
    for layer, name in list(chosen.items()):
        (key,) = params[name].keys() & STORED
        stored = np.asarray(params[name][key])
        values = stored.astype(model.precision.full)
        if not np.isfinite(values).all():
            raise PrecisionError(f"layer {name!r} has weights that are not finite.")
        arrays = FORMATS["int8"].pack(key, values)
        change = FORMATS["int8"].unpack(key, arrays) - values
        worst = _worst_input(change, values)
        if layers is None and worst > _MOST_LOST and _reads_raw_numbers(graph, layer):
            del chosen[layer]
            continue
        state[name] = arrays
        del params[name][key]
        roundings[name] = Rounding(
            error=float(np.linalg.norm(change.ravel()) / (np.linalg.norm(values.ravel()) or 1)),
            largest=float(np.abs(change).max()),
            bytes_before=stored.nbytes,
            bytes_after=sum(array.nbytes for array in state[name].values()),
            worst_input=worst,
        )
    if not chosen:
        raise PrecisionError(
            "each layer here reads unscaled inputs, and int8 would lose the small weights of some."
            "\nScale the inputs with nn.Standardize, or name the layers to quantize all the same."
        )
    small = _with_layers(graph, {layer: stored_as(layer, "int8") for layer in chosen})
    packed = weights.replace(params={name: p for name, p in params.items() if p}, state=state)
    result = Quantized((Model(small, model.precision), _weights.on_device(packed, model.precision)))
    result.layers = roundings
    return result


def _worst_input(change: HostArray, values: HostArray) -> float:
    """The largest relative error among the input channels of `(..., inputs, outputs)` weights."""
    axes = (*range(values.ndim - 2), -1)
    errors, sizes = (np.sqrt(np.square(x).sum(axes)) for x in (change, values))
    return float(np.max(errors / np.where(sizes > 0, sizes, 1)))


def _reads_raw_numbers(graph: Graph, layer: Layer) -> bool:
    """Whether a floating input reaches a layer past no layer that has weights or statistics."""
    pending = [node for call in graph.calls if call.layer is layer for node in call.inputs]
    seen = set()
    while pending:
        if (call := (node := pending.pop()).call) is None and node.dtype is None:
            return True
        if call and call not in seen and not (call.facts.params or call.facts.state):
            seen.add(call)
            pending += [] if isinstance(call.layer, ScalePixels) else call.inputs
    return False


def dequantized(model: Model, weights: Weights, names: Collection[str]) -> tuple[Model, Weights]:
    """The model and its weights, with those of these layers as the floats that they stand for."""
    graph, params, state = model.graph, dict(weights.params), dict(weights.state)
    floats = {}
    for layer, name in graph.names.items():
        if name in names and (storage := storage_of(layer)) != "float":
            arrays = state.pop(name)
            (key,) = arrays.keys() & STORED
            params[name] = {**params.get(name, {}), key: FORMATS[storage].unpack(key, arrays)}
            floats[layer] = stored_as(layer, "float")
    if not floats:
        return model, weights
    wide = Model(_with_layers(graph, floats), model.precision)
    return wide, wide.cast(weights.replace(params=params, state=state))


def as_float(graph: Graph) -> Graph:
    """The graph as it was before `quantize`."""
    packed = [layer for layer in graph.names if storage_of(layer) != "float"]
    return _with_layers(graph, {x: stored_as(x, "float") for x in packed}) if packed else graph


def _with_layers(graph: Graph, new: dict[Layer, Layer]) -> Graph:
    """The graph with some layers exchanged under their own names. Tied layers follow them."""
    for layer in (call.layer for call in graph.calls):
        if layer.owner in new and layer not in new:
            new[layer] = tied_to(layer, new[layer.owner])
    outputs = surgery.rebuild(
        graph, {}, lambda call, inputs: building.connect(new.get(call.layer, call.layer), inputs)
    )
    names = {new.get(layer, layer): name for layer, name in graph.names.items()}
    return Graph(outputs, names, graph.retired)
