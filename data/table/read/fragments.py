"""Runs of a table's rows that know where they came from, and the options for reading them."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import ConfigError, DataError, lookup, unknown
from axonal.core.extras import require
from axonal.core.options import whole
from axonal.data.batch import Array

KINDS = ("number", "text", "date", "words")
SPACE = " \t\n\r\0\xa0\u200b\u202f\u3000\ufeff"
TEXT = {b"axonal": b"text"}  # Marks the fields that `read_table` has found to be categories.


@dataclass(frozen=True)
class ReadOptions:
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
    quotes: bool | None = None
    sheet: str | None = None
    missing_values: Sequence[str] = ()
    # The layout of the files that an encoding was fitted on, for what a file leaves open.
    trained: Mapping[str, Any] = field(default_factory=dict)
    # Whether any column holds prose, in which a value may have commas and several lines.
    has_prose: bool = False
    keeps_spaces: bool = False  # Those around the wanted columns' values.

    @classmethod
    def checked(cls, keywords: Mapping[str, Any], others: Iterable[str] = ()) -> "ReadOptions":
        """Options from a user's keywords. `others` are the caller's own, for suggestions."""
        internal = "trained", "has_prose", "keeps_spaces"
        known = [option.name for option in fields(cls) if option.name not in internal]
        for name in set(keywords) - set(known):
            raise ConfigError(unknown("option", name, [*known, *others]))
        self = cls(**{name: value for name, value in keywords.items() if value is not None})
        for name in ("names", "missing_values"):
            value = getattr(self, name) or ()
            if not isinstance(value, list | tuple) or not all(isinstance(v, str) for v in value):
                raise ConfigError(f"{name} must be a list of strings, got {value!r:.60}.")
        for name in ("file_column", "delimiter", "date_format", "charset", "sheet"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ConfigError(f"{name} must be a string, got {value!r:.60}.")
        if not isinstance(self.types, Mapping) or not all(isinstance(k, str) for k in self.types):
            raise ConfigError(f"types must be a dict like {{'zip': 'text'}}, got {self.types!r}.")
        for kind in self.types.values():
            lookup("column type", kind, dict.fromkeys(KINDS))
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        if self.delimiter is not None and len(self.delimiter.encode()) != 1:
            raise ConfigError(f"delimiter must be one ASCII character, got {self.delimiter!r}.")
        if self.quotes not in (None, True, False):
            raise ConfigError(f"quotes must be True or False, got {self.quotes!r}.")
        whole("skip", self.skip or 0, 0)
        whole("skip_footer", self.skip_footer or 0, 0)
        try:
            "a".encode(self.charset or "utf-8")
        except LookupError:
            raise ConfigError(f"unknown charset {self.charset!r}; try 'cp1251'.") from None
        return self

    def layout(self) -> dict[str, Any]:
        """The given options that describe a kind of file, and not the rows of a single one."""
        names = ("names", "file_column", "delimiter", "charset", "quotes", "sheet")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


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
        names: Every column that the file has, read or not.
        delimiter: The delimiter of a text file; None where columns have types of their own.
        text: Columns that the source itself declares to be categories.
        from_path: Columns that come from the file's name or folders.
        positions: Where each column stands in a text file's rows.
        warnings: Warnings about how the file was read.
        ambiguity: Why the header is in doubt, which is an error unless the user names a column.
        floats: Strings such as 1.125 that the source holds as numbers, so that their mark is known.
        reread: Gives the fragments of other columns of the same file.
        local: For times that have a zone or offsets, what the clock showed there.
    """

    columns: dict[str, pa.Array]
    span: Span
    names: Sequence[str] = ()
    delimiter: str | None = None
    text: frozenset[str] = frozenset()
    from_path: frozenset[str] = frozenset()
    positions: Mapping[str, int] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    ambiguity: str | None = None
    floats: Sequence[str] = ()
    reread: Callable[[Sequence[str]], Iterator["Fragment"]] = lambda names: iter(())
    local: Mapping[str, pa.Array] = field(default_factory=dict)

    def all_columns(self) -> Iterator["Fragment"]:
        """The same file again, with every column that no other shares a name with."""
        spellings = Counter(map(fold_name, self.names))
        return self.reread([name for name in self.names if spellings[fold_name(name)] == 1])

    def first(self, column: str, mask: pa.Array) -> str:
        """The place and the value of the first row that `mask` marks."""
        row = pc.index(mask, True).as_py()
        return f"{self.span.where(row, column)}: {self.columns[column][row].as_py()!r:.60}"


