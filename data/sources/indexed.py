"""Sources with random access: arrays in memory or mapped from disk, and tables."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from axonal.codecs.encoding import Encoding
from axonal.core.errors import warn
from axonal.data.batch import Array, Batch, count, leaves, place, portion, row_bytes, take
from axonal.data.dataset import Batches, Batching, Cut, Folding, Resident, Share, Source
from axonal.data.folds import Pairs, deal
from axonal.data.sources import memory_maps
from axonal.data.splits import Ids, divide, expand, need_both, row_keys
from axonal.identity.digests import digest


class Origin(Protocol):
    """The table behind a set of arrays."""

    @property
    def encoding(self) -> Encoding: ...
    @property
    def tell_unseen(self) -> bool: ...

    def arrays(self) -> Batch:
        """The table's rows as numbers."""

    def fitted(self, rows: Ids) -> "Origin":
        """The same table with its encoding fitted on `rows`, unless that is settled."""

    def refitted(self, rows: Ids) -> "Origin":
        """The same for a fold: only an encoding that the user gave stays, and the labels do."""

    def unseen(self, rows: Ids) -> dict[str, Counter[str]]:
        """For each text feature, how many of `rows` hold each value outside its vocabulary."""

    def doubts(self, rows: Ids) -> list[str]:
        """Warnings about the unseen values of `rows`."""

    def locate(self, row: int, field: str, name: str | None, column: int) -> str:
        """The file, row and column of a value."""


@dataclass(frozen=True, eq=False)
class Indexed(Source):
    """The examples that `gather` makes from `arrays`, one for each of `ids`.

    Attributes:
        names: The encoding of arrays that were dataframes of numbers, and so have no `origin`.
        column: Reads any column of the table, with a value for each row of `arrays`.
    """

    arrays: Batch
    ids: Ids
    gather: Callable[[Batch, Any], Batch] = take
    origin: Origin | None = None
    counts: tuple[tuple[str, int], ...] = ()
    names: Encoding | None = None
    column: Callable[[str], Array] | None = None

    @property
    def examples(self) -> int:
        return len(self.ids)

    @property
    def encoding(self) -> Encoding | None:
        return self.origin.encoding if self.origin else self.names

    @property
    def report(self) -> Mapping[str, int]:
        unseen = sum(sum(counts.values()) for counts in self._unseen.values())
        return dict(self.counts) | ({"unseen_values": unseen} if unseen else {})

    def unseen(self, column: str) -> list[str]:
        return list(self._unseen.get(column, ())) if self.origin and self.origin.tell_unseen else []

    def keys(self) -> Any:
        return row_keys(self.ids)

    def checksum(self) -> str:
        rows = self.rows(self.ids)
        return digest(sorted((k, memory_maps.rows_digest(a, rows)) for k, a in leaves(self.arrays)))

    @cached_property
    def _unseen(self) -> Mapping[str, Mapping[str, int]]:
        return self.origin.unseen(self.rows(self.ids)) if self.origin else {}

    @cached_property
    def on_disk(self) -> bool:
        return any(memory_maps.memory_map(array) is not None for _, array in leaves(self.arrays))

    def signature(self, batching: Batching) -> dict[str, Any]:
        blocks = self.on_disk and batching.seed is not None
        return {"buffer_bytes": batching.buffer_bytes} if blocks else {}

    def order(self, batching: Batching, epoch: int) -> Array:
        """The ids of an epoch's examples, in order."""
        ids = expand(self.ids)
        ids = ids if batching.seed is None else batching.random(epoch).permutation(ids)
        return ids[: len(ids) - len(ids) % batching.size] if batching.drop else ids

    def batches(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        if self.on_disk:
            yield from self._from_disk(batching, epoch, start, share)
            return
        order = self.order(batching, epoch)
        for first in range(start * batching.size, len(order), batching.size):
            ids = order[first : first + batching.size]
            yield self.gather(self.arrays, ids[portion(len(ids), share)] if share else ids)

    def resident(self, batching: Batching) -> Resident | None:
        if self.on_disk or count(self.arrays) >= 2**31:
            return None
        return Resident(
            self.arrays,
            self.gather,
            expand(self.ids).astype(np.int32),
            lambda epoch: self.order(batching, epoch).astype(np.int32),
            self.locate,
        )

    def locate(self, id: int, field: str, name: str | None, index: tuple[int, ...]) -> str:
        """Where element `index` of an example came from."""
        if self.origin is None:
            return place(id, index)
        return self.origin.locate(id, field, name, index[0] if index else 0)

    def split(self, cut: Cut) -> tuple[Self, Self]:
        first, rest = self.divide(cut)
        need_both(len(first), len(rest), cut)
        source = self._read_by(self.origin and self.origin.fitted(self.rows(first)))
        if doubts := self._doubts(source, rest):
            warn("\n".join(["In the second part of the split:", *doubts]))
        return replace(source, ids=first), replace(source, ids=rest)

    def folds(self, folding: Folding) -> list[tuple[Self, Self]]:
        pairs, told = [], False
        for number, (training, validation) in enumerate(self.deal(folding)):
            source = self._read_by(self.origin and self.origin.refitted(self.rows(training)))
            if not told and (doubts := self._doubts(source, validation)):
                warn("\n".join([f"In the validation part of fold {number}:", *doubts]))
                told = True
            pairs.append((replace(source, ids=training), replace(source, ids=validation)))
        return pairs

    def deal(self, folding: Folding) -> Pairs:
        """The ids of each fold's two parts."""
        return deal(expand(self.ids), self.arrays.y, folding, self.column)

    def _read_by(self, origin: Origin | None) -> Self:
        """These examples under the encoding of another origin."""
        if origin is None or origin.encoding == self.encoding:
            return replace(self, origin=origin)
        return replace(self, origin=origin, arrays=origin.arrays())

    def _doubts(self, fitted: Self, ids: Ids) -> list[str]:
        origin = fitted.origin
        return origin.doubts(self.rows(ids)) if origin and origin is not self.origin else []

    def divide(self, cut: Cut) -> tuple[Ids, Ids]:
        """The ids of the two parts of a split."""
        return divide(self.ids, self.arrays.y, cut)

    def rows(self, ids: Ids) -> Ids:
        """The rows of `arrays` that the given examples read."""
        return ids

    def _from_disk(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        size = row_bytes(self.gather(self.arrays, expand(self.ids[:1])))
        skip = start * batching.size
        for ids in self._spans(batching, epoch, size):
            ids, skip = ids[skip:], max(0, skip - len(ids))
            if not len(ids):
                continue
            groups = [ids[i : i + batching.size] for i in range(0, len(ids), batching.size)]
            groups = [group[portion(len(group), share)] for group in groups]
            ids = np.concatenate(groups)
            # Read in the order of the file, then deal the batches from memory.
            ascending = np.argsort(ids)
            where = np.empty_like(ascending)
            where[ascending] = np.arange(len(ids))
            pool = memory_maps.read(self.arrays, self.gather, ids[ascending], size)
            first = 0
            for group in groups:
                yield take(pool, where[first : first + len(group)])
                first += len(group)
            del pool

    def _spans(self, batching: Batching, epoch: int, size: int) -> Iterator[Array]:
        """An epoch's ids, in runs of whole batches that fill the buffer about once."""
        held = np.empty(0, np.int64)
        for ids in memory_maps.pools(self.ids, batching, epoch, size):
            ids = np.concatenate([held, ids])
            ready = len(ids) - len(ids) % batching.size
            yield ids[:ready]
            held = ids[ready:]
        if not batching.drop:
            yield held
