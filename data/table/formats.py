"""One file as fragments, in whichever format it has."""

import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from axonal.data.table import delimited, text
from axonal.data.table.fragments import SPACE, Fragment, Options, Span, find, from_arrow
from axonal.data.table.paths import File
from axonal.errors import DataError, brief, listing, unknown
from axonal.extras import require

FRAGMENT_VALUES = 2 << 20
Wanted = Sequence[str] | None
_CORRUPT = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def read(file: File, wanted: Wanted, options: Options, preview: bool) -> Iterator[Fragment]:
    """Those of the wanted columns that a file has.

    A `preview` is for deciding types: it gives no rows of a Parquet file's numeric columns.
    """
    try:
        with file.open() as stream:
            magic = stream.read(4)
            stream.seek(0)
            if magic == b"PAR1" or re.search(r"(?i)\.(parquet|pq)$", str(file)):
                yield from _parquet(stream, str(file), wanted, preview)
            elif magic == b"ARRO" and re.search(r"(?i)\.(feather|arrow|ipc|ftr)$", str(file)):
                yield from _feather(stream, str(file), wanted)
            elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                yield from _workbook(stream, str(file), wanted, options)
            else:
                with text.lines(file, options) as lines:
                    yield from _text(lines, str(file), wanted, options)
    except UnicodeError as error:
        raise DataError(
            f"{file} is corrupt, or is not in the expected character set ({brief(error)}).\n"
            "Name its character set, as in charset='shift_jis'."
        ) from None
    except _CORRUPT as error:
        raise _unreadable(str(file), error) from None


def _unreadable(file: str, error: Exception) -> DataError:
    return DataError(
        f"{file} cannot be read ({brief(error)}).\n"
        "If it is cut short or corrupt, copy or export it again."
    )


def _text(lines: IO[str], file: str, wanted: Wanted, options: Options) -> Iterator[Fragment]:
    head = [line.removeprefix("\ufeff") for line in islice(lines, 10)]
    start = "".join(head).lstrip(SPACE)[:1000]
    if re.match(r'\[\s*\{|\{\s*\n\s*"', start):
        raise DataError(
            f"{file} is one JSON document. Save it as JSON Lines, with an object on each line,\n"
            "or pass pandas.read_json(path)."
        )
    if re.match(r'\{\s*"[^"]*"\s*:', start) and not options.delimiter:
        return _json_lines(chain(head, lines), file, wanted)
    return delimited.read(chain(head, lines), file, wanted, options)


def _json_lines(lines: Iterator[str], file: str, wanted: Wanted) -> Iterator[Fragment]:
    """Blocks of objects. A key that a block lacks is null there, if another block has it."""
    held: list[Fragment] = []
    names: dict[str, None] = {}
    found: dict[str, None] = {}
    first, line = 0, 1

    def completed() -> Iterator[Fragment]:
        for fragment in held:
            absent = pa.nulls(fragment.span.rows, pa.string())
            columns = {name: fragment.columns.get(name, absent) for name in found}
            yield replace(fragment, columns=columns, names=list(names))
        held.clear()

    count = 256
    while block := list(islice(lines, count)):
        at = np.flatnonzero([bool(row.strip(SPACE)) for row in block])
        if len(at):
            table = _objects([block[i] for i in at], file, line + at)
            held.append(from_arrow(table, wanted, Span(file, first, len(table), line + at)))
            names.update(dict.fromkeys(held[-1].names))
            found.update(dict.fromkeys(held[-1].columns))
        if wanted is not None and len(found) == len(set(wanted)):
            yield from completed()
        first, line = first + len(at), line + len(block)
        count = max(1, delimited.FRAGMENT_CHARACTERS * len(block) // sum(map(len, block)))
    yield from completed()


def _objects(rows: list[str], file: str, lines: Any) -> Any:
    data = "".join(rows).encode()

    def parse(schema: Any) -> Any:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = parse(None)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{file} cannot be read ({brief(error)}, where row 0 is line {lines[0]}).\nEach line "
            "must hold one whole object, and a key one type of value. Write a missing one as null."
        ) from None
    if len(table) != len(rows):
        raise DataError(f"{file} must have one JSON object on each line from line {lines[0]} on.")
    # Arrow would read text that looks like a date, and forget its offset.
    if dated := [(f.name, pa.string()) for f in table.schema if pa.types.is_timestamp(f.type)]:
        table = parse(pa.schema(dated)).select(table.column_names)
    return table.flatten()


def _parquet(stream: IO[bytes], file: str, wanted: Wanted, preview: bool) -> Iterator[Fragment]:
    # A buffer keeps Arrow from loading each row group whole.
    reader = pyarrow.parquet.ParquetFile(
        stream, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    )
    names = reader.schema_arrow.names
    chosen = find(wanted, names, file)
    if preview:
        yield (empty := from_arrow(reader.schema_arrow.empty_table(), wanted, Span(file, 0, 0)))
        chosen = {name: i for name, i in chosen.items() if empty.columns[name].type == pa.string()}
    if not reader.metadata.num_rows or (preview and not chosen):
        return
    group = reader.metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    rows = max(64, min(1 << 16, FRAGMENT_VALUES * group.num_rows // max(1, values)))
    stored, first = list({names[i]: None for i in chosen.values()}), 0
    for index in range(reader.num_row_groups):
        for batch in reader.iter_batches(rows, [index], stored, use_threads=False):
            yield replace(from_arrow(batch, [*chosen], Span(file, first, len(batch))), names=names)
            first += len(batch)


def _feather(stream: IO[bytes], file: str, wanted: Wanted) -> Iterator[Fragment]:
    reader, first = pa.ipc.open_file(stream), 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        yield from_arrow(batch, wanted, Span(file, first, len(batch)))
        first += len(batch)


def _workbook(stream: IO[bytes], file: str, wanted: Wanted, options: Options) -> Iterator[Fragment]:
    """A sheet has titles, totals and numbers stored as text as a CSV has, so it is read as one."""
    calamine = require("python_calamine", "tables")
    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        visible = calamine.SheetVisibleEnum.Visible
        sheets = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        chosen = options.sheet or options.trained.get("sheet")
        if chosen in book.sheet_names:
            sheets = [chosen]
        elif options.sheet is not None:
            raise DataError(f"{file}: {unknown('sheet', options.sheet, book.sheet_names)}")
        sheets = [name for name in sheets if book.get_sheet_by_name(name).end] or sheets[:1]
        rows = book.get_sheet_by_name(sheets[0]).to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise _unreadable(file, error) from None
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(
        [_cell(value, options.decimal or ".") for value in row] for row in rows
    )
    lines.seek(0)
    doubts = [
        f"{file} has the sheets {listing(map(repr, sheets))}, and only the first was read.\n"
        f"Choose one, as in sheet={sheets[0]!r}."
    ] * (len(sheets) > 1)
    for each in delimited.read(lines, file, wanted, replace(options, delimiter=",", quotes=True)):
        yield replace(each, doubts=(*doubts, *each.doubts))


def _cell(value: object, mark: str) -> object:
    if not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) < 2**53:
        return int(value)
    # With three decimals, the mark could be taken to set apart thousands.
    return re.sub(r"(?<=\.\d{3})$", "0", repr(value)).replace(".", mark)
