"""The boundary of a model: names, shapes and values of its inputs are checked here."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.codecs.encoding import Encoding, schema_of
from axonal.codecs.image import refuse_scaled
from axonal.core import frames
from axonal.core.errors import DataError, ShapeError, listing, unknown
from axonal.nn import host_arrays
from axonal.nn.execution.compiler import Inputs, entry_dtype
from axonal.nn.execution.index_bounds import Bound, index_bounds
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray, Locate
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.attention_pairs import kind_of
from axonal.nn.node import Node, Shape
from axonal.nn.precision import Precision, is_float
from axonal.nn.scope import spread_masks

_Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Boundary:
    """Checks data against a graph's inputs. What depends on shapes alone is worked out once."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._graph = graph
        self.dtypes = {name: entry_dtype(node, precision) for name, node in graph.inputs.items()}
        self._required = [name for name, node in graph.inputs.items() if node.default is None]
        needed = self._required or list(graph.inputs)
        self.only_input = needed[0] if len(needed) == 1 else None  # What a bare array is for.
        self._biases = {name for name, node in graph.inputs.items() if _is_bias(graph, node)}
        self.check_shapes = functools.lru_cache(64)(self._check_shapes)
        self.bounds = functools.lru_cache(64)(self._bounds)

    def by_name(self, inputs: object) -> dict[str, Any]:
        """The inputs as a dict by name. A model with one required input takes a bare array."""
        known = self._graph.inputs
        if not isinstance(inputs, Mapping):
            if self.only_input is None:
                raise DataError(
                    f"this model has several inputs ({listing(known)}), so pass a dict by name; "
                    f"got {type(inputs).__name__}."
                )
            return {self.only_input: inputs}
        for name in inputs:
            if name not in known:
                raise DataError(unknown("input", name, known))
        if not inputs or any(name not in inputs for name in self._required):
            missing = [name for name in self._required or known if name not in inputs]
            raise DataError(f"the data lacks the input {listing(map(repr, missing))}.")
        return dict(inputs)

    def by_column(self, inputs: object, encoding: Encoding | None) -> object:
        """The inputs, with the columns of each dataframe in the order that they were trained in."""
        if (schema := schema_of(encoding)) is None:
            return inputs
        if schema.images and not schema.mapped:
            refuse_scaled(next(iter(self.by_name(inputs).values())))
        named, trained = self.by_name(inputs), schema.inputs
        for name, frame in named.items():
            wanted = trained.get(name, trained.get(None, []) if len(named) == 1 else [])
            given = frames.column_names(frame)
            for column in given or [getattr(frame, "name", "")]:  # A series has one name.
                if column in wanted and column in schema.categories:
                    raise DataError(
                        f"input {name!r} takes the ids of column {column!r}, and not its values.\n"
                        "Pass data.from_table(rows, encoding=weights.encoding) or, if these are "
                        "the ids, an array."
                    )
            if wanted and given and self._graph.inputs[name].shape[1:] == (len(wanted),):
                named[name] = _in_order(name, frame, given, wanted)
        return named

    def on_host(
        self,
        inputs: object,
        locate: Callable[[str], Locate] = lambda name: host_arrays.locate_from(),
    ) -> dict[str, HostArray]:
        """Check shapes and every value, and return NumPy arrays that are ready for the device."""
        given = {
            name: host_arrays.as_numbers(value, f"input {name!r}")
            for name, value in self.by_name(inputs).items()
        }
        shapes = tuple((name, array.shape) for name, array in given.items())
        self.check_shapes(shapes)
        checked = {
            name: self._convert(name, self._without_padding(name, given), locate(name))
            for name in given
        }
        for bound in self.bounds(tuple((name, shape[1:]) for name, shape in shapes)):
            _check_bound(bound, checked[bound.input], locate(bound.input))
        return checked

    def _convert(self, name: str, array: HostArray, locate: Locate) -> HostArray:
        """`host_arrays.convert`. Attention's bias may also hold -inf, which hides a key."""
        dtype, what = self.dtypes[name], f"input {name!r}"
        if name not in self._biases:
            return host_arrays.convert(array, dtype, what, locate)
        host_arrays.convert(np.where(array == -np.inf, 0, array), dtype, what, locate)
        return host_arrays.narrow(array, dtype)

    def _without_padding(self, name: str, given: Mapping[str, HostArray]) -> HostArray:
        """An input with 0 at its masked positions if it is not finite, as when NaN pads it."""
        node, array = self._graph.inputs[name], given[name]
        masks = {axis: self._graph.source(mask) for axis, mask in node.masks.items()}
        if not masks or not given.keys() >= set(masks.values()) or np.isfinite(array).all():
            return array
        real = spread_masks(node, {axis: given[mask] != 0 for axis, mask in masks.items()})
        return np.where(True if real is None else real, array, 0)

    def on_device(self, inputs: object) -> Inputs:
        """Check what can be checked of inputs that may be traced or on a device."""
        named = self.by_name(inputs)
        if not any(isinstance(value, jax.Array) for value in named.values()):
            return self.on_host(named)
        for name, value in named.items():
            what = f"input {name!r}"
            if not isinstance(value, jax.Array):
                array = host_arrays.as_numbers(value, what)
                named[name] = self._convert(name, array, host_arrays.locate_from())
            elif is_float(value.dtype) and self._graph.inputs[name].dtype is not None:
                raise DataError(f"{what} needs {self.dtypes[name]} values, but got {value.dtype}.")
        # Not cached: under jax.export the sizes are symbolic.
        self._check_shapes(tuple((name, value.shape) for name, value in named.items()))
        return named

    def _check_shapes(self, shapes: _Shapes) -> None:
        sizes: dict[str | None, tuple[str, int]] = {}
        for name, shape in shapes:
            expected = self._graph.inputs[name].shape
            pairs = list(zip(expected, shape, strict=False))
            if len(shape) != len(expected) or any(isinstance(e, int) and e != s for e, s in pairs):
                raise ShapeError(_mismatch(name, expected, shape))
            for axis, size in pairs:
                if isinstance(axis, int):
                    continue
                unit = "rows" if axis is None else f"positions on axis {axis!r}"
                if size == 0:
                    raise DataError(f"input {name!r} has no {unit}: its shape is {shape}.")
                other, known = sizes.setdefault(axis, (name, size))
                if known != size:
                    raise ShapeError(
                        f"input {name!r} has {size} {unit}, but {other!r} has {known}."
                    )
        for name, node in self._graph.inputs.items():
            if any(isinstance(axis, str) and axis not in sizes for axis in node.shape):
                raise DataError(f"input {name!r} is needed here: no other input gives its size.")

    def _bounds(self, examples: _Shapes) -> list[Bound]:
        return index_bounds(self._graph, dict(examples))


