"""Giving each column the type that the survey decided on, or saying why a value does not fit."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import DataError
from axonal.data.table.infer import dates, numbers
from axonal.data.table.infer.marks import DecimalMarks
from axonal.data.table.infer.survey import TRUTHS, ColumnSurvey, Survey, is_dated
from axonal.data.table.infer.totals import refusing_totals
from axonal.data.table.read import sources
from axonal.data.table.read.fragments import Fragment

STREAM_BYTES = 256 << 20
_SHORTENED = r"^\d(\.\d+)?(E\+1[1-9]|e\+1[6-9]|[eE]\+[2-9]\d)$"  # A spreadsheet's long number.


class Converter:
    """Reads a source with each column in one type throughout.

    Attributes:
        decisions: For each column, what was given or inferred, as fields of its codec.
        streams: Whether the source is read twice rather than held.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.streams = False
        self.decisions: dict[str, dict[str, Any]] = defaultdict(dict)

    def read(
        self,
        source: sources.TableSource,
        wanted: Sequence[str] | None,
        *,
        stream: bool | None = False,
    ) -> Iterator[Fragment]:
        """Survey a source now, and give its typed fragments.

        A `stream` of None streams files that are large, on disk or once they are unpacked.
        """
        survey = self.survey
        self._marks = DecimalMarks(survey, all_surveyed=wanted is None)
        may_stream = stream is None and isinstance(source, sources.Files)
        self.streams = bool(stream) or (may_stream and source.size > STREAM_BYTES)
        held, size = list[Fragment](), 0
        for fragment in source.fragments(wanted, preview=self.streams):
            survey.observe(fragment)
            if may_stream and not self.streams:
                size += sum(array.nbytes for array in fragment.columns.values())
                self.streams = size > STREAM_BYTES
            if self.streams:
                held.clear()
            else:
                held.append(fragment)
        if not survey.columns:
            raise sources.no_rows(source)
        survey.check_types()
        survey.decide()
        typed = self._converted(source, source.fragments(wanted) if self.streams else held)
        return typed if survey.options.skip_footer == 0 else refusing_totals(typed)

    def _converted(
        self, source: sources.TableSource, fragments: Iterable[Fragment]
    ) -> Iterator[Fragment]:
        rows = 0
        for fragment in fragments:
            if fragment.span.rows:
                rows += fragment.span.rows
                yield self._convert(fragment)
        if not rows:
            raise sources.no_rows(source)

    def _convert(self, fragment: Fragment) -> Fragment:
        columns, local = {}, {}
        for name in fragment.columns:
            column = self.survey.columns[name]
            if name in self.survey.unused:
                continue
            if column.kind == "text":
                columns[name] = self._text(fragment, name)
            elif column.kind == "copy":
                columns[name] = self._copy(fragment, name)
            elif column.kind == "date":
                columns[name], local[name] = self._times(fragment, name)
            else:
                columns[name] = self._values(fragment, name)
                if getattr(columns[name].type, "value_type", columns[name].type) == pa.float32():
                    self.decisions[name]["dtype"] = "float32"
        return replace(fragment, columns=columns, local=local)

    def _decide(self, name: str, key: str, value: object) -> None:
        """Note a decision. One that differs between files is None."""
        decisions = self.decisions[name]
        decisions[key] = value if decisions.get(key, value) == value else None

    def _strings(self, array: pa.Array) -> pa.Array:
        return numbers.without_missing(numbers.tidy(self.survey.present(array)))

    def _text(self, fragment: Fragment, name: str) -> pa.Array:
        strings = self.survey.present(_as_text(fragment, name, "text"))
        is_written = fragment.columns[name].type == pa.string() and name not in fragment.text
        if is_written and (rounded := pc.match_substring_regex(strings, _SHORTENED)).true_count:
            raise DataError(
                f"{fragment.first(name, rounded)} is an id that a spreadsheet has rounded, so "
                "different ones may have become one.\nKeep the column as text from its source on. "
                "If the values are right, pass them as a categorical column."
            )
        return _composed(strings)

    def _copy(self, fragment: Fragment, name: str) -> pa.Array:
        """A column as it stands, but for plain numbers in a text file."""
        array, exact = fragment.columns[name], self.survey.columns[name].exact
        if array.type != pa.string():
            return array
        return self.survey.present(array).cast(exact[0] if exact else pa.string())

    def _values(self, fragment: Fragment, name: str) -> pa.Array:
        """A column of numbers or bools."""
        column, array = self.survey.columns[name], fragment.columns[name]
        if pa.types.is_decimal(array.type):
            array = _from_decimals(fragment, name)
        elif array.null_count == len(array) and column.holds_lists:
            return pa.nulls(len(array), next(filter(pa.types.is_nested, column.types)))
        if array.type != pa.string():
            same = len(column.types) == 1 and column.whole
            return _as_trained(array if same else _widened(array, column), column)
        if column.kind == "number":
            return _as_trained(_widened(self._numbers(fragment, name), column), column)
        strings = pc.ascii_lower(self._strings(array))
        invalid = pc.and_not(pc.is_valid(strings), pc.is_in(strings, TRUTHS))
        _refuse(fragment, name, invalid, "true or false")
        return pc.equal(strings, "true")

    def _numbers(self, fragment: Fragment, name: str) -> pa.Array:
        survey, strings = self.survey, fragment.columns[name]
        kind = pa.int64() if survey.columns[name].whole else pa.float64()
        if (floats := survey.clean(strings)) is None:
            strings = self._strings(strings)
            floats = numbers.cast(strings, pa.float64())
        mark = self._mark(fragment, name, strings)
        # Arrow's integers include hexadecimal, which its floats do not.
        if mark == "." and floats is not None:
            exact = floats if kind == pa.float64() else numbers.cast(strings, kind)
            if exact is not None:
                return exact
        invalid = pc.invert(numbers.matches(strings, mark))
        if (
            invalid.true_count
            and (with_unit := pc.and_(invalid, numbers.has_unit(strings))).true_count
        ):
            raise DataError(
                f"{fragment.first(name, with_unit)} is a number with a currency or a unit.\nSave "
                f"the column as plain numbers, or pass types={{{name!r}: 'text'}} for categories."
            )
        _refuse(fragment, name, invalid, f"a number with the decimal mark {mark!r}", "decimal=")
        if (result := numbers.cast(numbers.plain(strings, mark), kind)) is None:
            _refuse(fragment, name, pc.match_substring_regex(strings, ".{19}"), "a 64-bit integer")
        return result

    def _mark(self, fragment: Fragment, name: str, strings: pa.Array) -> str:
        if (shown := self._marks.shown(fragment, name, strings)) is None:
            return "."
        if len(shown) != 1:
            self._marks.refuse_unclear(fragment, name, strings, shown)
            self.decisions[name]["assumed"] = True
        mark = min(shown) if len(shown) == 1 else "."
        self._decide(name, "decimal", mark)
        self._decide(name, "delimiter", fragment.delimiter if len(fragment.names) > 1 else None)
        return mark

    def _times(self, fragment: Fragment, name: str) -> tuple[pa.Array, pa.Array]:
        """A column's times, in its zone or else in UTC, and the times that its clocks showed."""
        column, array = self.survey.columns[name], fragment.columns[name]
        unit = "ns" if column.times.fine and not column.times.far else "us"
        zones = {getattr(kind, "tz", None) for kind in column.types}
        zone = zones.pop() if len(zones) == 1 and not column.counts["date"] else None
        if zone:
            self.decisions[name]["zone"] = zone
        if is_dated(array.type):
            local = pc.local_timestamp(array) if self._has_zone(name, array) else array
            times, rest = array, None
        else:
            strings = self._strings(_as_text(fragment, name, "dates"))
            times, local, rest = self._dates(fragment, name, strings)
        # Times that have a zone are read on the clock of the training's.
        if (trained := column.trained_dates.zone) and column.times.are_zoned == {True}:
            zone = trained
            local = pc.local_timestamp(times.cast(pa.timestamp(unit, zone), safe=False))
        times = times.cast(pa.timestamp(unit, zone), safe=False)
        if unit == "ns" and rest is not None:
            times = pc.add(times, rest.cast(pa.duration("ns")))
        return times, local.cast(pa.timestamp(unit), safe=False)

    def _has_zone(self, name: str, times: pa.Array) -> bool:
        zoned = bool(getattr(times.type, "tz", None))
        self._note_zones(name, [zoned] if times.null_count < len(times) else [])
        return zoned

    def _note_zones(self, name: str, are_zoned: Iterable[bool]) -> None:
        seen = self.survey.columns[name].times.are_zoned
        seen.update(are_zoned)
        if len(seen) > 1:
            raise DataError(
                f"column {name!r} has times with a zone and times without one, which cannot be "
                "put in order.\nGive all of them a zone, or none."
            )

    def _dates(
        self, fragment: Fragment, name: str, strings: pa.Array
    ) -> tuple[pa.Array, pa.Array, pa.Array | None]:
        """Strings as times in UTC, as times on their own clock, and any further nanoseconds."""
        column = self.survey.columns[name]
        if column.date_format:
            self.decisions[name]["date_format"] = column.date_format
        elif (times := dates.iso(strings)) is not None:
            local = dates.without_offsets(strings) if self._has_zone(name, times) else times
            return times, local, None
        parsed = dates.parse(strings, column.date_format)
        usual = column.trained_dates.first_year or dates.FIRST_YEAR
        first_year = dates.first_year(column.times.years, usual)
        if column.times.years:
            self.decisions[name]["first_year"] = first_year
        if not (column.date_format or column.trained):
            column.times.refuse_unclear_years(name, first_year)
        local = parsed.local(self._order(fragment, name, parsed), first_year)
        invalid = pc.and_(pc.is_valid(strings), pc.is_null(local))
        _refuse(fragment, name, invalid, "a date like the others", "date_format=")
        self._note_zones(name, parsed.is_zoned.drop_null().unique().to_pylist())
        return pc.subtract(local, parsed.offset), local, parsed.nanoseconds

    def _order(self, fragment: Fragment, name: str, parsed: dates.DateParts) -> dates.Order:
        """Whether the day or the month comes first, by the file, the others or the encoding."""
        column = self.survey.columns[name]
        times, trained = column.times, column.trained_dates.date_order
        seen = times.orders.get(fragment.span.file) or set().union(*times.orders.values())
        seen = seen or ({trained} if trained else set())
        if len(seen) != 1:
            if (unclear := pc.not_equal(parsed.local("day"), parsed.local("month"))).true_count:
                raise DataError(
                    f"{fragment.first(name, unclear)} is ambiguous: the day or the month could "
                    "come first.\nGive the form, as in date_format='%d/%m/%Y' or "
                    "date_format='%m/%d/%Y'."
                )
        else:
            self._decide(name, "date_order", min(seen))
        return min(seen, default="day")


