"""Running a dataset's augmentations on a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal.data import Batch
from axonal.nn.graph.shape_inference import explain


def augment(key: Array, batch: Batch, functions: Sequence[Callable[..., Any]]) -> Batch:
    """The batch with each example changed, by random bits of its own."""

    def example(row: Array, x: Any, y: Any) -> Any:
        for number, function in enumerate(functions):
            x, y = function(jax.random.fold_in(jax.random.fold_in(key, number), row), x, y)
        return x, y

    rows = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    try:
        x, y = jax.vmap(example)(rows, batch.x, batch.y)
    except Exception as error:
        raise explain(error, "an augmentation, (key, x, y) -> (x, y), failed") from error
    return Batch(x, y, batch.weight)
