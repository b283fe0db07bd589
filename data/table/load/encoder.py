"""Fitting a schema's codecs to some of a table's rows, and applying them to all of the rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from axonal.codecs import compare
from axonal.codecs.column import RawArray
from axonal.codecs.schema import Schema
from axonal.core.errors import DataError, listing
from axonal.data.batch import Array, Batch, each, leaves
from axonal.data.sources.memory_maps import blocks, memory_map
from axonal.data.splits import Ids, expand
from axonal.data.table.load.loader import ColumnLoader, Names, as_list
from axonal.data.table.load.spool import Spool


def fit(
    schema: Schema, loader: ColumnLoader, raw: Batch, rows: Ids, fills: Mapping[str, float] | None
) -> Schema:
    """The schema with the vocabularies of `rows` and, unless `fills` is None, their means."""
    for (label, names), (_, array) in zip(leaves(loader.spec), leaves(raw), strict=True):
        codecs = {name: schema.codec(name) for name in as_list(names)}
        kind = type(codecs[as_list(names)[0]])  # An array's columns are of one kind.
        columns = _raw_array(loader, names, array, rows)
        schema = schema.with_codecs(kind.fit(codecs, columns, fills if label[0] == "x" else None))
    return schema


def _raw_array(loader: ColumnLoader, names: Names, array: Array, rows: Ids) -> RawArray:
    flat = (block.reshape(len(block), -1) for block in blocks(array, rows))
    has_missing = any(loader.missing_counts[name] for name in as_list(names))
    has_gaps = array.dtype.kind == "f" and has_missing
    return RawArray(loader.position_names(names), flat, loader.words, has_gaps)


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """A loaded table with its schema. `Origin` describes its methods.

    Attributes:
        fills: The user's own fill values; None if nothing is to be filled.
        is_fixed: Whether the encoding came from the user or the weights, and so is not fitted.
        used: The rows that examples read.
        order: The loaded row behind each row of `raw`, if they were sorted.
        warns_unseen: Whether to warn where many values are outside the vocabulary.
        derived: Further inputs, which are not read from a column, and `weight` such weights.
        split_rows: After a split, the rows of its first part, on which the encoding was fitted.
    """

    loader: ColumnLoader
    raw: Batch
    schema: Schema
    fills: dict[str, float] | None
    is_fixed: bool
    used: Ids
    order: Array | None
    warns_unseen: bool
    derived: Mapping[str, Array] = field(default_factory=dict)
    weight: Array | None = None
    split_rows: Ids | None = None

    def fitted(self, rows: Ids) -> "TableEncoder":
        earlier = self.split_rows
        if self.is_fixed or (
            earlier is not None and not np.isin(expand(rows), expand(earlier)).all()
        ):
            return self
        schema = fit(self.schema, self.loader, self.raw, rows, self.fills)
        # After a second split, the ids stay those that the rest of the first split has too.
        kept = {} if earlier is None else self.schema.categories
        return replace(self, schema=schema.with_codecs(kept), split_rows=rows)

    def refitted(self, rows: Ids) -> "TableEncoder":
        if self.is_fixed:
            return self
        schema = fit(self.schema, self.loader, self.raw, rows, self.fills)
        # A class has one id in every fold, also in one whose training rows lack it.
        labels = {name: c for name, c in self.schema.categories.items() if c.is_label}
        return replace(self, schema=schema.with_codecs(labels), split_rows=rows)

    def recoded(self, trained: Schema, rows: Ids) -> "TableEncoder":
        chosen = {name: self.schema.codec(name) for name in self.fills or ()}
        schema = compare.adopted(trained, self.schema).with_codecs(chosen)
        return replace(self, schema=schema, is_fixed=True, used=rows)

    def arrays(self) -> Batch:
        encoded = each(self._encode, self.loader.spec, self.raw)
        trained = {id(array): self.schema.dtypes.get(label) for label, array in leaves(encoded)}
        arrays = each(lambda array: _in_dtype(array, trained[id(array)]), encoded)
        arrays = arrays if self.weight is None else arrays._replace(weight=self.weight)
        return arrays._replace(x=arrays.x | self.derived) if self.derived else arrays

    def unseen(self, rows: Ids) -> dict[str, Counter[str]]:
        unseen = {}
        features = leaves(Batch(self.loader.spec.x)), leaves(Batch(self.raw.x))
        for (_, names), (_, raw) in zip(*features, strict=True):
            for position, name in enumerate(as_list(names)):
                if name in self._is_outside and (outside := self._is_outside[name]).any():
                    counts = np.zeros(len(outside) + 1, int)
                    for block in blocks(raw, rows):
                        np.add.at(counts, block.reshape(len(block), -1)[:, position], 1)
                    words = list(self.loader.words[name])
                    met = np.flatnonzero(outside & (counts[:-1] > 0))
                    unseen[name] = Counter({words[i]: int(counts[i]) for i in met})
        return {name: counts for name, counts in unseen.items() if counts}

    def warnings(self, rows: Ids) -> list[str]:
        """A warning for each feature in which more than a quarter of `rows` are unseen."""
        return [
            f"In column {name!r}, {counts.total():,} of {len(rows):,} rows have a value that the "
            f"training rows lack, and get id 0: {listing(f'{w!r:.30}' for w in counts)}.\n"
            f"Those have {listing(f'{w!r:.30}' for w in self.schema.categories[name].words)}. "
            'If that is expected, read the table with unseen="keep".'
            for name, counts in (self.unseen(rows) if self.warns_unseen else {}).items()
            if counts.total() >= 3 and 4 * counts.total() > len(rows)
        ]

    def locate(self, row: int, field: str, name: str | None, column: int) -> str:
        names = getattr(self.loader.spec, field)
        names = names[name or next(iter(names))] if isinstance(names, dict) else names
        columns = [n for n in as_list(names) for _ in range(self.schema.codec(n).encoded_width)]
        return self._where(row, columns[column])

    def _where(self, row: int, column: str) -> str:
        return self.loader.where(row if self.order is None else self.order[row], column)

    def _encode(self, names: Names, raw: Array) -> Array:
        codecs = {name: self.schema.codec(name) for name in as_list(names)}
        for position, name in enumerate(as_list(names)):
            if name in self._is_outside and self.schema.categories[name].is_label:
                self._check_labels(name, raw, position)
        columns = _raw_array(self.loader, names, raw, range(len(raw)))
        if (encode := type(codecs[columns.names[0]]).encoder(codecs, columns)) is None:
            return raw
        spool = Spool(memory_map(raw) is not None)
        for block in columns.blocks:
            encoded = encode(block)
            spool.add(encoded[:, 0] if raw.ndim == encoded.shape[1] == 1 else encoded)
        return spool.finish()

    def _check_labels(self, name: str, raw: Array, position: int) -> None:
        is_outside = np.r_[self._is_outside[name], False]  # The last is for a missing value.
        done = 0
        for block in blocks(raw, self.used) if is_outside.any() else ():
            codes = block.reshape(len(block), -1)[:, position]
            if (rows := np.flatnonzero(is_outside[codes])).size:
                label = list(self.loader.words[name])[codes[rows[0]]]
                known = listing(f"{word!r:.30}" for word in self.schema.categories[name].words)
                raise DataError(
                    f"{self._where(self.used[done + rows[0]], name)}: the label {label!r:.60} is "
                    f"not among those of the training rows ({known}).\nCorrect it, or "
                    "put every class in the first part: split(fraction, stratify=True)."
                )
            done += len(block)

    @cached_property
    def _is_outside(self) -> dict[str, Array]:
        """For each text column, whether each raw code is of a word that the vocabulary lacks."""
        codecs = self.schema.categories
        return {n: codecs[n].find(words) < 0 for n, words in self.loader.categories.items()}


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
