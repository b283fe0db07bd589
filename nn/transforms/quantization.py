"""`quantize`: weights as int8, with a scale for each channel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ConfigError, PrecisionError, listing
from axonal.core.report import Report, Table, size
from axonal.nn import weights as _weights
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.initializers import Init, Part
from axonal.nn.layer import Axis, Layer
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.layers.linear import Dense, Embedding
from axonal.nn.model import Model, check_pair
from axonal.nn.scope import Scope
from axonal.nn.weights import Weights

_ARRAYS = {Embedding: "embedding"} | dict.fromkeys(
    (Dense, Conv, ConvTranspose, DepthwiseConv), "kernel"
)
_SCALE = "int8_scale"
_NARROWEST_ROW = 32  # In a narrower table, a scale for each row would take much of the room.


def _scale_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    """One scale for each output channel or, in a table, for each row."""
    by_row = name == "embedding" and shape[-1] >= _NARROWEST_ROW
    return (shape[0], 1) if by_row else (shape[-1],)


class _Int8Scope(Scope):
    """A scope that keeps a kernel or a table as int8 state, and gives it back as floats."""

    def param(self, name: str, shape: Sequence[int], init: Init | Part = "glorot_uniform") -> Array:
        if name not in _ARRAYS.values():
            return super().param(name, shape, init)
        steps = self.state(name, shape, dtype=jnp.int8)
        scale = self.state(_SCALE, _scale_shape(name, shape))
        return (steps.astype(self.full) * jnp.broadcast_to(scale, steps.shape)).astype(self.dtype)


def int8_scope(scope: Scope) -> Scope:
    """The scope for the layer inside an `Int8`. It shares the lists and facts of the given one."""
    return _Int8Scope(*(getattr(scope, field.name) for field in dataclasses.fields(scope)))


class Int8(Layer):
    """A layer whose kernel or table is stored as int8.

    Attributes:
        tied: For a layer that uses another's weights, that layer as it was quantized.
    """

    layer: Layer
    tied: Layer | None = None

    @property
    def computes_in(self) -> Literal["compute", "full", "input"]:  # type: ignore[override]
        return self.layer.computes_in

    @property
    def floats_only(self) -> bool:  # type: ignore[override]
        return self.layer.floats_only

    @property
    def mixes_rows(self) -> bool:
        return self.layer.mixes_rows

    @property
    def mixed_axes(self) -> Sequence[Axis] | None:
        return self.layer.mixed_axes

    @property
    def owner(self) -> Layer:
        return self.tied or self

    @property
    def op(self) -> str:
        return f"int8_{self.layer.op}"

    def check(self) -> None:
        self.require("layer", isinstance(self.layer, Layer), "a layer")

    def options(self) -> dict[str, str]:
        return self.layer.options()

    def forward(self, scope: Scope, x: Array) -> Any:
        return self.layer.forward(int8_scope(scope), x)


class Rounding(NamedTuple):
    """What quantizing did to one layer.

    Attributes:
        error: The root of the weights' mean squared change, over the root of their mean square.
        largest: The largest change of a weight.
    """

    error: float
    largest: float
    bytes_before: int
    bytes_after: int


class Quantized(Report, tuple[Model, Weights]):
    """The pair `(model, weights)`. It prints as a table of each layer's error.

    Attributes:
        layers: By layer: its relative `error`, the `largest` change of a weight, and its
            `bytes_before` and `bytes_after`.
    """

    layers: Mapping[str, Rounding]

    def table(self) -> Table:
        rows = [
            (
                name,
                f"{r.error:.2%}",
                f"{r.largest:.2g}",
                f"{r.bytes_before:,}",
                f"{r.bytes_after:,}",
            )
            for name, r in self.layers.items()
        ]
        after = self[0].summary().param_bytes
        before = after + sum(r.bytes_before - r.bytes_after for r in self.layers.values())
        header = "Layer", "Relative error", "Largest change", "Bytes before", "Bytes after"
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
        layers: Names of layers or blocks, or glob patterns. By default, all.
    """
    check_pair("quantize", model, weights)
    graph = model.graph
    names = set(graph.names.values()) if layers is None else graph.select(layers)
    chosen = {
        own: name for own, name in graph.names.items() if name in names and type(own) in _ARRAYS
    }
    if not chosen:
        raise ConfigError(
            "there is no dense, convolution or embedding layer to quantize among "
            f"{listing(sorted(names))}."
        )
    wrapped: dict[Layer, Layer] = {layer: Int8(layer) for layer in chosen}
    for layer in (call.layer for call in graph.calls):
        if layer.owner in chosen and layer not in wrapped:
            wrapped[layer] = Int8(layer, wrapped[layer.owner])
    outputs = surgery.rebuild(
        graph,
        {},
        lambda call, inputs: building.connect(wrapped.get(call.layer, call.layer), inputs),
    )
    kept = {wrapped.get(layer, layer): name for layer, name in graph.names.items()}
    small = Model(Graph(outputs, kept, graph.retired), model.precision)

    params, state = dict[str, Any](weights.params), dict[str, Any](weights.state)
    report = {}
    for layer, name in chosen.items():
        array, params[name] = _ARRAYS[type(layer)], dict(params[name])
        values = np.asarray(params[name].pop(array))
        steps, scale, report[name] = _rounded(name, array, values, model.precision.full)
        state[name] = {array: steps, _SCALE: scale}
    rounded = Weights({name: own for name, own in params.items() if own}, state)
    placed = _weights.on_device(rounded, model.precision).with_encoding(weights.encoding)
    result = Quantized((small, placed))
    result.layers = report
    return result


def _rounded(
    layer: str, name: str, stored: HostArray, full: Any
) -> tuple[HostArray, HostArray, Rounding]:
    values, shape = stored.astype(full), _scale_shape(name, stored.shape)
    if not np.isfinite(values).all():
        raise PrecisionError(f"layer {layer!r} has weights that are not finite.")
    others = (1,) if len(shape) == 2 else tuple(range(values.ndim - 1))
    scale = (np.abs(values).max(others) / 127).reshape(shape)
    steps = np.rint(values / np.where(scale > 0, scale, 1)).clip(-127, 127).astype(np.int8)
    change = steps * scale - values
    error = np.linalg.norm(change.ravel()) / (np.linalg.norm(values.ravel()) or 1)
    sizes = stored.nbytes, steps.nbytes + scale.nbytes
    return steps, scale, Rounding(float(error), float(np.abs(change).max()), *sizes)
