"""A source as an Arrow table, or as one example for each row."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, count
from axonal.data.sources.indexed import Indexed
from axonal.data.splits import Ids
from axonal.data.table.infer.convert import Converter
from axonal.data.table.infer.survey import Survey
from axonal.data.table.load.inputs import InputColumns
from axonal.data.table.load.loader import as_list, columns_of, missing_mask, selection
from axonal.data.table.load.report import ReadReport
from axonal.data.table.load.request import TableRequest
from axonal.data.table.read.fragments import TEXT, fold_name
from axonal.data.table.read.sources import TableSource, among


def table(source: TableSource, columns: object) -> pa.Table:
    """A source as one Arrow table."""
    wanted = None if columns is None else as_list(selection(columns, "columns"))
    survey = Survey(source.options)
    parts = [pa.table(fragment.columns) for fragment in Converter(survey).read(source, wanted)]
    whole = pa.concat_tables(parts, promote_options="permissive")
    text = {n for n, c in survey.columns.items() if c.kind == "text" or c.periods}
    fields = [f.with_metadata(TEXT) if f.name in text else f for f in whole.schema]
    ReadReport(survey).finish()
    return pa.table(whole.combine_chunks().columns, schema=pa.schema(fields))


def rows(
    source: TableSource, request: TableRequest, stream: bool | None, *, chosen: bool
) -> Indexed:
    """One example for each row. Features that were not `chosen` are arranged by their types."""
    if both := among(source, columns_of(request.spec.y), columns_of(request.spec.x)):
        raise ConfigError(
            f"the target {listing(map(repr, sorted(both)))} is also a feature, so the model "
            "would be handed the answer.\nTake it out of features, or copy it under another name."
        )
    converter = request.converter(source.options)
    fragments = converter.read(source, columns_of(*request.spec), stream=stream)
    features, _ = InputColumns(request.spec.x, chosen).arranged(source, converter.survey, "numbers")
    request = replace(request, spec=request.spec._replace(x=features))
    request = request if request.trained else request.surveyed(converter.survey)
    _refuse_na_as_class(converter.survey, columns_of(request.spec.y))
    loader = request.loader()
    raw, lacking = loader.load(fragments, converter.streams)
    ids: Ids = range(count(raw))
    if lost := [name for name in lacking if name not in request.filled]:
        ids = np.flatnonzero(~missing_mask(count(raw), lacking, lost))
        if not len(ids):
            raise DataError(f"every row lacks a value in {listing(map(repr, lost))}; none is left.")
    encoder = request.encoder(converter, loader, raw, ids)
    arrays, report = encoder.arrays(), ReadReport(converter.survey, request.quiet)
    report.add_values(encoder, request.filled)
    report.add("dropped_rows", count(raw) - len(ids), "rows that lack a value in", lost)
    column = column_reader(source)
    return Indexed(arrays, ids, origin=encoder, counts=report.finish(), column=column)


def targets(source: TableSource, spec: Batch, labels: Iterable[str], missing: str) -> Indexed:
    """The targets and weights alone, for inputs that are read in another way.

    Args:
        labels: Columns that are text, if they are among those, whatever their values look like.
    """
    y = None if spec.y is None else selection(spec.y, "target")
    weight = None if spec.weight is None else selection(spec.weight, "weight")
    types = {name: "text" for name in labels if name in columns_of(y)} | dict(source.options.types)
    source = replace(source, options=replace(source.options, types=types))
    request = TableRequest(Batch(None, y, weight), None, missing, None, False, quiet=True)
    return rows(source, request, False, chosen=True)


def column_reader(source: TableSource) -> Callable[[str], Array]:
    """A function that reads any one column later on."""
    return partial(_column, source.for_later())


def _refuse_na_as_class(survey: Survey, targets: Iterable[str]) -> None:
    """Raise if a text target has NA, in a file that writes its missing numbers so, as R does."""
    kinds = {name: column.kind for name, column in survey.columns.items() if column.counts["NA"]}
    for name in targets if "number" in kinds.values() else ():
        if kinds.get(name) == "text":
            raise DataError(
                f"'NA' in the target {name!r} could be a class, or no value as in other columns.\n"
                f"Pass missing_values=['NA'], or types={{{name!r}: 'text'}} for a class."
            )


def _column(again: Callable[[], TableSource], name: str) -> Array:
    """One more column of a table that has been read."""
    source = again()
    types = {
        key: kind for key, kind in source.options.types.items() if fold_name(key) == fold_name(name)
    }
    values = table(replace(source, options=replace(source.options, types=types)), [name]).column(0)
    return np.array(values.to_pylist(), object)
