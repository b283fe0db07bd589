"""Giving labels the ids that they had in training, where the inputs need no recoding."""

from typing import Any

import numpy as np

from axonal.codecs import compare
from axonal.codecs.schema import Schema
from axonal.data.batch import Array, Batch, each


def recoded(schema: Schema, y: Any, trained: Schema) -> tuple[Schema, Any]:
    """A schema and its targets with the training's ids. Both stay if there is nothing to do."""
    adopted = compare.adopted(trained, schema)
    old, new = schema.categories, adopted.categories
    # A label that the training lacks has no id. The comparison of the schemas tells of it.
    tables = {name: new[name].find(codec.words) for name, codec in old.items()}
    if y is None or old == new or any((table < 0).any() for table in tables.values()):
        return schema, y

    def recode(names: str | list[str], ids: Array) -> Array:
        columns = [names] if isinstance(names, str) else names
        if columns[0] not in old:
            return ids
        pairs = zip(columns, ids.reshape(len(ids), -1).T, strict=True)
        parts = [tables[name][part] for name, part in pairs]
        return np.stack(parts, 1).reshape(ids.shape)

    return adopted, each(recode, Batch(adopted.target), Batch(y)).x
