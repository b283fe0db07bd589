"""Layers that tell the positions of `(batch, time, features)` apart."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import ShapeError
from axonal.core.options import is_number
from axonal.nn.host_arrays import HostArray
from axonal.nn.initializers import Init
from axonal.nn.layers import attention_pairs
from axonal.nn.layers.attention import OnSequences
from axonal.nn.layers.shape import as_tuple
from axonal.nn.node import Node
from axonal.nn.scope import Scope


class Positions(OnSequences):
    """A function of each step's features and of its position."""

    def positions(self, scope: Scope, x: Array) -> Array:
        """Each step's place among the real ones, so that padding on the left shifts nothing."""
        real = self.real_steps(scope, x)
        if real is None:
            return jnp.arange(x.shape[1], dtype=jnp.int32)[None]
        return jnp.cumsum(real, 1, jnp.int32) - real.astype(jnp.int32)

    def at(self, scope: Scope, x: Array, positions: Array) -> Array:
        """The result for steps at these positions, `(batch or 1, time)`."""
        raise NotImplementedError


class LearnedPositions(Positions):
    """Adds a learned vector for each position, counting real positions only.

    With `layer(x, segments=numbers)`, each of the sequences that are packed in a row starts at 0.

    Attributes:
        offset: The rows of the table before that of the first position, as RoBERTa has two.
    """

    max_length: int
    embedding_init: Init = "uniform"
    offset: int = dataclasses.field(default=0, kw_only=True)

    computes_in = "full"

    def check(self) -> None:
        self.require_positive("max_length")
        self.require("offset", self.offset >= 0, "at least 0")

    def __call__(self, *inputs: Node, segments: Node | None = None) -> Node:
        """Add this layer to the graph. `segments` is as for `Attention`."""
        return super().__call__(*inputs, *[segments] if segments else [])

    def forward(self, scope: Scope, x: Array, segments: Array | None = None) -> Array:
        positions = self.positions(scope, x)
        length = x.shape[1]
        if segments is not None:
            positions = scope.index(self._in_segments(scope, x, segments), self.max_length)
        elif not isinstance(length, int):  # An exported model learns the length when it runs.
            positions = scope.index(positions, self.max_length)
        elif length > self.max_length:
            raise ShapeError(
                f"the sequence has {length} positions, but max_length is {self.max_length}. "
                "Shorten the sequences or, in a new model, raise max_length."
            )
        return self.at(scope, x, positions)

    def at(self, scope: Scope, x: Array, positions: Array) -> Array:
        shape = self.offset + self.max_length, x.shape[2]
        table = scope.param("embedding", shape, self.embedding_init)[self.offset :]
        return x + table.at[positions].get(mode="promise_in_bounds")

    def _in_segments(self, scope: Scope, x: Array, segments: Array) -> Array:
        """The number of earlier real steps of each step's own sequence, and 0 for padding."""
        if attention_pairs.require("segments", segments).shape != x.shape[:2]:
            raise ShapeError("segments= needs a number for each position.")
        steps = jnp.arange(x.shape[1])
        real = self.real_steps(scope, x)
        before = (segments[:, :, None] == segments[:, None]) & (steps[:, None] > steps[None])[None]
        if real is not None:
            before &= real[:, None] & real[:, :, None]
        return before.sum(-1, dtype=jnp.int32)


