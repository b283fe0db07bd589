"""CSV and TSV files as people save them, as fragments of strings.

Arrow parses the text. The standard library's reader takes the fragments that Arrow has no option
for: ragged rows, line breaks within quotes and spaces before them.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from axonal.data.table.fragments import Fragment, Options, Span, find, fold
from axonal.errors import DataError

FRAGMENT_CHARACTERS = 2 << 20
SAMPLE_LINES = 60
SPACE = " \t\n\r\0\xa0\u200b\u202f\u3000\ufeff"
_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_TOTAL = re.compile(r"(?i:(grand |sub-?)?totals?|gesamt|summe|average)\W*|[Ss]um\W*")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    """A file's delimiter and column names, and the number of lines before its data."""

    delimiter: str
    names: list[str]
    skip: int


def read(path: Path, wanted: Sequence[str] | None, options: Options) -> Iterator[Fragment]:
    """The wanted columns of a file, as strings without their surrounding spaces."""
    with _open(path, options.charset) as file:
        lines: Iterator[str] = map(_repaired, file) if options.charset is None else file
        head = list(islice(lines, (options.skip or 0) + SAMPLE_LINES))
        dialect = _dialect(head, wanted or (), options, path)
        positions = find(wanted, dialect.names, str(path))
        blocks = _blocks(chain(head[dialect.skip :], lines), dialect, path)
        first = 0
        for table in _body(blocks, dialect, options, path):
            at = table["line"].to_numpy()
            steady = at[-1] - at[0] == len(at) - 1
            span = Span(str(path), first, len(at), range(at[0], at[-1] + 1) if steady else at)
            columns = {name: table[i].combine_chunks() for name, i in positions.items()}
            yield Fragment(columns, span, dialect.delimiter)
            first += len(at)


def _open(path: Path, charset: str | None) -> io.TextIOWrapper:
    with path.open("rb") as file:
        magic = file.read(8)
    opener = next((fn for start, fn in _PACKED.items() if magic.startswith(start)), open)
    with opener(path, "rb") as file:
        head = file.read(512)
    if charset is None:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            charset = "utf-32"
        elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            charset = "utf-16"
        elif abs(even - odd) > len(head) / 4:
            charset = "utf-16-be" if even > odd else "utf-16-le"
        elif head.startswith(b"PK\x03\x04") or sum(b < 9 for b in head) > 2 + len(head) / 50:
            raise DataError(
                f"{path} is not a CSV, TSV or Parquet file, or is corrupt.\n"
                "Unpack an archive, and save a spreadsheet as CSV."
            )
    errors = "strict" if charset else "surrogateescape"
    return io.TextIOWrapper(opener(path, "rb"), charset or "utf-8-sig", errors)


def _repaired(line: str) -> str:
    """A line that is not UTF-8, read as Windows-1252."""
    if not line.isascii():
        try:
            line.encode()
        except UnicodeEncodeError:
            return line.encode(errors="surrogateescape").decode("cp1252")
    return line


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(row: list[str]) -> list[str]:
    """A row without stray spaces and empty cells at its end."""
    row = [cell.strip(SPACE) for cell in row]
    while row and not row[-1]:
        row.pop()
    return row


def _dialect(head: list[str], wanted: Sequence[str], options: Options, path: Path) -> Dialect:
    """Find the delimiter and the header that best explain the first lines."""
    skip, delimiters = options.skip or 0, options.delimiter or "\t;|,"
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Written for Excel.
        skip, delimiters = max(skip, 1), options.delimiter or hint[1]
    folded = set(map(fold, wanted))
    best: tuple[tuple[int, bool, int], str, list[str], int] | None = None
    for delimiter in delimiters:
        reader = _reader(head[skip:], delimiter)
        rows = [(row, reader.line_num) for row in reader if _cells(row)]
        if not rows:
            continue
        hits = [len(folded & set(map(fold, row))) for row, _ in rows]
        if options.names or options.skip is not None:
            top = 0
        else:
            top = hits.index(max(hits)) if max(hits) else _header([row for row, _ in rows])
        row, line = rows[top]
        width = len(options.names or row)
        alike = sum(len(other) == width for other, _ in rows[top:])
        score = hits[top], width > 1 and 2 * alike >= len(rows) - top, alike * min(width, 2)
        if best is None or score > best[0]:
            best = score, delimiter, _cells(row), skip + line
    if best is None:
        raise DataError(f"{path} has no rows. Export it again, or leave it out.")
    (found, _, _), delimiter, header, line = best
    if options.names:
        repeated = list(map(fold, header)) == list(map(fold, options.names))
        return Dialect(delimiter, list(options.names), line if repeated else skip)
    if options.skip is None and not found and any(map(_NUMBER.fullmatch, header)):
        raise DataError(
            f"{path}, line {line}: expected column names, found {header!r:.100}.\n"
            f"If the file has no header, pass names=[...]. If that is it, pass skip={line - 1}."
        )
    return Dialect(delimiter, [name or f"column_{i}" for i, name in enumerate(header)], line)


