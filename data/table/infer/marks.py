"""Choosing the decimal mark of a column whose numbers, such as 1.250, allow either."""

import pyarrow as pa
import pyarrow.compute as pc

from axonal.codecs.number import NumberCodec
from axonal.core.errors import DataError
from axonal.data.table.infer import numbers
from axonal.data.table.infer.survey import Survey
from axonal.data.table.read.fragments import Fragment

_FIX = "Name the decimal mark: decimal='.' or decimal=','."


class DecimalMarks:
    """Finds decimal marks. `all_surveyed` says that the survey has seen every column."""

    def __init__(self, survey: Survey, *, all_surveyed: bool) -> None:
        self._survey, self._all_surveyed = survey, all_surveyed
        self._of_file: dict[str, set[str]] = {}
        codecs = [codec for codec in survey.trained.values() if isinstance(codec, NumberCodec)]
        self._trained = {codec.decimal for codec in codecs if codec.decimal}
        self._delimiters = {codec.delimiter for codec in codecs if codec.delimiter}

    def shown(self, fragment: Fragment, name: str, strings: pa.Array) -> set[str] | None:
        """The decimal marks for which there is evidence, or None if the numbers have no mark.

        The first of these decides: `decimal=`, the column's values, the training, the whole file.
        """
        survey, given = self._survey, self._survey.options.decimal
        if marks := {given} if given else survey.marks[fragment.span.file].get(name):
            return marks
        if survey.columns[name].whole or not pc.match_substring_regex(strings, "[.,]").true_count:
            return None
        return self._as_trained(fragment, name, strings) or self._in_file(fragment)

    def refuse_unclear(
        self, fragment: Fragment, name: str, strings: pa.Array, shown: set[str]
    ) -> None:
        """Raise unless the numbers can be taken to have decimal points."""
        commas = any("," in marks.get(name, ()) for marks in self._survey.marks.values())
        doubtful = "[.,]" if shown or commas or fragment.delimiter == ";" else ","
        either = pc.and_(numbers.matches(strings, "."), numbers.matches(strings, ","))
        if (unclear := pc.and_(either, pc.match_substring_regex(strings, doubtful))).true_count:
            raise DataError(
                f"{fragment.first(name, unclear)} is ambiguous: its mark could set apart "
                f"decimals or thousands.\n{_FIX}"
            )

    def _as_trained(self, fragment: Fragment, name: str, strings: pa.Array) -> set[str]:
        """The training's mark, unless this file shows that another program has saved it."""
        survey, columns = self._survey, self._survey.columns
        mark = columns[name].trained_numbers.decimal
        if not mark and len(self._trained) != 1:
            return set()
        mark = mark or min(self._trained)
        read = survey.marks_of_numbers(fragment.span.file).items()
        alike = (marks for n, marks in read if columns[n].trained_numbers.decimal in (mark, None))
        if (shown := set[str]().union(*alike)) or len(self._trained) > 1:
            return shown or {mark}
        # A column that is not read may have had the other mark in training too.
        other, unread = "." if mark == "," else ",", self._in_file(fragment)
        delimited = bool(self._delimiters) and len(fragment.names) > 1
        resaved = delimited and fragment.delimiter not in self._delimiters
        if resaved and len(unread) == 1:
            return unread
        grouped = pc.match_substring(strings, other)
        if unread == {other} or (resaved and grouped.true_count):
            raise DataError(
                f"{fragment.span.file}: column {name!r} had the decimal mark {mark!r} in training, "
                f"but this file is written in another way.\n{_FIX}"
            )
        return {mark}

    def _in_file(self, fragment: Fragment) -> set[str]:
        """The marks that all of a file's columns show, whichever of them were asked for."""
        file, survey = fragment.span.file, self._survey
        if file not in self._of_file:
            if not self._all_surveyed:
                survey = Survey(survey.options)
                for part in fragment.all_columns():
                    survey.observe(part)
                survey.decide()
            self._of_file[file] = set().union(*survey.marks_of_numbers(file).values())
        return self._of_file[file]
