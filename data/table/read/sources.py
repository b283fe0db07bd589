"""Files and dataframes as a series of fragments."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from axonal.core import frames
from axonal.core.errors import AxonalError, ConfigError, DataError, brief, listing, warn
from axonal.data.table.read import formats, paths
from axonal.data.table.read.formats import Wanted
from axonal.data.table.read.fragments import (
    Fragment,
    ReadOptions,
    Span,
    are_alike,
    find,
    fold_name,
    from_arrow,
    is_same_column,
    require_columns,
    trimmed,
)

_SKIPPED_TO_OPEN = 20
_FOR_DATASETS = "Pass the table that this dataset was made from."


@dataclass(frozen=True)
class Files:
    """Tables in files, read one after the other."""

    name: str
    options: ReadOptions
    files: list[paths.File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def for_later(self) -> Callable[[], "TableSource"]:
        """A function that gives this source again, or raises if it has changed."""
        return partial(self._unless_changed, [file.version for file in self.files])

    def _unless_changed(self, versions: list[tuple[int, int]]) -> "Files":
        with contextlib.suppress(OSError):
            if versions == [file.version for file in self.files]:
                return self
        raise DataError(f"{self.name} has changed since it was read. Make the dataset again.")

    def fragments(self, wanted: Wanted, *, preview: bool = False) -> Iterator[Fragment]:
        """The wanted columns, by default all."""
        names: dict[str, str] = {}
        for file, stem in zip(self.files, paths.stems(self.files), strict=True):
            for fragment in self._read(file, stem, wanted, preview=preview):
                if wanted is None:
                    names = names or {fold_name(name): name for name in fragment.columns}
                    fragment = self._aligned(fragment, names)
                yield fragment

    def _read(
        self, file: paths.File, stem: str, wanted: Wanted, *, preview: bool = False
    ) -> Iterator[Fragment]:
        """A file's fragments, with the columns that its path gives."""
        file_column = self.options.file_column
        values = file.partitions(outer=wanted is not None)
        if column := file_column or (self.options.trained.get("file_column") if wanted else None):
            values[column] = stem
        keys = list(values)
        constants = {name: values[keys[i]] for name, i in find(wanted, keys, str(file)).items()}
        stored = wanted and [name for name in wanted if name != file_column]
        present: set[str] = set()
        for number, fragment in enumerate(formats.read(file, stored, self.options, preview)):
            present = present or set(map(fold_name, fragment.names))
            if wanted is None and file_column in fragment.columns:
                raise ConfigError(f"{file} already has a column {file_column!r}.")
            added = {
                name: pa.repeat(pa.scalar(value, pa.string()), fragment.span.rows or 1)
                for name, value in constants.items()
                if name == file_column or fold_name(name) not in present
            }
            fragment = replace(
                fragment,
                columns=trimmed(fragment, self.options).columns | added,
                names=[*fragment.names, *(key for key in keys if fold_name(key) not in present)],
                from_path=frozenset(added),
                reread=partial(self._read, file, stem, preview=True),
            )
            # After its first fragment, a preview leaves out the columns that are not text.
            yield fragment if preview and number else require_columns(fragment, wanted)

    def _aligned(self, fragment: Fragment, names: dict[str, str]) -> Fragment:
        """A fragment with its column names spelt as in the first file."""
        if differing := set(names) ^ set(map(fold_name, fragment.columns)):
            raise DataError(
                f"{fragment.span.file} and {self.files[0]} differ in the columns "
                f"{listing(sorted(differing))}.\nName the columns to read: columns= in read_table, "
                "features= elsewhere."
            )
        if len(names) < len(fragment.columns):
            return fragment
        return replace(
            fragment, columns={names[fold_name(n)]: a for n, a in fragment.columns.items()}
        )


@dataclass(frozen=True)
class Frame:
    """A table in memory: Arrow's, or pandas', whose columns are converted when they are read."""

    table: Any
    options: ReadOptions
    name: str = "the table"
    size: int = 0

    def for_later(self) -> Callable[[], "TableSource"]:
        """A function that gives this source again, even if the user has sorted their frame."""
        table = self.table if isinstance(self.table, pa.Table) else self.table.copy(deep=False)
        return partial(Frame, table, self.options)

    def fragments(self, wanted: Wanted, *, preview: bool = False) -> Iterator[Fragment]:
        """The wanted columns, by default all."""
        table, span = self.table, Span(self.name, 0, len(self.table))
        if isinstance(table, pa.Table):
            fragment = from_arrow(table, wanted, span)
        else:
            names = list(map(str, table.columns))
            positions = find(wanted, names, self.name)
            series = {names[i]: table.iloc[:, i] for i in positions.values()}
            if frames.has_time_index(table) and table.index.name is None and "index" not in names:
                names.append("index")
                series |= {"index": table.index.to_series()} if "index" in (wanted or ()) else {}
            columns = pa.table({name: _from_pandas(column) for name, column in series.items()})
            fragment = replace(from_arrow(columns, wanted, span), names=names)
        fragment = trimmed(fragment, self.options)
        yield replace(require_columns(fragment, wanted), reread=self.fragments)


