"""The texts, and the lists, in a table's columns or in a plain text file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from axonal.codecs.schema import Schema
from axonal.codecs.tokenizer import Text
from axonal.core.atomic import local
from axonal.core.errors import ConfigError, DataError, brief, lookup
from axonal.core.extras import require

if TYPE_CHECKING:
    from axonal.data.table.read.fragments import Span
    from axonal.data.table.read.sources import TableSource

_PLAIN_TEXT = re.compile(r"(?i)\.(txt|md|rst)$")


@dataclass(frozen=True)
class Cells:
    """Some columns of a table as Python's values, which are None where they are missing."""

    columns: Mapping[str, list[Any]]
    spans: Sequence["Span"] = ()

    def where(self, row: int, column: str) -> str:
        """The file, row and column of a value."""
        within = row
        for span in self.spans:
            if within < span.rows:
                return span.where(within, column)
            within -= span.rows
        return f"row {row}"

    def complete_rows(self, missing: str) -> list[int]:
        """The rows that have every value. Any other raises, unless `missing` is "drop"."""
        drops = lookup("choice for missing", missing, {"raise": False, "drop": True})
        complete = []
        for row, values in enumerate(zip(*self.columns.values(), strict=True)):
            gaps = [name for name, v in zip(self.columns, values, strict=True) if v is None]
            if gaps and not drops:
                raise DataError(
                    f"{self.where(row, gaps[0])} has no value.\n"
                    'Pass missing="drop" to go without such rows, or fill them with "".'
                )
            complete += [] if gaps else [row]
        return complete

    def strings(self, column: str, rows: Sequence[int]) -> list[str]:
        """A column's values at some rows, which must be text."""
        values = self.columns[column]
        for row in rows:
            if not isinstance(values[row], str):
                raise DataError(
                    f"{self.where(row, column)} holds {values[row]!r:.60}, and not text."
                )
        return [values[row] for row in rows]

    def texts(self, columns: Sequence[str], rows: Sequence[int]) -> Sequence[Text]:
        """The texts of one column, or the pairs of two."""
        first, *second = (self.strings(column, rows) for column in columns)
        return list(zip(first, *second, strict=True)) if second else first


def checked_columns(column: object) -> list[str]:
    """The name of a column of texts, or the two of a pair, as a list."""
    names = list(column) if isinstance(column, list | tuple) else [column]
    if len(set(map(str, names))) != len(names) or not (
        len(names) in (1, 2) and all(isinstance(name, str) for name in names)
    ):
        raise ConfigError(f"column must be one name, or two for a pair, got {column!r:.80}.")
    return list(map(str, names))


def opened(source: Any, schema: Schema, options: Mapping[str, Any]) -> "TableSource":
    """A table, with the options of `read_table`, and those that the encoding's files had."""
    require("pyarrow", "text")
    from axonal.data.table.load import request
    from axonal.data.table.read import fragments, sources

    reading = fragments.ReadOptions.checked(options, ["column", "max_length", "missing", "quiet"])
    return sources.opened(source, request.as_trained(reading, replace(schema, text=None)))


def read(table: "TableSource", columns: Sequence[str]) -> Cells:
    """Some columns as they stand, but for the spaces around a text. None is taken for a number."""
    from axonal.data.table.read import sources

    values: dict[str, list[Any]] = {name: [] for name in columns}
    spans = []
    for fragment in table.fragments(list(columns)):
        spans.append(fragment.span)
        for name in columns:
            values[name] += fragment.columns[name].to_pylist()
    if not values[columns[0]]:
        raise sources.no_rows(table)
    return Cells(values, spans)


def is_plain_text(source: object) -> bool:
    """Whether a source is a file that its name declares to be prose, and not a table."""
    return isinstance(source, str | os.PathLike) and bool(_PLAIN_TEXT.search(os.fspath(source)))


def plain_text(path: Any, options: Mapping[str, Any]) -> str:
    """All of a text file. Of the options of `read_table`, only `charset` applies."""
    require("pyarrow", "text")
    from axonal.data.table.read import fragments, paths, text

    if others := sorted(options.keys() - {"charset"}):
        raise ConfigError(
            f"{others[0]}= is not an option for plain text. For a table, give column=."
        )
    try:
        with text.lines(paths.File(local(path)), fragments.ReadOptions.checked(options)) as lines:
            return "".join(lines).removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise DataError(
            f"cannot read {path} ({brief(error)}).\n"
            "Check the path, or name its character set, as in charset='cp1251'."
        ) from None
