"""Control over what XLA's CPU backend stores, and work cut into blocks that fit its caches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def barrier(value: T) -> T:
    """A value that is computed once. Otherwise XLA may redo it inside each consumer's loop."""
    result: T = jax.lax.optimization_barrier(value)
    return result


def transposed(x: Array, axes: tuple[int, ...] = (1, 0)) -> Array:
    """A transpose that is carried out, and not left to each consumer as a change of layout."""
    moved = barrier(x).transpose(axes)
    return barrier(moved.reshape(-1)).reshape(moved.shape)


def block_size(rows: int, limit: int) -> int:
    """A number of rows up to `limit`, and at least 1, that divides `rows` if one comes near."""
    limit = max(1, min(rows, limit))
    return next((size for size in range(limit, limit // 2, -1) if rows % size == 0), limit)


def over_blocks(
    function: Callable[[Any], tuple[Any, Any]], rows: Any, size: int
) -> tuple[Any, Any]:
    """Apply `function: rows -> (summand, output)` to blocks of rows, one after another.

    Args:
        function: What to do with one block.
        rows: A pytree of arrays whose first axes have one length.
        size: The number of rows in a block. Those left over make a last, shorter one.

    Returns:
        The sum of the summands, and the outputs joined on their first axis.
    """
    count = len(jax.tree.leaves(rows)[0])
    if size >= count:
        return function(rows)
    once, even = jax.jit(function, inline=True), count - count % size  # Traced once for two uses.
    blocks = jax.tree.map(lambda x: x[:even].reshape(-1, size, *x.shape[1:]), rows)
    specs = jax.eval_shape(once, jax.tree.map(lambda x: x[0], blocks))[0]

    def add(total: Any, block: Any) -> tuple[Any, Any]:
        summand, output = once(block)
        return jax.tree.map(jnp.add, total, summand), output

    total, outputs = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, specs), blocks)
    outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)
    if even < count:
        total, last = add(total, jax.tree.map(lambda x: x[even:], rows))
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return total, outputs
