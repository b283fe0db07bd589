"""Filling a series' missing number with its group's last one."""

from collections.abc import Collection

import numpy as np

from axonal.codecs.window import WindowCodec
from axonal.data.batch import Array, Batch, take
from axonal.data.series.table.series_rows import SeriesRows


def carried(rows: SeriesRows, codec: WindowCodec) -> tuple[Batch, Array]:
    """The raw arrays in order and filled, and the places that must not end a window.

    Before its first value, a group takes that value. A window that ends there would see the future.
    """
    raw, is_early = take(rows.raw, rows.order), np.zeros(len(rows.order), bool)
    columns: Collection[str] = set(codec.carried) & set(rows.lacking)
    arrays = raw.x if isinstance(raw.x, dict) else {None: raw.x}
    for name, array in arrays.items() if columns else ():
        if name in codec.future:
            continue
        names = rows.loader.position_names(rows.loader.spec.x[name] if name else rows.loader.spec.x)
        for column, values in zip(names, array.reshape(len(array), -1).T, strict=True):
            if column in columns:
                is_early |= _fill(values, rows)
    return raw, is_early


def _fill(values: Array, rows: SeriesRows) -> Array:
    """Fill one column in place, and mark where a later value was taken."""
    places, is_known = np.arange(len(values)), ~np.isnan(values)
    first = places - rows.positions
    end = first + rows.group_sizes
    before = np.maximum.accumulate(np.where(is_known, places, -1))
    after = np.minimum.accumulate(np.where(is_known, places, len(values))[::-1])[::-1]
    is_early: Array = (before < first) & (after < end)
    values[:] = values[np.where(is_early, after, np.where(before < first, places, before))]
    return is_early
