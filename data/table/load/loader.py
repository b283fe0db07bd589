"""Gathering a table's columns into one array for each input and target."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, each, leaves
from axonal.data.table.load.spool import Spool
from axonal.data.table.read.fragments import Fragment, Span

Names = str | list[str]


def selection(value: Any, option: str) -> Any:
    """A column, a list of columns or a dict of either, in the form that JSON gives back."""
    if isinstance(value, Mapping) and value and option != "weight":
        parts = {name: selection(part, f"{option}[{name!r}]") for name, part in value.items()}
        if all(isinstance(k, str) and not isinstance(v, dict) for k, v in parts.items()):
            return parts
    elif isinstance(value, str):
        return str(value)
    elif isinstance(value, Iterable):
        names = list(value)
        if names and all(isinstance(name, str) for name in names):
            return list(map(str, names))
    raise ConfigError(
        f"{option} must be a column name, a list of names or a dict of lists, got {value!r:.80}."
    )


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else names


def columns_of(*selections: Any) -> list[str]:
    """Every column that some selections name, once."""
    arrays = (names for selection in selections for _, names in leaves(Batch(selection)))
    return list({name: None for names in arrays for name in as_list(names)})


@dataclass(eq=False)
class ColumnLoader:
    """Turns typed fragments into raw arrays, and remembers where each row came from.

    Raw arrays hold NaN for a missing number, and for text -1 or an index into `words`. A date is
    the seconds since 1970 on its own clock.

    Attributes:
        spec: The columns of each array, in the structure of a batch.
        tolerated: The columns in which a missing value is no error.
        dates: The columns that are read as dates.
        free_text: The columns of text that are no categories.
        missing_counts: The number of missing values in each column.
        widths: The length of the lists in each column that holds lists.
    """

    spec: Batch
    tolerated: frozenset[str]
    dates: frozenset[str] = frozenset()
    free_text: frozenset[str] = frozenset()
    words: dict[str, dict[str, int]] = field(default_factory=dict)
    missing_counts: Counter[str] = field(default_factory=Counter)
    widths: dict[str, int] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])

    def load(self, fragments: Iterable[Fragment], on_disk: bool) -> tuple[Batch, dict[str, Array]]:
        """The raw arrays, and the rows at which each column lacks a value."""
        spools = each(lambda _: Spool(on_disk), self.spec)
        lacking: dict[str, list[Array]] = {}
        columns = columns_of(*self.spec)
        for fragment in fragments:
            values = {}
            for name in columns:
                values[name], rows = self._column(fragment, name)
                if len(rows):
                    lacking.setdefault(name, []).append(self.starts[-1] + rows)
            for (label, names), (_, spool) in zip(leaves(self.spec), leaves(spools), strict=True):
                spool.add(self._stack(label, names, values, fragment))
            self.spans.append(fragment.span)
            self.starts.append(self.starts[-1] + fragment.span.rows)
        return each(Spool.finish, spools), {n: np.concatenate(r) for n, r in lacking.items()}

    @property
    def categories(self) -> dict[str, dict[str, int]]:
        """The distinct values of each column of categories."""
        return {name: words for name, words in self.words.items() if name not in self.free_text}

    def where(self, row: int, column: str) -> str:
        """The file, row and column of a value."""
        index = bisect_right(self.starts, row) - 1
        return self.spans[index].where(row - self.starts[index], column)

    def position_names(self, names: Names) -> list[str]:
        """The column behind each position on an array's last axis."""
        return [name for name in as_list(names) for _ in range(self.widths.get(name, 1))]

    def _column(self, fragment: Fragment, name: str) -> tuple[Array, Array]:
        array = fragment.local[name] if name in self.dates else fragment.columns[name]
        if name in self.dates or pa.types.is_duration(array.type) or pa.types.is_time(array.type):
            array = _seconds(array)
        if array.type == pa.string():
            coded, words = array.dictionary_encode(), self.words.setdefault(name, {})
            codes = [words.setdefault(word, len(words)) for word in coded.dictionary.to_pylist()]
            values = np.array([*codes, -1], np.int32)[coded.indices.fill_null(-1).to_numpy()]
            bad = values < 0
        else:
            nested = hasattr(array.type, "value_type")
            values, bad = self._lists(fragment, name) if nested else _numbers(array, fragment, name)
        if not bad.any():
            return values, np.empty(0, int)
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(1))
        if name not in self.tolerated:
            refuse_missing(fragment, name, rows, np.asarray(values[bad]).flat[0])
        self.missing_counts[name] += int(bad.sum())
        return np.where(bad, np.nan, values) if values.dtype.kind == "f" else values, rows

    def _lists(self, fragment: Fragment, name: str) -> tuple[Array, Array]:
        array = fragment.columns[name]
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        width = self.widths.setdefault(name, int(lengths[0]))
        if (ragged := np.flatnonzero((lengths != width) | (lengths == 0))).size:
            raise DataError(
                f"{fragment.span.where(ragged[0], name)}: expected a list of {width or 'some'} "
                f"numbers, found {lengths[ragged[0]]}.\n"
                "Use data.from_sequences for unequal lengths."
            )
        values, bad = _numbers(array.flatten(), fragment, name)
        return values.reshape(-1, width), bad.reshape(-1, width)

    def _stack(
        self, label: str, names: Names, values: dict[str, Array], fragment: Fragment
    ) -> Array:
        columns = as_list(names)
        text = [name for name in columns if name in self.words]
        if text and (rest := [name for name in columns if name not in self.words]):
            option = "features" if label[0] == "x" else "target"
            fix = {"numbers": rest, "categories": text}
            raise DataError(
                f"{fragment.span.file}: {option} mixes numbers with text in one array "
                f"({listing(map(repr, text))}: {next(iter(self.words[text[0]]), '')!r:.40}, ...).\n"
                f"Text becomes ids, so give it its own array:\n  {option}={fix!r:.400}"
            )
        for kind, chosen in (("dates", self.dates), ("free text", self.free_text)):
            if set() < (special := chosen & set(columns)) < set(columns):
                raise DataError(
                    f"{fragment.span.file}: features mixes {kind} with other columns in one array "
                    f"({listing(map(repr, sorted(special)))}).\nGive each kind its own, in a dict."
                )
        if text and label == "weight":
            raise DataError(f"{fragment.span.file}: the weights in column {text[0]!r} are text.")
        parts = [values[name] for name in columns]
        dtype = np.result_type(*{part.dtype for part in parts})
        # Whole-number targets may be labels, and a list of bytes is an image.
        keeps_dtype = text or label[0] == "y" or (len(parts) == 1 and parts[0].ndim == 2)
        dtype = np.result_type(dtype, np.float32) if not keeps_dtype else dtype
        dtype = np.dtype(np.int32) if dtype.kind == "b" else dtype
        if label[0] == "x" and keeps_dtype and not text and columns[0] in self.tolerated:
            dtype = np.result_type(dtype, np.float32)
        if dtype.kind == "f":
            parts = [_as_float(values[name], fragment, name, dtype) for name in columns]
        if len(parts) == 1:
            flat = isinstance(names, str) or parts[0].ndim == 2
            return np.array(parts[0] if flat else parts[0][:, None], dtype)
        across = np.concatenate([np.atleast_2d(part.T) for part in parts], dtype=dtype)
        result = np.empty(across.shape[::-1], dtype)
        step = max(128, (1 << 15) // len(across))  # Transposing in pieces stays in the cache.
        for i in range(0, len(result), step):
            result[i : i + step] = across[:, i : i + step].T
        return result


def missing_mask(total: int, lacking: Mapping[str, Array], names: Iterable[str]) -> Array:
    """A mask of the rows that lack a value in any of the named columns."""
    mask = np.zeros(total, bool)
    for name in names:
        mask[lacking.get(name, [])] = True
    return mask


def refuse_missing(fragment: Fragment, name: str, rows: Array, value: Any = None) -> NoReturn:
    """Raise for the first missing value of a column."""
    is_written = fragment.columns[name][rows[0]].is_valid and isinstance(value, np.floating)
    shown = "NaN" if is_written and np.isnan(value) else value if is_written else "missing or NaN"
    more = f" (the first of at least {len(rows):,} such rows)" if len(rows) > 1 else ""
    raise DataError(
        f"{fragment.span.where(rows[0], name)}: the value is {shown}{more}.\n"
        'Correct it, or pass missing="drop" to leave out the examples that need it,\n'
        'or missing="fill" to fill features with their mean or, in a series, their last value.'
    )


def _seconds(array: pa.Array) -> pa.Array:
    """Timestamps, durations or times of day, as floats."""
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return pc.divide(ticks.cast(pa.float64(), safe=False), per_second)


def _numbers(array: pa.Array, fragment: Fragment, name: str) -> tuple[Array, Array]:
    """An Arrow array's numbers, and a mask of those that are missing or not finite."""
    kind = array.type
    if pa.types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)
        return values, ~np.isfinite(values)
    if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise DataError(
            f"{fragment.span.file}, column {name!r}: expected numbers or text, found {kind}.\n"
            "Derive numbers from it after data.read_table, or order windows by it with time=,\n"
            f"or make categories of it with types={{{name!r}: 'text'}}."
        )
    if not array.null_count:
        return array.to_numpy(zero_copy_only=False), np.zeros(len(array), bool)
    values = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
    return values, array.is_null().to_numpy(zero_copy_only=False)


def _as_float(values: Array, fragment: Fragment, name: str, dtype: Any) -> Array:
    """Whole numbers as floats, with NaN where they are missing."""
    if values.dtype.kind == "f":
        return values
    if values.itemsize == 8 and (huge := (values > 2**53) | (values < -(2**53))).any():
        raise DataError(
            f"{fragment.span.where(np.argwhere(huge)[0][0], name)}: {values[huge][0]} is too large "
            f"for a float to hold exactly.\nIf it is an id, pass types={{{name!r}: 'text'}}. "
            "If it is a time or an amount, convert it to dates or floats."
        )
    array = fragment.columns[name]
    array = array.flatten() if values.ndim == 2 else array
    result = values.astype(dtype)
    if array.null_count:
        result[array.is_null().to_numpy(zero_copy_only=False).reshape(values.shape)] = np.nan
    return result
