"""A source as an Arrow table, or as one example for each row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, count
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import Ids
from axonal.data.table.infer.convert import Converter
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.inputs import Inputs, like_ids
from axonal.data.table.load.loader import listed, marked, named, selection
from axonal.data.table.load.report import Report
from axonal.data.table.load.request import Request
from axonal.data.table.read.fragments import TEXT, fold
from axonal.data.table.read.sources import Source

STREAM_BYTES = 256 << 20


def table(source: Source, columns: Any) -> Any:
    """A source as one Arrow table."""
    wanted = None if columns is None else listed(selection(columns, "columns"))
    survey = Survey(source.options)
    parts = [pa.table(fragment.columns) for fragment in Converter(survey).read(source, wanted)]
    whole = pa.concat_tables(parts, promote_options="permissive")
    text = {n for n, c in survey.columns.items() if c.kind == "text" or c.periods}
    fields = [f.with_metadata(TEXT) if f.name in text else f for f in whole.schema]
    Report(survey).told()
    return pa.table(whole.combine_chunks().columns, schema=pa.schema(fields))


def rows(source: Source, request: Request, stream: bool | None, *, chosen: bool) -> Indexed:
    """One example for each row. Features that were not `chosen` are arranged by their types."""
    if both := set(named(Batch(request.spec.x))) & set(named(Batch(None, request.spec.y))):
        raise ConfigError(
            f"the target {listing(map(repr, sorted(both)))} is also a feature, so the model "
            "would be handed the answer.\nTake it out of features, or copy it under another name."
        )
    stream = source.size > STREAM_BYTES if stream is None else stream
    converter = request.converter(source.options)
    fragments = converter.read(source, named(request.spec), stream=stream)
    features, _ = Inputs(request.spec.x, chosen).arranged(converter.survey, "numbers")
    request = replace(request, spec=request.spec._replace(x=features))
    loader = request.loader()
    raw, lacking = loader.load(fragments, stream)
    ids: Ids = range(count(raw))
    if lost := [name for name in lacking if name not in request.filled]:
        ids = np.flatnonzero(~marked(count(raw), lacking, lost))
        if not len(ids):
            raise DataError(f"every row lacks a value in {listing(map(repr, lost))}; none is left.")
    encoder = request.encoder(converter, loader, raw, ids)
    arrays, report = encoder.arrays(), Report(converter.survey, request.quiet)
    report.lines += [] if chosen else like_ids(loader, raw)
    report.add_values(encoder, request.filled)
    report.add("dropped_rows", count(raw) - len(ids), "rows that lack a value in", lost)
    column = partial(_column, source.for_later())
    return Indexed(arrays, ids, origin=encoder, counts=report.told(), column=column)


def _column(again: Callable[[], Source], name: str) -> Array:
    """One more column of a table that has been read."""
    source = again()
    types = {key: kind for key, kind in source.options.types.items() if fold(key) == fold(name)}
    values = table(replace(source, options=replace(source.options, types=types)), [name]).column(0)
    return np.array(values.to_pylist(), object)
