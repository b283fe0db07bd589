"""Recurrent layers with one launch for each time step, forward and backward.

A plain loop launches a product, the gates, and a copy for each slice that it reads or stacks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.gpu import cards
from axonal.nn.kernels.kernel import Arrays, Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.recurrent import GRU, LSTM, Carry, Recurrent, SimpleRNN
from axonal.nn.scope import Scope


def _accepts(site: Site[Recurrent]) -> bool:
    """All but float64."""
    return site.scope.full.itemsize == 4 and cards.are_ampere_or_later()


def _run(site: Site[Recurrent]) -> Arrays:
    recur = functools.partial(_recur, site.layer)
    return site.layer.run(site.scope, site.inputs[0], site.inputs[1:], recur)


KERNEL = Kernel(
    "fused_recurrence", Chain((LSTM, GRU, SimpleRNN)), _run, _accepts, by_device=True, tried=True
)


def _recur(
    layer: Recurrent, scope: Scope, x: Array, carry: Carry, mask: Array | None
) -> tuple[Carry, Array]:
    from axonal.nn.kernels.gpu import time_steps  # Pallas is slow to import.

    (steps, rows, _), units, gates = x.shape, layer.units, len(layer.gate_biases)
    more_rows, more_units = (0, -rows % time_steps.ROWS), (0, -units % time_steps.UNITS)
    same, (kernel, *bias) = (0, 0), layer.cell_weights(scope, x.ndim)
    # Padded units have weights of 0, so they reach no real one. A GRU's bias is its last gate's.
    last = bias[0] if bias else jnp.zeros((1, units), scope.dtype)
    inputs = layer.input_gates(scope, x).reshape(steps, rows, gates, units)
    real = jnp.ones((steps, rows), bool) if mask is None else mask[..., 0]
    order = slice(None, None, -1 if layer.reverse else 1)
    operands: Any = (
        jnp.pad(inputs, (same, more_rows, same, more_units))[order],
        jnp.pad(kernel.reshape(units, gates, units), (more_units, same, more_units)),
        jnp.pad(last, ((gates - 1, 0), more_units)),
        jnp.pad(jnp.stack(carry), (same, more_rows, more_units)),
        jnp.pad(real.astype(jnp.int32), (same, more_rows))[order],
    )
    cell = time_steps.Cell(layer.gated, jax.default_matmul_precision.value)
    states = time_steps.states(cell, *operands)[..., :rows, :units]
    outputs = states[0, 1:][order]
    return tuple(states[:, -1]), outputs if mask is None else jnp.where(mask, outputs, 0)
