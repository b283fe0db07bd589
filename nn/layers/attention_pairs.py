"""Attention's optional inputs over pairs of positions: a bias, a pairwise mask and segment ids.

These are further inputs of the layer. Their dtypes and ranks tell them apart, so a model file
needs nothing more than the order of the inputs.
"""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.nn.node import Node
from axonal.nn.precision import is_float

T = TypeVar("T", Array, Node)

_FORMS = {
    "bias": (4, "floating, of shape (batch or 1, heads or 1, queries, keys)"),
    "mask": (3, "bool, of shape (batch or 1, queries, keys)"),
    "segments": (2, "integers, of shape (batch, time)"),
}
_PADDING = "\nA mask of padding goes on the input, as nn.Input(..., mask=mask)."


class Pairs(NamedTuple, Generic[T]):
    """The optional inputs. `_FORMS` has their shapes."""

    bias: T | None = None
    mask: T | None = None
    segments: T | None = None

    @property
    def given(self) -> dict[str, T]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def kind_of(value: Array | Node) -> str | None:
    """The field of `Pairs` that an input fills, or None for a sequence of features."""
    if value.dtype is None or is_float(value.dtype):
        return "bias" if len(value.shape) == 4 else None
    return "mask" if value.dtype == np.bool_ else "segments"


def pairs_among(inputs: Iterable[T]) -> Pairs[T]:
    """Sort the inputs that follow the sequences into the fields of `Pairs`."""
    by_kind: dict[str, T] = {}
    for value in inputs:
        if (kind := kind_of(value)) is None or kind in by_kind:
            raise ShapeError("it has too many inputs. Pass bias=, mask= and segments= by name.")
        by_kind[kind] = require(kind, value)
    return Pairs(**by_kind)


def require(kind: str, value: T) -> T:
    """`value`, if it has the dtype and rank of this field of `Pairs`."""
    rank, form = _FORMS[kind]
    if not hasattr(value, "shape") or kind_of(value) != kind or len(value.shape) != rank:
        actual = repr(value) if isinstance(value, Node | Layer) else f"shape {np.shape(value)}"
        actual += ". Apply that to the sequence: x >> layer" * isinstance(value, Layer)
        raise ShapeError(f"{kind}= must be {form}, but is {actual}.{_PADDING * (kind == 'mask')}")
    return value


def check_sizes(pairs: Pairs[Array], batch: int, heads: int, queries: int, keys: int) -> None:
    """Raise unless each input broadcasts to scores of shape `(batch, heads, queries, keys)`."""
    expected = {"bias": (batch, heads, queries, keys), "mask": (batch, queries, keys)}
    for kind, value in pairs.given.items():
        if kind == "segments":
            fits = value.shape[1] == queries == keys
        else:
            sizes = zip(value.shape, expected[kind], strict=True)
            fits = value.shape[-1] == keys and all(size in (1, full) for size, full in sizes)
        if kind == "bias" and value.shape[1] not in (1, heads):
            raise ShapeError(f"bias= is for {value.shape[1]} heads, but the layer has {heads}.")
        if not fits:
            raise ShapeError(
                f"{kind}= must be {_FORMS[kind][1]}, to fit the query and the key.\n"
                "For sequences of varying length, compute it from the sequence in an nn.Lambda."
            )


class TakesPairs(Layer):
    """A layer that is applied as `layer(x, bias=..., mask=..., segments=...)`."""

    def __call__(
        self,
        *inputs: Node,
        bias: Node | None = None,
        mask: Node | None = None,
        segments: Node | None = None,
    ) -> Node:
        """Add this layer to the graph.

        Args:
            bias: Added to the scaled scores: `(batch or 1, heads or 1, queries, keys)`.
            mask: True where a query may see a key: `(batch or 1, queries, keys)`.
            segments: For sequences packed in one row, an integer for each position, `(batch,
                time)`. A position sees only those with its own number.
        """
        named = Pairs[Node](bias, mask, segments).given
        return super().__call__(*inputs, *(require(kind, node) for kind, node in named.items()))
