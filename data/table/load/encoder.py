"""Fitting an encoding to some of a table's rows, and applying it to all of them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from axonal.codecs.encoding import BLANK, Encoding
from axonal.core.errors import DataError, listing
from axonal.data.batch import Array, Batch, each, leaves
from axonal.data.sources.memory_maps import blocks, memory_map
from axonal.data.splits import Ids
from axonal.data.table.load.loader import Loader, Names, listed
from axonal.data.table.load.spool import Spool

# Not 3.10 or 20E2, which are codes: no program writes a float so.
_NUMBER = re.compile(
    r"[-+]?\d{1,40}([.,]0{0,2}|\.0+|\.\d*[1-9]|,(\d?|\d{3,})[1-9])?([eE][-+]\d\d?)?"
)
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d)(:\d\d)?(\.0+)?")


def fit(
    loader: Loader,
    raw: Batch,
    rows: Ids,
    fills: dict[str, float] | None,
    reading: Mapping[str, Any],
) -> Encoding:
    """The vocabularies of `rows` and, unless `fills` is None, their means for other columns.

    `reading` has the parts of an encoding that do not depend on the choice of rows.
    """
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
            **BLANK,
            **reading,
            "features": loader.spec.x,
            "target": loader.spec.y,
            "vocabularies": {name: sorted(words) for name, words in seen.items()},
            "sizes": {name: len(words) + (name not in labels) for name, words in seen.items()},
            "labels": labels,
            "fills": means,
            "dtypes": {label: array.dtype.name for label, array in leaves(raw)},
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
    means, positions = {}, dict[str, list[int]]()
    for position, name in enumerate(columns):
        positions.setdefault(name, []).append(position)
    for name, own in positions.items():
        if name not in given and not counts[own].any():
            raise DataError(
                f"column {name!r} has no values in the training rows, so it has no mean.\n"
                f"Leave it out, or give its fill: fill={{{name!r}: 0}}."
            )
        means[name] = float(given[name] if name in given else sums[own].sum() / counts[own].sum())
    return means


def canonical(word: str) -> str:
    """One spelling for a value that programs write differently, such as 20 and 20.0."""
    if _NUMBER.fullmatch(word):
        digits = f"{Decimal(word.replace(',', '.')):f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if time := _TIME.fullmatch(word):
        return f"{time[1]} {time[2]}{time[3] or ':00'}".removesuffix(" 00:00:00")
    return word.lower() if word.lower() in ("true", "false") else word


@dataclass(frozen=True, eq=False)
class Encoder:
    """A loaded table with its encoding.

    Attributes:
        fills: The user's own fill values; None if nothing is to be filled.
        given: Whether the user gave the encoding.
        used: The rows that examples read.
        order: The loaded row behind each row of `raw`, if they were sorted.
        tell_unseen: Whether to warn where many values are outside the vocabulary.
        derived: Further inputs, which are not read from a column.
        shared: Whether the encoding is already that of both parts of a split.
    """

    loader: Loader
    raw: Batch
    encoding: Encoding
    fills: dict[str, float] | None
    given: bool
    used: Ids
    order: Array | None
    tell_unseen: bool
    derived: Mapping[str, Array] = field(default_factory=dict)
    shared: bool = False

    def fitted(self, rows: Ids) -> "Encoder":
        if self.given or self.shared:
            return self
        encoding = fit(self.loader, self.raw, rows, self.fills, self.encoding)
        return replace(self, encoding=encoding, shared=True)

    def refitted(self, rows: Ids) -> "Encoder":
        if self.given:
            return self
        own = fit(self.loader, self.raw, rows, self.fills, self.encoding)
        # A class has one id in every fold, also in one whose training rows lack it.
        labels = {
            key: own[key] | {name: self.encoding[key][name] for name in own["labels"]}
            for key in ("vocabularies", "sizes")
        }
        return replace(self, encoding=Encoding(own | labels), shared=True)

    def arrays(self) -> Batch:
        encoded = each(self._encode, self.loader.spec, self.raw)
        dtypes = self.encoding["dtypes"]
        trained = {id(array): dtypes.get(label) for label, array in leaves(encoded)}
        arrays = each(lambda array: _in_dtype(array, trained[id(array)]), encoded)
        return arrays._replace(x=arrays.x | self.derived) if self.derived else arrays

    def unseen(self, rows: Ids) -> dict[str, Counter[str]]:
        """For each text feature, how many of `rows` hold each value outside its vocabulary."""
        found = {}
        features = leaves(Batch(self.loader.spec.x)), leaves(Batch(self.raw.x))
        for (_, names), (_, raw) in zip(*features, strict=True):
            for position, name in enumerate(listed(names)):
                if name in self.loader.words and (outside := self._ranks[name] < 0).any():
                    counts = np.zeros(len(outside) + 1, int)
                    for block in blocks(raw, rows):
                        np.add.at(counts, block.reshape(len(block), -1)[:, position], 1)
                    words, hit = list(self.loader.words[name]), outside & (counts[:-1] > 0)
                    found[name] = Counter({words[i]: int(counts[i]) for i in np.flatnonzero(hit)})
        return {name: counts for name, counts in found.items() if counts}

    def doubts(self, rows: Ids) -> list[str]:
        """A warning for each feature in which more than a quarter of `rows` are unseen."""
        return [
            f"In column {name!r}, {counts.total():,} of {len(rows):,} rows have a value that the "
            f"training rows lack, and get id 0: {listing(f'{w!r:.30}' for w in counts)}.\n"
            f"Those have {listing(f'{w!r:.30}' for w in self.encoding['vocabularies'][name])}. "
            'If that is expected, read the table with unseen="keep".'
            for name, counts in (self.unseen(rows) if self.tell_unseen else {}).items()
            if counts.total() >= 3 and 4 * counts.total() > len(rows)
        ]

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
        words, ranks = list(self.loader.words[name]), self._ranks[name]
        unseen = np.r_[ranks < 0, False]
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
        return np.append(np.maximum(ranks, 0) if label else ranks + 1, 0).astype(np.int32)

    @cached_property
    def _ranks(self) -> dict[str, Array]:
        """For each text column, the position in the vocabulary of each raw code, or -1."""
        known = self.encoding["vocabularies"]
        return {
            name: _positions([*words], known[name]) for name, words in self.loader.words.items()
        }


def _positions(words: list[str], vocabulary: list[str]) -> Array:
    exact = {word: i for i, word in enumerate(vocabulary)}
    found = np.array([exact.get(word, -1) for word in words], int)
    if (found >= 0).all():
        return found
    respelt = {canonical(word): i for word, i in exact.items()}
    # If the vocabulary tells 1.1 from 1.10, its values are codes and their spelling counts.
    for i in np.flatnonzero(found < 0) if len(respelt) == len(exact) else ():
        # A spreadsheet drops leading zeros, but never adds them.
        if not re.match(r"0\d", words[i]):
            found[i] = respelt.get(canonical(words[i]), -1)
    return found


def _in_dtype(array: Array, dtype: str | None) -> Array:
    """An array in the dtype that it had in training, unless that would change a value."""
    if dtype is None or array.dtype == dtype:
        return array
    spool = Spool(memory_map(array) is not None)
    for block in blocks(array, range(len(array))):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = block.astype(dtype)
            if not (
                np.array_equal(cast, block) and np.array_equal(cast.astype(block.dtype), block)
            ):
                return array
        spool.add(cast)
    return spool.finish()
