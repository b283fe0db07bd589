"""Attention as batched matrix products, in which only the small operands are ever transposed."""

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels import blockwise
from axonal.nn.kernels.cpu.barriers import barrier, transposed
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention
from axonal.nn.scope import Scope

_Saved = tuple[Array, Array, Array, Array, Array, Array | None]


def _accepts(site: Site[Attention]) -> bool:
    """The full dtype, without dropout or grouped queries."""
    scope, (query, key, _) = site.scope, site.inputs
    dropping = scope.training and site.layer.dropout
    return not dropping and scope.dtype == scope.full and query.shape[-1] == key.shape[-1]


def _mix(
    scope: Scope, query: Array, key: Array, value: Array, allowed: Array | None, kept: None = None
) -> Array:
    y: Array = _attend(query[:, :, :, 0], key, value, allowed)
    return y


def _run(site: Site[Attention]) -> Array:
    def attend(scope: Scope, query: Array, key: Array, value: Array, real: Array | None) -> Array:
        allowed = site.layer.allowed(real, jnp.arange(query.shape[1]), key.shape[1])
        return _mix(scope, query, key, value, allowed)

    return site.layer.run(site.scope, *site.inputs, attend=attend)


KERNEL = Kernel("attention", Chain(Attention), _run, _accepts, by_device=True)
LONG = Kernel(
    "long_attention",
    Chain(Attention),
    lambda site: blockwise.run(site, _mix),
    lambda site: _accepts(site) and blockwise.accepts(site),
    by_device=True,
)


def _by_head(x: Array) -> Array:
    """`(batch, positions, heads, size)` to `(batch, heads, positions, size)`, or back."""
    return transposed(x, (0, 2, 1, 3))


def _rows_by_rows(a: Array, b: Array) -> Array:
    return barrier(jnp.einsum("bhqd,bhkd->bhqk", a, b))


def _forward(query: Array, key: Array, value: Array, allowed: Array | None) -> tuple[Array, _Saved]:
    key, value = _by_head(key), _by_head(value)
    logits = _rows_by_rows(_by_head(query), key)
    if allowed is not None:
        logits = barrier(jnp.where(allowed[:, None], logits, jnp.finfo(logits.dtype).min / 4))
    raised = barrier(jnp.exp(logits - barrier(logits.max(-1, keepdims=True))))
    weights = barrier(raised * barrier(1 / raised.sum(-1, keepdims=True)))
    y = barrier(weights @ value)
    return _by_head(y), (query, key, value, weights, y, allowed)


def _backward(saved: _Saved, grad: Array) -> tuple[Array, Array, Array, None]:
    query, key, value, weights, y, allowed = saved
    by_y = _by_head(grad)
    # The softmax's gradient needs sum(weights * by_weights) over the keys. That equals
    # sum(y * by_y) over a head's features, which is the shorter sum.
    expected = barrier((by_y * y).sum(-1, keepdims=True))
    by_logits = weights * (_rows_by_rows(by_y, value) - expected)
    by_logits = barrier(by_logits if allowed is None else jnp.where(allowed[:, None], by_logits, 0))

    def over_queries(x: Array, scores: Array) -> Array:
        return transposed(transposed(x, (0, 2, 3, 1)) @ scores, (0, 3, 1, 2))

    by_query = _by_head(by_logits @ key)
    return by_query, over_queries(query, by_logits), over_queries(grad, weights), None


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, allowed: Array | None) -> Array:
    return _forward(query, key, value, allowed)[0]


_attend.defvjp(_forward, _backward)
