"""What `pickle` and joblib need in order to give back the same models, trainers and arrays."""

import dataclasses
from typing import Any

import cloudpickle
import jax
import numpy as np


class _Wide:
    """A device array of 64 bits, which JAX alone would unpickle as one of 32."""

    def __init__(self, array: jax.Array) -> None:
        self.values = np.asarray(array)


class KeepsDtypes:
    """For classes whose attributes are trees of arrays."""

    def __getstate__(self) -> dict[str, Any]:
        def pack(leaf: object) -> object:
            wide = isinstance(leaf, jax.Array) and leaf.dtype.name.endswith(("64", "128"))
            return _Wide(leaf) if wide else leaf  # type: ignore[arg-type]

        return _mapped(pack, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        def unpack(leaf: object) -> object:
            return jax.device_put(leaf.values) if isinstance(leaf, _Wide) else leaf

        with jax.enable_x64(True):
            vars(self).update(_mapped(unpack, state))


def _mapped(function: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    # Such an object within another packs itself, and keeps the attributes that are not leaves.
    mapped: dict[str, Any] = jax.tree.map(
        function, attributes, is_leaf=lambda part: isinstance(part, KeepsDtypes)
    )
    return mapped


def by_arguments(kind: type, *first: object, **arguments: object) -> tuple[Any, ...]:
    """For `__reduce__`: rebuild an object from its arguments, closures among them, and no caches.

    `first` is pickled before them.
    """
    return _rebuild, (cloudpickle.dumps((first, kind, arguments)),)


def by_fields(value: Any) -> tuple[Any, ...]:
    """The same for a dataclass."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return by_arguments(type(value), **fields)


def _rebuild(data: bytes) -> object:
    _, kind, arguments = cloudpickle.loads(data)
    return kind(**arguments)
