"""The columns that are features where the user names none: all but the rows' ids."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axonal.core.errors import ConfigError, DataError, listing, unknown
from axonal.data.batch import Array, Batch
from axonal.data.table.infer import numbers
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.loader import columns_of, selection
from axonal.data.table.read.fragments import fold_name
from axonal.data.table.read.sources import TableSource, first_fragment, other_than

_FEWEST_ROWS = 20  # In fewer, any column may happen not to repeat.
_SAMPLE_ROWS, _SAMPLE_FRAGMENTS = 1000, 4
_PHRASE_WORDS = 2.5  # The names of people and places have fewer, on average.
_MOST_PHRASES = 100  # So many may be the choices on a form.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_ID_NAME = re.compile(
    r"(?i:(^|[-_. ])(idx?|index|row(names?|id|num)?|nr|no|num|number|key|ref|serial|invoice))$"
    r"|[a-z](I[dD]|No|Key)$"
)
_UNNAMED_INDEX = re.compile(r"(?i)unnamed: \d+|column_0")
_FEWEST_WORDS = 5  # So few may well be all that a sparse column has.
_NEARLY_ALL = 0.95  # A file's ids may have a blank or a repeat among them.


def other_columns(source: TableSource, taken: Batch, exclude: object) -> list[str]:
    """The names of a source's columns, less those that other selections take or exclude."""
    start = first_fragment(source, None)
    names = [name for name in start.columns if not _PANDAS_INDEX.fullmatch(name)]
    excluded = columns_of(selection(exclude, "exclude")) if exclude else []
    for name in excluded:
        if fold_name(name) not in map(fold_name, start.columns):
            raise ConfigError(f"exclude: {unknown('column', name, names)}")
    others = (selection(part, "target") for part in taken if part is not None)
    named = [*columns_of(*others), *excluded]
    if start.ambiguity and not named:
        raise DataError(start.ambiguity)
    if not (rest := other_than(source, names, named)):
        raise DataError(f"{source.name} has only {listing(map(repr, names))}: no feature is left.")
    return rest


def empty(source: TableSource, columns: Sequence[str]) -> list[str]:
    """Those of the columns that have no value in any row."""
    rest = list(columns)
    for fragment in source.fragments(columns):
        if not (rest := [name for name in rest if _is_blank(fragment.columns[name])]):
            break
    return rest


def _is_blank(values: pa.Array) -> bool:
    if pa.types.is_string(values.type):
        return not len(_present([values]))
    return bool(pc.all(values.is_null(nan_is_null=True)).as_py() is not False)


def usable(
    columns: Sequence[str], source: TableSource, survey: Survey, *, is_series: bool
) -> list[str]:
    """The columns less ids and, in a series, dates. A warning names those.

    A row number gives away the label in a sorted file. Text that hardly repeats teaches nothing as
    a category, and its vocabulary would put each value in the model's file. If it is made of
    several words, the survey is told that it is free text.
    """
    surveyed = {name: survey.columns[name] for name in columns}
    dates = [name for name, column in surveyed.items() if is_series and column.kind == "date"]
    text = [name for name, column in surveyed.items() if column.kind == "text"]
    numeric = [n for n, c in surveyed.items() if c.kind == "number" and not c.holds_lists]
    numeric = [n for n in numeric if not any(map(pa.types.is_temporal, surveyed[n].types))]
    typed = set(map(fold_name, survey.options.types))
    numeric = [name for name in numeric if fold_name(name) not in typed]
    indices = [name for name in numeric if _UNNAMED_INDEX.fullmatch(name)]
    is_large = sum(survey.rows.values()) >= _FEWEST_ROWS
    if is_large and not is_series:
        survey.free_text.update(_free_text(source, [n for n in text if fold_name(n) not in typed]))
    text = [name for name in text if name not in survey.free_text]
    # A series is split by time, so a counter in it gives nothing away.
    ids = _ids(source, text, indices if is_series else numeric) if is_large else []
    if len(dates) + len(ids) == len(columns):
        ids = [name for name in ids if name in text]  # A lone counter is what the user has to give.
    reasons = {"dates": dates, "a value of its own in most rows, as an id has": ids}
    causes = " and ".join(
        f"{listing(map(repr, names))} (with {what})" for what, names in reasons.items() if names
    )
    survey.unused = {*dates, *ids}
    if len(survey.unused) == len(columns):
        raise DataError(f"the only features would be {causes}.\nName the features with features=.")
    if causes:
        survey.warnings[
            f"The default features leave out {causes}.\n"
            f"Pass exclude={[*dates, *ids]!r:.200} if that is right, or name the features."
        ] = None
    return [name for name in columns if name not in survey.unused]


