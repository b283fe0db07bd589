"""JSON Lines, as fragments."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from axonal.core.errors import DataError, brief
from axonal.data.batch import Array
from axonal.data.table.read import delimited
from axonal.data.table.read.fragments import SPACE, Fragment, Span, fold_name, from_arrow

MOST_RARE_KEYS = 1000
_STRING = r'"(?:[^"\\]|\\.)*+"'
_KEY = re.compile(rf"({_STRING})\s*:|{_STRING}")
_NOT_A_NUMBER = re.compile(rf"({_STRING})|\bNaN\b")


def read(lines: Iterator[str], file: str, wanted: Sequence[str] | None) -> Iterator[Fragment]:
    """Blocks of objects. A key that a block lacks is null there, if another block has it."""
    pending: list[Fragment] = []
    names: dict[str, None] = {}
    seen_wanted: dict[str, None] = {}
    first, line = 0, 1

    def completed() -> Iterator[Fragment]:
        for fragment in pending:
            absent = pa.nulls(fragment.span.rows, pa.string())
            columns = {name: fragment.columns.get(name, absent) for name in seen_wanted}
            yield replace(fragment, columns=columns, names=list(names))
        pending.clear()

    count = 256
    while block := list(islice(lines, count)):
        at = np.flatnonzero([bool(row.strip(SPACE)) for row in block])
        if len(at):
            rows = _without_rare_keys([block[i] for i in at], wanted, file)
            table = _objects(rows, file, line + at)
            pending.append(from_arrow(table, wanted, Span(file, first, len(table), line + at)))
            _refuse_long_integers(pending[-1], block)
            names.update(dict.fromkeys(pending[-1].names))
            seen_wanted.update(dict.fromkeys(pending[-1].columns))
        if wanted is not None and len(seen_wanted) == len(set(wanted)):
            yield from completed()
        first, line = first + len(at), line + len(block)
        count = max(1, delimited.FRAGMENT_CHARACTERS * len(block) // sum(map(len, block)))
    yield from completed()


def _without_rare_keys(rows: list[str], wanted: Sequence[str] | None, file: str) -> list[str]:
    """The rows with only the wanted keys, if each has keys of its own.

    Arrow would make a column of every key, which takes the square of the rows' size.
    """
    sample = [set(_KEY.findall(row)) for row in rows[:: 1 + len(rows) // 256]]
    usual = max(map(len, sample))
    if (len(set[str]().union(*sample)) - usual) * len(rows) <= MOST_RARE_KEYS * len(sample):
        return rows
    if wanted is not None:
        names = set(map(fold_name, wanted))
        with contextlib.suppress(ValueError, AttributeError):  # Arrow names a malformed line.
            rows = [json.dumps(_pruned(json.loads(row), names)) + "\n" for row in rows]
    if len(set(_KEY.findall("".join(rows)))) - usual > MOST_RARE_KEYS:
        raise DataError(
            f"{file} has over {MOST_RARE_KEYS:,} more keys than any one line holds, which is the "
            "limit.\nName the columns to read: columns= in read_table, features= elsewhere."
        )
    return rows


def _pruned(value: dict[str, object], names: set[str], prefix: str = "") -> dict[str, object]:
    """An object with only the keys that lead to these columns."""
    kept: dict[str, object] = {}
    for key, item in value.items():
        if isinstance(item, dict) and (inner := _pruned(item, names, f"{prefix}{key}.")):
            kept[key] = inner
        elif fold_name(prefix + key) in names:
            kept[key] = item
    return kept


def _objects(rows: list[str], file: str, lines: Array) -> pa.Table:
    text = "".join(rows)
    if "NaN" in text:  # Python writes it for a missing value, also among text.
        text = _NOT_A_NUMBER.sub(lambda match: match[1] or "null", text)
    data = text.encode()

    def parse(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = parse(None)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{file} cannot be read ({brief(error)}, where row 0 is line {lines[0]}).\nEach line "
            "must hold one whole object, and a key one type of value. Write a missing one as null."
        ) from None
    if len(table) != len(rows):
        raise DataError(f"{file} must have one JSON object on each line from line {lines[0]} on.")
    # Arrow would read text that looks like a date, and forget its offset.
    if dated := [(f.name, pa.string()) for f in table.schema if pa.types.is_timestamp(f.type)]:
        table = parse(pa.schema(dated)).select(table.column_names)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _refuse_long_integers(fragment: Fragment, block: list[str]) -> None:
    """Arrow rounds an integer of more than 64 bits to a float."""
    for name, array in fragment.columns.items():
        if array.type == pa.float64():
            huge = pc.greater_equal(pc.abs(array), 2.0**63)
            if huge.true_count and re.search(r":\s*-?\d{19,}\s*[,}]", "".join(block)):
                raise DataError(
                    f"{fragment.first(name, huge)} is too large to be read exactly.\n"
                    "Write ids as strings."
                )
