"""The LSTM's loop with a hand-written gradient.

A step is one product of `[h, x, 1]` with both kernels and the bias, and one loop over all four
gates. The gradients of all three parameters are one product after the loop.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.kernel import Arrays, Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.barriers import barrier, transposed
from axonal.nn.kernels.xla.dense import transposed_product
from axonal.nn.layers.recurrent import LSTM, Carry
from axonal.nn.scope import Scope

_Outputs = tuple[Carry, Array]
"""The last carry, and every step's output."""


def _accepts(site: Site[LSTM]) -> bool:
    """Neither half precision nor a wide input.

    An input much wider than the state is better multiplied for all steps at once.
    """
    x = site.inputs[0]
    return x.dtype.itemsize >= 4 and x.shape[-1] <= 2 * site.layer.units


def _run(site: Site[LSTM]) -> Arrays:
    layer = site.layer

    def recur(scope: Scope, x: Array, carry: Carry, mask: Array | None) -> _Outputs:
        kernel, bias = layer.input_weights(scope, x)
        parts = [*layer.cell_weights(scope, x.ndim), kernel]
        if bias is not None:
            x, parts = jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1), [*parts, bias[None]]
        return _recur(layer, scope.unroll, barrier(x), jnp.concatenate(parts), carry, mask)

    return layer.run(site.scope, site.inputs[0], site.inputs[1:], recur)


KERNEL = Kernel("lstm", Chain(LSTM), _run, _accepts, by_device=True)


def _where(real: Array | None, value: Array, otherwise: Array | int) -> Array:
    return value if real is None else jnp.where(real, value, otherwise)


def _forward(
    layer: LSTM, unroll: int, x: Array, kernel: Array, carry: Carry, mask: Array | None
) -> tuple[_Outputs, Any]:
    # Each gate needs its own function: a sigmoid by way of `tanh` loses a nearly closed gate.
    uses_tanh = np.repeat([False, False, True, False], layer.units)[None]

    def step(old: Carry, inputs: Any) -> tuple[Carry, Any]:
        (h, c), (row, real) = old, inputs
        joined = barrier(jnp.concatenate([h, barrier(row)], -1))
        z = joined @ kernel
        gates = barrier(jnp.where(uses_tanh, jnp.tanh(z), jax.nn.sigmoid(z)))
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
) -> _Outputs:
    return _forward(layer, unroll, x, kernel, carry, mask)[0]


_recur.defvjp(_forward, _backward)
