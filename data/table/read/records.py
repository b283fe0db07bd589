"""Arrow's CSV parser, for blocks of lines whose rows may differ in length."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from axonal.data.batch import Array
from axonal.data.table.read.fragments import SPACE


@dataclass(frozen=True)
class Records:
    """The rows of a block.

    Attributes:
        parts: Tables of strings, one for each number of fields, with the rows that they hold.
        starts: The line on which each row starts, then the line after the last row. That is past
            the end of the block if the last row leaves a quote open.
    """

    parts: list[tuple[Array, pa.Table]]
    starts: Array

    def cells(self) -> list[list[str]]:
        """Each row's values."""
        rows: dict[int, list[str]] = {}
        for at, table in self.parts:
            values = zip(*(column.to_pylist() for column in table.columns), strict=True)
            rows.update(zip(at, ([v.strip(SPACE) for v in row] for row in values), strict=True))
        return [rows[i] for i in range(len(rows))]

    def table(self, indent: int, width: int, prose: bool = False) -> pa.Table:
        """`width` columns after the first `indent`, and `fields`: how many of them each row has.

        A value beyond those columns counts as a field too. Only `prose` keeps the spaces around it.
        """
        tables = []
        for _, table in self.parts:
            columns = [pc.utf8_trim(column, SPACE) for column in table.columns[indent:]]
            if prose:
                pairs = zip(columns, table.columns[indent:], strict=True)
                columns = [pc.if_else(pc.equal(bare, ""), "", whole) for bare, whole in pairs]
            fields = np.full(len(table), min(width, len(columns)))
            for count, column in enumerate(columns[width:], width + 1):
                fields[pc.binary_length(column).to_numpy() > 0] = count
            columns += [pa.repeat("", len(table))] * (width - len(columns))
            tables.append(pa.table([*columns[:width], fields], [*map(str, range(width)), "fields"]))
        if len(tables) == 1:
            return tables[0]
        order = np.argsort(np.concatenate([at for at, _ in self.parts]))
        return pa.concat_tables(tables).take(order)


def parse(
    lines: Sequence[str], delimiter: str, quotes: bool, width: int, prose: bool = False
) -> Records:
    """The rows of some lines, most of which have `width` fields."""
    text = "".join(lines).removesuffix("\n") + "\n"
    if quotes and '\\"' in text:
        text = _with_doubled_quotes(text, delimiter)
    parts = _parts(text, delimiter, quotes, width)
    # Spaces after a delimiter hide an opening quote from Arrow, or are extra delimiters.
    if (quotes and ' "' in text) or (delimiter == " " and len(parts) > 1):
        quoted = r'"[^"]*(?:""[^"]*)*' if quotes else ""
        field = f"({quoted})" if prose and quotes else f"({quoted})?"
        text = re.sub(rf"(?m)(?:^|(?<={re.escape(delimiter)})) *{field}", r"\1", text)
        parts = _parts(text, delimiter, quotes, width)
    heights = np.ones(sum(len(at) for at, _ in parts), int)
    if quotes and '"' in text:
        for at, table in parts:
            breaks = (pc.count_substring(column, "\n") for column in table.columns)
            heights[at] += reduce(pc.add, breaks).to_numpy()
    return Records(parts, np.r_[0, np.cumsum(heights)])


def _with_doubled_quotes(text: str, delimiter: str) -> str:
    """Rewrite each field whose quotes are escaped by backslashes, and which is else malformed."""
    end = re.escape(delimiter) + r"\n"

    def doubled(field: re.Match[str]) -> str:
        if re.fullmatch(r'"(?:[^"]|"")*+"', field[0]):
            return field[0]
        return re.sub(r'\\(["\\])', lambda pair: '""' if pair[1] == '"' else "\\", field[0])

    # The first form takes a well-formed field whole, so that none is searched from its middle.
    quoted = rf'"(?:[^"]|"")*+"(?=[{end}])|"(?:[^"\\]|\\.)*+"(?=[{end}])'
    return re.sub(rf"(?<![^{end}])(?:{quoted})", doubled, text)


def _parts(text: str, delimiter: str, quotes: bool, width: int) -> list[tuple[Array, pa.Table]]:
    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        others[row.actual_columns][row.number - 1] = row.text + "\n"
        return "skip"

    def read(text: str, width: int) -> pa.Table:
        data, names = text.encode(), [str(i) for i in range(width)]
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    table = read(text, width)
    parts = [(np.array(list(rows)), read("".join(rows.values()), n)) for n, rows in others.items()]
    odd = [row for rows in others.values() for row in rows]
    usual = np.delete(np.arange(len(table) + len(odd)), odd)
    return [(usual, table), *parts] if len(table) else parts
