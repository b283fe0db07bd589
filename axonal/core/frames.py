"""Recognising dataframes, without importing their libraries."""

from collections.abc import Mapping
from typing import Any

_LIBRARIES = ("pandas", "polars", "pyarrow")


def is_frame(value: object) -> bool:
    """Whether this is a table with columns, of any library."""
    return has_columns(value) or is_lazy(value)


def has_columns(value: object) -> bool:
    """The stricter test, for where another object with a `collect` method is also valid."""
    return hasattr(type(value), "columns")


def is_lazy(value: object) -> bool:
    """Whether this is a query whose rows must still be collected, as in Polars."""
    return hasattr(type(value), "collect")


def is_pandas(value: object) -> bool:
    """Whether this is a frame or a series of pandas, or of a library with the same interface."""
    return hasattr(type(value), "iloc")


def has_time_index(value: Any) -> bool:
    """Whether this is a pandas frame or series whose index holds dates or periods."""
    return is_pandas(value) and hasattr(value.index, "day_of_week")


def library(value: object) -> str | None:
    """The module whose dataframe this is, if Axonal can answer with one of the same kind."""
    modules = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((name for name in modules if name in _LIBRARIES), None) if is_frame(value) else None


def column_names(value: object) -> list[str] | None:
    """The columns of a pandas, Polars or Arrow table, if they are named by text."""
    names = getattr(value, "column_names", None) or getattr(value, "columns", None)
    names = [] if names is None or isinstance(value, Mapping) else list(names)
    named = names and all(isinstance(name, str) for name in names)
    return list(map(str, names)) if named and len(set(names)) == len(names) else None