def _free_text(source: TableSource, text: Sequence[str]) -> list[str]:
    """Those of the columns that hold many different phrases, judged by evenly spaced rows."""
    fragments = source.fragments(text) if text else ()
    parts: dict[str, list[pa.Array]] = {name: [] for name in text}
    for fragment in islice(fragments, _SAMPLE_FRAGMENTS):
        rows = np.arange(0, fragment.span.rows, fragment.span.rows // _SAMPLE_ROWS + 1)
        for name in text:
            parts[name].append(fragment.columns[name].take(rows))

    def is_free(values: pa.Array) -> bool:
        distinct = values.unique()
        is_varied = len(distinct) > min(_MOST_PHRASES, len(values) // 2)
        words = pc.mean(pc.count_substring_regex(distinct, r"\S+")).as_py() or 0
        return is_varied and len(distinct) >= _FEWEST_WORDS and words >= _PHRASE_WORDS

    return [name for name in text if is_free(_present(parts[name]))]


def _ids(source: TableSource, text: Sequence[str], numeric: Sequence[str]) -> list[str]:
    """Those of the columns that tell rows apart. Only suspects are read again in full."""
    if not (names := [*text, *numeric]):
        return []

    def is_suspect(name: str, values: pa.Array) -> bool:
        if name in text:
            return 2 * len(values.unique()) > len(values)
        whole = _whole_numbers(values)
        is_distinct = len(np.unique(whole)) >= _NEARLY_ALL * len(whole)
        return len(whole) > 1 and (is_distinct or bool(_UNNAMED_INDEX.fullmatch(name)))

    def is_id(name: str, values: pa.Array) -> bool:
        if name in text:
            return len(values.unique()) >= _FEWEST_WORDS
        is_named = _ID_NAME.search(name) or _UNNAMED_INDEX.fullmatch(name)
        return bool(is_named) or _is_counter(_whole_numbers(values))

    start = next(fragment for fragment in source.fragments(names) if fragment.span.rows)
    suspects = [n for n in names if is_suspect(n, _present([start.columns[n][:_SAMPLE_ROWS]]))]
    fragments = [f.columns for f in source.fragments(suspects)] if suspects else []
    in_full = {name: _present(columns[name] for columns in fragments) for name in suspects}
    return [n for n, values in in_full.items() if is_suspect(n, values) and is_id(n, values)]


def _present(parts: Iterable[pa.Array]) -> pa.Array:
    values = pa.concat_arrays([part.cast(pa.large_string()) for part in parts]).drop_null()
    return values.filter(pc.not_equal(values, ""))


def _whole_numbers(strings: pa.Array) -> Array:
    """The values of a column of whole numbers, also if written as floats. Of any other, none."""
    floats = numbers.cast(numbers.without_missing(strings).drop_null(), pa.float64())
    values = np.empty(0) if floats is None else floats.to_numpy()
    return values if np.isfinite(values).all() and not (values % 1).any() else np.empty(0)


def _is_counter(values: Array) -> bool:
    """Whether whole numbers lie evenly in their range, as row numbers in any order do."""
    steps = np.diff(np.unique(values))
    # A few measurements may happen to differ, and to fill half of their range.
    fill = 0.5 if len(values) >= 100 else 0.9
    return bool(steps.min() >= fill * steps.mean())
