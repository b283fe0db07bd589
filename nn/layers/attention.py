"""Attention and positions, on sequences of shape `(batch, time, features)`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.errors import ShapeError
from axonal.nn.initializers import Init
from axonal.nn.layer import Layer
from axonal.nn.precision import DType
from axonal.nn.scope import Scope

_SCORES = "bqghd,bkgd->bghqk"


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
    change = scores(d_query, key) + scores(query, d_key)
    return _logits(query, key, full, precision), change.astype(full)


class _OnSequences(Layer):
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

    def positions(self, scope: Scope, x: Array) -> Array:
        """Each step's place among the real ones, so that padding on the left shifts nothing."""
        real = self.real_steps(scope, x)
        if real is None:
            return jnp.arange(x.shape[1], dtype=jnp.int32)[None]
        return jnp.cumsum(real, 1, jnp.int32) - real.astype(jnp.int32)


class Attention(_OnSequences):
    """Scaled dot-product attention with no parameters: `Attention(heads)(query, key, value)`.

    The query is `(batch, queries, heads * size)` and the key `(batch, keys, groups * size)`. With
    fewer groups than heads, neighbouring heads share a key and a value. The result is
    `(batch, queries, heads * value_size)`. Masked keys get no weight, and a query with no key to
    look at gives zeros. The softmax is computed in full precision.

    Attributes:
        causal: Whether a position sees only itself and earlier ones.
        dropout: The share of attention weights that training drops.
    """

    heads: int
    causal: bool = False
    dropout: float = 0.0

    def check(self) -> None:
        self.require_positive("heads")
        self.require("dropout", 0 <= self.dropout < 1, "at least 0 and below 1")

    def forward(self, scope: Scope, query: Array, key: Array, value: Array) -> Array:
        return self.run(scope, query, key, value, attend=self.attend)

    def run(self, scope: Scope, *inputs: Array, attend: Callable[..., Array]) -> Array:
        """`forward`, with `attend` or a faster equivalent for the products."""
        query, key, value, real = self.by_head(scope, *inputs)
        y = attend(scope, query / math.sqrt(query.shape[-1]), key, value, real)
        y = y.reshape(*query.shape[:2], -1)
        if real is None:
            return y
        sees = jnp.cumsum(real, 1, jnp.int32) > 0 if self.causal else real.any(1, keepdims=True)
        return jnp.where(sees[..., None], y, 0)

    def by_head(
        self, scope: Scope, query: Array, key: Array, value: Array
    ) -> tuple[Array, Array, Array, Array | None]:
        """The checked inputs in the shapes that `attend` takes, and which keys are real."""
        masks = [self.real_steps(scope, x, n) for n, x in enumerate((query, key, value))]
        size, groups = self._head_size_and_groups(query, key, value)
        (batch, queries), keys = query.shape[:2], key.shape[1]
        real = None
        for mask in masks[1:]:
            if mask is not None:
                real = mask if real is None else real & mask
                # A weight of 0 would not cancel padding that overflowed.
                key, value = (jnp.where(mask[..., None], x, 0) for x in (key, value))

        key, value = (x.reshape(batch, keys, groups, -1) for x in (key, value))
        return query.reshape(batch, queries, groups, -1, size), key, value, real

    def attend(
        self, scope: Scope, query: Array, key: Array, value: Array, real: Array | None
    ) -> Array:
        """Mix values for scaled queries, `(batch, queries, groups, heads / groups, size)`."""
        (batch, queries, *heads, _), keys = query.shape, key.shape[1]
        drops = scope.training and self.dropout
        kept = scope.bernoulli(1 - self.dropout, (batch, *heads, queries, keys)) if drops else None
        allowed = self.allowed(real, jnp.arange(queries), keys)
        return self.mix(scope, query, key, value, allowed, kept)

    def allowed(self, real: Array | None, queries: Array, keys: int) -> Array | None:
        """Which keys the queries at these positions see, as `(batch, queries, keys)`, or all."""
        earlier = queries[None, :, None] >= jnp.arange(keys)[None, None] if self.causal else None
        if real is None:
            return earlier
        return real[:, None] if earlier is None else earlier & real[:, None]

    def mix(
        self,
        scope: Scope,
        query: Array,
        key: Array,
        value: Array,
        allowed: Array | None,
        kept: Array | None,
    ) -> Array:
        """`attend`, given which weights are allowed, and which of them dropout has kept."""
        logits = _logits(query, key, scope.full, jax.default_matmul_precision.value)
        if allowed is not None:
            logits = jnp.where(allowed[:, None, None], logits, jnp.finfo(scope.full).min / 4)
        weights = jax.nn.softmax(logits).astype(scope.dtype)
        if kept is not None:
            weights = jnp.where(kept, weights / (1 - self.dropout), 0)
        return jnp.einsum("bghqk,bkgd->bqghd", weights, value)

    def _head_size_and_groups(self, query: Array, key: Array, value: Array) -> tuple[int, int]:
        if key.shape[1] != value.shape[1]:
            raise ShapeError("the key and the value need the same length.")
        if self.causal and query.shape[1] != key.shape[1]:
            raise ShapeError("with causal=True the query and the key need the same length.")
        size, left = divmod(query.shape[2], self.heads)
        if left:
            raise ShapeError(f"the query's width must be a multiple of {self.heads} heads.")
        groups, left = divmod(key.shape[2], size)
        if left or self.heads % groups or value.shape[2] % groups:
            raise ShapeError(
                f"heads have size {size}, so the key's width must be {size} times a divisor of "
                f"{self.heads}, and the value's width a multiple of that divisor."
            )
        return size, groups


