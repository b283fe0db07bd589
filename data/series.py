"""`windows`: from an array or a table to a dataset of sliding windows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axonal.data.batch import Array, as_array, as_batch, count, each, whole
from axonal.data.dataset import Dataset
from axonal.data.sources import native
from axonal.data.windowing import Window, Windows
from axonal.errors import ConfigError, DataError


def windows(
    source: Any,
    length: int,
    horizon: int | Sequence[int] | None = 1,
    *,
    features: Any = None,
    target: Any = None,
    stride: int = 1,
) -> Dataset:
    """Sliding windows over an array."""
    window, stride = Window.checked(length, horizon), whole("stride", stride)
    return Dataset(_over_arrays(source, window, stride, features, target))


def _over_arrays(source: Any, window: Window, stride: int, features: Any, target: Any) -> Windows:
    series = as_batch(source).x
    x = series if features is None else _select(series, features, "features")
    if window.horizon is None:
        y = None
    elif hasattr(target, "shape") and target.shape:
        y = as_array(target, "target")
    else:
        y = x if target is None else _select(series, target, "target")
    arrays = each(native, as_batch(x, y))
    if (rows := count(arrays)) < window.span:
        raise DataError(
            f"a series of {rows} rows is too short: a window of {window.length} with horizon "
            f"{window.horizon} takes {window.span}.\nTime runs along the first axis. "
            "Use a shorter window, or more rows."
        )
    return Windows(arrays, range(0, rows - window.span + 1, stride), gather=window, stride=stride)


def _select(series: Array | dict[str, Array], which: Any, option: str) -> Any:
    """Columns of an array by position, or arrays of a dict by name."""
    if isinstance(which, Mapping):
        return {name: _select(series, part, option) for name, part in which.items()}
    if isinstance(series, dict):
        names = [which] if isinstance(which, str) else list(np.atleast_1d(which))
        if not names or not set(names) <= set(series):
            raise ConfigError(f"{option} must be among {list(series)}, got {which!r:.60}.")
        return series[which] if isinstance(which, str) else {name: series[name] for name in names}
    index, width = np.asarray(which), series.shape[1] if series.ndim > 1 else 0
    valid = index.dtype.kind in "iu" and index.ndim <= 1 and index.size
    if not valid or index.min() < -width or index.max() >= width:
        raise ConfigError(
            f"{option} must be positions among the {width} columns of a series of shape "
            f"{series.shape}, got {which!r:.60}.\nColumn names need a table."
        )
    index = index % width
    if index.ndim == 0:
        return series[:, int(index)]
    # A slice is a view, which leaves a memory map on disk.
    consecutive = (np.diff(index) == 1).all()
    return series[:, index[0] : index[-1] + 1] if consecutive else series[:, index]
