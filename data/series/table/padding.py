"""Padding each series at its ends, so that a short one has windows too."""

import numpy as np

from axonal.codecs.window import NEVER_NEGATIVE, OBSERVED
from axonal.data.batch import Array, Batch, count
from axonal.data.series.table.series_rows import SeriesRows
from axonal.data.table.load.loader import missing_mask


def places(rows: SeriesRows, before: int, after: int) -> tuple[Array, Array]:
    """The places with each group's first and last repeated so often, and which are no repeats."""
    positions = rows.positions
    before_each = before * (positions == 0)
    repeats = before_each + 1 + after * (positions == rows.group_sizes - 1)
    is_row = np.zeros(repeats.sum(), bool)
    is_row[np.cumsum(repeats) - repeats + before_each] = True
    return np.arange(len(repeats)).repeat(repeats), is_row


def latest_places(rows: SeriesRows, origins: Array, length: int) -> tuple[Array, Array]:
    """The same for just the windows that end at these places, one after the other."""
    back = np.arange(length)[::-1]
    available = rows.positions[origins, None]
    return (origins[:, None] - np.minimum(back, available)).ravel(), (back <= available).ravel()


def target_name(rows: SeriesRows) -> str:
    """The target is the first column of `past`."""
    return str(rows.loader.spec.x["past"][0])


def target_of(rows: SeriesRows, raw: Batch) -> tuple[Array, Array]:
    """The target at each place, and whether it was observed."""
    is_missing = missing_mask(count(rows.raw), rows.lacking, [target_name(rows)])[rows.order]
    return raw.x["past"][:, 0], ~is_missing & ~rows.is_filler


def flags(rows: SeriesRows, raw: Batch, places: Array, is_row: Array) -> dict[str, Array]:
    """The inputs that only padded windows have, at these places."""
    values, is_observed = target_of(rows, raw)
    negatives = np.cumsum(np.r_[0, is_observed & (values < 0)])
    first = places - rows.positions[places]
    return {
        OBSERVED: is_observed[places] & is_row,
        NEVER_NEGATIVE: negatives[places + 1] == negatives[first],
    }
