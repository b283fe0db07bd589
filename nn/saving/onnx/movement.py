"""Rules for what moves values without computing: shapes, slices, padding and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from axonal.nn.saving.onnx.builder import Operand, Size, Value
from axonal.nn.saving.onnx.translator import Rule, Translator

_IDENTITIES = "copy device_put stop_gradient optimization_barrier sharding_constraint name"


def result_shape(equation: JaxprEqn) -> tuple[Size, ...]:
    shape: tuple[Size, ...] = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    return shape


def flip(t: Translator, x: Operand, axes: Sequence[int]) -> str:
    starts, ends, steps = (t.sizes([size] * len(axes)) for size in (-1, -(2**62), -1))
    return t.op("Slice", x, starts, ends, t.sizes(axes), steps) if axes else t.name(x)


def pad(t: Translator, x: Operand, widths: Sequence[Sequence[Size]], value: Operand = None) -> str:
    """Add `(before, after)` positions to each axis, or cut them off where they are negative."""
    flat = [width[end] for end in (0, 1) for width in widths]
    return t.name(x) if all(w == 0 for w in flat) else t.op("Pad", x, t.sizes(flat), value)


def _reshape(t: Translator, equation: JaxprEqn, x: Value, *_: Value) -> str:
    order = equation.params.get("dimensions")
    return t.reshape(t.transpose(x, order or ()), result_shape(equation))


def _broadcast(t: Translator, equation: JaxprEqn, x: Value, *_: Value) -> str:
    shape = result_shape(equation)
    kept = list(equation.params["broadcast_dimensions"])
    new = [axis for axis in range(len(shape)) if axis not in kept]
    unsqueezed = t.op("Unsqueeze", x, t.sizes(new)) if new else x.name
    grown = [1 if i in kept and x.shape[kept.index(i)] == n else n for i, n in enumerate(shape)]
    if all(size == 1 for size in grown):
        return unsqueezed
    if x.dtype.name == "bfloat16":
        return t.narrow(t.op("Expand", t.cast(unsqueezed, np.float32), t.sizes(grown)), x)
    return t.op("Expand", unsqueezed, t.sizes(grown))


def _slice(t: Translator, equation: JaxprEqn, x: Value) -> str:
    starts, ends = (t.sizes(equation.params[key]) for key in ("start_indices", "limit_indices"))
    steps = t.sizes(equation.params["strides"] or [1] * len(x.shape))
    return t.op("Slice", x, starts, ends, t.sizes(range(len(x.shape))), steps)


def _split(t: Translator, equation: JaxprEqn, x: Value) -> list[str]:
    sizes, axis = equation.params["sizes"], int(equation.params["axis"])
    return t.ops("Split", len(sizes), x, t.sizes(sizes), axis=axis)


def _stack(t: Translator, equation: JaxprEqn, *xs: Value) -> str:
    axis = int(equation.params["axis"])
    return t.op("Concat", *(t.op("Unsqueeze", x, t.sizes([axis])) for x in xs), axis=axis)


def _unstack(t: Translator, equation: JaxprEqn, x: Value) -> list[str]:
    axis = int(equation.params["axis"])
    return [t.op("Gather", x, np.array(i, np.int64), axis=axis) for i in range(x.shape[axis])]


def _tile(t: Translator, equation: JaxprEqn, x: Value) -> str:
    return t.op("Tile", x, t.sizes(equation.params["reps"]))


def _pad(t: Translator, equation: JaxprEqn, x: Value, value: Value) -> Any:
    config = equation.params["padding_config"]
    if not any(interior for *_, interior in config):
        return t.narrow(pad(t, t.wide(x), config, t.wide(value)), x)

    def dilate(x: Array, value: Array) -> Array:
        for axis, (*_, interior) in enumerate(config):
            widths = [(0, interior * (i == axis + 1), 0) for i in range(x.ndim + 1)]
            shape = (*x.shape[:axis], x.shape[axis] * (interior + 1), *x.shape[axis + 1 :])
            x = lax.pad(jnp.expand_dims(x, axis + 1), value, widths).reshape(shape)
        return lax.pad(x, value, [(low, high - interior, 0) for low, high, interior in config])

    return t.call(dilate, x, value)


def _iota(t: Translator, equation: JaxprEqn, *_: Value) -> str:
    shape, axis = result_shape(equation), equation.params["dimension"]
    count = t.op("Squeeze", t.sizes([shape[axis]]))
    steps = t.op("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    steps = t.reshape(steps, [size if i == axis else 1 for i, size in enumerate(shape)])
    if math.prod(shape) != shape[axis]:
        steps = t.op("Expand", steps, t.sizes(shape))
    return t.cast(steps, equation.params["dtype"])


def _size(t: Translator, equation: JaxprEqn) -> str:
    size = t.op("Squeeze", t.sizes([equation.params["dim"]]))
    return t.cast(size, equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]


def _sort(t: Translator, equation: JaxprEqn, *xs: Value) -> Sequence[Value]:
    axis = int(equation.params["dimension"])
    size = t.sizes([xs[0].shape[axis]])
    parts = list(xs)
    # TopK keeps the order of equal values, so the last key goes first.
    for key in reversed(range(equation.params["num_keys"])):
        _, order = t.ops("TopK", 2, t.wide(parts[key]), size, axis=axis, largest=0)
        parts = [x._replace(name=t.op("GatherElements", x, order, axis=axis)) for x in parts]
    return parts


def _top_k(t: Translator, equation: JaxprEqn, x: Value) -> list[str]:
    k, axis = t.sizes([equation.params["k"]]), int(equation.params.get("axis", -1))
    values, order = t.ops("TopK", 2, t.wide(x), k, axis=axis)
    return [t.narrow(values, x), t.cast(order, np.int32)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES.split(), lambda t, equation, *xs: xs),
    "reshape": _reshape,
    "squeeze": lambda t, e, x: t.op("Squeeze", x, t.sizes(e.params["dimensions"])),
    "transpose": lambda t, e, x: t.transpose(x, e.params["permutation"]),
    "rev": lambda t, e, x: flip(t, x, e.params["dimensions"]),
    "concatenate": lambda t, e, *xs: t.op("Concat", *xs, axis=int(e.params["dimension"])),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "pad": _pad,
    "iota": _iota,
    "dim_as_value": _size,
    "sort": _sort,
    "top_k": _top_k,
}
