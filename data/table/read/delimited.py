"""CSV and TSV files as people save them, as fragments of strings."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import DataError
from axonal.data.batch import Array
from axonal.data.table.read import dialect as dialects
from axonal.data.table.read import records
from axonal.data.table.read.dialect import NUMBER, Dialect
from axonal.data.table.read.fragments import Fragment, ReadOptions, Span, find
from axonal.data.table.read.text import LONGEST_ROW

FRAGMENT_CHARACTERS = 2 << 20
SAMPLE_LINES = 60
_MOST_NOTES = 5  # Rows below a total.
_TOTAL = re.compile(
    r"((?i:(grand |sub-?)?totals?|gesamt|summe|average)|[Ss]um|Mean)"
    r"(\W*|\W*\(.*\)|\W+\d[\d,.]* (?i:rows?|records?|items?|entries)\W*)"
)


def read(
    lines: Iterator[str], file: str, wanted: Sequence[str] | None, options: ReadOptions
) -> Iterator[Fragment]:
    """The wanted columns of a file, as strings. Only prose keeps its surrounding spaces."""
    head = list(islice(lines, (options.skip or 0) + SAMPLE_LINES))
    dialect = dialects.find(head, wanted or (), options, file)
    positions = find(wanted, dialect.names, file)
    in_rows = {name: dialect.indent + position for name, position in positions.items()}
    blocks = _blocks(chain(head[dialect.skip :], lines), dialect, options, file)
    first = 0
    for table in _body(blocks, dialect, options, file):
        numbers = table["line"].to_numpy()
        top, bottom = numbers[0], numbers[-1]
        consecutive = bottom - top == len(table) - 1
        span = Span(file, first, len(table), range(top, bottom + 1) if consecutive else numbers)
        columns = {name: table[i].combine_chunks() for name, i in positions.items()}
        yield Fragment(
            columns,
            span,
            dialect.names,
            dialect.delimiter,
            positions=in_rows,
            ambiguity=dialect.ambiguity,
        )
        first += len(table)


def _blocks(
    lines: Iterator[str], dialect: Dialect, options: ReadOptions, file: str
) -> Iterator[pa.Table]:
    """Tables of strings by position, with each row's number of `fields` and its `line`."""
    width, line, count = len(dialect.names), dialect.skip + 1, 256
    unfinished: list[str] = []  # A row whose quoted value runs past its block.
    while more := list(islice(lines, count)):
        block = unfinished + more
        parsed = records.parse(
            block, dialect.delimiter, dialect.quotes, dialect.fields, options.keeps_spaces
        )
        starts = parsed.starts[:-1] if parsed.starts[-1] > len(block) else parsed.starts
        # Prose often has commas and lines, and programs that write commas do quote.
        if options.quotes is None and (dialect.delimiter == "\t" or not options.has_prose):
            _refuse_joined_rows(block, starts, dialect, file, line)
        if len(starts) > 1:
            table = parsed.table(dialect.indent, width, options.keeps_spaces)[: len(starts) - 1]
            yield table.append_column("line", pa.array(line + starts[:-1]))
        line, unfinished = line + int(starts[-1]), block[starts[-1] :]
        if sum(map(len, unfinished)) > LONGEST_ROW:
            break
        # Each column of each block costs a few calls, so a wide file needs larger blocks.
        size = FRAGMENT_CHARACTERS * min(8, 1 + width // 100)
        count = max(1, len(unfinished), size * len(block) // sum(map(len, block)))
    if unfinished:
        raise DataError(
            f"{file}, line {line}: a quote is never closed.\nThe file is cut short, or the quote "
            "is a stray one. If quotes are plain text in it, pass quotes=False."
        )


def _refuse_joined_rows(
    block: list[str], starts: Array, dialect: Dialect, file: str, line: int
) -> None:
    """Raise for a quoted value whose lines would be whole rows without the quotes."""
    tabbed = ".tsv" in file.lower()
    for row in np.flatnonzero(np.diff(starts) > 1) if dialect.fields > 1 or tabbed else ():
        start, end = starts[row : row + 2]
        rows = [text.strip("\n").split(dialect.delimiter) for text in block[start:end]]
        rows = [cells for cells in rows if cells != [""]]
        if dialect.delimiter == "\t":
            whole = all(len(cells) == dialect.fields for cells in rows)
        else:  # Prose has commas too, so the lines must also have their numbers in like places.
            forms = {tuple(bool(NUMBER.fullmatch(c)) for c in r) for r in (rows[0], rows[-1])}
            whole = len(forms) == 1 and all(len(cells) >= dialect.fields for cells in rows)
        if whole:
            raise DataError(
                f"{file}: quotes make one row of lines {line + start} to {line + end - 1}, though "
                "each could be a row.\nIf quotes are plain text in this file, pass quotes=False; "
                "if they enclose values, quotes=True."
            )


def _body(
    blocks: Iterator[pa.Table], dialect: Dialect, options: ReadOptions, file: str
) -> Iterator[pa.Table]:
    """The data rows: none blank, none ragged, and without the footer."""
    width, footer, held = len(dialect.names), options.skip_footer or 0, None
    for block, following in pairwise(chain(blocks, [None])):
        table: pa.Table = block if held is None else pa.concat_tables([held, block])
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
                f"{file}, line {table['line'][ragged[0]]}: expected {width} fields separated by "
                f"{dialect.delimiter!r}, found {fields[ragged[0]]}.\nThe file is cut short, or a "
                "value holds the delimiter and needs quotes. For notes\nabove or below the data, "
                "pass skip= or skip_footer=; for another delimiter, delimiter=;\nfor quotes that "
                "are plain text, quotes=False."
            )
        # In a file of one column, a blank line between values is a missing value.
        table = table if width == 1 or len(filled) == end else table.take(filled)
        if following is None and options.skip_footer != 0:
            _refuse_total(table, dialect, footer, file)
        yield table


def _refuse_total(table: pa.Table, dialect: Dialect, footer: int, file: str) -> None:
    """Raise if the last row is labelled as one of totals. Notes of one cell may follow it."""
    columns = dict(zip(dialect.names, table.columns, strict=False))
    for back in range(1, min(len(table), 1 + _MOST_NOTES) + 1):
        cells = {name: column[-back].as_py() for name, column in columns.items()}
        for name, value in cells.items():
            if _TOTAL.fullmatch(value) and pc.sum(pc.equal(columns[name], value)).as_py() == 1:
                raise DataError(
                    f"{file}, last row (line {table['line'][-back]}), column {name!r}: {value!r} "
                    f"marks a row of totals.\nPass skip_footer={footer + back} to leave it out"
                    + ("." if footer else ", or skip_footer=0 to keep it.")
                )
        if len(cells) == 1 or sum(map(bool, cells.values())) > 1:
            return
