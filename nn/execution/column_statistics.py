"""What `NumberEmbedding` and `PoolCategories` store of the training data, gathered by batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.core.errors import DataError
from axonal.nn import host_arrays
from axonal.nn.execution.group_moments import offset_for
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.tabular import NumberEmbedding, PoolCategories

Gather = Callable[[Any], list[Any]]
"""From this host's value, which JSON can carry, to a list of every host's."""
State = Mapping[str, jax.Array]

_SAMPLE_VALUES = 1 << 22
_FEWEST_SAMPLED_ROWS = 1 << 12
_SUMMARY_VALUES = 1025
_RARE_SHARE = 0.01
_MOST_OUTLIERS, _ROWS_PER_OUTLIER = 5, 400  # At each end of a column.


class ColumnQuantiles:
    """Each column's range less a few outliers, and its quantiles from evenly spaced rows."""

    def __init__(self, layer: NumberEmbedding, fills: HostArray) -> None:
        """`fills` has each column's substitute for a missing value, or NaN if it has none."""
        self._layer, self._fills = layer, fills
        self._parts: list[HostArray] = []
        self._stride, self._rows, self._sampled = 1, 0, 0
        self._lowest, self._highest = np.full((2, _MOST_OUTLIERS + 1, len(fills)), np.nan)

    def add(self, x: HostArray) -> None:
        """Take a batch `(rows, columns)`."""
        single = np.dtype(np.float32)
        fills = host_arrays.narrow(self._fills, single) if x.dtype == single else self._fills
        x = np.where(x == fills, np.nan, x.astype(np.float64))
        self._lowest = _smallest(np.concatenate([self._lowest, x]))
        self._highest = -_smallest(-np.concatenate([self._highest, x]))
        self._parts.append(x[-self._rows % self._stride :: self._stride].copy())
        self._rows += len(x)
        self._sampled += len(self._parts[-1])
        if self._sampled > max(_FEWEST_SAMPLED_ROWS, _SAMPLE_VALUES // x.shape[1]):
            self._parts = [np.concatenate(self._parts)[::2].copy()]
            self._stride, self._sampled = 2 * self._stride, len(self._parts[0])

    def finish(self, name: str, state: State, gather: Gather) -> dict[str, Any]:
        """The layer's state."""
        by_host = [summaries for summaries in gather(self._summaries()) if summaries]
        if not by_host:
            raise DataError(f"{name!r} cannot be fitted: the dataset has no rows.")
        columns = [
            _column(self._layer.bins, *map(np.concatenate, zip(*hosts, strict=True)))
            for hosts in zip(*by_host, strict=True)
        ]
        fitted = {key: np.stack([column[key] for column in columns]) for key in columns[0]}
        return _typed(fitted | fill_state(self._fills, fitted["offset"]), state)

    def _summaries(self) -> list[tuple[list[float], list[float]]]:
        """For each column, evenly spaced ones of its sorted values, and of its distinct values."""
        summaries = []
        columns = np.concatenate(self._parts).T if self._parts else ()
        outliers = min(_MOST_OUTLIERS, self._rows // _ROWS_PER_OUTLIER)
        # A column that differs only in those few rows keeps them.
        has_rest = self._lowest[outliers] < self._highest[outliers]
        ends = (np.where(has_rest, end[outliers], end[0]) for end in (self._lowest, self._highest))
        for column, low, high in zip(columns, *ends, strict=False):
            values = np.sort(column[np.isfinite(column)]).clip(low, high)
            distinct = np.unique([] if np.isnan(low) else np.r_[low, values, high])
            thinned = (_spaced(part, _SUMMARY_VALUES).tolist() for part in (values, distinct))
            summaries.append((next(thinned), next(thinned)))
        return summaries


def _smallest(x: HostArray) -> HostArray:
    """The first few values of each column in rising order, with any NaN last."""
    return np.sort(x, 0)[: _MOST_OUTLIERS + 1]


def fill_state(fills: HostArray, offset: HostArray) -> dict[str, HostArray]:
    """The part of a `NumberEmbedding`'s state by which it knows a filled value."""
    return {"fill": np.nan_to_num(fills - offset), "has_fill": np.isfinite(fills)}


def _column(bins: int, values: HostArray, distinct: HostArray) -> dict[str, Any]:
    distinct = np.unique(distinct) if len(distinct) else np.zeros(1)
    values = np.sort(values) if len(values) else distinct
    edges = np.union1d(_spaced(values, bins + 1)[1:-1], distinct[[0, -1]])
    # Where one value fills many quantiles, as zero may, the other values get the spare edges.
    spare = np.setdiff1d(distinct, edges)
    edges = np.union1d(edges, _spaced(spare, bins + 1 - len(edges)))
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    spread = high - low or values.std() or np.ptp(distinct) or 1.0
    is_rounded = (distinct != host_arrays.narrow(distinct, np.dtype(np.float32))).any()
    offset = offset_for(median, spread, is_rounded & (len(distinct) > 1))
    edges = np.pad(edges, (0, bins + 1 - len(edges)), "edge")
    return {"offset": offset, "edges": edges - offset, "median": median - offset, "spread": spread}


def _spaced(values: HostArray, count: int) -> HostArray:
    """At most so many of the values, evenly spaced from the first to the last."""
    return values.take(np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int))


class IdCounts:
    """How many rows have each id."""

    def __init__(self, layer: PoolCategories) -> None:
        self._layer = layer
        self._counts = np.zeros(sum(layer.sizes), int)

    def add(self, *columns: HostArray) -> None:
        """Take a batch's `(rows,)` of each column."""
        np.add.at(self._counts, np.stack(columns, 1).astype(int) + self._layer.starts, 1)

    def finish(self, name: str, state: State, gather: Gather) -> dict[str, Any]:
        """The layer's state."""
        counts = np.sum(gather(self._counts.tolist()), 0)
        if not (rows := counts.sum() // len(self._layer.sizes)):
            raise DataError(f"{name!r} cannot be fitted: the dataset has no rows.")
        return _typed(
            {"is_common": counts >= min(self._layer.min_count, _RARE_SHARE * rows)}, state
        )


def _typed(fitted: Mapping[str, Any], state: State) -> dict[str, Any]:
    fitted = {**fitted, "fitted": np.array(True)}
    return {key: fitted[key].astype(old.dtype) for key, old in state.items()}