TableSource = Files | Frame


def opened(source: Any, options: ReadOptions) -> TableSource:
    """A user's source, in a form that can be read several times."""
    if found := paths.find(source):
        files = Files(f"{source!s:.200}", options, found.tables)
        _check_skipped(files, found)
        return files
    if options.file_column or options.names:
        raise ConfigError("names= and file_column= apply to files, not to a table in memory.")
    if frames.is_lazy(source):
        source = source.collect()
    if frames.is_pandas(source) and not frames.is_frame(source):  # One row of a pandas frame.
        source = source.to_dict() if all(isinstance(n, str) for n in source.index) else source
    if isinstance(source, Mapping) and any(map(_is_one_value, source.values())):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        names = {name: None for row in source for name in row}
        source = {str(n): [row.get(n) for row in source] for n in names}
        if not names:
            raise DataError("there are no records, or they are empty. Check what made them.")
    if isinstance(source, Mapping):
        source = {name: _from_column(name, column) for name, column in source.items()}
    if frames.is_pandas(source) and frames.is_frame(source):
        named = [name for name in source.index.names if name and name not in source.columns]
        return Frame(source.reset_index(named) if named else source, options)
    try:
        table = source.to_arrow() if hasattr(source, "to_arrow") else source
        if not (isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__")):
            raise TypeError(f"got a {type(source).__name__}")
        return Frame(table if isinstance(table, pa.Table) else pa.table(table), options)
    except (TypeError, pa.ArrowException) as error:
        raise DataError(
            f"expected a path, records, or a pandas, Polars or Arrow table ({brief(error)}).\n"
            + (_FOR_DATASETS if hasattr(source, "batches") else "For arrays, use data.from_arrays.")
        ) from None


def _check_skipped(files: Files, found: paths.Found) -> None:
    """Refuse to leave a part of the table unread, and name whatever else is."""
    if not found.skipped:
        return
    fix = "Name the files to read, or a glob such as 'days/*.csv' or 'days/**/*'."
    names = first_fragment(files, None).names
    for file in islice(found.skipped_tables(), _SKIPPED_TO_OPEN):
        try:
            others = first_fragment(replace(files, files=[file]), None).names
        except AxonalError:
            continue
        if are_alike(names, others):
            raise DataError(f"{file} has the columns of {files.files[0]}, but is not read.\n{fix}")
    skipped = listing(f"{entry.name!r:.40}" for entry in found.skipped)
    warn(f"{files.name} also holds what was not read: {skipped}.\n{fix}")


def first_fragment(source: TableSource, wanted: Sequence[str] | None) -> Fragment:
    """The start of a source, which tells its column names."""
    for fragment in source.fragments(wanted, preview=True):
        return fragment
    raise no_rows(source)


def among(source: TableSource, names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those of the names that find the same column as one of the others."""
    alike: dict[str, list[str]] = {}
    for other in others:
        alike.setdefault(fold_name(other), []).append(other)
    pairs = [(name, other) for name in names for other in alike.get(fold_name(name), ())]
    # Only the header tells whether two spellings are one column, so it is read for those alone.
    respelt = [name for name, other in pairs if name != other]
    header = first_fragment(source, respelt[:1]).names if respelt else ()
    return list(dict.fromkeys(name for name, other in pairs if is_same_column(name, other, header)))


def other_than(source: TableSource, names: Sequence[str], others: Sequence[str]) -> list[str]:
    """The names that are not `among` the others."""
    taken = set(among(source, names, others))
    return [name for name in names if name not in taken]


def no_rows(source: TableSource) -> DataError:
    return DataError(f"{source.name} has no rows. Check the export or the filter that made it.")


def _from_column(name: object, column: Any) -> Any:
    if isinstance(column, Mapping):
        raise DataError(
            f"column {name!r:.40} is a dict, as from pandas' to_dict().\n"
            "Pass the frame itself, or to_dict('records')."
        )
    return _from_values(column) if isinstance(column, list) else column


def _from_pandas(series: Any) -> pa.Array:
    if str(series.dtype).startswith("period"):
        series = series.dt.to_timestamp()
    elif str(getattr(series.dtype, "categories", series).dtype).startswith("interval"):
        series = series.astype("category").cat.rename_categories(str)
    return _from_values(series)


def _from_values(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers mixed with words: the survey names them.
        if frames.is_pandas(values):
            mask = values.isna().to_numpy()
        else:
            mask = [v is None or (isinstance(v, float) and v != v) for v in values]
        return pa.array(list(map(str, values)), mask=mask)


def _is_one_value(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)
