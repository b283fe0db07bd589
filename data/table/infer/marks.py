"""Choosing the decimal mark of a column whose numbers, such as 1.250, allow either."""

from typing import Any

import pyarrow.compute as pc

from axonal.core.errors import DataError
from axonal.data.table.infer import numbers
from axonal.data.table.infer.survey import Survey, total
from axonal.data.table.read.fragments import Fragment

_FIX = "Name the decimal mark: decimal='.' or decimal=','."


class Marks:
    """Finds decimal marks. `all_surveyed` says that the survey has seen every column."""

    def __init__(self, survey: Survey, *, all_surveyed: bool) -> None:
        self._survey, self._all_surveyed = survey, all_surveyed
        self._of_file: dict[str, set[str]] = {}
        entries = survey.trained.values()
        self._trained = {entry["decimal"] for entry in entries if "decimal" in entry}
        self._delimiters = {entry["delimiter"] for entry in entries if "delimiter" in entry}

    def shown(self, fragment: Fragment, name: str, strings: Any) -> set[str] | None:
        """The marks that speak for a column, or None if its numbers have no mark.

        First comes the one given, then the column's own, the training's, and the file's.
        """
        survey, given = self._survey, self._survey.options.decimal
        if own := {given} if given else survey.marks[fragment.span.file].get(name):
            return own
        if survey.columns[name].whole or not total(pc.match_substring_regex(strings, "[.,]")):
            return None
        return self._as_trained(fragment, name, strings) or self._in_file(fragment)

    def refuse_unclear(self, fragment: Fragment, name: str, strings: Any, shown: set[str]) -> None:
        """Raise unless the numbers can be taken to have decimal points."""
        commas = any("," in own.get(name, ()) for own in self._survey.marks.values())
        doubtful = "[.,]" if shown or commas or fragment.delimiter == ";" else ","
        either = pc.and_(numbers.matches(strings, "."), numbers.matches(strings, ","))
        if total(unclear := pc.and_(either, pc.match_substring_regex(strings, doubtful))):
            raise DataError(
                f"{fragment.first(name, unclear)} is ambiguous: its mark could set apart "
                f"decimals or thousands.\n{_FIX}"
            )

    def _as_trained(self, fragment: Fragment, name: str, strings: Any) -> set[str]:
        """The training's mark, unless this file shows that another program has saved it."""
        survey, columns = self._survey, self._survey.columns
        own = columns[name].trained.get("decimal")
        if not own and len(self._trained) != 1:
            return set()
        own = own or min(self._trained)
        read = survey.marks_of_numbers(fragment.span.file).items()
        alike = (marks for n, marks in read if columns[n].trained.get("decimal") in (own, None))
        if (shown := set[str]().union(*alike)) or len(self._trained) > 1:
            return shown or {own}
        # A column that is not read may have had the other mark in training too.
        other, unread = "." if own == "," else ",", self._in_file(fragment)
        delimited = bool(self._delimiters) and len(fragment.names) > 1
        resaved = delimited and fragment.delimiter not in self._delimiters
        if resaved and len(unread) == 1:
            return unread
        grouped = pc.match_substring(strings, other)
        if unread == {other} or (resaved and total(grouped)):
            survey.doubts.setdefault(
                f"{fragment.span.file}: column {name!r} was read with the training's decimal mark "
                f"{own!r}, though this file is written in another way.\n{_FIX}"
            )
        return {own}

    def _in_file(self, fragment: Fragment) -> set[str]:
        """The marks that all of a file's columns show, whichever of them were asked for."""
        file, survey = fragment.span.file, self._survey
        if file not in self._of_file:
            if not self._all_surveyed:
                survey = Survey(survey.options)
                for each in fragment.all_columns():
                    survey.observe(each)
                survey.decide()
            self._of_file[file] = set().union(*survey.marks_of_numbers(file).values())
        return self._of_file[file]
