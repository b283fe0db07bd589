"""Deciding each column's type from all of its values, and converting it or saying why not."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.data.table import dates, files, numbers
from axonal.data.table.fragments import Fragment, Options, fold
from axonal.errors import ConfigError, DataError, unknown

_TRUTHS = pa.array(["true", "false"])


@dataclass
class _Column:
    """What has been seen of a column: its strings by kind, and its types in typed sources."""

    counts: Counter[str] = field(default_factory=Counter)
    types: set[Any] = field(default_factory=set)
    orders: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    kind: str | None = None
    whole: bool = True
    code: str | None = None  # The first number with a leading zero, or too long for an integer.
    quoted: str | None = None  # The first number in a typed source's column of strings.


def typed(
    source: Any,
    wanted: Sequence[str] | None,
    options: Options,
    kinds: Mapping[str, str],
    *,
    stream: bool = False,
    strict: bool = True,
) -> Iterator[Fragment]:
    """The fragments of a source, each column in one type throughout.

    Args:
        kinds: Known kinds of columns: "number", "text", "date", or "time" for a number or date.
        stream: Whether to read the source twice rather than hold it.
        strict: Whether to refuse a column that could be numbers or codes, not keep it as text.
    """
    survey = Survey(options, kinds, strict)
    fragments: Iterable[Fragment] = files.fragments(source, wanted, options, preview=stream)
    fragments = fragments if stream else list(fragments)
    for fragment in fragments:
        survey.observe(fragment)
    rows = 0
    if survey.columns:
        survey.decide()
        for fragment in files.fragments(source, wanted, options) if stream else fragments:
            if fragment.span.rows:
                rows += fragment.span.rows
                yield survey.convert(fragment)
    if not rows:
        name = "the table" if files.paths(source) is None else source
        raise DataError(f"{name!s:.200} has no rows. Check the export or the filter that made it.")


class Survey:
    """Observes every fragment, decides, then converts every fragment."""

    def __init__(self, options: Options, kinds: Mapping[str, str], strict: bool) -> None:
        self.options, self.strict = options, strict
        self.kinds = {fold(name): kind for name, kind in {**kinds, **options.types}.items()}
        self.columns: dict[str, _Column] = {}
        self.marks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.empty = pa.array(["", *options.missing_values])

    def observe(self, fragment: Fragment) -> None:
        for name, array in fragment.columns.items():
            if name not in self.columns:
                kind = self.kinds.get(fold(name)) or ("text" if name in fragment.text else None)
                dated = kind == "time" and self.options.date_format
                self.columns[name] = _Column(kind="date" if dated else kind)
            column = self.columns[name]
            if array.type != pa.string():
                column.types.add(array.type)
            elif column.kind != "text" and len(array):
                self._count(fragment, name)

    def decide(self) -> None:
        for name in self.options.types:
            if fold(name) not in map(fold, self.columns):
                raise ConfigError(f"types: {unknown('column', name, self.columns)}")
        for name, column in self.columns.items():
            if column.kind in (None, "time"):
                column.kind = self._kind(name, column)

    def convert(self, fragment: Fragment) -> Fragment:
        return replace(
            fragment, columns={name: self._convert(fragment, name) for name in fragment.columns}
        )

    def _present(self, strings: Any) -> Any:
        return pc.if_else(pc.is_in(strings, self.empty), None, strings)

    def _clean(self, strings: Any) -> Any:
        """Strings as floats if every one is a plainly written number, as most are; else None."""
        floats = None if self.options.missing_values else numbers.cast(strings, pa.float64())
        return None if floats is None or _sum(pc.is_nan(floats)) else floats

    def _count(self, fragment: Fragment, name: str) -> None:
        column, file, strings = self.columns[name], fragment.span.file, fragment.columns[name]
        if column.kind != "date" and self._clean(strings) is not None:
            column.counts["number"] += len(strings) - strings.null_count
            self._note_numbers(fragment, name, strings, pc.is_valid(strings))
            marks = self.marks[file][name]
            if not (column.whole or "." in marks or pc.all(numbers.matches(strings, ",")).as_py()):
                marks.add(".")
            return
        strings = self._present(strings)
        values = numbers.without_missing(numbers.tidy(strings))
        column.counts["NA"] += _sum(pc.equal(strings, "NA"))
        if not (rest := len(values) - values.null_count):
            return
        if dates.iso(values) is not None:
            column.counts["date"] += rest
            return
        if column.kind != "date":
            point, comma = numbers.matches(values, "."), numbers.matches(values, ",")
            number = pc.or_(point, comma)
            for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))):
                if _sum(only):
                    self.marks[file][name].add(mark)
            if found := _sum(number):
                self._note_numbers(fragment, name, values, number)
                column.counts["number"] += found
                values, rest = pc.if_else(number, None, values), rest - found
        if rest:
            day, month = map(pc.is_valid, dates.readings(values, self.options.date_format))
            for order, only in enumerate((pc.and_not(day, month), pc.and_not(month, day))):
                if _sum(only):
                    column.orders[file].add(order)
            counts = {
                "date": _sum(pc.or_(day, month)),
                "number": _sum(numbers.decorated(values)),
                "bool": _sum(pc.is_in(pc.ascii_lower(values), _TRUTHS)),
            }
            column.counts.update(counts, text=max(0, rest - sum(counts.values())))

    def _note_numbers(self, fragment: Fragment, name: str, values: Any, number: Any) -> None:
        column = self.columns[name]
        if column.whole and not pc.all(pc.ascii_is_decimal(values)).as_py():
            column.whole = not _sum(pc.match_substring_regex(values, "[eE.,iI]"))
        if not column.code and _sum(code := numbers.codes(values)):
            column.code = fragment.first(name, code)
        if not column.quoted and fragment.delimiter is None and name != self.options.file_column:
            column.quoted = fragment.first(name, number)

    def _kind(self, name: str, column: _Column) -> str:
        counts, time = column.counts, column.kind == "time"
        if column.types:
            dated = any(map(_dated, column.types))
            return "date" if dated else "bool" if column.types == {pa.bool_()} else "number"
        kind = max(("number", "date", "bool", "text"), key=lambda kind: counts[kind])
        if time:
            return "number" if kind == "number" else "date"
        if not counts[kind]:
            return "text" if counts["NA"] else "number"
        if kind == "bool" and counts["text"]:
            return "text"
        doubt = column.code or column.quoted
        if kind == "number" and doubt and not (self.strict and counts["text"] and not column.code):
            if not self.strict or (column.code and column.quoted):
                return "text"
            raise DataError(
                f"{doubt} could be a number or a code.\nSay which the column holds: "
                f"types={{{name!r}: 'number'}} or types={{{name!r}: 'text'}}."
            )
        return kind

    def _convert(self, fragment: Fragment, name: str) -> Any:
        column, array = self.columns[name], fragment.columns[name]
        if array.type != pa.string():
            if column.kind == "text":
                nan = pa.types.is_floating(array.type)
                array = pc.if_else(pc.is_nan(array), None, array) if nan else array
            elif column.kind == "date" and _dated(array.type):
                return array.cast(dates.TYPE, safe=False)
            elif column.kind != "date":
                return (
                    array if len(column.types) == 1 and column.whole else self._widen(array, name)
                )
            if pa.types.is_nested(array.type):
                raise DataError(
                    f"{fragment.span.file}, column {name!r}: lists cannot be {column.kind}."
                )
            array = array.cast(pa.string())
        if column.kind == "text":
            return _composed(self._present(array))
        floats = self._clean(array) if column.kind == "number" else None
        if floats is not None and self.options.decimal != ",":
            if column.whole and (integers := numbers.cast(array, pa.int64())) is not None:
                return self._widen(integers, name)
            if self.marks[fragment.span.file].get(name) == {"."}:
                return floats
        strings = numbers.without_missing(numbers.tidy(self._present(array)))
        if column.kind == "date":
            return self._dates(fragment, name, strings)
        if column.kind == "bool":
            strings = pc.ascii_lower(strings)
            stray = pc.and_not(pc.is_valid(strings), pc.is_in(strings, _TRUTHS))
            _refuse(fragment, name, stray, "true or false")
            return pc.equal(strings, "true")
        return self._widen(self._numbers(fragment, name, strings), name)

    def _widen(self, array: Any, name: str) -> Any:
        """Numbers in the type that holds the column's values from every file."""
        column = self.columns[name]
        if any(map(pa.types.is_nested, column.types)) or (
            column.counts["number"] and not column.types
        ):
            return array
        written = [np.int64 if column.whole else np.float64] * bool(column.counts["number"])
        dtypes = [pa.array([], t).to_numpy(zero_copy_only=False).dtype for t in column.types]
        return array.cast(pa.from_numpy_dtype(np.result_type(*dtypes + written or [float])), False)

    def _numbers(self, fragment: Fragment, name: str, strings: Any) -> Any:
        marks = self.marks[fragment.span.file]
        # The column itself is the best witness to the decimal mark, then the rest of its file.
        seen = marks.get(name) or {
            mark for n, own in marks.items() if self.columns[n].kind == "number" for mark in own
        }
        mark = self.options.decimal or (min(seen) if len(seen) == 1 else None)
        if mark is None:
            commas = any("," in own.get(name, ()) for own in self.marks.values())
            doubtful = "[.,]" if seen or commas or fragment.delimiter == ";" else ","
            either = pc.and_(numbers.matches(strings, "."), numbers.matches(strings, ","))
            if _sum(unclear := pc.and_(either, pc.match_substring_regex(strings, doubtful))):
                raise DataError(
                    f"{fragment.first(name, unclear)} is ambiguous: its mark could set apart "
                    "decimals or thousands.\nName the decimal mark: decimal='.' or decimal=','."
                )
        mark = mark or "."
        kind = pa.int64() if self.columns[name].whole else pa.float64()
        # Arrow's integers include hexadecimal, which its floats do not.
        if mark == "." and (floats := numbers.cast(strings, pa.float64())) is not None:
            exact = floats if kind == pa.float64() else numbers.cast(strings, kind)
            if exact is not None:
                return exact
        stray = pc.invert(numbers.matches(strings, mark))
        _refuse(fragment, name, stray, f"a number with the decimal mark {mark!r}", "decimal=")
        if (result := numbers.cast(numbers.plain(strings, mark), kind)) is None:
            _refuse(fragment, name, pc.match_substring_regex(strings, ".{19}"), "a 64-bit integer")
        return result

    def _dates(self, fragment: Fragment, name: str, strings: Any) -> Any:
        if not self.options.date_format and (times := dates.iso(strings)) is not None:
            return times
        both = dates.readings(strings, self.options.date_format)
        orders = self.columns[name].orders
        seen = orders.get(fragment.span.file) or {order for own in orders.values() for order in own}
        if len(seen) != 1 and _sum(unclear := pc.not_equal(*both)):
            raise DataError(
                f"{fragment.first(name, unclear)} is ambiguous: the day or the month could come "
                "first.\nGive the form, as in date_format='%d/%m/%Y' or date_format='%m/%d/%Y'."
            )
        times = both[min(seen, default=dates.DAY_FIRST)]
        stray = pc.and_(pc.is_valid(strings), pc.is_null(times))
        _refuse(fragment, name, stray, "a date like the others", "date_format=")
        return times


def _dated(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _sum(mask: Any) -> int:
    return int(mask.true_count)


def _refuse(fragment: Fragment, name: str, stray: Any, expected: str, option: str = "") -> None:
    if _sum(stray):
        value = fragment.columns[name].filter(stray)[0].as_py()
        raise DataError(
            f"{fragment.first(name, stray)} is not {expected}.\nCorrect the value, or pass\n"
            f"  missing_values=[{value!r:.60}] if it stands for no value,\n"
            + (f"  {option} if the column is written in another form,\n" if option else "")
            + "  skip= with names=, or skip_footer=, if the row is a heading or a total,\n"
            f"  types={{{name!r}: 'text'}} if the column holds categories."
        )


def _composed(strings: Any) -> Any:
    """Strings with each accent in one spelling."""
    if pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        return strings
    coded = strings.dictionary_encode()
    words = [unicodedata.normalize("NFC", word) for word in coded.dictionary.to_pylist()]
    return pa.array(words, pa.string()).take(coded.indices)
