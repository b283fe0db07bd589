"""Storage formats: how a layer's kernel or table is kept, if not as floats that train.

A layer computes the same in any format, since its scope gives it floats. So it keeps its fast
kernels, its adapters and its cache for generating.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.nn.precision import DType

Storage = Literal["float", "int8"]
STORED = ("kernel", "embedding")
"""The parameters that have their layer's format. Biases are always floats."""

SCALE = "int8_scale"
_NARROWEST_ROW = 32  # In a narrower table, a scale for each row would take much of the room.

_Layout = dict[str, tuple[tuple[int, ...], DType | None]]


class StoredMatrix(NamedTuple):
    """A kernel or a table as it is kept. Its weights are `values * scale`, if it has a scale."""

    values: Array
    scale: Array | None


class Format(NamedTuple):
    """The traits of a packed format. Its arrays are state, and so do not train.

    Attributes:
        layout: From a parameter's name and shape to its arrays' shapes and integer dtypes.
        pack: From its name and values to those arrays, in NumPy.
        unpack: From its name and those arrays to its values, in NumPy or JAX.
    """

    layout: Callable[[str, Sequence[int]], _Layout]
    pack: Callable[[str, HostArray], dict[str, HostArray]]
    unpack: Callable[[str, Mapping[str, Any]], Any]


def _int8_layout(name: str, shape: Sequence[int]) -> _Layout:
    """Whole steps, and one scale for each output channel or, in a table, for each row."""
    by_row = name == "embedding" and shape[-1] >= _NARROWEST_ROW
    scales = (shape[0], 1) if by_row else (shape[-1],)
    return {name: (tuple(shape), np.dtype(np.int8)), SCALE: (scales, None)}


def _pack_int8(name: str, values: HostArray) -> dict[str, HostArray]:
    shape, _ = _int8_layout(name, values.shape)[SCALE]
    axes = (1,) if len(shape) == 2 else tuple(range(values.ndim - 1))
    scale = (np.abs(values).max(axes) / 127).reshape(shape)
    steps = np.rint(values / np.where(scale > 0, scale, 1)).clip(-127, 127)
    return {name: steps.astype(np.int8), SCALE: scale}


def _unpack_int8(name: str, arrays: Mapping[str, Any]) -> Any:
    steps, scale = arrays[name], arrays[SCALE]
    return steps.astype(scale.dtype) * scale[(None,) * (steps.ndim - scale.ndim)]


FORMATS: Mapping[Storage, Format] = {"int8": Format(_int8_layout, _pack_int8, _unpack_int8)}
"""The packed formats. "float" is the dtype that the precision policy gives parameters."""


class Storable(Layer):
    """A layer whose kernel or table can be kept in any format."""

    _storage: Storage = dataclasses.field(default="float", kw_only=True)

    def options(self) -> dict[str, str]:
        return {name.lstrip("_"): value for name, value in super().options().items()}


def storage_of(layer: Layer) -> Storage:
    """The format of the weights that a layer reads, which may be another layer's."""
    return layer.owner._storage if isinstance(layer.owner, Storable) else "float"


def stored_as(layer: Layer, storage: Storage) -> Layer:
    """A copy of a layer with its weights in another format."""
    return _copy(layer, {"_storage": storage})


def tied_to(layer: Layer, owner: Layer) -> Layer:
    """A copy of a tied layer that reads the weights of another."""
    fields = (f.name for f in dataclasses.fields(layer) if getattr(layer, f.name) is layer.owner)
    return _copy(layer, dict.fromkeys(fields, owner))


def _copy(layer: Layer, changes: Mapping[str, object]) -> Layer:
    twin = copy.copy(layer)  # A class's own `__init__` may take other arguments than its fields.
    vars(twin).update(changes)
    return twin
