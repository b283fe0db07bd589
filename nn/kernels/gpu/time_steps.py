"""A recurrence's time step and its gradient, each as one Triton kernel, written in Pallas.

A program of the grid computes a tile of rows and units, for all gates. It finds its place in whole
sequences and updates them in place, so the loop around it slices and stacks nothing.

| Array | Shape |
|---|---|
| `inputs`, `products` | `(time, rows, gates, units)`: the input's and the state's share |
| `states` | `(parts, time + 1, rows, units)`; the first part is the output |
| `kernel`, `bias` | `(units, gates, units)`, `(gates, units)` |
| `real` | `(time, rows)` |
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from axonal.nn.layers.recurrent import Carry

ROWS, UNITS = 16, 32
INTERPRET = False  # Whether Pallas imitates the kernels with plain operations, as on a CPU.
_DEEPEST, _UNROLL = 64, 8

Ref = Any
"""An array in the GPU's memory. Indexing it loads or stores."""


class Cell(NamedTuple):
    """A layer's `gated`, and the precision of its products."""

    gated: Callable[[Sequence[Array], Sequence[Array], Carry], Carry]
    precision: str

    def step(self, real: Array, inputs: list[Array], products: list[Array], old: Carry) -> Carry:
        new = self.gated(inputs, products, old)
        return tuple(jnp.where(real[:, None] != 0, a, b) for a, b in zip(new, old, strict=True))

    def product(self, a: Array, b: Array, axis: int) -> Array:
        axes = ((1,), (axis,)), ((), ())
        return jax.lax.dot_general(a, b, axes, self.precision, jnp.float32)


def _tile() -> tuple[Any, Any]:
    return pl.ds(pl.program_id(0) * ROWS, ROWS), pl.ds(pl.program_id(1) * UNITS, UNITS)


def _over_units(units: int, add: Callable[[Any, Any], Any], first: Any) -> Any:
    """Apply `add(some units, total)` to all units in turn."""
    depth = math.gcd(units, _DEEPEST)
    return jax.lax.fori_loop(0, units // depth, lambda i, x: add(pl.ds(i * depth, depth), x), first)


def _gates(ref: Ref, t: Array) -> list[Array]:
    rows, units = _tile()
    return [ref[t, rows, gate, units].astype(jnp.float32) for gate in range(ref.shape[2])]


def _parts(ref: Ref, t: Array) -> Carry:
    return tuple(ref[part, t, *_tile()].astype(jnp.float32) for part in range(ref.shape[0]))


def _forward_step(cell: Cell, t: Array, given: Sequence[Ref], states: Ref, *saved: Ref) -> None:
    (inputs, kernel, bias, real), (rows, units) = given, _tile()

    def add(some: Any, sums: list[Array]) -> list[Array]:
        h = states[0, t, rows, some]
        return [x + cell.product(h, kernel[some, gate, units], 0) for gate, x in enumerate(sums)]

    biases = (bias[gate, units].astype(jnp.float32)[None] for gate in range(bias.shape[0]))
    sums = _over_units(kernel.shape[0], add, [jnp.broadcast_to(b, (ROWS, UNITS)) for b in biases])
    for products, (gate, value) in itertools.product(saved, enumerate(sums)):
        products[t, rows, gate, units] = value.astype(products.dtype)
    for part, value in enumerate(
        cell.step(real[t, rows], _gates(inputs, t), sums, _parts(states, t))
    ):
        states[part, t + 1, rows, units] = value.astype(states.dtype)


def _backward_step(
    cell: Cell, t: Array, given: Sequence[Ref], by_states: Ref, by_inputs: Ref, by_products: Ref
) -> None:
    """`by_states[t + 1]` still lacks what comes back through the next step's products."""
    (inputs, kernel, real, states, products), (rows, units) = given, _tile()

    def add(some: Any, total: Array) -> Array:
        for gate in range(kernel.shape[1]):
            total += cell.product(
                by_products[t + 1, rows, gate, some], kernel[units, gate, some], 1
            )
        return total

    by_h, *others = _parts(by_states, t + 1)
    step = functools.partial(cell.step, real[t, rows])
    backward = jax.vjp(step, _gates(inputs, t), _gates(products, t), _parts(states, t))[1]
    *by_gates, by_old = backward((_over_units(kernel.shape[0], add, by_h), *others))
    for ref, values in zip((by_inputs, by_products), by_gates, strict=True):
        for gate, value in enumerate(values):
            ref[t, rows, gate, units] = value.astype(ref.dtype)
    for part, (own, later) in enumerate(zip(_parts(by_states, t), by_old, strict=True)):
        by_states[part, t, rows, units] = (own + later).astype(by_states.dtype)


def _each_step(
    body: Callable[..., None], given: Sequence[Array], updated: Sequence[Array], *, reverse: bool
) -> list[Array]:
    """Launch `body(t, given, *updated)` for each step. The launch itself gives the next `t`."""
    (steps, rows, _, units), first = given[0].shape, len(given) + 1

    def kernel(now: Ref, *refs: Ref) -> None:
        following, *own = refs[-1 - len(updated) :]
        body(now[0], refs[: len(given)], *own)
        following[...] = now[...] + (-1 if reverse else 1)

    carry = [jnp.full(1, (steps - 1) * reverse, jnp.int32), *updated]
    launch = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry],
        grid=(rows // ROWS, units // UNITS),
        input_output_aliases={first + i: 1 + i for i in range(len(updated))},
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=INTERPRET,
    )

    def step(carry: list[Array], _: None) -> tuple[list[Array], None]:
        return list(launch(carry[0], *given, *carry[1:])), None

    return jax.lax.scan(step, carry, length=steps, unroll=1 if INTERPRET else _UNROLL)[0][1:]


def _run(cell: Cell, given: Sequence[Array], first: Array, *products: Array) -> list[Array]:
    empty = jnp.pad(first[:, None], ((0, 0), (0, len(given[0])), (0, 0), (0, 0)))
    return _each_step(
        functools.partial(_forward_step, cell), given, (empty, *products), reverse=False
    )


def _forward(
    cell: Cell, inputs: Array, kernel: Array, bias: Array, first: Array, real: Array
) -> tuple[Array, tuple[Array, ...]]:
    states, products = _run(cell, (inputs, kernel, bias, real), first, jnp.zeros_like(inputs))
    return states, (inputs, kernel, real, states, products)


def _backward(cell: Cell, saved: tuple[Array, ...], by_states: Array) -> tuple[Array | None, ...]:
    inputs, kernel, _, states, _ = saved
    one_more = jnp.zeros((len(inputs) + 1, *inputs.shape[1:]), inputs.dtype)
    body, updated = (
        functools.partial(_backward_step, cell),
        (by_states, jnp.zeros_like(inputs), one_more),
    )
    by_states, by_inputs, by_products = _each_step(body, saved, updated, reverse=True)
    product = functools.partial(jnp.einsum, precision=cell.precision)
    by_first = by_states[:, 0].at[0].add(product("rgu,kgu->rk", by_products[0], kernel))
    by_kernel = product("trk,trgu->kgu", states[0], by_products)
    return by_inputs, by_kernel, by_products.sum((0, 1)), by_first, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def states(
    cell: Cell, inputs: Array, kernel: Array, bias: Array, first: Array, real: Array
) -> Array:
    """The state before each step and after the last, from the `first`, `(parts, rows, units)`."""
    return _run(cell, (inputs, kernel, bias, real), first)[0]


states.defvjp(_forward, _backward)
