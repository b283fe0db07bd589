"""The rows that a scikit-learn estimator gets, as tables and datasets."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axonal import data
from axonal.core import frames
from axonal.core.errors import AxonalWarning, DataError, lookup, warn
from axonal.core.extras import require
from axonal.ready.table_training import Stopping

pa = require("pyarrow", "sklearn")
pc = require("pyarrow.compute", "sklearn")

# Every column is a feature, gaps are filled, and new categories are to be expected.
READING: Mapping[str, Any] = {"unseen": "keep", "quiet": True, "skip_footer": 0}
_ID_ADVICE = re.compile(r"Pass exclude=(.*) if that is right.*")  # It names the reader's options.


class Rows(NamedTuple):
    """Features with named columns, their targets `(rows,)` or `(rows, targets)`, and weights."""

    table: Any
    y: NDArray[Any]
    weights: NDArray[Any] | None

    @classmethod
    def checked(cls, table: Any, y: NDArray[Any], weights: Any) -> "Rows":
        """With a user's `sample_weight`."""
        if weights is None:
            return cls(table, y, None)
        if isinstance(weights, str):
            raise ValueError(f"sample_weight takes the weights themselves, as in X[{weights!r}].")
        weights = np.asarray(weights, np.float64)
        weights = np.full(len(y), weights) if weights.ndim == 0 else weights
        if weights.shape != (len(y),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(
                f"sample_weight needs a number of 0 or more for each of {len(y)} rows."
            )
        if not weights.any():
            raise ValueError("all sample weights are zero, so no row counts.")
        return cls(table, y, weights)

    def weighted(self, by_class: NDArray[Any]) -> "Rows":
        """The rows with a further factor for each class."""
        weights = by_class[self.y] * (1 if self.weights is None else self.weights)
        if not weights.any():
            raise ValueError("class_weight is 0 for every row, so none counts.")
        return self._replace(weights=weights)

    def clipped(self, low: NDArray[Any], high: NDArray[Any]) -> "Rows":
        """The rows with each target within its bounds."""
        return self._replace(y=self.y.clip(low, high))

    def dataset(self, targets: Sequence[str], **options: Any) -> data.Dataset:
        """The rows that have a weight above 0. The options are those of `from_table`."""
        table, y, weights = self
        columns, weight = dict(zip(targets, y.reshape(len(y), -1).T, strict=True)), None
        if weights is not None:
            weight = free_name("weight", [*column_names(table), *targets])
            columns[weight] = weights / weights[weights > 0].mean()
        if frames.is_pandas(table):
            table = table.assign(**columns)
        else:
            table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
        table = table if weights is None else table.take(np.flatnonzero(weights))
        target = targets[0] if y.ndim == 1 else list(targets)
        return data.from_table(
            table, None, target, weight=weight, missing="fill", **READING, **options
        )

    def encoding(self, targets: Sequence[str], keep: str | Sequence[str]) -> data.Encoding:
        """The encoding of the features, with a warning of the ids that it leaves out."""
        options = self._first_reading([keep] if isinstance(keep, str) else keep)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AxonalWarning)
            encoding = self.dataset(targets, **options).encoding
        for warning in caught:
            warn(
                _ID_ADVICE.sub(
                    r"If that is right, drop \1. If not, pass keep=\1.", str(warning.message)
                )
            )
        assert encoding
        return encoding

    def _first_reading(self, keep: Sequence[str]) -> dict[str, Any]:
        """The options for columns that have no value, and for those that are no ids."""
        table, names = self.table, column_names(self.table)
        if frames.is_pandas(table):
            empty = list(table.columns[table.isna().all()])
        else:
            empty = [name for name in names if np.all(table[name].is_null(nan_is_null=True))]
        if names == _array_names(len(names)) and _are_numbers(table):
            return {"types": dict.fromkeys(names, "number"), "fill": dict.fromkeys(empty, 0)}
        types = {}
        for name in keep:
            kind = self._column("keep", name).type
            if not pa.types.is_temporal(kind):
                types[name] = "number" if _is_number(kind) else "text"
        return {"exclude": empty, "types": types}

    def stopping(self, groups: Any, time: Any, X_val: Any, y_val: Any) -> Stopping:
        """The rows that stop the training, from the options of `fit`. `X_val` joins them later."""
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together.")
        if sum(option is not None for option in (groups, time, X_val)) > 1:
            raise ValueError(
                "groups, time and X_val each say which rows stop the training. Pass one."
            )
        if groups is not None:
            groups = np.asarray(self._column("groups", groups).to_pylist(), object)
            if len(set(groups)) < 2:
                raise ValueError("groups has one value, but one group must train and another stop.")
        if time is not None:
            with advice_for_frames():
                times = data.read_table({"time": self._column("time", time)}, skip_footer=0)[0]
            if pa.types.is_string(times.type) or np.any(times.is_null(nan_is_null=True)):
                raise ValueError("time needs a date or a number for every row.")
            time = times.to_numpy()
        return Stopping(self.y.ndim == 1, groups, time)

    def _column(self, option: str, value: Any) -> Any:
        """An option that is a column's name or has a value for each row, as an Arrow array."""
        if isinstance(value, str):
            names = {name: name for name in column_names(self.table)}
            value = self.table[lookup(f"column for {option}", value, names)]
        if len(value) != len(self.table):
            raise ValueError(f"{option} has {len(value)} values, but X has {len(self.table)} rows.")
        return value if isinstance(value, pa.Array | pa.ChunkedArray) else pa.array(value)


