"""The texts, and the lists, in a table's columns or in a plain text file."""

import glob
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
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
                    'Pass missing="drop" to go without such rows.'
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
    reading = replace(reading, has_prose=True)
    return sources.opened(source, request.as_trained(reading, replace(schema, text=None)))


def read(table: "TableSource", columns: Sequence[str], may_be_blank: Collection[str] = ()) -> Cells:
    """Some columns as they stand, with their spaces. None is taken for a number.

    Args:
        may_be_blank: Those in which a text file's blank cell is an empty text, and not missing.
    """
    from axonal.data.table.read import sources

    values: dict[str, list[Any]] = {name: [] for name in columns}
    spans = []
    for fragment in replace(table, options=replace(table.options, keeps_spaces=True)).fragments(
        columns
    ):
        spans.append(fragment.span)
        for name in columns:
            part = fragment.columns[name].to_pylist()
            has_gaps = fragment.delimiter and name not in may_be_blank
            values[name] += [value or None for value in part] if has_gaps else part
    if not values[columns[0]]:
        raise sources.no_rows(table)
    return Cells(values, spans)


def require_column(table: "TableSource", column: str) -> None:
    """Raise, with the option that chooses another, if a table lacks the default column."""
    from axonal.data.table.read.sources import first_fragment

    try:
        first_fragment(table, [column])
    except DataError as error:
        advice = "\nName the one with the texts in column=." * ("unknown column" in str(error))
        raise DataError(f"{error}{advice}") from None


def plain_text_files(source: object) -> list[Path]:
    """The files of a path, a folder, a glob or a list of those, if all are named as prose."""
    files: list[Path] = []
    for entry in source if isinstance(source, list | tuple) else [source]:
        if not isinstance(entry, str | os.PathLike):
            return []
        path = local(entry)
        pattern = os.path.join(glob.escape(str(path)), "**") if os.path.isdir(path) else str(path)
        matches = [] if os.path.isfile(path) else sorted(glob.glob(pattern, recursive=True))
        files += [Path(match) for match in matches if os.path.isfile(match)] or [path]
    return files if all(_PLAIN_TEXT.search(file.name) for file in files) else []


def plain_text(path: Path, options: Mapping[str, Any]) -> str:
    """All of a text file. Of the options of `read_table`, only `charset` applies."""
    require("pyarrow", "text")
    from axonal.data.table.read import fragments, paths, text

    if others := sorted(options.keys() - {"charset"}):
        raise ConfigError(
            f"{others[0]}= is not an option for plain text. For a table, give column=."
        )
    try:
        with text.lines(paths.File(path), fragments.ReadOptions.checked(options)) as lines:
            return "".join(lines).removeprefix("\ufeff")
    except (OSError, UnicodeError) as error:
        raise DataError(
            f"cannot read {path} ({brief(error)}).\n"
            "Check the path, or name its character set, as in charset='cp1251'."
        ) from None
