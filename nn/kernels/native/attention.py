"""Attention in blocks of queries, each of which stays on one core."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn import noise
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation, has_native_dtype
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention
from axonal.nn.scope import coins


@dataclasses.dataclass(frozen=True)
class _Attend(Operation):
    """Takes `query`, `key` and `value`, each `(batch, positions, heads, size)`, and gives `y`.

    `real`, if given, is 1 at the keys that count and 0 at the others. With dropout, `coins` has
    the keys of `noise.Coins`.

    Attributes:
        threshold: That of the coins.
        kept_share: One less the rate of dropout.
    """

    causal: bool
    scale: float
    threshold: int | None = None
    kept_share: float = 1.0

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        outputs = {"y": (*given["query"].shape[:3], given["value"].shape[3])}
        return library.call("attention", given, outputs, _flops(given), **vars(self)), {}

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        names, inputs = ("query", "key", "value"), given | {"by_y": grads["y"]}
        outputs = {f"by_{name}": given[name].shape for name in names}
        results = library.call(
            "attention_backward", inputs, outputs, 2 * _flops(given), **vars(self)
        )
        return dict(zip(names, results.values(), strict=True))

    def plain(self, given: Named) -> Named:
        query, real = given["query"], given.get("real")
        shared = query.shape[2] // given["key"].shape[2]
        key, value = (jnp.repeat(given[name], shared, 2) for name in ("key", "value"))
        allowed = jnp.ones((1, 1, query.shape[1], key.shape[1]), bool)
        allowed = jnp.tril(allowed) if self.causal else allowed
        allowed = allowed if real is None else allowed & (real[:, None, None] > 0)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * self.scale
        weights = jax.nn.softmax(jnp.where(allowed, scores, jnp.finfo(scores.dtype).min / 4))
        if self.threshold is not None:
            toss = noise.Coins(given["coins"].view(jnp.uint32), self.threshold)
            weights = jnp.where(toss(noise.places(weights.shape[1:])), weights / self.kept_share, 0)
        return {"y": jnp.einsum("bhqk,bkhd->bqhd", jnp.where(allowed, weights, 0), value)}


def _flops(given: Named) -> int:
    scores = math.prod(given["query"].shape[:3]) * given["key"].shape[1]
    return scores * (2 * given["key"].shape[3] + 2 * given["value"].shape[3] + 5)


def on_cache(query: Array, keys: Array, values: Array, positions: Array) -> Array:
    """Attention of one position in each row, to the keys up to its own.

    Args:
        query: Already scaled, `(batch, 1, groups, heads / groups, size)`.
        keys: `(batch, groups, capacity, size)`.
        values: `(batch, groups, value_size, capacity)`.
        positions: `(batch,)`.
    """
    given = {"query": query.astype(jnp.float32), "keys": keys, "values": values}
    shape = *query.shape[:-1], values.shape[2]
    flops = 2 * query.shape[3] * (keys.size + values.size)
    y = library.call("cached_attention", given | {"positions": positions}, {"y": shape}, flops)["y"]
    return y.astype(query.dtype)


def _accepts(site: Site[Attention]) -> bool:
    return len(site.inputs) == 3 and has_native_dtype(site)


def _run(site: Site[Attention]) -> Array:
    query, key, value, real = site.layer.by_head(site.scope, *site.inputs)
    operation, keys = _Attend(site.layer.causal, query.shape[-1] ** -0.5), None
    if site.scope.training and site.layer.dropout:
        kept_share = 1.0 - site.layer.dropout
        toss = coins(site.scope, kept_share)
        operation = dataclasses.replace(operation, threshold=toss.threshold, kept_share=kept_share)
        keys = toss.keys.view(jnp.int32)
    real = None if real is None else jnp.broadcast_to(real, key.shape[:2]).astype(key.dtype)
    query = jax.lax.collapse(query, 2, 4)
    y = operation(query=query, key=key, value=value, real=real, coins=keys)["y"]
    return jax.lax.collapse(y, 2).astype(query.dtype)


KERNEL = Kernel(
    "native_attention", Chain(Attention), _run, _accepts, by_device=True, present=library.available
)
