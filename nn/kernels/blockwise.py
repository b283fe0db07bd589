"""Attention for a block of queries at a time, on any platform, in memory linear in the length.

The backward pass computes each block's scores again, so none are kept.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.attention_pairs import Pairs, kind_of
from axonal.nn.scope import Scope, coins

BLOCK = 256
_STAIRS = 4  # Causal blocks read only the keys up to the end of their stair.


def _accepts(site: Site[Attention]) -> bool:
    """Queries and keys that are both longer than two blocks, with no array over their pairs."""
    linear = all(kind_of(x) == "segments" for x in site.inputs[3:])
    return linear and min(x.shape[1] for x in site.inputs) > 2 * BLOCK


def _run(site: Site[Attention]) -> Array:
    return site.layer.run(site.scope, *site.inputs, attend=functools.partial(_attend, site.layer))


KERNEL = Kernel("blockwise_attention", Chain(Attention), _run, _accepts)


def _attend(
    layer: Attention,
    scope: Scope,
    query: Array,
    key: Array,
    value: Array,
    real: Array | None,
    pairs: Pairs[Array],
) -> Array:
    (batch, queries, *heads, size), keys = query.shape, key.shape[1]
    toss = coins(scope, 1 - layer.dropout) if scope.training and layer.dropout else None

    def block(seen: int, query_block: tuple[Array, Array]) -> Array:
        query, rows = query_block
        allowed = layer.allowed(
            None if real is None else real[:, :seen], rows, seen, pairs.segments
        )
        # Dropout goes by a weight's place among all of a row's, as in the plain definition.
        head = jnp.arange(math.prod(heads), dtype=jnp.uint32).reshape(*heads, 1, 1)
        lines = head * np.uint32(queries) + rows.astype(jnp.uint32).reshape(1, 1, -1, 1)
        places = lines * np.uint32(keys) + jnp.arange(seen, dtype=jnp.uint32).reshape(1, 1, 1, -1)
        kept = toss(places) if toss else None
        return layer.mix(scope, query, key[:, :seen], value[:, :seen], allowed, kept, pairs)

    count = math.ceil(queries / BLOCK)
    padded = jnp.pad(query, [(0, 0), (0, count * BLOCK - queries), (0, 0), (0, 0), (0, 0)])
    blocks = padded.reshape(batch, count, BLOCK, *heads, size).swapaxes(0, 1)
    rows, parts = np.arange(count * BLOCK, dtype=np.int32).reshape(count, BLOCK), []
    for stair in np.array_split(np.arange(count), min(count, _STAIRS) if layer.causal else 1):
        span = slice(stair[0], stair[-1] + 1)
        seen = min(keys, int(span.stop) * BLOCK) if layer.causal else keys
        again = jax.checkpoint(functools.partial(block, seen), prevent_cse=len(stair) == 1)
        parts.append(jax.lax.map(again, (blocks[span], rows[span])))
    return jnp.concatenate(parts).swapaxes(0, 1).reshape(batch, count * BLOCK, -1)[:, :queries]
