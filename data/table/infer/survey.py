"""Deciding what each column means, from all of its values."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from axonal.codecs.column import ColumnCodec
from axonal.codecs.date import DateCodec
from axonal.codecs.number import NumberCodec
from axonal.core.errors import ConfigError, DataError, unknown
from axonal.data.table.infer import dates, numbers
from axonal.data.table.read.fragments import Fragment, ReadOptions, fold_name, is_same_column

TRUTHS = pa.array(["true", "false"])
_NANOSECOND_YEARS = range(1678, 2262)


@dataclass
class DateSurvey:
    """What has been seen of a column's dates.

    Attributes:
        orders: By file, whether some date shows that the day comes first, or the month.
        years: The years that have two digits, and `days` the first numbers of those dates.
        year_first: Whether every date could also be read with the year first.
        rising: The orders under which the distinct dates come from the earliest to the latest.
        like_days: Among dates such as Jan-05, how much more often the month stays from one to
            the next than the number does.
        are_zoned: Whether its times have a zone, for those that have been converted.
        fine: Whether some time needs nanoseconds, and `far` whether one is beyond their range.
    """

    orders: dict[str, set[dates.Order]] = field(default_factory=lambda: defaultdict(set))
    years: set[int] = field(default_factory=set)
    days: set[int] = field(default_factory=set)
    year_first: bool = True
    rising: set[dates.Order] = field(default_factory=lambda: {"day", "month", "year"})
    like_days: int = 0
    are_zoned: set[bool] = field(default_factory=set)
    fine: bool = False
    far: bool = False

    def note_range(self, times: pa.Array) -> None:
        ends = pc.min_max(pc.year(times.cast(pa.timestamp("us"), safe=False))).as_py().values()
        self.far |= any(year is not None and year not in _NANOSECOND_YEARS for year in ends)

    def refuse_unclear_years(self, name: str, first_year: int) -> None:
        """Raise if years of two digits could be days, or lie in another century."""
        # A year changes less often than a day does.
        if self.year_first and (len(self.days) < len(self.years) or self.rising == {"year"}):
            raise DataError(
                f"the dates in column {name!r} could begin with the year, or end with it.\n"
                "Give the form, as in date_format='%y/%m/%d' or '%d/%m/%y'."
            )
        if self.like_days > 0 and self.years <= set(range(1, 32)):
            raise DataError(
                f"the numbers in the dates of column {name!r} could be years or days.\n"
                f"Pass date_format='%b-%y' or '%b-%d', or types={{{name!r}: 'text'}}."
            )
        if not dates.century_is_clear(self.years, first_year):
            raise DataError(
                f"column {name!r} has years of two digits, whose centuries are not clear.\n"
                f"Write them with four digits or, if they lie from {first_year} to "
                f"{first_year + 99}, give date_format=."
            )


@dataclass
class ColumnSurvey:
    """What has been seen of a column: its strings by kind, and its types in typed sources.

    Attributes:
        kind: "number", "text", "date" or "bool". Before the decision it may also be None, "time"
            for a number or a date, or "value" for a number or a bool. A "copy" is not interpreted.
        trained: The codec that the training rows gave it, if any.
        code: The first number with a leading zero, or too long for an integer.
        quoted: The first number in a typed source's column of strings.
        has_blanks: Whether a string is empty, or only spaces.
        exact: For a copy, the types in which all of its strings would keep their value.
    """

    kind: str | None
    trained: ColumnCodec | None
    date_format: str | None
    counts: Counter[str] = field(default_factory=Counter)
    types: set[pa.DataType] = field(default_factory=set)
    times: DateSurvey = field(default_factory=DateSurvey)
    whole: bool = True
    has_blanks: bool = False
    code: str | None = None
    quoted: str | None = None
    exact: list[pa.DataType] = field(default_factory=lambda: [pa.int64(), pa.float64()])

    @property
    def trained_numbers(self) -> NumberCodec:
        """How the training rows wrote its numbers, as far as that is known."""
        return self.trained if isinstance(self.trained, NumberCodec) else NumberCodec()

    @property
    def trained_dates(self) -> DateCodec:
        """The same for dates."""
        return self.trained if isinstance(self.trained, DateCodec) else DateCodec()

    @property
    def holds_lists(self) -> bool:
        """Whether a typed source gave it lists, in place of single values."""
        return any(map(pa.types.is_nested, self.types))

    @property
    def periods(self) -> bool:
        """Whether most of its dates are months or quarters, which may serve as categories."""
        return 2 * self.counts["period"] > self.counts["date"]


class Survey:
    """Observes every fragment, then decides.

    Args:
        kinds: The kinds of columns that are known, as in `ColumnSurvey`.
        trained: The codec that the training rows gave each column.
        strict: Whether to refuse a column that could be numbers or codes, not keep it as text.
    """

    def __init__(
        self,
        options: ReadOptions,
        kinds: Mapping[str, str] = {},
        trained: Mapping[str, ColumnCodec] = {},
        *,
        strict: bool = False,
    ) -> None:
        self.options, self.trained, self.strict = options, trained, strict
        self._kinds: dict[str, dict[str, str]] = defaultdict(dict)  # By folded name, and spelling.
        for name, kind in {**kinds, **options.types}.items():
            self._kinds[fold_name(name)][name] = kind
        self.columns: dict[str, ColumnSurvey] = {}
        self.marks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.warnings: dict[str, None] = {}
        self.unused: set[str] = set()  # Columns that have been surveyed, but need no converting.
        self.free_text: set[str] = set()  # Columns of text whose words count, one by one.
        self.rows: dict[str, int] = {}
        self.empty = pa.array(["", *options.missing_values])

    def observe(self, fragment: Fragment) -> None:
        if fragment.ambiguity:
            raise DataError(fragment.ambiguity)
        self.warnings.update(dict.fromkeys(fragment.warnings))
        span = fragment.span
        self.rows[span.file] = max(self.rows.get(span.file, 0), span.first + span.rows)
        for name, array in fragment.columns.items():
            if name not in self.columns:
                self.columns[name] = self._new_column(name, fragment)
            column = self.columns[name]
            if array.type != pa.string():
                column.types.add(pa.float64() if pa.types.is_decimal(array.type) else array.type)
                if is_dated(array.type):
                    column.times.note_range(array)
                    column.times.fine |= pa.types.is_timestamp(array.type) and _fine(array)
            elif column.kind == "copy":
                # Beside another delimiter than a comma, a point may set apart thousands.
                kinds = [k for k in column.exact if k == pa.int64() or fragment.delimiter == ","]
                kinds = kinds if fragment.delimiter else []
                column.exact = [k for k in kinds if numbers.exact(self.present(array), k)]
            elif column.kind != "text" and len(array):
                self._count(fragment, name)

    def check_types(self) -> None:
        """Raise if `types` names a column that was not read."""
        read = set(map(fold_name, self.columns))
        for name in self.options.types:
            if fold_name(name) not in read:
                raise ConfigError(f"types: {unknown('column', name, self.columns)}")

    def decide(self) -> None:
        for name, column in self.columns.items():
            if column.kind == "value":
                truths = column.counts["bool"] and not column.counts["number"]
                column.kind = "bool" if truths else "number"
            elif column.kind in (None, "time"):
                column.kind = self._kind(name, column)

    def marks_of_numbers(self, file: str) -> dict[str, set[str]]:
        """The decimal marks that each column of numbers shows in a file, if any."""
        marks = self.marks[file]
        return {
            n: shown for n, shown in marks.items() if shown and self.columns[n].kind == "number"
        }

    def present(self, strings: pa.Array) -> pa.Array:
        """Strings with null for the empty ones, and for the user's words for no value."""
        return pc.if_else(pc.is_in(strings, self.empty), None, strings)

    def clean(self, strings: pa.Array) -> pa.Array | None:
        """Strings as floats if every one is a plainly written number, as most are; else None."""
        floats = None if self.options.missing_values else numbers.cast(strings, pa.float64())
        return None if floats is None or pc.is_nan(floats).true_count else floats

    def _new_column(self, name: str, fragment: Fragment) -> ColumnSurvey:
        trained = self.trained.get(name)
        known_format = trained.date_format if isinstance(trained, DateCodec) else None
        date_format = self.options.date_format or known_format
        text = name in fragment.text and (self.strict or not is_dated(fragment.columns[name].type))
        kind = "text" if text else None
        for spelling, stated in self._kinds.get(fold_name(name), {}).items():
            kind = stated if is_same_column(spelling, name, fragment.names) else kind
        kind = "date" if kind == "time" and date_format else kind
        if kind == "words":
            kind = "text"
            self.free_text.add(name)
        return ColumnSurvey(kind, trained, date_format)

    def _count(self, fragment: Fragment, name: str) -> None:
        column, file, strings = self.columns[name], fragment.span.file, fragment.columns[name]
        if fragment.floats and pc.is_in(strings, pa.array(fragment.floats)).true_count:
            self.marks[file][name].add(".")
        if column.kind != "date" and self.clean(strings) is not None:
            column.counts["number"] += len(strings) - strings.null_count
            self._note_numbers(fragment, name, strings, pc.is_valid(strings))
            marks = self.marks[file][name]
            if not (column.whole or "." in marks or _all(numbers.matches(strings, ","))):
                marks.add(".")
            return
        column.has_blanks |= bool(pc.equal(strings, "").true_count)
        strings = self.present(strings)
        values = numbers.without_missing(numbers.tidy(strings))
        column.counts["NA"] += pc.equal(strings, "NA").true_count
        if not (rest := len(values) - values.null_count):
            return
        if (times := dates.iso(values)) is not None:
            column.counts["date"] += rest
            column.times.note_range(times)
            return
        if column.kind != "date":
            point, comma = numbers.matches(values, "."), numbers.matches(values, ",")
            number = pc.or_(point, comma)
            for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))):
                if only.true_count:
                    self.marks[file][name].add(mark)
            if number_count := number.true_count:
                self._note_numbers(fragment, name, values, number)
                column.counts["number"] += number_count
                values, rest = pc.if_else(number, None, values), rest - number_count
        if rest:
            counts = {
                "date": _count_dates(column, file, values),
                "number": numbers.decorated(values).true_count,
                "bool": pc.is_in(pc.ascii_lower(values), TRUTHS).true_count,
            }
            column.counts.update(counts, text=max(0, rest - sum(counts.values())))

    def _note_numbers(
        self, fragment: Fragment, name: str, values: pa.Array, number: pa.Array
    ) -> None:
        column = self.columns[name]
        if column.whole and not _all(pc.ascii_is_decimal(values)):
            column.whole = not pc.match_substring_regex(values, "[eE.,iI]").true_count
        if not column.code and (code := numbers.codes(values)).true_count:
            column.code = fragment.first(name, code)
        if not column.quoted and fragment.delimiter is None and name not in fragment.from_path:
            column.quoted = fragment.first(name, number)

    def _kind(self, name: str, column: ColumnSurvey) -> str:
        counts, time = column.counts, column.kind == "time"
        if column.types:
            dated = any(map(is_dated, column.types))
            return "date" if dated else "bool" if column.types == {pa.bool_()} else "number"
        kind = max(("number", "date", "bool", "text"), key=lambda kind: counts[kind])
        if time:
            return "number" if kind == "number" else "date"
        if not counts[kind]:
            return "text" if counts["NA"] else "number"
        if kind == "bool" and counts["text"]:
            return "text"
        # A date is no feature, so there "2023Q3" is a category. So it is among other words.
        if kind == "date" and column.periods:
            return "text" if self.strict or counts["text"] or counts["number"] else "date"
        # pandas reads amounts as text if one cell is a space. Codes have no fractions.
        is_explained = column.has_blanks and not column.whole
        ambiguous = column.code or (None if is_explained and self.strict else column.quoted)
        has_stray_text = self.strict and counts["text"] and not column.code
        if kind == "number" and ambiguous and not has_stray_text:
            if not self.strict or (column.code and column.quoted):
                return "text"
            raise DataError(
                f"{ambiguous} could be a number or a code.\nSay which the column holds: "
                f"types={{{name!r}: 'number'}} or types={{{name!r}: 'text'}}."
            )
        return kind