class LearnedPositions(_OnSequences):
    """Adds a learned vector for each position, counting real positions only."""

    max_length: int
    embedding_init: Init = "uniform"

    computes_in = "full"

    def check(self) -> None:
        self.require_positive("max_length")

    def forward(self, scope: Scope, x: Array) -> Array:
        positions, length = self.positions(scope, x), x.shape[1]
        if not isinstance(length, int):  # An exported model learns the length when it runs.
            positions = scope.index(positions, self.max_length)
        elif length > self.max_length:
            raise ShapeError(
                f"the sequence has {length} positions, but max_length is {self.max_length}. "
                "Shorten the sequences, or raise max_length."
            )
        table = scope.param("embedding", (self.max_length, x.shape[2]), self.embedding_init)
        return x + table.at[positions].get(mode="promise_in_bounds")


class RotaryPositions(_OnSequences):
    """Turns pairs of features by angles that grow with the position, counting real ones only.

    Applied to queries and keys, it makes their products depend on the distance between them.

    Attributes:
        heads: The number of heads that share the last axis. Each is turned alike.
        base: Pair `i` of a head of size `n` turns by `base ** (-2 * i / n)` per position.
        interleaved: Whether neighbours form the pairs, in place of a head's two halves.
    """

    heads: int = 1
    base: float = 10000.0
    interleaved: bool = False

    computes_in = "input"

    def check(self) -> None:
        self.require_positive("heads")
        self.require("base", 0 < self.base < math.inf, "above 0")

    def forward(self, scope: Scope, x: Array) -> Array:
        positions = self.positions(scope, x).astype(scope.full)
        pairs, left = divmod(x.shape[2], 2 * self.heads)
        if left:
            raise ShapeError(f"the width must split into {self.heads} head(s) of an even size.")
        speeds = (self.base ** -(np.arange(pairs) / pairs)).astype(scope.full)
        angles = positions[..., None, None] * speeds[None, None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        axis, head = (-1, (pairs, 2)) if self.interleaved else (-2, (2, pairs))
        split = x.astype(scope.full).reshape(*x.shape[:2], self.heads, *head)
        a, b = jnp.unstack(split, axis=axis)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis)
        return turned.reshape(x.shape).astype(scope.dtype)
