"""A predictor's answers as a CSV or Parquet file, written a part at a time."""

import contextlib
import csv
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from tqdm import tqdm

from axonal.core.atomic import local, replacing
from axonal.core.errors import ConfigError, DataError, brief
from axonal.core.report import FORMULA, inert
from axonal.predictor.predictor import Predictor

_NUMBER = r"^[-+]?\d[\d.,]*$"


def write(
    predictor: Predictor,
    rows: Sequence[str],
    path: str,
    keep: Sequence[str],
    future: str | None,
    **options: Any,
) -> int:
    """Write the answers or, for a model of windows, its forecast. Give the number of rows."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".parquet", ".pq"):
        raise ConfigError(f"the output's name must end in .csv or .parquet, got {path!r}.")
    inputs = (p for p in map(local, rows) if p.is_file()) if predictor.reads_images else None
    if local(path).exists() and any(map(local(path).samefile, inputs or _files([*rows, future]))):
        raise ConfigError(f"{path} is also an input, and would be lost. Choose another name.")
    if keep if predictor.forecasts else future:
        raise ConfigError("--future is for a model of windows, and --keep for any other.")
    files: Sequence[Any] = list(map(local, rows)) if predictor.reads_texts else rows
    source = files if files[1:] else files[0]
    if predictor.forecasts:
        table = predictor.forecast(source, future, **options)
        parts: Iterator[tuple[pa.Table, int]] = iter([(table, len(table))])
    else:
        parts = predictor.parts(source, keep, **options)
    bar = tqdm(desc="Reading", unit=" rows", unit_scale=True, file=sys.stderr, disable=None)
    written, writer = 0, None
    try:
        with bar, replacing(path) as temporary, contextlib.ExitStack() as stack:
            file = stack.enter_context(temporary.open("wb"))
            for table, total in parts:
                if suffix == ".csv":
                    _write_csv(file, table, header=not written)
                else:
                    writer = writer or stack.enter_context(
                        pyarrow.parquet.ParquetWriter(file, table.schema)
                    )
                    writer.write_table(table)
                written += len(table)
                bar.total, bar.desc = total, "Predicting"
                bar.update(len(table))
    except OSError as error:
        raise DataError(
            f"cannot write {path}: {brief(error)}\n"
            "Any earlier file is untouched. Check the path, its permissions and the free space."
        ) from None
    return written


def _files(sources: Sequence[str | None]) -> list[Path]:
    from axonal.data.table.read import paths

    found = filter(None, map(paths.find, sources))
    files = (file for part in found for file in part.tables)
    return [file.location for file in files if isinstance(file.location, Path)]


def _write_csv(file: IO[bytes], table: pa.Table, *, header: bool) -> None:
    if header:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(inert, table.column_names))
        file.write(line.getvalue().encode())
    columns = [_for_csv(table[i], name) for i, name in enumerate(table.column_names)]
    options = pyarrow.csv.WriteOptions(include_header=False)
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), file, options)


def _for_csv(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        raise ConfigError(f"{name!r} has a list in each row, which CSV cannot hold. Use .parquet.")
    if pa.types.is_timestamp(column.type):  # As short as it can be written without loss.
        zone = column.type.tz
        for kind in [pa.timestamp("s", zone)] if zone else [pa.date32(), pa.timestamp("s")]:
            if (short := column.cast(kind, safe=False)).cast(column.type).equals(column):
                return short
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    try:
        column = column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ConfigError(f"{name!r} is not text, so CSV cannot hold it. Use .parquet.") from None
    risky = pc.and_not(*(pc.match_substring_regex(column, form) for form in (FORMULA, _NUMBER)))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
