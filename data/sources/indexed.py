"""Sources with random access: arrays in memory or mapped from disk, and tables."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from axonal.codecs.schema import Schema
from axonal.core.errors import DataError, listing, warn
from axonal.core.extras import require
from axonal.data.batch import Array, Batch, count, each, leaves, place, portion, row_bytes, take
from axonal.data.folds import FoldIds, deal, numbered_groups
from axonal.data.source import Batches, Batching, Folding, Resident, Share, Source, Splitting
from axonal.data.sources import memory_maps
from axonal.data.splits import Ids, divide, expand, refuse_split_by_class
from axonal.identity.digests import digest

_MOST_CLASSES = 100


class Origin(Protocol):
    """The table behind a set of arrays."""

    @property
    def schema(self) -> Schema: ...
    @property
    def warns_unseen(self) -> bool: ...

    def arrays(self) -> Batch:
        """The table's rows as numbers."""

    def fitted(self, rows: Ids) -> "Origin":
        """The same table with its encoding fitted on `rows`, unless they were held out of it."""

    def refitted(self, rows: Ids) -> "Origin":
        """The same for a fold: only an encoding that the user gave stays, and the labels do."""

    def recoded(self, trained: Schema, rows: Ids) -> "Origin":
        """The same table, of which only `rows` are used, with another schema's ids and fills."""

    def unseen(self, rows: Ids) -> dict[str, Counter[str]]:
        """For each text feature, how many of `rows` hold each value outside its vocabulary."""

    def warnings(self, rows: Ids) -> list[str]:
        """Warnings about the unseen values of `rows`."""

    def locate(self, row: int, field: str, name: str | None, column: int) -> str:
        """The file, row and column of a value."""


