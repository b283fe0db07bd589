"""The layers that look back in time, each as a step that keeps what it will need again.

A step gets a chunk of each row's positions. The real ones come first, so no real position sees
padding, and what padding writes to a cache is overwritten before it can be read.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Arrays, Site
from axonal.nn.layer import Layer
from axonal.nn.layers.attention import Attention
from axonal.nn.layers.convolution import Conv, DepthwiseConv, convolve
from axonal.nn.layers.positions import LearnedPositions, Positions, RotaryPositions
from axonal.nn.layers.recurrent import Carry, Recurrent
from axonal.nn.scope import Scope
from axonal.nn.transforms.quantization import Int8, int8_scope

Cache = tuple[Array, ...]
"""Arrays that start with the batch axis. Given an empty one, a step makes its first, of zeros."""


class Chunk(NamedTuple):
    """Where each row's positions start, how many are real, and how many a cache has room for."""

    starts: Array
    counts: Array
    capacity: int

    def positions(self, length: int) -> Array:
        return self.starts[:, None] + jnp.arange(length, dtype=jnp.int32)[None]


Step = Callable[[Site[Any], Cache, Chunk], tuple[Arrays, Cache]]


def _write(old: Array, new: Array, starts: Array, axis: int) -> Array:
    """A cache with each row's chunk in its place on an axis."""

    def one(row: Array, cache: Array) -> Array:
        corner = [row, *(starts[row] if n == axis else zero for n in range(1, cache.ndim))]
        return jax.lax.dynamic_update_slice(cache, jax.lax.dynamic_index_in_dim(new, row), corner)

    zero = jnp.zeros((), jnp.int32)
    written: Array = jax.lax.fori_loop(zero, len(old), one, old) if len(old) > 1 else one(zero, old)
    return written


def _attention(site: Site[Attention], cache: Cache, chunk: Chunk) -> tuple[Array, Cache]:
    query, key, value, _ = site.layer.by_head(site.scope, *site.inputs[:3])
    (batch, length, groups, _), room = key.shape, chunk.capacity
    # Keys have their positions before their features and values after, as the products read them.
    keys, values = cache or (
        jnp.zeros((batch, groups, room, key.shape[3]), key.dtype),
        jnp.zeros((batch, groups, value.shape[3], room), value.dtype),
    )
    keys = _write(keys, key.transpose(0, 2, 1, 3), chunk.starts, 2)
    values = _write(values, value.transpose(0, 2, 3, 1), chunk.starts, 3)
    # Without the barrier XLA repeats the update in each reader, and copies the cache for that.
    keys, values = jax.lax.optimization_barrier((keys, values))
    allowed = chunk.positions(length)[..., None] >= jnp.arange(room, dtype=jnp.int32)[None, None]
    key, value = keys.transpose(0, 2, 1, 3), values.transpose(0, 3, 1, 2)
    y = site.layer.mix(site.scope, query / math.sqrt(query.shape[-1]), key, value, allowed)
    return y.reshape(batch, length, -1), (keys, values)


def _positions(site: Site[Positions], cache: Cache, chunk: Chunk) -> tuple[Array, Cache]:
    x = site.inputs[0]
    last = jnp.maximum(chunk.starts + chunk.counts - 1, 0)[:, None]
    return site.layer.at(site.scope, x, jnp.minimum(chunk.positions(x.shape[1]), last)), ()


def _recurrence(site: Site[Recurrent], cache: Cache, chunk: Chunk) -> tuple[Arrays, Cache]:
    kept: list[Carry] = []

    def recur(scope: Scope, x: Array, first: Carry, _: object) -> tuple[Carry, Array]:
        rest = tuple(range(1, x.ndim - 1))
        begun = jnp.expand_dims(chunk.starts > 0, rest)
        carry = tuple(jnp.where(begun, a, b) for a, b in zip(cache or first, first, strict=True))
        real = jnp.arange(len(x), dtype=jnp.int32)[:, None] < chunk.counts[None]
        carry, outputs = site.layer.recur(scope, x, carry, real.reshape(len(x), *begun.shape))
        kept.append(carry)
        return carry, outputs

    return site.layer.run(site.scope, site.inputs[0], site.inputs[1:], recur), kept[0]


def _convolution(
    site: Site[Conv | DepthwiseConv], cache: Cache, chunk: Chunk
) -> tuple[Array, Cache]:
    (x,), geometry = site.inputs, site.layer.geometry(site.inputs[0].shape)
    reach = geometry.spans[0] - 1
    (earlier,) = cache or (jnp.zeros((len(x), reach, *x.shape[2:]), x.dtype),)
    joined = jnp.concatenate([earlier, x], 1)
    kernel, bias = site.layer.variables(site.scope, x)
    y = convolve(joined, kernel, geometry._replace(padding=((0, 0), *geometry.padding[1:])))
    latest = jax.vmap(functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=reach))
    return y if bias is None else y + bias, (latest(joined, chunk.counts),)


# By `forward`, since a subclass with its own may compute something else.
_STEPS: dict[object, Step] = {
    Attention.forward: _attention,
    LearnedPositions.forward: _positions,
    RotaryPositions.forward: _positions,
    Recurrent.forward: _recurrence,
    Conv.forward: _convolution,
    DepthwiseConv.forward: _convolution,
}


def unwrapped(layer: Layer) -> Layer:
    """The layer that says what is computed, however its weights are stored."""
    return layer.layer if isinstance(layer, Int8) else layer


def step_of(layer: Layer) -> Step | None:
    """How a layer of this kind goes on from its cache, if it has one."""
    step = _STEPS.get(type(unwrapped(layer)).forward)
    if step is None or not isinstance(layer, Int8):
        return step
    return lambda site, *rest: step(Site(layer.layer, int8_scope(site.scope), site.inputs), *rest)
