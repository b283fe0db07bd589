"""Attention in blocks of queries, each of which stays on one core."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation, in_float32
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention


@dataclasses.dataclass(frozen=True)
class _Attend(Operation):
    """Takes `query`, `key` and `value`, each `(batch, positions, heads, size)`, and gives `y`.

    `real`, if given, is 1 at the keys that count and 0 at the others.
    """

    causal: bool
    scale: float

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        outputs = {"y": (*given["query"].shape[:3], given["value"].shape[3])}
        return library.call("attention", given, outputs, _flops(given), **vars(self)), {}

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        names, inputs = ("query", "key", "value"), given | {"by_y": grads["y"]}
        outputs = {f"by_{name}": given[name].shape for name in names}
        found = library.call("attention_backward", inputs, outputs, 2 * _flops(given), **vars(self))
        return dict(zip(names, found.values(), strict=True))

    def plain(self, given: Named) -> Named:
        query, real = given["query"], given.get("real")
        shared = query.shape[2] // given["key"].shape[2]
        key, value = (jnp.repeat(given[name], shared, 2) for name in ("key", "value"))
        allowed = jnp.ones((1, 1, query.shape[1], key.shape[1]), bool)
        allowed = jnp.tril(allowed) if self.causal else allowed
        allowed = allowed if real is None else allowed & (real[:, None, None] > 0)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * self.scale
        weights = jax.nn.softmax(jnp.where(allowed, scores, jnp.finfo(scores.dtype).min / 4))
        return {"y": jnp.einsum("bhqk,bkhd->bqhd", jnp.where(allowed, weights, 0), value)}


def _flops(given: Named) -> int:
    scores = math.prod(given["query"].shape[:3]) * given["key"].shape[1]
    return scores * (2 * given["key"].shape[3] + 2 * given["value"].shape[3] + 5)


def _accepts(site: Site[Attention]) -> bool:
    plain = len(site.inputs) == 3 and in_float32(site)
    return plain and not (site.scope.training and site.layer.dropout)


def _run(site: Site[Attention]) -> Array:
    query, key, value, real = site.layer.by_head(site.scope, *site.inputs)
    operation = _Attend(site.layer.causal, query.shape[-1] ** -0.5)
    real = None if real is None else jnp.broadcast_to(real, key.shape[:2]).astype(key.dtype)
    y = operation(query=jax.lax.collapse(query, 2, 4), key=key, value=value, real=real)["y"]
    return jax.lax.collapse(y, 2)


KERNEL = Kernel(
    "native_attention", Chain(Attention), _run, _accepts, by_device=True, present=library.available
)
