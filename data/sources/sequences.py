"""Sequences of unequal length, padded to one of a few lengths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from axonal.core.errors import ConfigError, DataError
from axonal.core.options import whole
from axonal.data.batch import Array, Batch, as_array, as_batch, checksum, portion, take
from axonal.data.dataset import Batches, Batching, Cut, Dataset, Folding, Share, Source
from axonal.data.folds import deal
from axonal.data.splits import divide, expand, need_both, row_keys
from axonal.identity.digests import digest


def from_sequences(
    sequences: Iterable[Any],
    y: Any = None,
    weight: Any = None,
    *,
    name: str = "tokens",
    mask: str = "mask",
    buckets: int | Sequence[int] = 4,
    per_step: bool = False,
) -> Dataset:
    """A dataset of sequences, padded with zeros at the end.

    A batch's `x` is `{name: (batch, time, ...), mask: (batch, time)}`, the mask being true where
    real. `time` is the smallest bucket that holds the batch. After `shuffle`, batches are made of
    sequences of similar length; otherwise the order is kept.

    Args:
        sequences: One array `(length, ...)` for each example.
        y: One target for each example or, with `per_step`, one sequence of them.
        weight: One sample weight for each example.
        name: The name of the model's input.
        mask: The name of its mask.
        buckets: The lengths to pad to, or how many to choose from the data.
        per_step: Whether `y` has a target for each step. Padded steps then get weight 0.
    """
    if name == mask:
        raise ConfigError(f"the sequences and their mask need two names, got {name!r} for both.")
    values, lengths = _flatten(sequences, "sequences")
    steps = None
    if per_step:
        steps, own = _flatten(y, "y")
        as_batch(lengths, own)
        if (odd := np.flatnonzero(own != lengths)).size:
            raise DataError(
                f"sequence {odd[0]} has {lengths[odd[0]]} steps but {own[odd[0]]} targets.\n"
                "With per_step=True, give one target for each step."
            )
    elif isinstance(y, list | tuple) and len({np.shape(target) for target in y}) > 1:
        raise DataError("the targets differ in length. For one at each step, pass per_step=True.")
    rows = as_batch(lengths, None if per_step else y, weight)
    if per_step and weight is not None and np.ndim(rows.weight) != 1:
        raise DataError("with per_step=True, weight must hold one number for each sequence.")
    starts, ids = np.cumsum(lengths) - lengths, np.arange(len(lengths))
    return Dataset(
        Sequences(values, steps, starts, rows, ids, _edges(lengths, buckets), name, mask)
    )


def _flatten(sequences: Any, label: str) -> tuple[Array, Array]:
    """All sequences end to end, and their lengths."""
    if not isinstance(sequences, Iterable):
        raise DataError(f"{label} must be a list of arrays, got {sequences!r:.60}.")
    arrays = [as_array(item, f"{label}[{i}]") for i, item in enumerate(sequences)]
    if not arrays:
        raise DataError(f"{label} is empty. Check the filter that made it.")
    for i, array in enumerate(arrays):
        if not len(array):
            raise DataError(f"{label}[{i}] has no steps. Leave that example out.")
        if array.shape[1:] != arrays[0].shape[1:]:
            raise DataError(
                f"{label}[{i}] has shape {array.shape}, but {label}[0] has {arrays[0].shape}.\n"
                "Only the first axis, time, may differ."
            )
    return np.concatenate(arrays), np.array([len(array) for array in arrays])


def _edges(lengths: Array, buckets: Any) -> Array:
    if not isinstance(buckets, Iterable):
        shares = np.linspace(0, 1, whole("buckets", buckets) + 1)[1:]
        return np.unique(np.quantile(lengths, shares, method="inverted_cdf"))
    edges = np.unique([whole("each bucket", length) for length in buckets])
    if lengths.max() > edges.max(initial=0):
        raise DataError(
            f"sequence {lengths.argmax()} has {lengths.max()} steps, more than any of the buckets "
            f"{edges.tolist()}.\nAdd a longer bucket, or cut the sequences."
        )
    return edges


@dataclass(frozen=True, eq=False)
class Sequences(Source):
    """Sequences stored end to end. `rows` holds each one's length, target and weight."""

    values: Array
    step_targets: Array | None
    starts: Array
    rows: Batch
    ids: Array
    edges: Array
    name: str
    mask: str

    @property
    def examples(self) -> int:
        return len(self.ids)

    @cached_property
    def bucket(self) -> Array:
        return np.asarray(np.searchsorted(self.edges, self.rows.x))

    def signature(self, batching: Batching) -> dict[str, Any]:
        return {"buckets": self.edges.tolist()}

    def keys(self) -> Any:
        return row_keys(self.ids)

    def checksum(self) -> str:
        steps = Batch(self.values, self.step_targets)
        return digest(checksum(steps), checksum(self.rows), self.ids.tolist(), self.name, self.mask)

    def split(self, cut: Cut) -> tuple["Sequences", "Sequences"]:
        first, rest = divide(self.ids, self.rows.y, cut)
        need_both(len(first), len(rest), cut)
        return replace(self, ids=expand(first)), replace(self, ids=expand(rest))

    def folds(self, folding: Folding) -> list[tuple["Sequences", "Sequences"]]:
        pairs = deal(self.ids, self.rows.y, folding)
        return [(replace(self, ids=first), replace(self, ids=rest)) for first, rest in pairs]

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        order = self.ids
        if batching.seed is not None:
            # The short batch is drawn first, so that dropping it favours no length.
            random, full = batching.random(epoch), len(order) - len(order) % batching.size
            order = random.permutation(order)
            alike = order[:full][np.argsort(self.bucket[order[:full]], kind="stable")]
            order[:full] = random.permutation(alike.reshape(-1, batching.size)).ravel()
        for step in range(start, batching.steps(len(order))):
            ids = order[step * batching.size : (step + 1) * batching.size]
            yield self._pad(ids[portion(len(ids), share)], self.edges[self.bucket[ids].max()])

    def _pad(self, ids: Array, length: int) -> Batch:
        lengths, y, weight = take(self.rows, ids)
        real = np.arange(length) < lengths[:, None]
        steps = (self.starts[ids, None] + np.arange(length))[real]

        def padded(values: Array) -> Array:
            result = np.zeros((*real.shape, *values.shape[1:]), values.dtype)
            result[real] = values[steps]
            return result

        if self.step_targets is not None:
            y = padded(self.step_targets)
            weight = real.astype(np.float32) if weight is None else real * weight[:, None]
        return Batch({self.name: padded(self.values), self.mask: real}, y, weight)