def fold_name(name: str) -> str:
    """A column name, less its case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_same_column(name: str, other: str, header: Sequence[str]) -> bool:
    """A name finds its column in any case, unless the header has both, as with `t` and `T`."""
    if fold_name(name) != fold_name(other):
        return False
    spellings = {name.strip(), other.strip()}
    return len(spellings) == 1 or not spellings <= {column.strip() for column in header}


def are_alike(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether two headers share most of their names, and so belong to parts of one table."""
    ours, theirs = ({fold_name(name) for name in part} - {""} for part in (names, others))
    return 2 * len(ours & theirs) > max(len(ours), len(theirs))


def find(wanted: Sequence[str] | None, names: Sequence[str], file: str) -> dict[str, int]:
    """The position of each wanted column, by default of all, that is among a file's names."""
    folded: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        folded.setdefault(fold_name(name), []).append(position)
    positions = {}
    for name in [name.strip() for name in names] if wanted is None else wanted:
        matches = folded.get(fold_name(name), [])
        matches = [i for i in matches if names[i].strip() == name] or matches
        if len(matches) > 1:
            raise DataError(f"{file} has {len(matches)} columns named {name!r}. Rename one.")
        if matches:
            positions[name] = matches[0]
    return positions


def require_columns(fragment: Fragment, wanted: Sequence[str] | None) -> Fragment:
    """The fragment with exactly the wanted columns, in their order."""
    for name in wanted or ():
        if name not in fragment.columns:
            known = (known[:40] for known in fragment.names)
            raise DataError(f"{fragment.span.file}: {unknown('column', name, known)}")
    columns = fragment.columns
    return replace(fragment, columns={name: columns[name] for name in wanted or columns})


def plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """An array in the one Arrow type that stands for its family."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        kind = pa.string() if pa.types.is_string_view(array.type.value_type) else None
        array = array.dictionary.cast(kind or array.type.value_type).take(array.indices)
    if array.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return array.cast(pa.string())
    return array


def trimmed(fragment: Fragment, options: ReadOptions) -> Fragment:
    """A fragment without the spaces around its strings. A text file's parser has seen to that."""
    if options.keeps_spaces or fragment.delimiter:
        return fragment
    strings = {name: array for name, array in fragment.columns.items() if array.type == pa.string()}
    strings = {name: pc.utf8_trim(array, SPACE) for name, array in strings.items()}
    return replace(fragment, columns=fragment.columns | strings)


def from_arrow(
    table: pa.Table | pa.RecordBatch, wanted: Sequence[str] | None, span: Span
) -> Fragment:
    """The wanted columns of an Arrow table or batch."""
    schema = table.schema
    positions = find(wanted, schema.names, span.file)
    chosen = {name: schema.field(i) for name, i in positions.items()}
    text = (n for n, f in chosen.items() if pa.types.is_dictionary(f.type) or f.metadata == TEXT)
    columns = {name: _dated(plain(table.column(i)), chosen[name]) for name, i in positions.items()}
    return Fragment(columns, span, schema.names, text=frozenset(text))


def _dated(array: pa.Array, field: pa.Field) -> pa.Array:
    """An array as it is, but pandas' periods as their first moments. Arrow holds their numbers."""
    # Arrow knows the type only after pandas has registered it, and keeps it as metadata until then.
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == "pandas.period":
        frequency = field.type.freq
    elif metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return array
    ordinals = array.fill_null(-(2**63)).to_numpy()  # That stands for a missing period.
    periods = require("pandas", "pandas").PeriodIndex.from_ordinals(ordinals, freq=frequency)
    return pa.array(periods.to_timestamp())