def _header(rows: list[list[str]]) -> int:
    """The first row that names every column, bar a dataframe's index: not a title."""
    width = Counter(len(_cells(row)) for row in reversed(rows)).most_common(1)[0][0]
    for i, row in enumerate(map(_cells, rows)):
        if len(row) >= width and all(row[1:width]) and not row[0].startswith("# "):
            return i
    return 0


def _blocks(lines: Iterator[str], dialect: Dialect, path: Path) -> Iterator[Any]:
    """Tables of strings by position, with each row's `line` and its number of `fields`."""
    width, line, count = len(dialect.names), dialect.skip + 1, 256
    names = [str(i) for i in range(width)]
    while block := list(islice(lines, count)):
        text = "".join(block)
        columns = _parse(text, block, names, dialect.delimiter)
        starts, fields, used = np.arange(len(block)), np.full(len(block), width), len(block)
        if columns is None:
            # A quoted value may run past the block, but not past the end of the file.
            reader = _reader(chain(block, lines, [None]), dialect.delimiter)  # type: ignore[list-item]
            rows, before = [], []
            while reader.line_num < len(block):
                before.append(reader.line_num)
                try:
                    row = next(reader)
                except csv.Error:
                    raise DataError(
                        f"{path}, line {line + before[-1]}: a quote is never closed.\n"
                        "The file is cut short, or the quote is a stray one; mend it."
                    ) from None
                rows.append(row if len(row) <= width else [*row[:width], *_cells(row[width:])])
            starts, fields, used = np.array(before), np.array([*map(len, rows)]), reader.line_num
            padded = [row[:width] + [""] * (width - len(row)) for row in rows]
            columns = [pa.array(column, pa.string()) for column in zip(*padded, strict=True)]
        columns = [pc.utf8_trim(column, SPACE) for column in columns]
        yield pa.table([*columns, line + starts, fields], [*names, "line", "fields"])
        line += used
        # Each column of each block costs a few calls, so a wide file needs larger blocks.
        count = max(1, FRAGMENT_CHARACTERS * min(8, 1 + width // 100) * len(block) // len(text))


def _parse(text: str, lines: list[str], names: list[str], delimiter: str) -> list[Any] | None:
    """The columns of a block in which each line is one complete row; otherwise None."""
    if lines[-1].count('"') % 2 or f'{delimiter} "' in text or '  "' in text or '\n "' in text:
        return None
    data = text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns) if len(table) == len(lines) else None


def _body(blocks: Iterator[Any], dialect: Dialect, options: Options, path: Path) -> Iterator[Any]:
    """The data rows: none blank, none ragged, and without the footer."""
    width, footer, held = len(dialect.names), options.skip_footer or 0, None
    for block, following in _with_next(blocks):
        table = block if held is None else pa.concat_tables([held, block])
        length = reduce(pc.add, map(pc.binary_length, table.columns[:width])).to_numpy()
        filled = np.flatnonzero((length > 0) | (table["fields"].to_numpy() > width))
        # Until the end is seen, the last rows may yet prove to be the footer or a total.
        filled = filled[: max(0, len(filled) - footer - (following is not None))]
        end = int(filled[-1]) + 1 if len(filled) else 0
        table, held = table[:end], table[end:]
        if not end:
            continue
        fields = table["fields"].to_numpy()
        if (ragged := filled[fields[filled] != width]).size:
            raise DataError(
                f"{path}, line {table['line'][ragged[0]]}: expected {width} fields separated by "
                f"{dialect.delimiter!r}, found {fields[ragged[0]]}.\nThe file is cut short, or a "
                "value holds the delimiter and needs quotes. For notes\nabove or below the data, "
                "pass skip= or skip_footer=; for another delimiter, delimiter=."
            )
        # In a file of one column, a blank line between values is a missing value.
        table = table if width == 1 or len(filled) == end else table.take(filled)
        if following is None and options.skip_footer is None:
            _refuse_total(table, dialect, path)
        yield table


def _with_next(items: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    item = next(items, None)
    while item is not None:
        following = next(items, None)
        yield item, following
        item = following


def _refuse_total(table: Any, dialect: Dialect, path: Path) -> None:
    for name, column in zip(dialect.names, table.columns, strict=False):
        value = column[-1].as_py()
        if _TOTAL.fullmatch(value) and pc.sum(pc.equal(column, value)).as_py() == 1:
            raise DataError(
                f"{path}, last row (line {table['line'][-1]}), column {name!r}: {value!r} marks a "
                "row of totals.\nPass skip_footer=1 to leave it out, or skip_footer=0 to keep it."
            )