@dataclass(frozen=True, eq=False)
class Indexed(Source):
    """The examples that `gather` makes from `arrays`, one for each of `ids`.

    Attributes:
        names: The schema of dataframes of numbers, or of images. Neither has an `origin`.
        column: Reads any column of the table, with a value for each row of `arrays`.
        groups: For a fold's training part, each example's group, if the folds keep those whole.
    """

    arrays: Batch
    ids: Ids
    gather: Callable[[Batch, Any], Batch] = take
    origin: Origin | None = None
    counts: tuple[tuple[str, int], ...] = ()
    names: Schema | None = None
    column: Callable[[str], Array] | None = None
    groups: Array | None = None

    @property
    def examples(self) -> int:
        return len(self.ids)

    @property
    def schema(self) -> Schema | None:
        return self.origin.schema if self.origin else self.names

    def recoded(self, trained: Schema) -> Self:
        if self.origin is None:
            return self
        origin = self.origin.recoded(trained, rows := self.rows(self.ids))
        if origin.schema == self.schema:
            return self
        source = self._read_by(origin)
        if origin.warns_unseen and (unseen := origin.unseen(rows)):
            warn("\n".join(unseen_lines(unseen)))
        return source

    @property
    def report(self) -> Mapping[str, int]:
        unseen = sum(sum(counts.values()) for counts in self._unseen.values())
        return dict(self.counts) | ({"unseen_values": unseen} if unseen else {})

    def unseen(self, column: str) -> list[str]:
        warns = self.origin and self.origin.warns_unseen
        return list(self._unseen.get(column, ())) if warns else []

    def targets(self) -> Any:
        ids = self.ids
        rows = slice(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids
        # Larger ones, such as a label for each pixel, may be on disk.
        labels = Batch(self.arrays.y)
        return each(lambda y: y[rows] if y.ndim <= 2 and y.size < 1 << 26 else None, labels).x

    def keys(self) -> Any:
        return require("pyarrow", "tables").table({"row": expand(self.ids)})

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

    def split(self, cut: Splitting) -> tuple[Self, Self]:
        first, rest = self.divide(cut)
        if not (len(first) and len(rest)):
            asked = f"at={cut.at!r}" if cut.fraction is None else cut.fraction
            raise DataError(
                f"split({asked}) leaves {len(first)} examples in the first part and {len(rest)} in "
                "the rest.\nMove the cut so that both parts have some."
            )
        source = self._read_by(self.origin and self.origin.fitted(self.rows(first)))
        if warnings := self._warnings(source, rest):
            warn("\n".join(["In the second part of the split:", *warnings]))
        return replace(source, ids=first, groups=None), replace(source, ids=rest, groups=None)

    def subset(self, positions: Array) -> Self:
        return replace(self, ids=expand(self.ids)[positions], groups=None)

    def set_aside(self, parts: int) -> tuple[Self, Self]:
        units = self.examples if self.groups is None else len(np.unique(self.groups))
        if units < 2:
            raise DataError(
                "this training part has one group or row, so none can be set aside for patience=.\n"
                "Use more folds, or pass stop_on='validation'."
            )
        y = self.targets()
        # So that the part has its share of a rare class.
        has_classes = isinstance(y, np.ndarray) and y.size == len(y)
        has_classes = has_classes and len(np.unique(y)) <= min(_MOST_CLASSES, len(y) // 2)
        classes = np.unique(y, return_inverse=True)[1].ravel() if has_classes else None
        folding = Folding(min(parts, units), classes, self.groups, 0, None)
        rest, part = self.deal(folding)[-1]
        return replace(self, ids=rest, groups=None), replace(self, ids=part, groups=None)

    def folds(self, folding: Folding) -> list[tuple[Self, Self]]:
        pairs, has_warned, ids = [], False, expand(self.ids)
        if folding.group is not None:
            folding = replace(folding, group=numbered_groups(ids, folding.group, self.column))
        for number, (training, validation) in enumerate(self.deal(folding)):
            source = self._read_by(self.origin and self.origin.refitted(self.rows(training)))
            if not has_warned and (warnings := self._warnings(source, validation)):
                warn("\n".join([f"In the validation part of fold {number}:", *warnings]))
                has_warned = True
            groups = None if folding.group is None else folding.group[np.isin(ids, training)]
            first = replace(source, ids=training, groups=groups)
            pairs.append((first, replace(source, ids=validation, groups=None)))
        return pairs

    def deal(self, folding: Folding) -> FoldIds:
        """The ids of each fold's two parts."""
        return deal(expand(self.ids), self.arrays.y, folding, self.column)

    def _read_by(self, origin: Origin | None) -> Self:
        """These examples under the encoding of another origin."""
        if origin is None or origin.schema == self.schema:
            return replace(self, origin=origin)
        return replace(self, origin=origin, arrays=origin.arrays())

    def _warnings(self, fitted: Self, ids: Ids) -> list[str]:
        origin = fitted.origin
        return origin.warnings(self.rows(ids)) if origin and origin is not self.origin else []

    def divide(self, cut: Splitting) -> tuple[Ids, Ids]:
        """The ids of the two parts of a split."""
        if cut.fraction and cut.seed is None and cut.stratify is None:
            refuse_split_by_class(self.targets(), cut.size(self.examples))
        return divide(self.ids, self.arrays.y, cut)

    def rows(self, ids: Ids) -> Ids:
        """The rows of `arrays` that the given examples read."""
        return ids

    def _from_disk(self, batching: Batching, epoch: int, start: int, share: Share) -> Batches:
        example_bytes = row_bytes(self.gather(self.arrays, expand(self.ids[:1])))
        skip = start * batching.size
        for ids in self._spans(batching, epoch, example_bytes):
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
            pool = memory_maps.read(self.arrays, self.gather, ids[ascending], example_bytes)
            first = 0
            for group in groups:
                yield take(pool, where[first : first + len(group)])
                first += len(group)
            del pool

    def _spans(self, batching: Batching, epoch: int, size: int) -> Iterator[Array]:
        """An epoch's ids, in runs of whole batches that fill the buffer about once."""
        leftover = np.empty(0, np.int64)
        for ids in memory_maps.pools(self.ids, batching, epoch, size):
            ids = np.concatenate([leftover, ids])
            ready = len(ids) - len(ids) % batching.size
            yield ids[:ready]
            leftover = ids[ready:]
        if not batching.drop:
            yield leftover


def unseen_lines(unseen: Mapping[str, Counter[str]]) -> list[str]:
    """A warning for each column with values that a trained model's vocabulary lacks."""
    return [
        f"In column {name!r}, {counts.total():,} row(s) have a value that the model was not "
        f"trained on, such as {listing(f'{word!r:.30}' for word in list(counts)[:8])}.\n"
        'If that is expected, pass unseen="keep" where the rows are read.'
        for name, counts in unseen.items()
    ]
