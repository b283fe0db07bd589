"""Attention, on sequences of shape `(batch, time, features)`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ShapeError
from axonal.nn.layer import Layer
from axonal.nn.layers.attention_pairs import Pairs, TakesPairs, check_sizes, pairs_among
from axonal.nn.precision import DType
from axonal.nn.scope import Scope

_SCORES = "bqghd,bkgd->bghqk"  # Batch, queries, groups, heads of a group, depth, keys.
_NO_PAIRS = Pairs[Array]()


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _logits(query: Array, key: Array, full: DType, precision: str | None) -> Array:
    """`precision` is explicit, since the derivative may be traced after the layer has ended."""
    return jnp.einsum(_SCORES, query, key, precision=precision, preferred_element_type=full)


@_logits.defjvp
def _logits_jvp(
    full: DType, precision: str | None, inputs: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Left to itself, JAX would run the two products of the backward pass in the full dtype.
    (query, key), (d_query, d_key) = inputs, tangents
    scores = functools.partial(jnp.einsum, _SCORES, precision=precision)
    tangent = scores(d_query, key) + scores(query, d_key)
    return _logits(query, key, full, precision), tangent.astype(full)


def _both(first: Array | None, second: Array | None) -> Array | None:
    """The intersection of two masks, where `None` allows everything."""
    return second if first is None else first if second is None else first & second


class OnSequences(Layer):
    """A layer on `(batch, time, features)`."""

    floats_only = True
    mixes_rows = False

    def real_steps(self, scope: Scope, x: Array, position: int = 0) -> Array | None:
        """Check the input at `position`, and return its `(batch, time)` mask if it has one."""
        if x.ndim != 3:
            raise ShapeError("it needs (batch, time, features). Use nn.Reshape to get there.")
        mask = scope.mask(position)
        if mask is not None and mask.shape[2] != 1:
            raise ShapeError("only axis 1, the sequence, may have a mask.")
        return None if mask is None else mask[:, :, 0]


class Attention(OnSequences, TakesPairs):
    """Scaled dot-product attention with no parameters: `Attention(heads)(query, key, value)`.

    The query is `(batch, queries, heads * size)` and the key `(batch, keys, groups * size)`. With
    fewer groups than heads, neighbouring heads share a key and a value. The result is
    `(batch, queries, heads * value_size)`. Masked keys get no weight, and a query with no key to
    look at gives zeros. The softmax is computed in full precision.

    A call may add `bias=` to the scores, and restrict them by a pairwise `mask=`, or by the
    `segments=` of sequences that are packed in one row.

    Attributes:
        causal: Whether a position sees only itself and earlier ones.
        dropout: The share of attention weights that training drops.
        window: For a causal layer, how many of the latest positions one sees, with its own.
    """

    heads: int
    causal: bool = False
    dropout: float = 0.0
    window: int | None = dataclasses.field(default=None, kw_only=True)

    def check(self) -> None:
        self.require_positive("heads", "window")
        self.require("dropout", 0 <= self.dropout < 1, "at least 0 and below 1")
        self.require("window", self.causal or not self.window, "left out unless causal=True")

    def slides(self, keys: int) -> bool:
        """Whether the window may hide any of so many keys. In an export, that number varies."""
        return self.window is not None and not (isinstance(keys, int) and keys <= self.window)

    def forward(self, scope: Scope, query: Array, key: Array, value: Array, *pairs: Array) -> Array:
        return self.run(scope, query, key, value, *pairs, attend=self.attend)

    def run(self, scope: Scope, *inputs: Array, attend: Callable[..., Array]) -> Array:
        """`forward`, with `attend` or a faster equivalent for the products."""
        query, key, value, real = self.by_head(scope, *inputs[:3])
        pairs = self.pairs(query, key, *inputs[3:])
        y = attend(scope, query / math.sqrt(query.shape[-1]), key, value, real, pairs)
        y = y.reshape(*query.shape[:2], -1)
        if real is None:
            return y
        has_key = jnp.cumsum(real, 1, jnp.int32) > 0 if self.causal else real.any(1, keepdims=True)
        return jnp.where(has_key[..., None], y, 0)

    def pairs(self, query: Array, key: Array, *further: Array) -> Pairs[Array]:
        """The call's `bias`, `mask` and `segments`, checked against the query and the key."""
        pairs = pairs_among(further)
        check_sizes(pairs, query.shape[0], self.heads, query.shape[1], key.shape[1])
        return pairs

    def by_head(
        self, scope: Scope, query: Array, key: Array, value: Array
    ) -> tuple[Array, Array, Array, Array | None]:
        """The checked inputs in the shapes that `attend` takes, and which keys are real."""
        masks = [self.real_steps(scope, x, n) for n, x in enumerate((query, key, value))]
        size, groups = self._head_size_and_groups(query, key, value)
        batch, queries, _ = query.shape
        keys = key.shape[1]
        real = None
        for mask in masks[1:]:
            if mask is not None:
                real = _both(real, mask)
                # A weight of 0 would not cancel padding that overflowed.
                key, value = (jnp.where(mask[..., None], x, 0) for x in (key, value))

        key, value = (x.reshape(batch, keys, groups, -1) for x in (key, value))
        return query.reshape(batch, queries, groups, -1, size), key, value, real

    def attend(
        self,
        scope: Scope,
        query: Array,
        key: Array,
        value: Array,
        real: Array | None,
        pairs: Pairs[Array],
    ) -> Array:
        """The attention-weighted values, `(batch, queries, groups, heads / groups, value_size)`.

        Args:
            scope: The layer's scope.
            query: Already scaled, `(batch, queries, groups, heads / groups, size)`.
            key: `(batch, keys, groups, size)`.
            value: `(batch, keys, groups, value_size)`.
            real: `(batch, keys)`, false at padding, or `None`.
            pairs: The call's `bias`, `mask` and `segments`.
        """
        batch, queries, *heads, _ = query.shape
        keys = key.shape[1]
        drops = scope.training and self.dropout
        kept = scope.bernoulli(1 - self.dropout, (batch, *heads, queries, keys)) if drops else None
        allowed = self.allowed(real, jnp.arange(queries), keys, pairs.segments)
        return self.mix(scope, query, key, value, allowed, kept, pairs)

    def allowed(
        self, real: Array | None, queries: Array, keys: int, segments: Array | None = None
    ) -> Array | None:
        """Which keys the queries at these positions see, as `(batch, queries, keys)`, or all."""
        earlier = self.causal_mask(queries[None], keys) if self.causal else None
        allowed = _both(earlier, None if real is None else real[:, None])
        if segments is None:
            return allowed
        query_segments = segments.take(queries, 1, mode="clip")
        return _both(allowed, query_segments[:, :, None] == segments[:, None, :keys])

    def causal_mask(self, queries: Array, keys: int) -> Array:
        """The keys that a causal layer lets the positions `(batch or 1, queries)` see."""
        distances = queries[..., None] - jnp.arange(keys, dtype=jnp.int32)[None, None]
        return (distances >= 0) & (distances < self.window) if self.window else distances >= 0

    def mix(
        self,
        scope: Scope,
        query: Array,
        key: Array,
        value: Array,
        allowed: Array | None,
        kept: Array | None = None,
        pairs: Pairs[Array] = _NO_PAIRS,
    ) -> Array:
        """`attend` with its masks given.

        `allowed` broadcasts to `(batch, queries, keys)`. `kept` is the dropout mask of the
        attention weights, `(batch, groups, heads / groups, queries, keys)`.
        """
        logits = _logits(query, key, scope.full, jax.default_matmul_precision.value)
        allowed = _both(allowed, pairs.mask)
        allowed = None if allowed is None else allowed[:, None, None]
        if (bias := pairs.bias) is not None:
            heads = (1, 1) if bias.shape[1] == 1 else query.shape[2:4]
            bias = bias.reshape(bias.shape[0], *heads, *bias.shape[2:]).astype(scope.full)
            logits = logits + bias
            allowed = _both(allowed, bias != -jnp.inf)
        if allowed is not None:
            hidden = jnp.asarray(jnp.finfo(scope.full).min / 4, scope.full)
            if bias is not None:  # It may take every allowed key below any finite value.
                hidden = jnp.where(allowed.any(-1, keepdims=True), -jnp.inf, hidden)
            logits = jnp.where(allowed, logits, hidden)
        weights = jax.nn.softmax(logits).astype(scope.dtype)
        if (pairs.given or self.window) and allowed is not None:  # A query may have no key.
            weights = jnp.where(allowed, weights, 0)
        if kept is not None:
            weights = jnp.where(kept, weights / (1 - self.dropout), 0)
        return jnp.einsum("bghqk,bkgd->bqghd", weights, value)

    def _head_size_and_groups(self, query: Array, key: Array, value: Array) -> tuple[int, int]:
        if key.shape[1] != value.shape[1]:
            raise ShapeError("the key and the value need the same length.")
        if self.causal and query.shape[1] != key.shape[1]:
            raise ShapeError("with causal=True the query and the key need the same length.")
        size, remainder = divmod(query.shape[2], self.heads)
        if remainder:
            raise ShapeError(f"the query's width must be a multiple of {self.heads} heads.")
        groups, remainder = divmod(key.shape[2], size)
        if remainder or self.heads % groups or value.shape[2] % groups:
            raise ShapeError(
                f"heads have size {size}, so the key's width must be {size} times a divisor of "
                f"{self.heads}, and the value's width a multiple of that divisor."
            )
        return size, groups
