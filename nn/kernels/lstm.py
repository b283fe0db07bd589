"""The LSTM's loop with a hand-written gradient.

One `tanh` gives all four gates, a step saves three arrays in place of a dozen, and the recurrent
kernel's gradient is one product after the loop.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.blocks import stored, transposed
from axonal.nn.kernels.dense import transposed_product
from axonal.nn.layers.recurrent import LSTM, Carry
from axonal.nn.scope import Scope

_Order = tuple[bool, int]  # The scan's reverse and unroll.


def lstm(layer: LSTM, scope: Scope, x: Array, *state: Array) -> Any:
    """`LSTM.forward`, but not in half precision, where a sigmoid by `tanh` loses small gates."""
    if x.dtype.itemsize < 4:
        return None

    def recur(scope: Scope, projected: Array, carry: Carry, mask: Array | None) -> Any:
        (kernel,) = layer.cell_weights(scope, projected)
        return _recur(projected, kernel, carry, mask, (layer.reverse, scope.unroll))

    return layer.run(scope, x, state, recur)


def _where(real: Array | None, value: Array, otherwise: Any) -> Array:
    return value if real is None else jnp.where(real, value, otherwise)


def _forward(
    projected: Array, kernel: Array, carry: Carry, mask: Array | None, order: _Order
) -> tuple[Any, Any]:
    # sigmoid(z) = tanh(z / 2) / 2 + 1 / 2, for every gate but the third.
    half = np.repeat([0.5, 0.5, 1, 0.5], len(kernel)).astype(projected.dtype)[None]

    def step(old: Carry, inputs: Any) -> tuple[Carry, Any]:
        (h, c), (share, real) = old, inputs
        gates = stored(jnp.tanh((share + h @ kernel) * half) * half + (1 - half))
        i, f, g, o = jnp.split(gates, 4, -1)
        cell = stored(f * c + i * g)
        squashed = stored(jnp.tanh(cell))
        new = _where(real, o * squashed, h), _where(real, cell, c)
        return new, (_where(real, new[0], 0), h, (gates, c, squashed))

    carry, (outputs, before, saved) = jax.lax.scan(step, carry, (projected, mask), None, *order)
    return (carry, outputs), (kernel, before, saved, mask)


def _backward(order: _Order, residuals: Any, grads: Any) -> Any:
    (kernel, before, saved, mask), (by_carry, by_outputs) = residuals, grads
    turned = transposed(kernel)

    def step(later: Carry, inputs: Any) -> tuple[Carry, Array]:
        values, by_output, real = inputs
        gates, c, squashed = stored(values)
        i, f, g, o = jnp.split(gates, 4, -1)
        dh = _where(real, later[0] + by_output, 0)
        dc = stored(_where(real, later[1], 0) + dh * o * (1 - squashed * squashed))
        parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
        dz = stored(jnp.concatenate(stored((*parts, dh * squashed * o * (1 - o))), -1))
        return (_where(real, dz @ turned, later[0]), _where(real, dc * f, later[1])), dz

    by_carry, dz = jax.lax.scan(
        step, by_carry, (saved, by_outputs, mask), None, not order[0], order[1]
    )
    by_kernel = transposed_product(before.reshape(-1, len(kernel)), dz.reshape(-1, dz.shape[-1]))
    return dz, by_kernel, by_carry, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _recur(projected: Array, kernel: Array, carry: Carry, mask: Array | None, order: _Order) -> Any:
    return _forward(projected, kernel, carry, mask, order)[0]


_recur.defvjp(_forward, _backward)