def check_target(X: Any, y: Any) -> None:
    """Refuse a name in place of `y`, and a `y` that is still among the features."""
    if isinstance(y, str):
        raise ValueError(f"y takes the values: pass X.drop(columns={y!r}) and X[{y!r}].")
    if not frames.is_frame(X):
        return
    is_table = frames.is_frame(y)
    for name in y.columns if is_table else [getattr(y, "name", None)]:
        if name in list(X.columns) and np.array_equal(X[name], y[name] if is_table else y):
            raise ValueError(
                f"the target {name!r} is also a column of X, so the model would only copy it.\n"
                f"Pass X.drop(columns={name!r})."
            )


def as_table(X: Any, names: Sequence[str] | None) -> Any:
    """Features as a pandas or Arrow table with these names, or else with their own as text."""
    if frames.is_pandas(X):  # Its index is no feature.
        table = X.set_axis(names or list(map(str, X.columns)), axis=1).reset_index(drop=True)
        floats = [table.iloc[:, i] for i, dtype in enumerate(table.dtypes) if dtype.kind == "f"]
        infinite = [column.name for column in floats if np.isinf(column).any()]
    else:
        is_array = isinstance(X, np.ndarray)
        table = pa.table(list(X.T), _array_names(X.shape[1])) if is_array else pa.table(X)
        table = table.rename_columns(names or table.column_names)
        floats = [name for name in table.column_names if pa.types.is_floating(table[name].type)]
        infinite = [name for name in floats if pc.any(pc.is_inf(table[name])).as_py()]
    if infinite:
        raise ValueError(f"column {infinite[0]!r} contains infinity. Replace it, or make it NaN.")
    return table


def column_names(table: Any) -> list[str]:
    return list(table.columns if frames.is_pandas(table) else table.column_names)


def free_name(name: str, taken: Iterable[str]) -> str:
    """The name, with as many underscores as tell it from the others in any case."""
    folded = {other.strip().casefold() for other in taken}
    while name.strip().casefold() in folded:
        name += "_"
    return name


@contextlib.contextmanager
def advice_for_frames() -> Iterator[None]:
    """The reader's advice names options that an estimator does not have."""
    try:
        yield
    except DataError as error:
        cause, _, advice = str(error).partition("\n")
        if "=" not in advice:
            raise
        fix = "Make that column one of floats or, if it holds codes, use .astype('category')."
        if "date_format" in advice:
            fix = "Convert it first, as with pandas.to_datetime(column, format=...)."
        raise DataError(f"{cause}\n{fix}") from None


def _array_names(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def _are_numbers(table: Any) -> bool:
    if frames.is_pandas(table):
        return all(dtype.kind in "iuf" for dtype in table.dtypes)
    return all(map(_is_number, table.schema.types))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
