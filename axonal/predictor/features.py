"""`features`: the input layers for a dataset, built from what its arrays hold."""

import math
from collections.abc import Mapping, Sequence

from axonal import nn
from axonal.codecs.date import CALENDAR
from axonal.codecs.encoding import schema_of
from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError, unknown
from axonal.data import Dataset

_MAX_EMBEDDING_WIDTH = 32


def features(dataset: Dataset, *, inputs: Sequence[nn.Input] = ()) -> nn.Node:
    """A node `(batch, width)` for a dataset's inputs: scaled numbers and embedded text, joined.

    Each column of numbers is standardised, and each column of text gets an `Embedding`. The rows of
    a window are then laid side by side. If the windows' group is an input, the numbers of their
    past and future are standardised within each group.

    Args:
        dataset: From `from_table`, `windows` or `from_arrays`. Pass the training part of a split,
            which has the vocabularies.
        inputs: Your own `nn.Input`s, to use for inputs that the graph also needs elsewhere.
    """
    if not isinstance(dataset, Dataset) or dataset.examples is None:
        raise ConfigError("features takes a dataset from data.from_table or data.windows.")
    x = next(iter(dataset.shuffle(None).batch(1))).x
    schema = schema_of(dataset.encoding)
    schema = schema if schema and not schema.mapped else Schema()
    codecs, windows = schema.categories, schema.windows
    x = x if isinstance(x, Mapping) else {"features": x}
    text = {
        name or "features": columns
        for name, columns in schema.inputs.items()
        if columns[0] in codecs
    }
    nodes: dict[str, nn.Node] = {node.name: node for node in inputs}
    for name in nodes.keys() - x.keys():
        raise ConfigError(f"inputs: {unknown('input', name, x)}")
    for name, array in x.items():
        dtype = "int32" if name in text else None
        nodes.setdefault(name, nn.Input(name, (None, *array.shape[1:]), dtype))
    group_column = windows.group if windows else None
    group = next((n for n in text if text[n] == [group_column] and x[n].size == 1), "")

    parts = []
    for name, array in x.items():
        node, prefix = nodes[name], name.replace("/", "_") or "_"
        has_columns = bool(schema.features) and schema.has_column_axis(name)
        if name in text:
            for position, column in enumerate(text[name]):
                ids = node >> nn.Select(position, axis=-1) if has_columns else node
                label = f"{prefix}_{column}".replace("/", "_") if has_columns else prefix
                size = codecs[column].size
                width = min(_MAX_EMBEDDING_WIDTH, math.ceil(1.6 * size**0.56))
                parts.append(ids >> nn.Embedding(size, width, name=f"{label}_embedding"))
        elif name == CALENDAR and windows and windows.calendar:
            parts.append(node)
        else:
            # The rows of a window share their column's statistics.
            axis = -1 if array.ndim > 1 and (has_columns or not windows) else None
            is_grouped = group and windows and name not in windows.static
            groups = codecs[text[group][0]].size if is_grouped else None
            scaler = nn.Standardize(axis, groups, name=f"{prefix}_scaling")
            parts.append(scaler(node, nodes[group]) if is_grouped else scaler(node))
    flat = [part if len(part.shape) == 2 else part >> nn.Reshape(-1) for part in parts]
    return flat[0] if len(flat) == 1 else nn.Concatenate()(*flat)
