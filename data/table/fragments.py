"""Runs of a table's rows that know where they came from, and the options for reading them."""

import codecs
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow.compute as pc

from axonal.data.batch import Array, whole
from axonal.errors import ConfigError, DataError, lookup, unknown

KINDS = ("number", "text", "date")


@dataclass(frozen=True)
class Options:
    """How to read a table; `read_table` describes each option."""

    names: Sequence[str] | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    file_column: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    charset: str | None = None
    skip: int | None = None
    skip_footer: int | None = None
    missing_values: Sequence[str] = ()

    @classmethod
    def checked(cls, given: Mapping[str, Any], others: Sequence[str] = ()) -> "Options":
        """Options from a user's keywords. `others` are the caller's own, for suggestions."""
        known = [option.name for option in fields(cls)]
        for name in set(given) - set(known):
            raise ConfigError(unknown("option", name, [*known, *others]))
        self = cls(**{name: value for name, value in given.items() if value is not None})
        for name in ("names", "missing_values"):
            value = getattr(self, name) or ()
            if not isinstance(value, list | tuple) or not all(isinstance(v, str) for v in value):
                raise ConfigError(f"{name} must be a list of strings, got {value!r:.60}.")
        if not isinstance(self.types, Mapping):
            raise ConfigError(f"types must be a dict like {{'zip': 'text'}}, got {self.types!r}.")
        for kind in self.types.values():
            lookup("column type", kind, dict.fromkeys(KINDS))
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        if self.delimiter is not None and len(str(self.delimiter).encode()) != 1:
            raise ConfigError(f"delimiter must be one ASCII character, got {self.delimiter!r}.")
        whole("skip", self.skip or 0, 0)
        whole("skip_footer", self.skip_footer or 0, 0)
        try:
            codecs.lookup(self.charset or "utf-8")
        except LookupError:
            raise ConfigError(f"unknown charset {self.charset!r}; try 'cp1251'.") from None
        return self


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive rows of one file: the index of the first and, in a text file, their lines."""

    file: str
    first: int
    rows: int
    lines: range | Array | None = None

    def where(self, row: int, column: str) -> str:
        """Word the place of a value. Rows count from 0, as in a dataframe; lines from 1."""
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.file}, row {self.first + row}{line}, column {column!r}"


@dataclass(frozen=True, eq=False)
class Fragment:
    """Arrow arrays by column name.

    Attributes:
        delimiter: The delimiter of a text file; None where columns have types of their own.
        text: Columns that the source itself declares to be categories.
    """

    columns: dict[str, Any]
    span: Span
    delimiter: str | None = None
    text: frozenset[str] = frozenset()

    def first(self, column: str, mask: Any) -> str:
        """The place and the value of the first row that `mask` marks."""
        row = pc.index(mask, True).as_py()
        return f"{self.span.where(row, column)}: {self.columns[column][row].as_py()!r:.60}"


def fold(name: str) -> str:
    """A column name, less its case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find(wanted: Sequence[str] | None, names: Sequence[str], file: str) -> dict[str, int]:
    """The position of each wanted column, by default of all, among a file's names."""
    folded: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        folded.setdefault(fold(name), []).append(position)
    found = {}
    for name in [name.strip() for name in names] if wanted is None else wanted:
        matches = folded.get(fold(name), [])
        matches = [i for i in matches if names[i].strip() == name] or matches
        if not matches:
            raise DataError(f"{file}: {unknown('column', name, (n[:40] for n in names))}")
        if len(matches) > 1:
            raise DataError(f"{file} has {len(matches)} columns named {name!r}. Rename one.")
        found[name] = matches[0]
    return found
