"""The LSTM's loop with a hand-written gradient.

A step is one product of `[h, x, 1]` with both kernels and the bias, and one `tanh` for all four
gates. The gradients of all three parameters are one product after the loop.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.cpu.barriers import barrier, transposed
from axonal.nn.kernels.cpu.dense import transposed_product
from axonal.nn.layers.recurrent import LSTM, Carry
from axonal.nn.scope import Scope


def lstm(layer: LSTM, scope: Scope, x: Array, *state: Array) -> Any:
    """`LSTM.forward`, with two exceptions.

    In half precision a sigmoid by `tanh` loses small gates. And an input much wider than the state
    is better projected for all steps at once.
    """
    if x.dtype.itemsize < 4 or x.shape[-1] > 2 * layer.units:
        return None

    def recur(scope: Scope, x: Array, carry: Carry, mask: Array | None) -> Any:
        kernel, bias = layer.input_weights(scope, x)
        parts = [*layer.cell_weights(scope, x.ndim), kernel]
        if bias is not None:
            x, parts = jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1), [*parts, bias[None]]
        return _recur(layer, scope.unroll, barrier(x), jnp.concatenate(parts), carry, mask)

    return layer.run(scope, x, state, recur)


def _where(real: Array | None, value: Array, otherwise: Any) -> Array:
    return value if real is None else jnp.where(real, value, otherwise)


def _forward(
    layer: LSTM, unroll: int, x: Array, kernel: Array, carry: Carry, mask: Array | None
) -> tuple[Any, Any]:
    # sigmoid(z) = tanh(z / 2) / 2 + 1 / 2, for every gate but the third.
    half = np.repeat([0.5, 0.5, 1, 0.5], layer.units).astype(x.dtype)[None]

    def step(old: Carry, inputs: Any) -> tuple[Carry, Any]:
        (h, c), (row, real) = old, inputs
        joined = barrier(jnp.concatenate([h, barrier(row)], -1))
        gates = barrier(jnp.tanh((joined @ kernel) * half) * half + (1 - half))
        i, f, g, o = jnp.split(gates, 4, -1)
        cell = barrier(f * c + i * g)
        squashed = barrier(jnp.tanh(cell))
        new = _where(real, o * squashed, h), _where(real, cell, c)
        output = _where(real, new[0], 0) if layer.return_sequences else None
        return new, (output, joined, (gates, c, squashed))

    carry, stacked = jax.lax.scan(step, carry, (x, mask), reverse=layer.reverse, unroll=unroll)
    return (carry, stacked[0]), (kernel, *stacked[1:], mask)


def _backward(layer: LSTM, unroll: int, residuals: Any, grads: Any) -> Any:
    (kernel, joined, saved, mask), (by_carry, by_outputs) = residuals, grads
    turned = transposed(kernel[: layer.units])

    def step(later: Carry, inputs: Any) -> tuple[Carry, Array]:
        values, by_output, real = inputs
        gates, c, squashed = barrier(values)
        i, f, g, o = jnp.split(gates, 4, -1)
        dh = _where(real, later[0] if by_output is None else later[0] + by_output, 0)
        dc = barrier(_where(real, later[1], 0) + dh * o * (1 - squashed * squashed))
        parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
        dz = barrier(jnp.concatenate(barrier((*parts, dh * squashed * o * (1 - o))), -1))
        return (_where(real, dz @ turned, later[0]), _where(real, dc * f, later[1])), dz

    inputs = saved, by_outputs, mask
    by_carry, dz = jax.lax.scan(step, by_carry, inputs, reverse=not layer.reverse, unroll=unroll)
    flat = dz.reshape(-1, dz.shape[-1])
    by_x = (flat @ kernel[layer.units :].T).reshape(*dz.shape[:2], -1)
    return by_x, transposed_product(joined.reshape(len(flat), -1), flat), by_carry, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(
    layer: LSTM, unroll: int, x: Array, kernel: Array, carry: Carry, mask: Array | None
) -> Any:
    return _forward(layer, unroll, x, kernel, carry, mask)[0]


_recur.defvjp(_forward, _backward)
