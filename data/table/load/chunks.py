"""A table's rows as a trained model's inputs, a fragment at a time, in flat memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from axonal.data.batch import Array, take
from axonal.data.sources.indexed import unseen_lines
from axonal.data.table.load.loader import columns_of, missing_mask
from axonal.data.table.load.report import ReadReport
from axonal.data.table.load.request import TableRequest
from axonal.data.table.read.sources import Files, TableSource


@dataclass(frozen=True)
class RowChunk:
    """Consecutive rows of a table.

    Attributes:
        x: The inputs of those that are `usable`, since they lack no value.
        kept: Columns that were to be copied, with all of the rows.
        total: The number of rows in the whole table.
    """

    x: Any
    usable: Array
    kept: dict[str, pa.Array]
    total: int


def chunks(source: TableSource, request: TableRequest, keep: Sequence[str]) -> Iterator[RowChunk]:
    """Every row, read with the request's encoding. One warning at the end tells of them all."""
    features = columns_of(*request.spec)
    converter = request.converter(source.options, {n: "copy" for n in keep if n not in features})
    wanted = columns_of(features, list(keep))
    fragments = converter.read(source, wanted, stream=isinstance(source, Files))
    missing_counts = Counter[str]()
    dropped, lost = 0, dict[str, None]()
    unseen: dict[str, Counter[str]] = defaultdict(Counter)
    for fragment in fragments:
        loader = request.loader()
        raw, lacking = loader.load([fragment], on_disk=False)
        absent = [name for name in lacking if name not in request.filled]
        usable = ~missing_mask(fragment.span.rows, lacking, absent)
        ids = np.flatnonzero(usable)
        encoder = request.encoder(converter, loader, raw, ids)
        x = take(encoder.arrays(), ids if absent else slice(None)).x
        missing_counts.update(loader.missing_counts)
        dropped, lost = dropped + len(usable) - len(ids), lost | dict.fromkeys(absent)
        for name, counts in (encoder.unseen(ids) if request.warns_unseen else {}).items():
            unseen[name].update(_bounded(counts, unseen[name]))
        kept = {name: fragment.columns[name] for name in keep}
        yield RowChunk(x, usable, kept, sum(converter.survey.rows.values()))
    report = ReadReport(converter.survey, request.quiet)
    report.add_filled(missing_counts, request.filled)
    report.add("dropped_rows", dropped, "rows that lack a value in", lost, "Gave no answer for")
    report.lines += unseen_lines(unseen)
    report.finish()


def _bounded(counts: Counter[str], so_far: Counter[str]) -> Counter[str]:
    """Counts to add. Past a few values, all go to the first, so that ids do not fill the memory."""
    return Counter({next(iter(so_far)): counts.total()}) if len(so_far) > 8 else counts
