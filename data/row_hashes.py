"""The rows that one pass over a stream gave, by their hashes and whatever their order.

A generator, a loader or a `map` is the user's code. It may shuffle, drop a short batch or add
noise, so two passes over the same data need not be equal. Two passes of the present source
therefore show how much it varies, and a saved pass counts as other data only beyond that.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from axonal.data.batch import Batch, count, leaves
from axonal.identity.digests import as_bytes

_SAMPLE_SIZE, _NO_LIMIT = 256, 2**64
_STANDARD_ERRORS = 6

Sample = dict[int, int]
"""How often each of the smallest hashes came, in ascending order of the hashes."""


class RowHashes(NamedTuple):
    """Some batches from the start of a pass.

    Attributes:
        batches: Their number.
        total: The sum of the hashes of their rows.
        samples: For each array of a batch, its rows' smallest hashes and how often each came.
            Any pass over the same rows has the same sample, as in MinHash.
    """

    batches: int = 0
    total: int = 0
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
            whole_rows = [
                (row * 2 + 1) * part for row, part in zip(whole_rows, hashes, strict=True)
            ]
        return RowHashes(self.batches + 1, (self.total + sum(whole_rows)) % 2**64, samples)

    def to_json(self) -> dict[str, Any]:
        samples = {label: list(sample.items()) for label, sample in self.samples.items()}
        return {"batches": self.batches, "total": self.total, "samples": samples}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RowHashes":
        samples = {label: dict(pairs) for label, pairs in saved["samples"].items()}
        return cls(saved["batches"], saved["total"], samples)


def same_rows(saved: RowHashes, read: Callable[[], RowHashes]) -> bool | None:
    """Whether a source has the saved rows, or None if it varies too much between passes to tell.

    `read` makes a pass. It is called once if the rows are the same, and otherwise twice.
    """
    first = read()
    if first.total == saved.total:
        return True
    second = read()
    if second.total == saved.total:
        return True
    if first.total == second.total or first.samples.keys() != saved.samples.keys():
        return False
    for label, sample in first.samples.items():
        noise = 3 * _distance(sample, second.samples.get(label, {}))
        chance = _STANDARD_ERRORS / math.sqrt(sum(sample.values()))
        if _distance(sample, saved.samples[label]) > noise + chance:
            return False
    return None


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