def _count_dates(column: ColumnSurvey, file: str, strings: pa.Array) -> int:
    parsed, times = dates.parse(strings, column.date_format), column.times
    if not pc.is_valid(parsed.date["year"]).true_count:
        return 0
    readings = parsed.local("day"), parsed.local("month")
    day, month = map(pc.is_valid, readings)
    if pc.and_not(day, month).true_count:
        times.orders[file].add("day")
    if pc.and_not(month, day).true_count:
        times.orders[file].add("month")
    valid = pc.or_(day, month)
    times.years |= parsed.short_years()
    times.days |= parsed.short_years("day")
    times.year_first &= _all(parsed.unclear)
    if times.year_first:
        by_order = {"day": readings[0], "month": readings[1], "year": parsed.local("year")}
        times.year_first = by_order["year"].null_count == strings.null_count
        times.rising = {order for order in times.rising if _rising(by_order[order])}
    short = pc.and_(parsed.period, pc.equal(pc.binary_length(parsed.date["year"]), 2))
    months, years = (parsed.date[part].filter(short) for part in ("month", "year"))
    times.like_days += _repeats(months) - _repeats(years)
    times.fine |= bool(pc.max(parsed.nanoseconds).as_py())
    times.note_range(pc.coalesce(*readings))
    column.counts["period"] += pc.and_(valid, parsed.period.take(parsed.rows)).true_count
    return int(valid.true_count)


def _rising(times: pa.Array) -> bool:
    distinct = times.drop_null().unique()
    return len(distinct) > 0 and not pc.less(distinct[1:], distinct[:-1]).true_count


def _repeats(values: pa.Array) -> int:
    return int(pc.equal(values[1:], values[:-1]).true_count)


def is_dated(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _all(mask: pa.Array) -> bool:
    return bool(pc.all(mask).as_py())


def _fine(times: pa.Array) -> bool:
    ticks = times.cast(pa.int64()).fill_null(0).to_numpy()
    return times.type.unit == "ns" and bool((ticks % 1000).any())
