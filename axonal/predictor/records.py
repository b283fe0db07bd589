"""A few plain records as a model's inputs, without the table reader's millisecond.

It takes only values that can mean one thing. Any other record goes to the reader, which decides.
"""

from typing import Any

import numpy as np

from axonal.codecs.category import CategoryCodec
from axonal.codecs.schema import Schema

_MAX_RECORDS = 64  # The reader is faster for more.


class RecordEncoder:
    """Encodes records as a schema says."""

    def __init__(self, schema: Schema) -> None:
        self._inputs = []
        for name, columns in schema.inputs.items():
            encoders = [(column, schema.codec(column).encode_value) for column in columns]
            usual = "int32" if isinstance(schema.codec(columns[0]), CategoryCodec) else "float64"
            dtype = schema.dtypes.get("x" if name is None else f"x[{name!r}]", usual)
            self._inputs.append((name, encoders, dtype, schema.has_column_axis(name)))

    def __call__(self, rows: object) -> Any:
        """The inputs for a dict or a short list of them, or None if they are not plain."""
        records = [rows] if type(rows) is dict else rows
        if type(records) is not list or not 0 < len(records) <= _MAX_RECORDS:
            return None
        x = {}
        try:
            for name, encoders, dtype, has_axis in self._inputs:
                values = [[encode(row[column]) for column, encode in encoders] for row in records]
                x[name] = np.array(values, dtype) if has_axis else np.array(values, dtype)[:, 0]
        except (LookupError, TypeError):
            return None
        return x.get(None, x)