def _as_text(fragment: Fragment, name: str, kind: str) -> pa.Array:
    array = fragment.columns[name]
    if pa.types.is_nested(array.type):
        raise DataError(f"{fragment.span.file}, column {name!r}: lists cannot be {kind}.")
    if pa.types.is_floating(array.type):
        exact = 2.0 ** (np.finfo(f"float{array.type.bit_width}").nmant + 1)
        wide = array.cast(pa.float64())
        if (rounded := pc.and_(pc.is_finite(wide), pc.greater(pc.abs(wide), exact))).true_count:
            raise DataError(
                f"{fragment.first(name, rounded)} is a float too large to be exact, so different "
                "ids may have become one.\nKeep the column as text or integers from its source on."
            )
        array = pc.if_else(pc.is_nan(array), None, array)
    try:
        return array.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise DataError(
            f"{fragment.span.file}, column {name!r}: values of {array.type} cannot be {kind}.\n"
            "Convert them to strings first, or leave the column out."
        ) from None


def _from_decimals(fragment: Fragment, name: str) -> pa.Array:
    array = fragment.columns[name]
    floats = array.cast(pa.string()).cast(pa.float64())  # The direct cast rounds twice.
    if not array.type.scale and (huge := pc.greater_equal(pc.abs(floats), 2.0**53)).true_count:
        raise DataError(
            f"{fragment.first(name, huge)} is too large for a float to hold exactly.\n"
            f"If it is an id, pass types={{{name!r}: 'text'}}; if a time, cast it to int64."
        )
    return floats


