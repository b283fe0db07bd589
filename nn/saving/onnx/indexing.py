"""Rules for reading and writing at computed positions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from axonal.nn.saving.onnx.builder import Size, Value
from axonal.nn.saving.onnx.movement import result_shape
from axonal.nn.saving.onnx.translator import Rule, Translator, Unsupported

_Shape = Sequence[Size]
_DROPS = lax.GatherScatterMode.FILL_OR_DROP


def _clamped_starts(indices: Array, limits: Sequence[Size]) -> tuple[list[Array], Array]:
    """Each index vector's parts, clamped to their limits, and whether none had to be."""
    unclamped = [indices[..., i].astype(jnp.int32) for i in range(len(limits))]
    starts = [jnp.clip(start, 0, limit) for start, limit in zip(unclamped, limits, strict=True)]
    valid = jnp.ones(indices.shape[:-1], bool)
    for start, clamped in zip(unclamped, starts, strict=True):
        valid &= start == clamped
    return starts, valid


def _flat_indices(
    indices: Array, operand: _Shape, result: _Shape, window: _Shape, numbers: Any
) -> tuple[Array, Array]:
    """Where each element of a gather's result lies in the flat operand, and whether it is valid.

    Args:
        window: The size of the slice that is read, on each axis of the operand.
        numbers: Those of a gather, or of a scatter, which has the same fields in the same order.
    """
    offsets, collapsed, mapped, batching, index_batching = numbers
    outer = [axis for axis in range(len(result)) if axis not in offsets]
    starts, valid = _clamped_starts(indices, [operand[axis] - window[axis] for axis in mapped])
    sliced = [axis for axis in range(len(operand)) if axis not in (*collapsed, *batching)]
    counted = zip(
        (*sliced, *batching), (*offsets, *(outer[i] for i in index_batching)), strict=True
    )
    parts = [(axis, lax.broadcasted_iota(jnp.int32, result, along)) for axis, along in counted]
    spread = (lax.broadcast_in_dim(start, result, outer) for start in starts)
    places = jnp.zeros(result, jnp.int32)
    for axis, part in [*parts, *zip(mapped, spread, strict=True)]:
        places += part * math.prod(operand[axis + 1 :])
    return places, lax.broadcast_in_dim(valid, result, outer)


def _gather(t: Translator, equation: JaxprEqn, x: Value, indices: Value) -> Any:
    numbers, window = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, fill = result_shape(equation), equation.params["fill_value"]
    axis, rank = int(next(iter(numbers.start_index_map), 0)), len(indices.shape) - 1
    outer = range(axis, axis + rank)
    reads_rows = (
        tuple(numbers.collapsed_slice_dims) == tuple(numbers.start_index_map) == (axis,)
        and tuple(window) == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        and tuple(numbers.offset_dims) == tuple(i for i in range(len(shape)) if i not in outer)
        and not numbers.operand_batching_dims
    )
    if reads_rows:  # Whole rows of one axis, as an embedding reads.

        def of_rows(indices: Array) -> tuple[Array, Array]:
            (start,), valid = _clamped_starts(indices, [x.shape[axis] - 1])
            return start, lax.broadcast_in_dim(valid, shape, outer)

        places, valid = t.call(of_rows, indices)
        gathered = t.op("Gather", x, places, axis=axis)
    else:
        places, valid = t.call(lambda i: _flat_indices(i, x.shape, shape, window, numbers), indices)
        gathered = t.op("Gather", t.reshape(x, [math.prod(x.shape)]), places)
    if equation.params["mode"] != _DROPS:
        return gathered
    filler = np.array(fill, x.dtype)
    unfilled = Value(gathered, shape, x.dtype)
    return t.call(lambda valid, y: jnp.where(valid, y, filler), valid, unfilled)


def _scatter(reduction: str) -> Rule:
    def rule(t: Translator, equation: JaxprEqn, x: Value, indices: Value, updates: Value) -> str:
        numbers, size = equation.params["dimension_numbers"], math.prod(x.shape)
        if reduction == "none" and equation.params["update_jaxpr"] is not None:
            raise Unsupported("a scatter that applies a function")
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
        window = [1 if axis in dropped else next(sizes) for axis in range(len(x.shape))]

        def flat(x: Array, indices: Array, updates: Array) -> tuple[Array, Array, Array]:
            places, valid = _flat_indices(indices, x.shape, updates.shape, window, numbers)
            if equation.params["mode"] != lax.GatherScatterMode.CLIP:
                places = jnp.where(valid, places, size)  # A spare place takes what is dropped.
            return jnp.pad(x.ravel(), (0, 1)), places.ravel(), updates.ravel()

        operands = t.call(flat, t.wide(x), indices, t.wide(updates))
        written = t.op("ScatterElements", *operands, reduction=reduction)
        return t.narrow(t.reshape(t.op("Slice", written, t.sizes([0]), t.sizes([-1])), x.shape), x)

    return rule


def _dynamic_slice(t: Translator, equation: JaxprEqn, x: Value, *indices: Value) -> str:
    window = result_shape(equation)
    limits = [size - length for size, length in zip(x.shape, window, strict=True)]

    def clamp(*starts: Array) -> Array:
        return jnp.stack(_clamped_starts(jnp.stack(starts), limits)[0])

    first = t.cast(t.call(clamp, *indices[: len(window)]), np.int64)
    return t.op("Slice", x, first, t.op("Add", first, t.sizes(window)))


def _dynamic_update(t: Translator, equation: JaxprEqn, x: Value, *rest: Value) -> Any:
    axes = tuple(range(len(x.shape)))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)

    def update(x: Array, new: Array, *starts: Array) -> Array:
        return lax.scatter(x, jnp.stack(starts), new, numbers, mode="clip")

    return t.call(update, x, *rest)


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": _scatter("none"),
    **{f"scatter_{name}": _scatter(name) for name in ("add", "mul", "min", "max")},
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
}
