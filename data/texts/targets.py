"""The targets and weights that a table has for its texts."""

from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.codecs.category import CategoryCodec
from axonal.codecs.number import NumberCodec
from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError
from axonal.data.batch import Batch
from axonal.data.splits import expand
from axonal.data.texts import cells
from axonal.data.texts.examples import SourceRows

if TYPE_CHECKING:
    from axonal.data.table.read.sources import TableSource


def refuse_among(table: "TableSource", target: Any, inputs: list[str]) -> None:
    """Raise for a target that is also a column of the texts."""
    from axonal.data.table.load.loader import columns_of, selection
    from axonal.data.table.read.sources import among

    if target and (both := among(table, columns_of(selection(target, "target")), inputs)):
        raise ConfigError(f"{both[0]!r} is both the text and the target. Name two columns.")


def read(
    table: "TableSource", spec: Batch, known: Schema, total: int, missing: str
) -> tuple[Schema, SourceRows, set[int]]:
    """The schema of the targets and weights, their values, and the rows that have them."""
    from axonal.data.table.load import build

    lists = _label_lists(table, spec.y)
    spec = spec._replace(y=None) if lists else spec
    schema, y, weight = Schema(file_options=table.options.layout()), None, None
    complete = set(range(total))
    if spec.y is not None or spec.weight is not None:
        # Labels that an earlier table had as text stay so, also where these look like numbers.
        was_read = known.text is not None and known.text.column is not None
        loaded = build.targets(table, spec, list(known.categories) if was_read else [], missing)
        assert loaded.schema
        schema, (_, y, weight) = loaded.schema, loaded.arrays
        complete = set(expand(loaded.ids).tolist())
    if lists:
        complete &= set(lists.complete_rows(missing))
        names, y = _one_column_each(next(iter(lists.columns.values())), known)
        schema = schema.narrowed(None, names).with_codecs(dict.fromkeys(names, NumberCodec("bool")))
    elif (codec := known.classes) and isinstance(schema.target, str) and _are_ids(schema, y, codec):
        schema = schema.with_codecs({schema.target: codec})
    return schema, SourceRows(total, y, weight, build.column_reader(table)), complete


def _are_ids(schema: Schema, y: Any, codec: CategoryCodec) -> bool:
    """Whether a target holds the numbers of a model's classes, which then keep their names."""
    is_whole = not schema.categories and y.dtype.kind in "iu" and y.ndim == 1
    return bool(is_whole and np.isin(y, range(codec.size)).all())


def _label_lists(table: "TableSource", target: object) -> cells.Cells | None:
    """The target, if it is a column with a list of labels in each row."""
    from axonal.data.table.read.sources import first_fragment

    if not isinstance(target, str):
        return None
    item_type = getattr(first_fragment(table, [target]).columns[target].type, "value_type", "")
    return cells.read(table, [target]) if "string" in str(item_type) else None


def _one_column_each(lists: list[Any], known: Schema) -> tuple[list[str], Any]:
    """The labels, which are the training's if it has them all, and which of them each row has."""
    rows = [{label.strip() for label in labels or () if label} for labels in lists]
    names = sorted(set[str]().union(*rows))
    names = (
        list(known.target)
        if isinstance(known.target, list) and {*names} <= {*known.target}
        else names
    )
    return names, np.array([[name in row for name in names] for row in rows])
