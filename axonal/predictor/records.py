"""A few plain records as a model's inputs, without the table reader's millisecond.

It takes only values that can mean one thing. Any other record goes to the reader, which decides.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from axonal.codecs.encoding import Encoding

MOST = 64  # The reader is faster for more.
_EXACT = 2.0**24  # Every whole number up to here is a float32.


class Records:
    """Encodes records as an encoding says."""

    def __init__(self, encoding: Encoding) -> None:
        features = encoding["features"]
        self._named = isinstance(features, Mapping)
        self._inputs = [
            (name, isinstance(names, str), *self._reader(encoding, name, names))
            for name, names in (features if self._named else {None: features}).items()
        ]

    def __call__(self, rows: object) -> Any:
        """The inputs for a dict or a short list of them, or None if they are not plain."""
        records = [rows] if type(rows) is dict else rows
        if type(records) is not list or not 0 < len(records) <= MOST:
            return None
        x = {}
        try:
            for name, flat, dtype, readers in self._inputs:
                values = [[read(record[column]) for column, read in readers] for record in records]
                x[name] = np.array(values, dtype)[:, 0] if flat else np.array(values, dtype)
        except (LookupError, TypeError):
            return None
        return x if self._named else x[None]

    @staticmethod
    def _reader(
        encoding: Encoding, name: str | None, names: str | list[str]
    ) -> tuple[str, list[tuple[str, Callable[[Any], float]]]]:
        """An input's dtype, and a function for each column that raises unless a value is plain."""
        readers: list[tuple[str, Callable[[Any], float]]] = []
        for column in [names] if isinstance(names, str) else names:
            facts, words = encoding.column(column), encoding["vocabularies"].get(column)
            if words is not None:
                first = column not in encoding["labels"]
                readers.append((column, {w: i for i, w in enumerate(words, first)}.__getitem__))
            elif "width" in facts:
                readers.append((column, {}.__getitem__))
            else:
                readers.append((column, _rounded if facts.get("dtype") == "float32" else _number))
        label = "x" if name is None else f"x[{name!r}]"
        return encoding["dtypes"].get(label, "int32" if words else "float64"), readers


def _number(value: object) -> float:
    if not (isinstance(value, float | int) and abs(value) <= _EXACT):
        raise TypeError
    return value


def _rounded(value: object) -> float:
    return float(np.float32(_number(value)))
