"""Attention in blocks of queries, each of which stays on one core."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn import noise
from axonal.nn.kernels.kernel import Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation, has_native_dtype, native_kernel
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention
from axonal.nn.scope import coins


@dataclasses.dataclass(frozen=True)
class _Attend(Operation):
    """Takes `query`, `key` and `value`, each `(batch, positions, heads, size)`, and gives `y`.

    The other arrays are optional. `real` is 1 at the keys that count and 0 at the others. `bias`
    and `segments` are the layer's. With dropout, `coins` has the keys of `noise.Coins`.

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
        inputs = given | {"by_y": grads["y"]}
        outputs = {f"by_{name}": given[name].shape for name in ("query", "key", "value")}
        if "bias" in wanted:
            batch, queries, heads, _ = given["query"].shape
            outputs["by_bias"] = batch, heads, queries, given["key"].shape[1]
        flops = 2 * _flops(given)
        results = library.call("attention_backward", inputs, outputs, flops, **vars(self))
        gradients = {name.removeprefix("by_"): grad for name, grad in results.items()}
        if "bias" in wanted:
            shared = tuple(axis for axis, size in enumerate(given["bias"].shape) if size == 1)
            gradients["bias"] = gradients["bias"].sum(shared, keepdims=True)
        return gradients

    def plain(self, given: Named) -> Named:
        query, real = given["query"], given.get("real")
        shared = query.shape[2] // given["key"].shape[2]
        key, value = (jnp.repeat(given[name], shared, 2) for name in ("key", "value"))
        allowed = jnp.ones((1, 1, query.shape[1], key.shape[1]), bool)
        allowed = jnp.tril(allowed) if self.causal else allowed
        allowed = allowed if real is None else allowed & (real[:, None, None] > 0)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * self.scale
        if (segments := given.get("segments")) is not None:
            allowed &= segments[:, None, :, None] == segments[:, None, None]
        if (bias := given.get("bias")) is not None:
            scores, allowed = scores + bias, allowed & (bias != -jnp.inf)
        hidden = jnp.where(allowed.any(-1, keepdims=True), -jnp.inf, 0)
        weights = jax.nn.softmax(jnp.where(allowed, scores, hidden))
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
    sequences = dataclasses.replace(site, inputs=site.inputs[:3])
    return has_native_dtype(sequences) and not site.layer.slides(site.inputs[1].shape[1])


def _run(site: Site[Attention]) -> Array:
    query, key, value, real = site.layer.by_head(site.scope, *site.inputs[:3])
    bias, mask, segments = site.layer.pairs(query, key, *site.inputs[3:])
    if mask is not None:
        bias = jnp.where(mask[:, None], np.float32(0) if bias is None else bias, -jnp.inf)
    if segments is not None:
        segments = jnp.broadcast_to(segments, key.shape[:2]).astype(jnp.int32)
    operation, keys = _Attend(site.layer.causal, query.shape[-1] ** -0.5), None
    if site.scope.training and site.layer.dropout:
        kept_share = 1.0 - site.layer.dropout
        toss = coins(site.scope, kept_share)
        operation = dataclasses.replace(operation, threshold=toss.threshold, kept_share=kept_share)
        keys = toss.keys.view(jnp.int32)
    real = None if real is None else jnp.broadcast_to(real, key.shape[:2]).astype(key.dtype)
    query = jax.lax.collapse(query, 2, 4)
    masks = {"real": real, "bias": bias, "segments": segments}
    y = operation(False, query=query, key=key, value=value, coins=keys, **masks)["y"]
    return jax.lax.collapse(y, 2)


KERNEL = native_kernel("native_attention", Chain(Attention), _run, _accepts)
