"""Fitting an encoding to some of a table's rows, and applying it to all of them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from axonal.data.batch import Array, Batch, each, leaves
from axonal.data.encoding import VERSION, Encoding
from axonal.data.mapped import memory_map
from axonal.data.splits import Ids
from axonal.data.table.load import Loader, Names, listed
from axonal.data.table.spool import Spool, blocks
from axonal.errors import DataError, listing


def fit(loader: Loader, raw: Batch, rows: Ids, fills: dict[str, float] | None) -> Encoding:
    """The vocabularies of `rows` and, unless `fills` is None, their means for other columns."""
    seen: dict[str, set[str]] = {}
    means: dict[str, float | None] = {}
    for (label, names), (_, array) in zip(leaves(loader.spec), leaves(raw), strict=True):
        columns = loader.spread(names)
        if columns[0] in loader.words:
            used = [np.zeros(len(loader.words[name]) + 1, bool) for name in columns]
            for block in blocks(array, rows):
                for flags, codes in zip(used, block.reshape(len(block), -1).T, strict=True):
                    flags[codes] = True
            for name, flags in zip(columns, used, strict=True):
                words = zip(loader.words[name], flags, strict=False)
                seen.setdefault(name, set()).update(word for word, flag in words if flag)
            if fills is not None and label[0] == "x":
                means.update(dict.fromkeys(columns))
        elif fills is not None and label[0] == "x":
            means.update(_means(array, rows, columns, fills))
    targets = {name for _, names in leaves(Batch(None, loader.spec.y)) for name in listed(names)}
    labels = [name for name in seen if name in targets]
    return Encoding(
        {
            "version": VERSION,
            "features": loader.spec.x,
            "target": loader.spec.y,
            "vocabularies": {name: sorted(words) for name, words in seen.items()},
            "sizes": {name: len(words) + (name not in labels) for name, words in seen.items()},
            "labels": labels,
            "fills": means,
        }
    )


def _means(
    array: Array, rows: Ids, columns: list[str], given: dict[str, float]
) -> dict[str, float]:
    sums, counts = np.zeros(len(columns)), np.zeros(len(columns))
    for block in blocks(array, rows):
        block = block.reshape(len(block), -1)
        sums += np.nansum(block, 0, np.float64)
        counts += np.isfinite(block).sum(0)
    means, names = {}, np.array(columns)
    for name in dict.fromkeys(columns):
        own = names == name
        if name not in given and not counts[own].any():
            raise DataError(
                f"column {name!r} has no values in the training rows, so it has no mean.\n"
                f"Leave it out, or give its fill: fill={{{name!r}: 0}}."
            )
        means[name] = float(given[name] if name in given else sums[own].sum() / counts[own].sum())
    return means


@dataclass(frozen=True, eq=False)
class Encoder:
    """A loaded table with its encoding.

    Attributes:
        fills: The user's own fill values; None if nothing is to be filled.
        settled: Whether the encoding was given, or is already shared with another dataset.
        used: The rows that examples read.
        order: The loaded row behind each row of `raw`, if they were sorted.
    """

    loader: Loader
    raw: Batch
    encoding: Encoding
    fills: dict[str, float] | None
    settled: bool
    used: Ids
    order: Array | None = None

    def fitted(self, rows: Ids) -> "Encoder":
        if self.settled:
            return self
        return replace(self, encoding=fit(self.loader, self.raw, rows, self.fills), settled=True)

    def arrays(self) -> Batch:
        return each(self._encode, self.loader.spec, self.raw)

    def locate(self, row: int, field: str, name: str | None, column: int) -> str:
        names = getattr(self.loader.spec, field)
        names = names[name or next(iter(names))] if isinstance(names, dict) else names
        return self._where(row, self.loader.spread(names)[column])

    def _where(self, row: int, column: str) -> str:
        return self.loader.where(row if self.order is None else self.order[row], column)

    def _encode(self, names: Names, raw: Array) -> Array:
        columns = self.loader.spread(names)
        if columns[0] in self.loader.words:
            tables = [self._ids(name, raw, i) for i, name in enumerate(columns)]

            def change(block: Array) -> Any:
                return np.stack([t[codes] for t, codes in zip(tables, block.T, strict=True)], 1)

        elif raw.dtype.kind == "f" and any(self.loader.gaps[name] for name in columns):
            # Where there is no fill, no example reads the value, but a device may still check it.
            fills = np.array([self.encoding["fills"].get(name, 0) for name in columns], raw.dtype)

            def change(block: Array) -> Any:
                return np.where(np.isnan(block), fills, block)

        else:
            return raw
        spool = Spool(memory_map(raw) is not None)
        for block in blocks(raw, range(len(raw))):
            spool.add(change(block.reshape(len(block), -1)).reshape(block.shape))
        return spool.finish()

    def _ids(self, name: str, raw: Array, position: int) -> Array:
        """The id of each of a column's raw codes, then of a missing value."""
        label, vocabulary = name in self.encoding["labels"], self.encoding["vocabularies"][name]
        ids = {word: i for i, word in enumerate(vocabulary, 0 if label else 1)}
        words = list(self.loader.words[name])
        unseen = np.array([*(word not in ids for word in words), False])
        done = 0
        for block in blocks(raw, self.used) if label and unseen.any() else ():
            codes = block.reshape(len(block), -1)[:, position]
            if (rows := np.flatnonzero(unseen[codes])).size:
                raise DataError(
                    f"{self._where(self.used[done + rows[0]], name)}: the label "
                    f"{words[codes[rows[0]]]!r:.60} is not among those of the training rows "
                    f"({listing(f'{word!r:.30}' for word in vocabulary)}).\nCorrect it, or "
                    "put every class in the first part: split(fraction, stratify=True)."
                )
            done += len(block)
        return np.array([*(ids.get(word, 0) for word in words), 0], np.int32)
