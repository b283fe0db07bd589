"""Rules for products, convolutions and pools, which become ONNX's own operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from axonal.nn.saving.onnx.arithmetic import require_kernel
from axonal.nn.saving.onnx.builder import Size, Value
from axonal.nn.saving.onnx.movement import flip, pad, result_shape
from axonal.nn.saving.onnx.translator import Rule, Translator, Unsupported

_Widths = Sequence[Sequence[Size]]
_UNPADDED = [(0, 0), (0, 0)]  # The batch and the channels.


def _in_result_type(t: Translator, equation: JaxprEqn, x: Value) -> Value:
    dtype = equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return t.wide(x._replace(name=t.cast(x, dtype), dtype=dtype))


def _dot(t: Translator, equation: JaxprEqn, *operands: Value) -> str:
    a, b = (_in_result_type(t, equation, x) for x in operands)
    (summed_a, summed_b), (batch_a, batch_b) = equation.params["dimension_numbers"]
    free_a = [i for i in range(len(a.shape)) if i not in (*summed_a, *batch_a)]
    free_b = [i for i in range(len(b.shape)) if i not in (*summed_b, *batch_b)]
    left = t.transpose(a, (*batch_a, *free_a, *summed_a))
    right = t.transpose(b, (*batch_b, *summed_b, *free_b))
    if len(summed_a) == len(free_b) == 1 and (len(free_a) == 1 or not batch_a):
        return t.narrow(t.op("MatMul", left, right), equation.outvars[0])
    batch = [a.shape[i] for i in batch_a]
    rows, inner = (math.prod(a.shape[i] for i in axes) for axes in (free_a, summed_a))
    columns = math.prod(b.shape[i] for i in free_b)
    left, right = t.reshape(left, [*batch, rows, inner]), t.reshape(right, [*batch, inner, columns])
    product = t.reshape(t.op("MatMul", left, right), result_shape(equation))
    return t.narrow(product, equation.outvars[0])


def _as_pads(widths: _Widths, limits: Sequence[float]) -> list[int] | None:
    """Widths as an operator's `pads`, if they are fixed and within its limits."""
    pairs = [(w[end], limit) for end in (0, 1) for w, limit in zip(widths, limits, strict=True)]
    fits = all(isinstance(w, int | np.integer) and 0 <= w < limit for w, limit in pairs)
    return [int(width) for width, _ in pairs] if fits else None


def _conv(t: Translator, equation: JaxprEqn, *operands: Value) -> str:
    params = equation.params
    x, kernel = (_in_result_type(t, equation, operand) for operand in operands)
    require_kernel("Conv", x)
    if params["batch_group_count"] != 1:
        raise Unsupported("a convolution over groups of rows")
    x_order, kernel_order, result_order = params["dimension_numbers"]
    shape, widths = [kernel.shape[i] for i in kernel_order], params["padding"]
    lhs, rhs = t.transpose(x, x_order), t.transpose(kernel, kernel_order)
    strides, input_dilations, dilations = (
        list(map(int, params[key])) for key in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    attributes = {"dilations": dilations, "group": int(params["feature_group_count"])}
    if max(input_dilations, default=1) > 1:
        y = _transposed(t, lhs, rhs, shape, widths, input_dilations, attributes)
        if max(strides) > 1:
            axes = range(2, len(shape))
            bounds = ([0] * len(axes), [2**62] * len(axes), axes, strides)
            y = t.op("Slice", y, *map(t.sizes, bounds))
    else:
        if (pads := _as_pads(widths, [math.inf] * len(widths))) is None:
            lhs, pads = pad(t, lhs, [*_UNPADDED, *widths]), [0] * 2 * len(widths)
        y = t.op("Conv", lhs, rhs, strides=strides, pads=pads, **attributes)
    return t.narrow(t.transpose(y, np.argsort(result_order)), equation.outvars[0])


def _transposed(
    t: Translator,
    x: str,
    kernel: str,
    shape: list[int],
    widths: _Widths,
    input_dilations: list[int],
    attributes: dict[str, Any],
) -> str:
    """A convolution over a dilated input, with channels first."""
    (filters, channels, *window), groups = shape, attributes["group"]
    axes = range(2, len(shape))
    grouped = t.reshape(flip(t, kernel, axes), [groups, filters // groups, channels, *window])
    swapped = t.transpose(grouped, (0, 2, 1, *(axis + 1 for axis in axes)))
    kernel = t.reshape(swapped, [groups * channels, filters // groups, *window])
    y = t.op("ConvTranspose", x, kernel, strides=input_dilations, **attributes)
    # Unpadded, it gives every position that the kernel reaches.
    reach = [(size - 1) * step for size, step in zip(window, attributes["dilations"], strict=True)]
    rest = [(low - r, high - r) for (low, high), r in zip(widths, reach, strict=True)]
    return pad(t, y, [*_UNPADDED, *rest])


def _pool(op: str, sign: int = 1) -> Rule:
    def rule(t: Translator, equation: JaxprEqn, x: Value) -> str:
        params = equation.params
        if x.dtype.kind in "biu" or max(params["base_dilation"]) > 1:
            raise Unsupported("a pool of integers, or over a dilated input")
        require_kernel(op, x)
        keys = ("window_dimensions", "window_strides", "window_dilation", "padding")
        axes = [(1, 1, 1, (0, 0))] * 2 + list(zip(*(params[key] for key in keys), strict=True))
        # Two axes that no window runs along serve as the batch and the channels. `axes` starts
        # with two new ones, which are added to an input that has none to spare.
        unpooled = [i for i, (n, step, _, w) in enumerate(axes) if (n, step, *w) == (1, 1, 0, 0)]
        adds_axes = len(unpooled) < 4 or len(axes) == 4
        front = [0, 1] if adds_axes else [unpooled[2], unpooled[-1]]
        pooled = [i for i in range(2, len(axes)) if i not in front]
        window, strides, dilations, widths = zip(*(axes[i] for i in pooled), strict=True)
        if len(pooled) > 3 or not all(isinstance(size, int | np.integer) for size in window):
            raise Unsupported("a pool over more than three axes, or of a size that varies")
        order = [i - 2 * (not adds_axes) for i in (*front, *pooled)]
        y = t.wide(x).name
        y = t.transpose(t.op("Unsqueeze", y, t.sizes([0, 1])) if adds_axes else y, order)
        y = t.op("Neg", y) if sign < 0 else y
        dtype = t.wide(x).dtype
        if (pads := _as_pads(widths, window)) is None:
            neutral = np.array(-np.inf if op == "MaxPool" else 0, dtype)
            y, pads = pad(t, y, [*_UNPADDED, *widths], neutral), [0] * 2 * len(widths)
        sizes = {"kernel_shape": window, "strides": strides, "dilations": dilations}
        attributes = {key: list(map(int, value)) for key, value in sizes.items()}
        if op == "MaxPool":
            y = t.op(op, y, pads=pads, **attributes)
        else:
            y = t.op(op, y, pads=pads, count_include_pad=1, **attributes)
            y = t.op("Mul", y, np.array(math.prod(window), dtype))
        y = t.transpose(t.op("Neg", y) if sign < 0 else y, np.argsort(order))
        return t.narrow(t.op("Squeeze", y, t.sizes([0, 1])) if adds_axes else y, x)

    return rule


RULES: dict[str, Rule] = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "reduce_window_max": _pool("MaxPool"),
    "reduce_window_min": _pool("MaxPool", -1),
    "reduce_window_sum": _pool("AveragePool"),
}
