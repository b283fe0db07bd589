"""The rows that one pass over a stream gave, by their hashes and whatever their order.

A generator, a loader or a `map` is the user's code. It may shuffle, drop a short batch or add
noise, so two passes over the same data need not be equal. Passes of the present source
therefore show how much it varies, and a saved pass counts as other data only beyond that.
"""

import enum
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from axonal.data.batch import Batch, count, leaves
from axonal.identity.digests import as_bytes

_SAMPLE_SIZE, _NO_LIMIT = 256, 2**64
_STANDARD_ERRORS = 6
# A doubtful case is settled by further passes, if they are short.
_MOST_PASSES, _SHORT_PASS_BATCHES = 16, 256
_WHOLE_ROWS, _SIZES = "whole rows", "batch sizes"

Sample = dict[int, int]
"""How often each of the smallest hashes came, in ascending order of the hashes."""


class RowHashes(NamedTuple):
    """Some batches from the start of a pass.

    Attributes:
        batches: Their number.
        total: The sum of the hashes of their rows.
        order: A hash of the rows in the order in which they came.
        samples: For each array of a batch and for whole rows, the smallest hashes and how often
            each came. Any pass over the same rows has the same sample, as in MinHash. There is
            also one of the batches' sizes.
    """

    batches: int = 0
    total: int = 0
    order: int = 0
    samples: Mapping[str, Sample] = {}

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "RowHashes":
        """The hashes of all these batches."""
        hashes = cls()
        for batch in batches:
            hashes = hashes.with_batch(batch)
        return hashes

    def with_batch(self, batch: Batch) -> "RowHashes":
        """These hashes and those of one more batch."""
        rows, samples = count(batch), dict(self.samples)
        whole_rows = [1] * rows
        for label, array in sorted(leaves(batch), key=lambda leaf: leaf[0]):
            raw = as_bytes(array)
            size = len(raw) // rows
            hashes = [xxh3_64_intdigest(raw[row * size : (row + 1) * size]) for row in range(rows)]
            samples[label] = _smallest(samples.get(label, {}), hashes)
            # A product, so that the total changes if an input gets another row's target.
            pairs = zip(whole_rows, hashes, strict=True)
            whole_rows = [(row * 2 + 1) * part % 2**64 for row, part in pairs]
        samples[_WHOLE_ROWS] = _smallest(samples.get(_WHOLE_ROWS, {}), whole_rows)
        samples[_SIZES] = _smallest(samples.get(_SIZES, {}), [rows])
        order = xxh3_64_intdigest(struct.pack(f"<{rows}Q", *whole_rows), seed=self.order)
        return RowHashes(self.batches + 1, (self.total + sum(whole_rows)) % 2**64, order, samples)

    def to_json(self) -> dict[str, Any]:
        samples = {label: list(sample.items()) for label, sample in self.samples.items()}
        return self._asdict() | {"samples": samples}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RowHashes":
        samples = {label: dict(pairs) for label, pairs in saved["samples"].items()}
        return cls(saved["batches"], saved["total"], saved["order"], samples)


class Verdict(enum.Enum):
    """How a source compares with a saved pass."""

    SAME = enum.auto()
    """The same rows, in the same order or shuffled anew in each pass."""
    OTHER_ORDER = enum.auto()
    """The same rows, in another order that the source repeats."""
    OTHER_ROWS = enum.auto()
    OTHER_BATCH_SIZES = enum.auto()
    UNKNOWN = enum.auto()
    """It varies too much between passes to tell."""


def compare_rows(saved: RowHashes, read: Callable[[], RowHashes]) -> Verdict:
    """Compare a source with a saved pass. `read` makes a pass, as seldom as can be."""
    first = read()
    if first == saved:
        return Verdict.SAME
    passes = [first, read()]
    has_saved_rows = any(hashes.total == saved.total for hashes in passes)
    if not has_saved_rows and passes[1].total == first.total:
        return Verdict.OTHER_ROWS
    if first.samples.keys() != saved.samples.keys():
        return Verdict.OTHER_ROWS
    if differing := _differing_samples(saved, passes, read):
        return Verdict.OTHER_BATCH_SIZES if differing == [_SIZES] else Verdict.OTHER_ROWS
    if not has_saved_rows:
        return Verdict.UNKNOWN
    return Verdict.OTHER_ORDER if passes[1].order == first.order else Verdict.SAME


def _differing_samples(
    saved: RowHashes, passes: list[RowHashes], read: Callable[[], RowHashes]
) -> list[str]:
    """The samples in which the saved pass is further from the source than chance explains."""
    first = passes[0]
    while True:
        excess = {label: _excess(label, saved, passes) for label in first.samples}
        # So few passes may agree by luck, which a margin of some standard errors allows for.
        certain = [label for label, errors in excess.items() if errors > _STANDARD_ERRORS]
        doubtful = [label for label, errors in excess.items() if errors > 0]
        if certain or not doubtful or first.batches > _SHORT_PASS_BATCHES:
            return certain
        if len(passes) == _MOST_PASSES:
            return doubtful
        passes = [*passes, read()]


def _excess(label: str, saved: RowHashes, passes: list[RowHashes]) -> float:
    """How far a saved sample lies beyond the variation between passes, in standard errors."""
    sample, *others = (hashes.samples.get(label, {}) for hashes in passes)
    size = sum(sample.values())
    variation = max(_distance(sample, other) for other in others)
    slack = min(4 / size, 0.5)  # For a few rare values, which may differ only in the saved pass.
    return (_distance(sample, saved.samples[label]) - 3 * variation - slack) * math.sqrt(size)


def _smallest(sample: Sample, hashes: list[int]) -> Sample:
    """A sample with further hashes."""
    limit = next(reversed(sample)) if len(sample) == _SAMPLE_SIZE else _NO_LIMIT
    if not (new := [value for value in hashes if value <= limit]):
        return sample
    counts = Counter(sample)
    counts.update(new)
    return dict(sorted(counts.items())[:_SAMPLE_SIZE])


def _distance(first: Sample, second: Sample) -> float:
    """The share of the sampled rows that only one of two passes has."""
    shared_range = sorted({*first, *second})[:_SAMPLE_SIZE]
    pairs = [(first.get(value, 0), second.get(value, 0)) for value in shared_range]
    return 1 - sum(map(min, pairs)) / sum(map(max, pairs))
