"""One file as fragments, in whichever format it has."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from axonal.core.errors import ConfigError, DataError, brief
from axonal.data.table.read import delimited, json_lines, text, workbook
from axonal.data.table.read.fragments import (
    SPACE,
    Fragment,
    ReadOptions,
    Span,
    find,
    from_arrow,
)
from axonal.data.table.read.paths import File, unreadable

FRAGMENT_VALUES = 2 << 20
Wanted = Sequence[str] | None
_CORRUPT = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
# A list of objects, an indented object, or what pandas writes by default and with "split".
_DOCUMENT = re.compile(r'\[\s*\{|\{\s*\n\s*"|\{"[^"]*":\{"0":|\{"columns":\[')


def read(file: File, wanted: Wanted, options: ReadOptions, preview: bool) -> Iterator[Fragment]:
    """Those of the wanted columns that a file has.

    A `preview` is for deciding types: it gives no rows of a Parquet file's numeric columns.
    """
    try:
        with file.open() as stream:
            magic = stream.read(4)
            stream.seek(0)
            if magic == b"PAR1" or re.search(r"(?i)\.(parquet|pq)$", str(file)):
                yield from _parquet(stream, str(file), wanted, preview)
            elif magic == b"ARRO" and stream.read(8) == b"ARROW1\0\0":
                yield from _feather(stream, str(file), wanted)
            elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                yield from workbook.read(stream, str(file), wanted, options)
            else:
                with text.lines(file, options) as lines:
                    yield from _text(lines, str(file), wanted, options)
    except UnicodeError as error:
        raise DataError(
            f"{file} is corrupt, or is not in the expected character set ({brief(error)}).\n"
            "Name its character set, as in charset='cp1252' or 'shift_jis'."
        ) from None
    except _CORRUPT as error:
        raise unreadable(str(file), error) from None


def _text(
    lines: Iterator[str], file: str, wanted: Wanted, options: ReadOptions
) -> Iterator[Fragment]:
    head = [line.removeprefix("\ufeff") for line in islice(lines, 10)]
    start = "".join(head).lstrip(SPACE)[:1000]
    if _DOCUMENT.match(start) and (len(head) == 1 or not re.match(r'\{ ?"', start)):
        raise DataError(
            f"{file} is one JSON document. Save it as JSON Lines, with an object on each line,\n"
            "or pass pandas.read_json(path)."
        )
    named = re.search(r"(?i)\.(jsonl|ndjson)(\.\w{2,3})?$", file)
    if (named or re.match(r'\{\s*"[^"]*"\s*:', start)) and not options.delimiter:
        if options.skip or options.skip_footer:
            raise ConfigError(f"{file} is JSON Lines, which takes no skip= or skip_footer=.")
        return json_lines.read(chain(head, lines), file, wanted)
    return delimited.read(chain(head, lines), file, wanted, options)


def _parquet(stream: IO[bytes], file: str, wanted: Wanted, preview: bool) -> Iterator[Fragment]:
    # A buffer keeps Arrow from loading each row group whole.
    reader = pyarrow.parquet.ParquetFile(
        stream,
        buffer_size=1 << 16,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # In nanoseconds, Spark's year 9999 would wrap round.
    )
    names = reader.schema_arrow.names
    chosen = find(wanted, names, file)
    if preview:
        end = Span(file, reader.metadata.num_rows, 0)  # Tells the number of rows.
        yield (empty := from_arrow(reader.schema_arrow.empty_table(), wanted, end))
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
        batch.validate(full=True)  # Arrow trusts the file's offsets, and would crash on bad ones.
        yield from_arrow(batch, wanted, Span(file, first, len(batch)))
        first += len(batch)
