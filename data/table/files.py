"""Paths, globs and dataframes as a series of fragments."""

import csv
import glob
import lzma
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from axonal.data.table import delimited
from axonal.data.table.fragments import Fragment, Options, Span, find, fold
from axonal.errors import ConfigError, DataError, brief, listing

FRAGMENT_VALUES = 2 << 20
TEXT_MARK = {b"axonal": b"text"}  # On the fields that `read_table` has found to be text.
_SUFFIX = re.compile(r"\.(csv|tsv|tab|parquet|pq)(\.(gz|bz2|xz))?$", re.IGNORECASE)


def paths(source: Any) -> list[Path] | None:
    """The files that a path, folder, glob or list of them names; None for any other source."""
    if isinstance(source, list | tuple) and source:
        parts = [paths(item) if isinstance(item, str | os.PathLike) else None for item in source]
        return [path for part in parts for path in part or ()] if all(parts) else None
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        found = [p for p in path.iterdir() if _SUFFIX.search(p.name) and p.name[0] not in "._"]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    if not (found := [p for p in found if p.is_file()]):
        raise DataError(
            f"found no CSV, TSV or Parquet file at {str(source)!r:.200}.\n"
            f"Check the path; a relative one starts from {Path.cwd()}."
        )
    return sorted(found, key=_natural)


def fragments(
    source: Any, wanted: Sequence[str] | None, options: Options, *, preview: bool = False
) -> Iterator[Fragment]:
    """The wanted columns of a source, by default all.

    A `preview` is for deciding types: it gives no rows of a Parquet file's numeric columns.
    """
    files = paths(source)
    if files is None:
        if options.file_column or options.names:
            raise ConfigError("names= and file_column= apply to files, not to a table in memory.")
        yield _from_memory(source, wanted)
        return
    folder = os.path.commonpath([os.path.abspath(path.parent) for path in files])
    own = None if wanted is None else [name for name in wanted if name != options.file_column]
    names: dict[str, str] = {}
    for path in files:
        stem = _SUFFIX.sub("", Path(os.path.relpath(path, folder)).as_posix())
        for fragment in _from_file(path, own, options, preview):
            if wanted is None:
                names = names or {fold(name): name for name in fragment.columns}
                _align(fragment, names, files[0])
            if options.file_column:
                if options.file_column in fragment.columns:
                    raise ConfigError(f"{path} already has a column {options.file_column!r}.")
                fragment.columns[options.file_column] = pa.repeat(stem, fragment.span.rows)
            yield fragment


def _natural(path: Path) -> list[Any]:
    """A key under which part-2 comes before part-10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", str(path)))]


def _align(fragment: Fragment, names: dict[str, str], first: Path) -> None:
    """Spell a fragment's column names as the first file does."""
    if odd := set(names) ^ set(map(fold, fragment.columns)):
        raise DataError(
            f"{fragment.span.file} and {first} differ in the columns {listing(sorted(odd))}.\n"
            "Name the columns to read: columns= in read_table, features= elsewhere."
        )
    if len(names) == len(fragment.columns):
        columns = {names[fold(name)]: array for name, array in fragment.columns.items()}
        fragment.columns.clear()
        fragment.columns.update(columns)


def _from_file(
    path: Path, wanted: Sequence[str] | None, options: Options, preview: bool
) -> Iterator[Fragment]:
    try:
        with path.open("rb") as file:
            parquet = file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")
        if parquet:
            yield from _from_parquet(path, wanted, preview)
        else:
            yield from delimited.read(path, wanted, options)
    except UnicodeError as error:
        raise DataError(
            f"{path} is corrupt, or is not in the expected character set ({brief(error)}).\n"
            "Name its character set, as in charset='shift_jis'."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, csv.Error, pa.ArrowException) as error:
        raise DataError(
            f"{path} cannot be read ({brief(error)}).\n"
            "If it is cut short or corrupt, copy or export it again."
        ) from None


def _from_parquet(path: Path, wanted: Sequence[str] | None, preview: bool) -> Iterator[Fragment]:
    # A buffer keeps Arrow from loading each row group whole.
    with pyarrow.parquet.ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    ) as file:
        schema = file.schema_arrow
        chosen = {name: schema[i] for name, i in find(wanted, schema.names, str(path)).items()}
        text = frozenset(name for name, field in chosen.items() if _declared_text(field))
        if preview:
            empty = {name: _plain(pa.array([], field.type)) for name, field in chosen.items()}
            yield Fragment(empty, Span(str(path), 0, 0), text=text)
            chosen = {name: f for name, f in chosen.items() if empty[name].type == pa.string()}
        if not (chosen and file.metadata.num_rows):
            return
        group = file.metadata.row_group(0)
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        rows = max(64, min(1 << 16, FRAGMENT_VALUES * group.num_rows // max(1, values)))
        names, first = list({field.name: None for field in chosen.values()}), 0
        for index in range(file.num_row_groups):
            for batch in file.iter_batches(rows, [index], names, use_threads=False):
                columns = {name: _plain(batch[field.name]) for name, field in chosen.items()}
                yield Fragment(columns, Span(str(path), first, len(batch)), text=text)
                first += len(batch)


def _from_memory(source: Any, wanted: Sequence[str] | None) -> Fragment:
    if hasattr(source, "collect"):  # A lazy Polars frame.
        source = source.collect()
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        named = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(named) if named else source
        found = find(wanted, list(map(str, frame.columns)), "the table")
        source = {name: _from_pandas(frame.iloc[:, i]) for name, i in found.items()}
    try:
        table = source.to_arrow() if hasattr(source, "to_arrow") else source
        if not (isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__")):
            raise TypeError(f"got a {type(source).__name__}")
        table = table if isinstance(table, pa.Table) else pa.table(table)
    except (TypeError, pa.ArrowException) as error:
        raise DataError(
            f"expected a path, a glob, or a pandas, Polars or Arrow table ({brief(error)}).\n"
            "For arrays, use data.from_arrays."
        ) from None
    found = find(wanted, table.column_names, "the table")
    columns = {name: _plain(table[i].combine_chunks()) for name, i in found.items()}
    text = frozenset(name for name, i in found.items() if _declared_text(table.schema[i]))
    return Fragment(columns, Span("the table", 0, len(table)), text=text)


def _from_pandas(series: Any) -> Any:
    if str(series.dtype).startswith("period"):
        series = series.dt.to_timestamp()
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers mixed with words: the survey names them.
        return pa.array(list(map(str, series)), mask=series.isna().to_numpy())


def _declared_text(field: Any) -> bool:
    return bool(pa.types.is_dictionary(field.type) or field.metadata == TEXT_MARK)


def _plain(array: Any) -> Any:
    """An array in the one Arrow type that stands for its family."""
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        kind = pa.string() if pa.types.is_string_view(array.type.value_type) else None
        array = array.dictionary.cast(kind or array.type.value_type).take(array.indices)
    if array.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return pa.compute.utf8_trim(array.cast(pa.string()), delimited.SPACE)
    return array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array
