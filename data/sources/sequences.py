"""Sequences of unequal length, padded to one of a few lengths."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError, DataError
from axonal.core.options import whole
from axonal.data.batch import Array, Batch, as_array, as_batch, checksum, each, portion, take
from axonal.data.dataset import Dataset
from axonal.data.source import Batches, Batching, Share
from axonal.data.sources import labels
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import expand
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
        steps, target_lengths = _flatten(y, "y")
        as_batch(lengths, target_lengths)
        if (bad := np.flatnonzero(target_lengths != lengths)).size:
            raise DataError(
                f"sequence {bad[0]} has {lengths[bad[0]]} steps but {target_lengths[bad[0]]} "
                "targets.\nWith per_step=True, give one target for each step."
            )
    elif isinstance(y, list | tuple) and len({np.shape(target) for target in y}) > 1:
        raise DataError("the targets differ in length. For one at each step, pass per_step=True.")
    rows = as_batch(lengths, None if per_step else y, weight)
    if per_step and weight is not None and np.ndim(rows.weight) != 1:
        raise DataError("with per_step=True, weight must hold one number for each sequence.")
    ids = np.arange(len(lengths))
    edges = _edges(lengths, buckets)
    axis, bucket = Steps(lengths, Batch({name: values}, steps), mask), edges.searchsorted(lengths)
    return Dataset(Sequences(rows, ids, axes=[axis], bucket=bucket, widths=edges[:, None]))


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
class Steps:
    """The arrays that share one axis of steps, with all their sequences end to end.

    Attributes:
        values: Inputs by name and, where each step has one, its target and its weight.
        mask: The name of the input that is true at the real steps.
    """

    lengths: Array
    values: Batch
    mask: str

    @classmethod
    def of(
        cls, inputs: Mapping[str, Sequence[Array]], mask: str, *supervision: Sequence[Array]
    ) -> Self:
        """From an array for each example: of each input, and then of any targets and weights."""
        lengths = np.array([len(array) for array in next(iter(inputs.values()))])
        joined = {name: np.concatenate(arrays) for name, arrays in inputs.items()}
        return cls(lengths, Batch(joined, *map(np.concatenate, supervision)), mask)

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def padded(self, ids: Array, length: int) -> Batch:
        """Some sequences, with zeros up to a length. Padded targets have weight 0."""
        real = np.arange(length) < self.lengths[ids, None]
        steps = (self._starts[ids, None] + np.arange(length))[real]

        def pad(values: Array) -> Array:
            result = np.zeros((*real.shape, *values.shape[1:]), values.dtype)
            result[real] = values[steps]
            return result

        x, y, weight = each(pad, self.values)
        if y is not None:
            weight = (real if weight is None else weight).astype(np.float32)
        return Batch(x | {self.mask: real}, y, weight)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sequences(Indexed):
    """Examples whose `arrays` hold, in place of the inputs, their length.

    Attributes:
        bucket: The number of each example's bucket.
        widths: `(buckets, axes)`: the lengths to pad to, which grow from one bucket to the next.
    """

    axes: Sequence[Steps]
    bucket: Array
    widths: Array

    def recoded(self, trained: Schema) -> Self:
        if self.names is None:
            return self
        *others, last = self.axes
        if last.values.y is None:
            names, y = labels.recoded(self.names, self.arrays.y, trained)
            arrays = self.arrays._replace(y=y)
            return self if names is self.names else replace(self, names=names, arrays=arrays)
        names, y = labels.recoded(self.names, last.values.y, trained)
        axes = [*others, replace(last, values=last.values._replace(y=y))]
        return self if names is self.names else replace(self, names=names, axes=axes)

    def signature(self, batching: Batching) -> dict[str, Any]:
        return {"buckets": self.widths.T.ravel().tolist()}

    def checksum(self) -> str:
        axes = [(checksum(axis.values), axis.lengths.tolist(), axis.mask) for axis in self.axes]
        return digest(axes, checksum(self.arrays), expand(self.ids).tolist())

    def resident(self, batching: Batching) -> None:
        return None

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        order = expand(self.ids)
        if batching.seed is not None:
            # The short batch is drawn first, so that dropping it favours no length.
            random, full = batching.random(epoch), len(order) - len(order) % batching.size
            order = random.permutation(order)
            alike = order[:full][np.argsort(self.bucket[order[:full]], kind="stable")]
            order[:full] = random.permutation(alike.reshape(-1, batching.size)).ravel()
        for step in range(start, batching.steps(len(order))):
            ids = order[step * batching.size : (step + 1) * batching.size]
            yield self._pad(ids[portion(len(ids), share)], self.widths[self.bucket[ids].max()])

    def _pad(self, ids: Array, widths: Array) -> Batch:
        """A batch. Only the last axis may have a target at each step."""
        _, y, weight = take(self.arrays, ids)
        parts = [axis.padded(ids, width) for axis, width in zip(self.axes, widths, strict=True)]
        if (last := parts[-1]).y is not None:
            y, weight = last.y, last.weight if weight is None else last.weight * weight[:, None]
        return Batch({name: x for part in parts for name, x in part.x.items()}, y, weight)
