"""A workbook's sheet, as fragments.

A sheet has titles, totals and numbers stored as text, as a CSV has. So it is read as one.
"""

import csv
import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime
from itertools import islice
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from axonal.core.errors import DataError, brief, listing, unknown
from axonal.core.extras import require
from axonal.data.table.read import delimited
from axonal.data.table.read.fragments import (
    SPACE,
    Fragment,
    ReadOptions,
    are_alike,
    require_columns,
)

Row = list[Any]

_FORMULA_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v>([^<]*)</v>)?'
)
_MOST_DRIFT = 2000  # Milliseconds. Three years of hours that were filled down drift by 1,300.


def read(
    stream: IO[bytes], file: str, wanted: Sequence[str] | None, options: ReadOptions
) -> Iterator[Fragment]:
    """The wanted columns of the chosen sheet, or else of the first that has cells."""
    calamine = require("python_calamine", "tables")
    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        visible = calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        chosen = options.sheet or options.trained.get("sheet")
        if chosen in book.sheet_names:
            names = [chosen]
        elif options.sheet is not None:
            raise DataError(f"{file}: {unknown('sheet', options.sheet, book.sheet_names)}")
        rows: list[Row] = []
        first, tops = names[0], {}
        for name in names:
            try:
                sheet = book.get_sheet_by_name(name, load_merged_cells=not rows)
                merged = () if rows else sheet.merged_cell_ranges
            except calamine.MergedCellsNotSupported:
                sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), ()
            if not rows:
                first, rows = name, _rows(sheet)
                _fill_down(rows, merged)
            elif sheet.end:
                tops[name] = list(islice(sheet.iter_rows(), delimited.SAMPLE_LINES))
    except calamine.CalamineError as error:
        raise DataError(
            f"{file} cannot be read ({brief(error)}).\n"
            "Save it again, without any stray cells far from the table."
        ) from None
    uncomputed = _uncomputed_cells(stream, first)
    others = f"{file} has the sheets {listing(map(repr, [first, *tops]))}"
    choose = f"Choose one, as in sheet={first!r}."
    warnings = [f"{others}, and only the first was read.\n{choose}"] * bool(tops)
    try:
        for fragment in _as_csv(rows, file, wanted, options):
            if warnings:  # So that a missing column is told with the other sheets.
                require_columns(fragment, wanted)
            _refuse_uncomputed(fragment, uncomputed)
            if not fragment.span.first and any(
                are_alike(fragment.names, list(map(str, row)))
                for top in tops.values()
                for row in top
            ):
                break
            yield replace(fragment, warnings=warnings)
        else:
            return
    except DataError as error:
        raise DataError("\n".join([str(error), *warnings])) from None
    raise DataError(
        f"{others}, and several have much the same columns.\n{choose}\n"
        "To read them all, pass pandas.concat(pandas.read_excel(path, sheet_name=None))."
    )


def _rows(sheet: Any) -> list[Row]:
    """A sheet's cells from A1 on. A blank row is empty, and those at the end are left out."""
    indent = [""] * (sheet.start[1] if sheet.start else 0)
    filled = {
        number: indent + row
        for number, row in enumerate(sheet.iter_rows() if sheet.end else ())
        if row.count("") < len(row) and any(str(value).strip(SPACE) for value in row)
    }
    return [filled.get(number, []) for number in range(max(filled, default=-1) + 1)]


def _fill_down(rows: list[Row], merged: Iterable[tuple[tuple[int, int], ...]]) -> None:
    """Give each row the value of a cell that was merged across rows, as a group's name often is."""
    for (top, left), (bottom, right) in merged:
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            if left < min(len(row), len(rows[top])):
                row[left] = rows[top][left]


def _as_csv(
    rows: list[Row], file: str, wanted: Sequence[str] | None, options: ReadOptions
) -> Iterator[Fragment]:
    for column in {i for row in rows for i, v in enumerate(row) if getattr(v, "microsecond", 0)}:
        _undo_drift(rows, column)
    lines = io.StringIO()
    csv.writer(lines, lineterminator="\n").writerows(
        [_as_text(value, options.decimal or ".") for value in row] for row in rows
    )
    lines.seek(0)
    # With three decimals, the mark could be taken to set apart thousands.
    written = {repr(value) for row in rows for value in row if isinstance(value, float)}
    floats = [number for number in written if number[-4:-3] == "."]
    for fragment in delimited.read(
        lines, file, wanted, replace(options, delimiter=",", quotes=True)
    ):
        yield replace(fragment, floats=floats)


def _as_text(value: object, mark: str) -> object:
    if not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) < 2**53:
        return int(value)
    return repr(value).replace(".", mark)


def _undo_drift(rows: list[Row], column: int) -> None:
    """Put times back on their minutes, if filling down has moved them off bit by bit.

    Measured times differ: they jitter from one row to the next.
    """
    dated = [row for row in rows if row and isinstance(row[column], date)]
    times = np.array([row[column] for row in dated], "M8[ms]")
    minutes = (times + np.timedelta64(30, "s")).astype("M8[m]")
    drift = (times - minutes).astype(np.int64)
    if len(np.unique(minutes)) < 3 or drift.all() or np.abs(drift).max() > _MOST_DRIFT:
        return
    if np.mean(np.abs(np.diff(drift)) <= 1) > 0.9:
        for row, minute in zip(dated, minutes.astype(datetime), strict=True):
            row[column] = minute


def _uncomputed_cells(stream: IO[bytes], sheet: str) -> dict[int, int]:
    """For each column whose formulas were saved without results, the first such row.

    A library that writes formulas cannot compute them. It saves 0 or nothing, and marks the
    workbook to be computed on opening.
    """
    if not zipfile.is_zipfile(stream):
        return {}
    with zipfile.ZipFile(stream) as parts:
        book = parts.read("xl/workbook.xml") if "xl/workbook.xml" in parts.namelist() else b""
        if not re.search(rb'fullCalcOnLoad="(1|true)"', book):
            return {}
        sheets = ElementTree.fromstring(book).iterfind(".//{*}sheet")
        ids = next(entry.attrib.values() for entry in sheets if entry.get("name") == sheet)
        links = ElementTree.fromstring(parts.read("xl/_rels/workbook.xml.rels"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") in ids)
        xml = parts.read(posixpath.join("xl", target).lstrip("/"))
    cells = _FORMULA_CELL.findall(xml) if b"<f" in xml else []
    computed = {letters for letters, _, result in cells if result not in (b"", b"0")}
    return {
        _column_number(letters): int(row) - 1
        for letters, row, _ in reversed(cells)
        if letters not in computed
    }


def _column_number(letters: bytes) -> int:
    """0 for A, and 26 for AA."""
    return sum((code - ord("@")) * 26**place for place, code in enumerate(letters[::-1])) - 1


def _refuse_uncomputed(fragment: Fragment, uncomputed: dict[int, int]) -> None:
    """Raise if a column that is read has such a formula among the fragment's rows."""
    assert fragment.span.lines is not None
    for name, column in fragment.positions.items():
        if column in uncomputed and uncomputed[column] + 1 in fragment.span.lines:
            raise DataError(
                f"{fragment.span.file}, line {uncomputed[column] + 1}, column {name!r}: this "
                "formula was never computed, so the file does not hold its result.\n"
                "Open the file in a spreadsheet program, recalculate it, and save it."
            )
