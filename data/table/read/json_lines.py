"""JSON Lines, as fragments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from axonal.core.errors import DataError, brief
from axonal.data.table.read import delimited
from axonal.data.table.read.fragments import SPACE, Fragment, Span, from_arrow


def read(lines: Iterator[str], file: str, wanted: Sequence[str] | None) -> Iterator[Fragment]:
    """Blocks of objects. A key that a block lacks is null there, if another block has it."""
    held: list[Fragment] = []
    names: dict[str, None] = {}
    found: dict[str, None] = {}
    first, line = 0, 1

    def completed() -> Iterator[Fragment]:
        for fragment in held:
            absent = pa.nulls(fragment.span.rows, pa.string())
            columns = {name: fragment.columns.get(name, absent) for name in found}
            yield replace(fragment, columns=columns, names=list(names))
        held.clear()

    count = 256
    while block := list(islice(lines, count)):
        at = np.flatnonzero([bool(row.strip(SPACE)) for row in block])
        if len(at):
            table = _objects([block[i] for i in at], file, line + at)
            held.append(from_arrow(table, wanted, Span(file, first, len(table), line + at)))
            _refuse_long_integers(held[-1], block)
            names.update(dict.fromkeys(held[-1].names))
            found.update(dict.fromkeys(held[-1].columns))
        if wanted is not None and len(found) == len(set(wanted)):
            yield from completed()
        first, line = first + len(at), line + len(block)
        count = max(1, delimited.FRAGMENT_CHARACTERS * len(block) // sum(map(len, block)))
    yield from completed()


def _objects(rows: list[str], file: str, lines: Any) -> Any:
    data = "".join(rows).encode()

    def parse(schema: Any) -> Any:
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