def _widened(array: pa.Array, column: ColumnSurvey) -> pa.Array:
    """Numbers in the type that holds the column's values from every file."""
    if column.holds_lists or (column.counts["number"] and not column.types):
        return array
    written = [np.int64 if column.whole else np.float64] * bool(column.counts["number"])
    dtypes = [pa.array([], t).to_numpy(zero_copy_only=False).dtype for t in column.types]
    return array.cast(pa.from_numpy_dtype(np.result_type(*dtypes + written or [float])), False)


def _as_trained(array: pa.Array, column: ColumnSurvey) -> pa.Array:
    """Floats rounded as the training's were, so that a CSV of a float32 column gives it back."""
    narrower = {pa.float64(): pa.float32(), pa.list_(pa.float64()): pa.list_(pa.float32())}
    if column.trained_numbers.dtype != "float32" or array.type not in narrower:
        return array
    rounded = array.cast(narrower[array.type], safe=False)
    if array.type == pa.float64() and (large := pc.greater(pc.abs(array), 2.0**24)).true_count:
        # A whole number that is neither a float32 nor the spelling of one keeps its value.
        spelt = rounded.cast(pa.string()).cast(pa.float64())
        kept = pc.and_(large, pc.and_(pc.not_equal(array, rounded), pc.not_equal(array, spelt)))
        if kept.true_count:
            return pc.if_else(kept, array, rounded.cast(pa.float64()))
    return rounded


def _refuse(
    fragment: Fragment, name: str, invalid: pa.Array, expected: str, option: str = ""
) -> None:
    if invalid.true_count:
        value = fragment.columns[name].filter(invalid)[0].as_py()
        raise DataError(
            f"{fragment.first(name, invalid)} is not {expected}.\nCorrect the value, or pass\n"
            f"  missing_values=[{str(value)!r:.60}] if it stands for no value,\n"
            + (f"  {option} if the column is written in another form,\n" if option else "")
            + "  skip= with names=, or skip_footer=, if the row is a heading or a total,\n"
            f"  types={{{name!r}: 'text'}} if the column holds categories."
        )


def _composed(strings: pa.Array) -> pa.Array:
    """Strings with each accent in one spelling."""
    if pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        return strings
    coded = strings.dictionary_encode()
    words = [unicodedata.normalize("NFC", word) for word in coded.dictionary.to_pylist()]
    return pa.array(words, pa.string()).take(coded.indices)
