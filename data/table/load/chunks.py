"""A table's rows as a trained model's inputs, a fragment at a time, in flat memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from axonal.data.batch import Array, take
from axonal.data.table.load.loader import marked, named
from axonal.data.table.load.report import Report
from axonal.data.table.load.request import Request
from axonal.data.table.read.sources import Files, Source


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table.

    Attributes:
        x: The inputs of those that are `usable`, since they lack no value.
        kept: Columns that were to be copied, with all of the rows.
        total: The number of rows in the whole table.
    """

    x: Any
    usable: Array
    kept: dict[str, Any]
    total: int


def chunks(source: Source, request: Request, keep: Sequence[str]) -> Iterator[Chunk]:
    """Every row, read with the request's encoding. One warning at the end tells of them all."""
    features = named(request.spec)
    converter = request.converter(source.options, {n: "copy" for n in keep if n not in features})
    wanted = list(dict.fromkeys([*features, *keep]))
    fragments = converter.read(source, wanted, stream=isinstance(source, Files))
    gaps, dropped, lost = Counter[str](), 0, dict[str, None]()
    unseen: dict[str, Counter[str]] = defaultdict(Counter)
    for fragment in fragments:
        loader = request.loader()
        raw, lacking = loader.load([fragment], on_disk=False)
        absent = [name for name in lacking if name not in request.filled]
        usable = ~marked(fragment.span.rows, lacking, absent)
        ids = np.flatnonzero(usable)
        encoder = request.encoder(converter, loader, raw, ids)
        x = take(encoder.arrays(), ids if absent else slice(None)).x
        gaps.update({name: n for name, n in loader.gaps.items() if name in request.filled})
        dropped, lost = dropped + len(usable) - len(ids), lost | dict.fromkeys(absent)
        for name, counts in (encoder.unseen(ids) if request.tell_unseen else {}).items():
            unseen[name].update(_bounded(counts, unseen[name]))
        kept = {name: fragment.columns[name] for name in keep}
        yield Chunk(x, usable, kept, sum(converter.survey.rows.values()))
    report = Report(converter.survey, request.quiet)
    report.add("filled_values", gaps.total(), "missing values in", +gaps, "Filled")
    report.add("dropped_rows", dropped, "rows that lack a value in", lost, "Gave no answer for")
    report.add_unseen(unseen)
    report.told()


def _bounded(counts: Counter[str], so_far: Counter[str]) -> Counter[str]:
    """Counts to add. Past a few values, all go to the first, so that ids do not fill the memory."""
    return Counter({next(iter(so_far)): counts.total()}) if len(so_far) > 8 else counts
