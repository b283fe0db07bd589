"""Finding a text table's delimiter and header from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from axonal.core.errors import DataError
from axonal.data.table.read import records
from axonal.data.table.read.fragments import ReadOptions, fold_name

NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_FIGURES = re.compile(r"[-+]?\d[-\d.,/: TZ+]*")  # A number, a date or a time.
_USUAL_NAME = re.compile(
    r"(?i).|.*_.*|.*\b(id|key|name|title|text|label|class|type|kind|category|group|value|code|note"
    r"|city|country|state|region|status|description|comment|review|sentence|word|question|answer"
    r"|input|output|source|target|prompt|path|file|image|url|user|item|product|ticker|symbol)s?\b.*"
)


@dataclass(frozen=True)
class Dialect:
    """How a file is laid out.

    Attributes:
        skip: The number of lines before the data.
        fields: The usual number of fields in a row, which may end in empty ones.
        indent: The number of empty columns before the table.
        ambiguity: Why the choice of the header is in doubt, if it is.
    """

    delimiter: str
    quotes: bool
    names: list[str]
    skip: int
    fields: int
    indent: int = 0
    ambiguity: str | None = None


@dataclass(frozen=True)
class _TextRow:
    """A row that is not blank, on the lines from `start` up to `end`."""

    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> list[str]:
        """The cells, less the empty ones at the end."""
        return self.cells[: max(i for i, cell in enumerate(self.cells) if cell) + 1]


def find(head: list[str], wanted: Sequence[str], options: ReadOptions, file: str) -> Dialect:
    """The delimiter and the header that best explain the first lines."""
    skip = options.skip or 0
    delimiters = options.delimiter or "\t;|," + options.trained.get("delimiter", "")
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Written for Excel.
        skip, delimiters = max(skip, 1), options.delimiter or hint[1]
    quotes = options.quotes is not False
    if options.quotes is None and options.trained.get("quotes") is False:
        quotes = not any("\t" in line for line in head)  # Programs that write commas do quote.
    folded, choices = set(map(fold_name, wanted)), []
    for delimiter in dict.fromkeys(delimiters):
        if not (rows := _rows(head, skip, delimiter, quotes)):
            continue
        indent = 0 if options.names or options.trained.get("names") else _indent(rows)
        rows = [replace(r, cells=r.cells[indent:]) for r in rows if any(r.cells[indent:])]
        hits = [len(folded & set(map(fold_name, row.cells))) if folded else 0 for row in rows]
        if options.names or options.skip is not None:
            top = 0
        else:
            top = hits.index(max(hits)) if max(hits) else _header(rows)
        width = len(options.names or rows[top].cells)
        alike = [row.end - row.start for row in rows[top:] if len(row.cells) == width]
        usual = width > 1 and 2 * len(alike) >= len(rows) - top
        score = hits[top], usual, sum(alike) * min(width, 2)
        choices.append((score, delimiter, rows, top, indent))
    if not choices:
        raise DataError(f"{file} has no rows. Export it again, or leave it out.")
    (wanted_hits, _, _), delimiter, rows, top, indent = max(choices, key=lambda choice: choice[0])
    header = rows[top]
    fields = Counter(len(row.cells) for row in rows[top:]).most_common(1)[0][0]
    names = [name or f"column_{i}" for i, name in enumerate(header.filled)]
    dialect = Dialect(delimiter, quotes, names, header.end, indent + fields, indent)
    if known_names := options.names or (None if wanted_hits else options.trained.get("names")):
        repeated = list(map(fold_name, names)) == list(map(fold_name, known_names))
        return replace(dialect, names=list(known_names), skip=header.end if repeated else skip)
    if options.skip is not None or wanted_hits:
        return dialect
    fix = f"If the file has no header, pass names=[...]. If that is it, pass skip={header.start}."
    if any(map(NUMBER.fullmatch, names)):
        raise DataError(
            f"{file}, line {header.end}: expected column names, found {names!r:.100}.\n{fix}"
        )
    taken = f"{file}: line {header.end}, {names!r:.100}, may be the header"
    if rival := next((r for r in rows[:top] if _may_name(r, len(names), rows[top:])), None):
        ambiguity = (
            f"{taken}, and so may line {rival.end}, which leaves a column unnamed.\n"
            f"Choose with skip={rival.start} or skip={header.start}."
        )
        return replace(dialect, ambiguity=ambiguity)
    if _like_data(names, rows[top + 1 :]):
        return replace(dialect, ambiguity=f"{taken}, but looks like the rows below it.\n{fix}")
    return dialect


def _rows(head: list[str], skip: int, delimiter: str, quotes: bool) -> list[_TextRow]:
    if not head[skip:]:
        return []
    parsed = records.parse(head[skip:], delimiter, quotes, head[-1].count(delimiter) + 1)
    spans = zip(parsed.cells(), skip + parsed.starts, skip + parsed.starts[1:], strict=False)
    return [_TextRow(cells, int(start), int(end)) for cells, start, end in spans if any(cells)]


def _indent(rows: list[_TextRow]) -> int:
    """The empty columns before a table, as when it starts at B2. A title does not count."""
    wide = [row for row in rows if sum(map(bool, row.cells)) > 1] or rows
    return min(next(i for i, cell in enumerate(row.cells) if cell) for row in wide)


def _header(rows: list[_TextRow]) -> int:
    """The first row that names every column, bar a dataframe's index: not a title."""
    width = Counter(len(row.filled) for row in reversed(rows)).most_common(1)[0][0]
    wide = [i for i, r in enumerate(rows) if len(r.filled) >= width and r.cells[0][:2] != "# "]
    full = next((i for i in wide if all(rows[i].cells[1:width])), 0)
    if _has_figures(rows[full]):  # That is data, so the header above it has a blank name.
        return next((i for i in wide if i < full and not _has_figures(rows[i])), full)
    return full


def _has_figures(row: _TextRow) -> bool:
    return any(map(_FIGURES.fullmatch, row.cells))


def _may_name(row: _TextRow, width: int, below: list[_TextRow]) -> bool:
    """Whether a row could be the header, with no figures to tell the next one from data."""
    wide = len(row.filled) == width and row.cells[0][:2] != "# "
    return wide and not any(map(_has_figures, [row, *below]))


def _like_data(names: list[str], rows: list[_TextRow]) -> bool:
    """Whether nothing sets a header apart from the values below it."""

    def form(cell: str) -> tuple[bool, ...]:
        figures = bool(_FIGURES.fullmatch(cell)), any(map(str.isdigit, cell))
        return cell.isupper(), cell[:1].isupper(), cell.count(" ") > 1, *figures

    if not rows or any(len(row.cells) < len(names) for row in rows):
        return False
    columns = [(name, [row.cells[i] for row in rows]) for i, name in enumerate(names)]
    if not all(form(name) in map(form, values) for name, values in columns):
        return False
    if any(name in values for name, values in columns):
        return True
    # In a column of a few words that keep recurring, the first row would have one of them.
    if any(3 * len(set(values)) <= len(values) for _, values in columns):
        return False
    return not any(map(_USUAL_NAME.fullmatch, names))
