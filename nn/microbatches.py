"""Microbatches: a batch's rows in runs of equal size, which are worked on one after another."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

Rows = TypeVar("Rows")
Sum = TypeVar("Sum")
Output = TypeVar("Output")


def microbatch_size(rows: int, limit: int) -> int:
    """A number of rows up to `limit`, and at least 1, that divides `rows` if one comes near."""
    limit = max(1, min(rows, limit))
    return next((size for size in range(limit, limit // 2, -1) if rows % size == 0), limit)


def over_microbatches(
    function: Callable[[Rows], tuple[Sum, Output]], rows: Rows, size: int
) -> tuple[Sum, Output]:
    """Apply `function: rows -> (summand, output)` to each microbatch in turn.

    Args:
        function: What to do with one microbatch.
        rows: A pytree of arrays whose first axes have one length.
        size: The number of rows in a microbatch. Those left over make a last, shorter one.

    Returns:
        The sum of the summands, and the outputs joined on their first axis.
    """
    count = len(jax.tree.leaves(rows)[0])
    if size >= count:
        return function(rows)
    once, even = jax.jit(function, inline=True), count - count % size  # Traced once for two uses.
    stacked = jax.tree.map(lambda x: x[:even].reshape(-1, size, *x.shape[1:]), rows)
    specs = jax.eval_shape(once, jax.tree.map(lambda x: x[0], stacked))[0]

    def add(total: Sum, microbatch: Rows) -> tuple[Sum, Output]:
        summand, output = once(microbatch)
        return jax.tree.map(jnp.add, total, summand), output

    total, outputs = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, specs), stacked)
    outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)
    if even < count:
        total, last = add(total, jax.tree.map(lambda x: x[even:], rows))
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return total, outputs
