"""CSV and TSV files as people save them, as fragments of strings."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import DataError
from axonal.data.batch import Array
from axonal.data.table.read import dialect as dialects
from axonal.data.table.read import records
from axonal.data.table.read.dialect import NUMBER, Dialect
from axonal.data.table.read.fragments import Fragment, Options, Span, find

FRAGMENT_CHARACTERS = 2 << 20
LONGEST_ROW = 64 << 20
SAMPLE_LINES = 60
_TOTAL = re.compile(
    r"((?i:(grand |sub-?)?totals?|gesamt|summe|average)|[Ss]um)"
    r"(\W*|\W*\(.*\)|\W+\d[\d,.]* (?i:rows?|records?|items?|entries)\W*)"
)


def read(
    lines: Iterator[str], file: str, wanted: Sequence[str] | None, options: Options
) -> Iterator[Fragment]:
    """The wanted columns of a file, as strings without their surrounding spaces."""
    head = list(islice(lines, (options.skip or 0) + SAMPLE_LINES))
    dialect = dialects.find(head, wanted or (), options, file)
    positions, doubts, first = find(wanted, dialect.names, file), list(dialect.doubts), 0
    blocks = _blocks(chain(head[dialect.skip :], lines), dialect, options, file, doubts)
    for table in _body(blocks, dialect, options, file, doubts):
        at = table["line"].to_numpy()
        steady = at[-1] - at[0] == len(at) - 1
        span = Span(file, first, len(at), range(at[0], at[-1] + 1) if steady else at)
        columns = {name: table[i].combine_chunks() for name, i in positions.items()}
        yield Fragment(columns, span, dialect.names, dialect.delimiter, doubts=tuple(doubts[:2]))
        first += len(at)


def _blocks(
    lines: Iterator[str], dialect: Dialect, options: Options, file: str, doubts: list[str]
) -> Iterator[Any]:
    """Tables of strings by position, with each row's number of `fields` and its `line`."""
    width, line, count = len(dialect.names), dialect.skip + 1, 256
    unfinished: list[str] = []  # A row whose quoted value runs past its block.
    while more := list(islice(lines, count)):
        block = unfinished + more
        found = records.parse(block, dialect.delimiter, dialect.quotes, dialect.fields)
        starts = found.starts[:-1] if found.starts[-1] > len(block) else found.starts
        if options.quotes is None:
            doubts += islice(_joined_rows(block, starts, dialect, file, line), 1)
        if len(starts) > 1:
            table = found.table(width)[: len(starts) - 1]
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


def _joined_rows(
    block: list[str], starts: Array, dialect: Dialect, file: str, line: int
) -> Iterator[str]:
    """A warning for each quoted value whose lines would be whole rows without the quotes."""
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
            yield (
                f"{file}: quotes make one row of lines {line + start} to {line + end - 1}, though "
                "each could be a row.\nIf quotes are plain text in this file, pass quotes=False; "
                "if they enclose values, quotes=True."
            )


def _body(
    blocks: Iterator[Any], dialect: Dialect, options: Options, file: str, doubts: list[str]
) -> Iterator[Any]:
    """The data rows: none blank, none ragged, and without the footer."""
    width, footer, held = len(dialect.names), options.skip_footer or 0, None
    for block, following in pairwise(chain(blocks, [None])):
        table: Any = block if held is None else pa.concat_tables([held, block])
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
        if following is None and options.skip_footer != 0 and (told := _total(table, dialect)):
            fix = f"{file}, {told}.\nPass skip_footer={footer + 1} to leave it out"
            if not footer:
                raise DataError(f"{fix}, or skip_footer=0 to keep it.")
            doubts.append(f"{fix}.")
        yield table


def _total(table: Any, dialect: Dialect) -> str | None:
    """What marks the last row as one of totals, if anything does."""
    for name, column in zip(dialect.names, table.columns, strict=False):
        value = column[-1].as_py()
        if _TOTAL.fullmatch(value) and pc.sum(pc.equal(column, value)).as_py() == 1:
            where = f"last row (line {table['line'][-1]}), column {name!r}"
            return f"{where}: {value!r} marks a row of totals"
    return None
