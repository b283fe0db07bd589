"""Finding a row of totals by its numbers: it holds the sum of all the other rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa

from axonal.core.errors import DataError
from axonal.data.table.read.fragments import Fragment

_LABEL = re.compile(r"(?i)total|gesamt|\bsumm?[ae]?\b")
_TOLERANCE = 1e-4  # A spreadsheet rounds each number that it shows.
_FEWEST_TERMS = 4  # Fewer may add up by chance, as in 1, 2, 3, 6.


def refusing_totals(fragments: Iterable[Fragment]) -> Iterator[Fragment]:
    """Typed fragments as they are, unless a file starts or ends with a row of totals."""
    for _, of_file in groupby(fragments, lambda fragment: fragment.span.file):
        sums, first = _ColumnSums(), None
        for last in of_file:
            first = first or last
            sums.add(last)
            yield last
        assert first
        row = sums.last_with_numbers(last)
        footer = f"skip_footer={last.span.rows - row} for the end of a text file"
        sums.refuse_total(last, row, footer)
        sums.refuse_total(first, 0, "skip= with names= for a text file's first row")


class _ColumnSums:
    """For each column of numbers: the sum, the number of terms, and the two largest sizes."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._terms = Counter[str]()
        self._largest: dict[str, list[float]] = {}

    def add(self, fragment: Fragment) -> None:
        if not fragment.span.first and fragment.span.rows < 3:
            return
        for name, array in fragment.columns.items():
            if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
                values = array.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
                values = values[np.isfinite(values) & (values != 0)]
                with np.errstate(over="ignore", invalid="ignore"):
                    self._sums[name] = self._sums.get(name, 0) + float(values.sum())
                self._terms[name] += len(values)
                sizes = np.r_[np.abs(values), self._largest.get(name, [0, 0])]
                self._largest[name] = np.partition(sizes, -2)[-2:].tolist()

    def last_with_numbers(self, fragment: Fragment) -> int:
        """A fragment's last row, less the notes below it."""
        valid = (np.flatnonzero(fragment.columns[name].is_valid()) for name in self._sums)
        return max((int(rows[-1]) for rows in valid if len(rows)), default=fragment.span.rows - 1)

    def refuse_total(self, fragment: Fragment, row: int, option: str) -> None:
        """Raise if at least half of a row's numbers are the sums of the other rows'."""
        if not self._sums:
            return
        columns = fragment.columns.items()
        cells = {n: a[row].as_py() for n, a in columns if n in self._sums or a.type == pa.string()}
        numbers = {name: cells[name] for name in self._sums if cells.get(name)}
        totals = [
            name
            for name, value in numbers.items()
            if abs(value) > self._largest[name][0]
            and abs(self._sums[name] - 2 * value) <= _TOLERANCE * abs(value)
        ]
        is_labelled = any(isinstance(cell, str) and _LABEL.search(cell) for cell in cells.values())
        terms = [self._terms[name] - 1 for name in totals]
        is_telling = sum(n for n in terms if n > 2) >= _FEWEST_TERMS
        if totals and 2 * len(totals) >= len(numbers) and (is_labelled or is_telling):
            raise DataError(
                f"{fragment.span.where(row, totals[0])}: {cells[totals[0]]} is the sum of the "
                f"other rows, so this is a row of totals.\nLeave it out, as with {option}, "
                "or pass skip_footer=0 to keep it."
            )
