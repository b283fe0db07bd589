"""Answers as an Arrow table, and that table in the kind of frame that was given."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.core import frames
from axonal.core.errors import ConfigError, DataError
from axonal.core.extras import require
from axonal.data import read_table
from axonal.nn.host_arrays import HostArray
from axonal.predictor.answers import Answer
from axonal.predictor.outputs import DECISIONS

if TYPE_CHECKING:
    import pyarrow as pa


class Tabulator:
    """Turns a model's predictions into a table."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._answers, self._pa = answers, require("pyarrow", "tables")
        self._labels = functools.cache(lambda labels: self._pa.array(list(labels)))

    def __call__(
        self, predictions: Any, steps: int | None = None, first_row: int = 0
    ) -> "pa.Table":
        """A row for each example or, with `steps`, for each of its horizons."""
        columns: dict[str, Any] = {}
        for answer in self._answers:
            y = predictions if answer.output.name is None else predictions[answer.output.name]
            y = y.astype(np.float32) if y.dtype.itemsize == 2 and y.dtype.kind in "fV" else y
            check_finite(y, answer, first_row)
            for name, values, labels in answer.columns(y):
                if steps and answer.stepped:
                    values = values.reshape(-1, *values.shape[2:])
                elif steps:
                    values = values.repeat(steps, 0)
                array = self._pa.array(values.ravel())
                if not isinstance(labels, range | None):
                    array = self._labels(tuple(labels)).take(array)
                for size in values.shape[:0:-1]:
                    array = self._pa.FixedSizeListArray.from_arrays(array, size)
                if columns.setdefault(name, array) is not array:
                    raise ConfigError(f"two answers would be named {name!r}. Rename a target.")
        return self._pa.Table.from_arrays(list(columns.values()), list(columns))


def check_finite(y: HostArray, answer: Answer, first_row: int) -> None:
    """Raise for an output that is not finite."""
    if np.isfinite(y).all():
        return
    # A class that is ruled out has a logit of -inf.
    bad = ~np.isfinite(y) & ~(np.isneginf(y) & (answer.output.kind in DECISIONS))
    if bad.any():
        raise DataError(
            f"the model gives {y[bad][0]} for row {first_row + np.argwhere(bad)[0][0]}.\nLook for "
            "a value far outside those of the training; model.activations shows where it arises."
        )


def with_keys(keys: "pa.Table", answers: "pa.Table", steps: int | None) -> "pa.Table":
    """Keys and their answers side by side. With `steps`, each of a window's times gets a row."""
    columns = dict(zip(keys.column_names, keys.columns, strict=True))
    if steps:
        time, rows = keys.column_names[-1], np.arange(len(keys)).repeat(steps)
        columns = {name: column.take(rows) for name, column in columns.items() if name != time}
        columns[time] = require("pyarrow.compute", "tables").list_flatten(keys[time])
    return beside(columns, answers)


def at_times(answers: "pa.Table", observed: "pa.Table") -> "pa.ChunkedArray":
    """For each answer, the value of `observed`, which has a group if any, a time and a value."""
    *group, origin, _ = observed.column_names
    time = answers.column_names[len(group) + 1]
    asked = answers.select([*group, time]).append_column("/", [np.arange(len(answers))])
    observed = observed.rename_columns([*group, origin, "/value"])
    return asked.join(observed, [*group, time], [*group, origin]).sort_by("/")["/value"]


def horizons(keys: "pa.Table") -> int | None:
    """The number of targets that each window lists, if it has a list."""
    return getattr(keys.schema.types[-1], "list_size", None)


def beside(columns: Mapping[str, Any], answers: "pa.Table") -> "pa.Table":
    """The answers with `columns` in front of them."""
    for position, (name, column) in enumerate(columns.items()):
        answers = answers.add_column(position, _free_name(name, answers.column_names), column)
    return answers


def kept_columns(rows: object, keep: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Columns to copy from a table whose inputs are read in another way. A file's stay text."""
    if not keep:
        return {}
    first = rows[0] if isinstance(rows, list | tuple) else rows
    types = {"types": dict.fromkeys(keep, "text")} if isinstance(first, str | os.PathLike) else {}
    table = read_table(rows, columns=keep, **{**types, **options})
    return dict(zip(keep, table.columns, strict=True))


def with_null_rows(answers: "pa.Table", usable: HostArray) -> "pa.Table":
    """The answers at the usable rows, and nulls at the others."""
    if usable.all():
        return answers
    return answers.take(require("pyarrow", "tables").array(np.cumsum(usable) - 1, mask=~usable))


def frame_columns(rows: object) -> Sequence[str]:
    """The names of a frame's columns, which `as_frame` can copy as they are."""
    if frames.library(rows) is None or frames.is_lazy(rows):
        return ()
    return list(getattr(rows, "column_names", None) or rows.columns)  # type: ignore[attr-defined]


def as_frame(
    rows: Any, table: "pa.Table", keep: Sequence[str] = (), *, aligned: bool = True
) -> Any:
    """A table as a frame of the same library as `rows`, with their `keep` columns first.

    Args:
        aligned: Whether the table has a row for each of `rows`, and so takes their index.
    """
    library = frames.library(rows)
    if library is None or library == "pyarrow":
        return beside({name: rows[name] for name in keep}, table)
    names = [_free_name(name, table.column_names) for name in keep]
    if library == "polars":
        kept = [rows[name].alias(new) for name, new in zip(keep, names, strict=True)]
        frame = sys.modules["polars"].from_arrow(table).with_columns(kept)
        return frame.select([*names, *table.column_names])
    frame = table.to_pandas()
    for position, (name, new) in enumerate(zip(keep, names, strict=True)):
        frame.insert(position, new, rows[name].array)
    return frame.set_axis(rows.index) if aligned else frame


def _free_name(name: str, answers: Sequence[str]) -> str:
    return f"{name}_given" if name in answers else name