class RotaryPositions(Positions):
    """Turns pairs of features by angles that grow with the position, counting real ones only.

    Applied to queries and keys, it makes their products depend on the distance between them.

    Attributes:
        heads: The number of heads that share the last axis. Each is turned alike.
        base: Pair `i` of a head of size `n` turns by `base ** (-2 * i / n)` per position.
        interleaved: Whether neighbours form the pairs, in place of a head's two halves.
        stretch: For a longer context, the factor by which all pairs, or each, turn more slowly.
    """

    heads: int = 1
    base: float = 10000.0
    interleaved: bool = False
    stretch: float | tuple[float, ...] = 1.0

    computes_in = "input"

    def check(self) -> None:
        self.require_positive("heads")
        self.require("base", 0 < self.base < math.inf, "above 0")
        valid = all(is_number(factor) and factor > 0 for factor in as_tuple(self.stretch))
        self.require("stretch", valid, "a number above 0, or one for each pair")

    def forward(self, scope: Scope, x: Array) -> Array:
        return self.at(scope, x, self.positions(scope, x))

    def at(self, scope: Scope, x: Array, positions: Array) -> Array:
        pairs, remainder = divmod(x.shape[2], 2 * self.heads)
        if remainder:
            raise ShapeError(f"the width must split into {self.heads} head(s) of an even size.")
        if np.shape(self.stretch) not in ((), (pairs,)):
            raise ShapeError(f"a head has {pairs} pairs, so stretch needs that many factors.")
        frequencies = (self.base ** -(np.arange(pairs) / pairs) / self.stretch).astype(scope.full)
        angles = positions.astype(scope.full)[..., None, None] * frequencies[None, None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        axis, head = (-1, (pairs, 2)) if self.interleaved else (-2, (2, pairs))
        split = x.astype(scope.full).reshape(*x.shape[:2], self.heads, *head)
        a, b = jnp.unstack(split, axis=axis)
        rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis)
        return rotated.reshape(x.shape).astype(scope.dtype)


class RelativePositionBias(OnSequences):
    """A learned `bias=` for attention, by the distance from each query to each key.

    It gives `(1, heads, time, time)` for a sequence, of which it reads only the length.

    Attributes:
        buckets: The learned numbers of a head, half for each direction. Of those, half are for one
            distance each, and the rest for ranges that grow geometrically.
        max_distance: All distances from here on share a bucket.
        causal: Whether all the buckets are for earlier keys, which alone causal attention sees.

    References:
        Raffel et al., 2020: <https://arxiv.org/abs/1910.10683>
    """

    heads: int
    buckets: int = 32
    max_distance: int = 128
    embedding_init: Init = "uniform"
    causal: bool = dataclasses.field(default=False, kw_only=True)

    computes_in = "full"
    mixed_axes = ()

    def check(self) -> None:
        self.require_positive("heads", "buckets")
        self.require("buckets", self.buckets % 4 == 0, "a multiple of 4")
        self.require("max_distance", self.max_distance > self._exact, f"above {self._exact}")

    @property
    def _exact(self) -> int:
        """How many distances in a direction have a bucket to themselves."""
        return self.buckets // (2 if self.causal else 4)

    def forward(self, scope: Scope, x: Array) -> Array:
        self.real_steps(scope, x)
        return self.rows(scope, jnp.arange(x.shape[1], dtype=jnp.int32)[None], x.shape[1])

    def rows(self, scope: Scope, queries: Array, keys: int) -> Array:
        """`(batch, heads, queries, keys)`, for queries at the positions `(batch, queries)`."""
        table = scope.param("embedding", (self.buckets, self.heads), self.embedding_init)
        far = self.max_distance
        offsets = jnp.arange(keys, dtype=jnp.int32)[None, None] - queries[..., None]
        by_offset = table.take(self._buckets(), 0, mode="clip").T
        return by_offset.take(jnp.clip(offsets, -far, far) + far, 1, mode="clip").swapaxes(0, 1)

    def _buckets(self) -> HostArray:
        """The bucket of each key from `max_distance` before its query to as far after it."""
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        offsets = np.minimum(offsets, 0) if self.causal else offsets
        distances, exact = np.abs(offsets), self._exact
        reach = np.log(np.maximum(distances / exact, 1)) / np.log(self.max_distance / exact)
        # A distance at the very start of a range must not be rounded into the one before.
        ranges = np.minimum(np.floor(reach * exact + 1e-9), exact - 1)
        buckets = np.minimum(distances, exact) + ranges + 2 * exact * (offsets > 0)
        return np.asarray(buckets, np.int32)