def _is_bias(graph: Graph, node: Node) -> bool:
    """Whether attention alone reads a node, as its `bias=`."""
    readers = (call.layer for call in graph.calls if node in call.inputs)
    return kind_of(node) == "bias" and {type(layer) for layer in readers} == {Attention}


def _in_order(name: str, frame: Any, given: list[str], wanted: list[str]) -> object:
    """A dataframe's wanted columns."""
    if absent := [column for column in wanted if column not in given]:
        raise DataError(
            f"input {name!r} was trained on the columns {listing(map(repr, wanted))}, and the "
            f"table lacks {absent[0]!r}.\n"
            "Rename the columns, or pass an array in that order, as from .to_numpy()."
        )
    return frame[wanted] if frames.is_pandas(frame) else frame.select(wanted)


def _mismatch(name: str, expected: Shape, shape: tuple[int, ...]) -> str:
    fix = "Reshape the data, or change the shape in nn.Input."
    if shape == expected[1:]:
        fix = "That is one example. Give it a batch axis with x[None]."
    elif (*shape[1:], 1) == expected[1:]:
        fix = "Give it a feature axis with x[..., None]."
    return f"input {name!r} needs shape {expected}, but the data has shape {shape}.\n{fix}"


def _check_bound(bound: Bound, array: HostArray, locate: Locate) -> None:
    what = f"input {bound.input!r}"
    outside = ((array < bound.low) | (array >= bound.high)) & bound.elements
    valid = f"layer {bound.layer!r} takes only {bound.low} to {bound.high - 1}."
    host_arrays.refuse(outside, array, what, locate, f"{valid} Fix the ids, or enlarge the table.")
    if bound.unique:
        chosen = array.reshape(len(array), -1)[:, bound.elements.ravel()].astype(np.int64)
        ordered = np.sort(chosen % bound.high, axis=1)
        if (repeats := ordered[:, 1:] == ordered[:, :-1]).any():
            row, column = host_arrays.first(repeats)
            same = (array.astype(np.int64) % bound.high == ordered[row, column]) & bound.elements
            same[:row] = False
            problem = f"it repeats, and layer {bound.layer!r} needs unique indices."
            host_arrays.refuse(same, array, what, locate, problem)
