"""`features`: the input layers for a dataset, built from what its arrays hold."""

import math
from collections.abc import Mapping, Sequence

from axonal import nn
from axonal.codecs.encoding import arrays
from axonal.core.errors import ConfigError, unknown
from axonal.data import Dataset

_WIDEST = 32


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
    encoding = dataset.plain_encoding()
    columns = arrays(encoding["features"]) if encoding else {}
    sizes: Mapping[str, int] = encoding["sizes"] if encoding else {}
    form = (encoding and encoding["windows"]) or {}
    x = x if isinstance(x, Mapping) else {"features": x}
    text = {name or "features": own for name, own in columns.items() if own[0] in sizes}
    nodes: dict[str, nn.Node] = {node.name: node for node in inputs}
    for name in nodes.keys() - x.keys():
        raise ConfigError(f"inputs: {unknown('input', name, x)}")
    for name, array in x.items():
        dtype = "int32" if name in text else None
        nodes.setdefault(name, nn.Input(name, (None, *array.shape[1:]), dtype))
    group = next(
        (n for n, own in text.items() if own == [form.get("group")] and x[n].size == 1), ""
    )

    parts = []
    for name, array in x.items():
        node, title = nodes[name], name.replace("/", "_") or "_"
        listed = bool(encoding) and not isinstance(_selection(encoding, name), str)
        if name in text:
            own = text[name]
            ids = [node >> nn.Select(i, axis=-1) for i in range(len(own))] if listed else [node]
            for column, each in zip(own, ids, strict=True):
                label = f"{title}_{column}".replace("/", "_") if listed else title
                width = min(_WIDEST, math.ceil(1.6 * sizes[column] ** 0.56))
                parts.append(each >> nn.Embedding(sizes[column], width, name=f"{label}_embedding"))
        elif name == "calendar" and form.get("calendar"):
            parts.append(node)
        else:
            # The rows of a window share their column's statistics.
            axis = -1 if array.ndim > 1 and (listed or not form) else None
            grouped = group and name not in form.get("static", ())
            groups = sizes[form["group"]] if grouped else None
            scaler = nn.Standardize(axis, groups, name=f"{title}_scaling")
            parts.append(scaler(node, nodes[group]) if grouped else scaler(node))
    flat = [part if len(part.shape) == 2 else part >> nn.Reshape(-1) for part in parts]
    return flat[0] if len(flat) == 1 else nn.Concatenate()(*flat)


def _selection(encoding: Mapping[str, object] | None, name: str) -> object:
    features = encoding["features"] if encoding else None
    return features.get(name) if isinstance(features, Mapping) else features
