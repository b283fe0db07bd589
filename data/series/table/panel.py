"""A table as a forecaster reads it: series of one target, before the window's length is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from axonal.core.errors import ConfigError, DataError, listing
from axonal.data.batch import Array, Batch, take
from axonal.data.dataset import Dataset
from axonal.data.series import frequency
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import padding, windows
from axonal.data.series.table.series_rows import SeriesOptions, SeriesRows
from axonal.data.series.windowing import Window, Windows, check_choices
from axonal.data.table.load import default_features
from axonal.data.table.load.inputs import InputColumns
from axonal.data.table.load.loader import columns_of, selection
from axonal.data.table.load.request import TableRequest
from axonal.data.table.read import sources
from axonal.data.table.read.fragments import ReadOptions

_LEAST_FILLED_SHARE = 0.1  # With fewer of its steps, a series is not taken to be regular.
_TWO_YEARS = np.timedelta64(730, "D")


class Series(NamedTuple):
    """The target of all series, sorted by series and time. Each array is `(rows,)`.

    Attributes:
        values: In float64. Where none was `observed`, a neighbour's stands in.
        groups: The number of each row's series.
    """

    values: Array
    observed: Array
    groups: Array
    times: Array

    @property
    def sizes(self) -> Array:
        """The observed values of each series."""
        return np.bincount(self.groups, self.observed).astype(int)


class Roles(NamedTuple):
    """The options of `data.windows` that say which column is what."""

    target: str | None
    time: str | Literal[False] | None
    group: str | None
    features: Any
    static: Any
    future: Any
    exclude: str | Sequence[str]


@dataclass(frozen=True)
class PaddedWindows:
    """Every window of the series, which are padded at both ends."""

    _source: Windows

    @property
    def series(self) -> Series:
        """With the padding, so that a window's id is its first row here."""
        source = self._source
        assert source.times is not None
        values = source.arrays.x["past"][:, 0].astype(np.float64)
        return Series(values, source.arrays.weight != 0, source.labels.groups, source.times)

    @property
    def ids(self) -> Array:
        return np.asarray(self._source.ids)

    def dataset(self, ids: Array, counts: Array) -> Dataset:
        """Some of the windows, in which only the targets at the rows marked `counts` do."""
        arrays = self._source.arrays
        arrays = arrays._replace(weight=arrays.weight * counts)
        return Dataset(replace(self._source, ids=ids, arrays=arrays))


@dataclass(frozen=True)
class Panel:
    """A table that has been read."""

    _loaded: windows.Loaded

    @property
    def series(self) -> Series:
        rows = self._loaded.rows
        values, observed = padding.target_of(rows, take(rows.raw, rows.order))
        return Series(values.astype(np.float64), observed, rows.keys.groups, rows.times)

    @property
    def step(self) -> Frequency | None:
        return self._loaded.rows.step()

    def windows(self, length: int, horizon: int) -> PaddedWindows:
        """The windows of this length, each with the targets from 1 to `horizon` steps ahead."""
        window = Window.checked(length, range(1, horizon + 1), False)
        loaded = self._loaded._replace(codec=replace(self._loaded.codec, **window.options()))
        return PaddedWindows(windows.padded_windows(loaded, window, beyond_end=True))


def read(
    source: object,
    roles: Roles,
    reading: ReadOptions,
    *,
    calendar: bool | Sequence[str] | None,
    step: Frequency | None,
    duplicates: str,
    gaps: str | None,
    values: Mapping[str, Any],
) -> Panel:
    """See `Forecaster.fit`. `values` has the options for missing and unseen values."""
    check_choices(duplicates, gaps or "keep", step or Frequency(1, "number"))
    for option, name in roles._asdict().items():
        if option in ("target", "time", "group") and name and not isinstance(name, str):
            join = "\nJoin the columns into one, with a value for each series." * (
                option == "group"
            )
            raise ConfigError(f"{option} must be the name of one column, got {name!r:.60}.{join}")
    if (step or calendar) and not roles.time:
        raise ConfigError("frequency= and calendar= need the column of times: pass time=.")
    table = sources.opened(source, reading)
    target, inputs = _columns(table, roles)
    if target in (values["fill"] or ()):
        raise ConfigError(f"a missing {target!r} counts as not observed. Fill it in the table.")
    spec = Batch(columns_of(inputs.features, inputs.static, inputs.future), target)
    request = TableRequest.checked(spec, None, **values)
    series = SeriesOptions(roles.time, roles.group, 1, duplicates, gaps or "fill", step)
    loaded = windows.load(table, request, Window(1, 1), series, inputs)
    _check_target(loaded, target)
    loaded = loaded._replace(codec=replace(loaded.codec, padded=True))
    loaded = windows.with_gaps_filled(loaded._replace(rows=_on_a_grid(loaded.rows, gaps)))
    parts = _suitable_calendar(loaded.rows) if calendar is None else calendar
    return Panel(windows.with_time_fields(loaded, parts))


def _columns(table: sources.TableSource, roles: Roles) -> tuple[str, InputColumns]:
    """The target, and the inputs. The past has the target first, and then the future columns."""
    static, future = (
        None if part is None else columns_of(selection(part, role))
        for role, part in (("static", roles.static), ("future", roles.future))
    )
    if roles.features is not None and roles.exclude:
        raise ConfigError("exclude= applies to the default features, not to features=.")
    if roles.features is None:
        keys = [key for key in (roles.time, roles.group) if key]
        others = default_features.other_columns(table, Batch(keys or None, static), roles.exclude)
        empty = default_features.empty(table, others)
        others = [name for name in others if name not in empty] or others
    else:
        others = columns_of(selection(roles.features, "features"))
    candidates = sources.other_than(table, others, future or ())
    if roles.target is None and len(candidates) != 1:
        raise ConfigError(
            f"the column to forecast could be any of {listing(map(repr, candidates))}.\n"
            "Name it with target=, the column of times with time=, and that of series with group=."
        )
    target = roles.target or candidates[0]
    past = [target, *sources.other_than(table, [*(future or ()), *candidates], [target])]
    return target, InputColumns(past, roles.features is not None, static, future, calendar=True)


def _check_target(loaded: windows.Loaded, target: str) -> None:
    column = loaded.converter.survey.columns[target]
    if column.kind not in ("number", "bool") or column.holds_lists:
        raise DataError(
            f"the target {target!r} holds {'lists' if column.holds_lists else column.kind}, and a "
            "forecaster needs one number in each row.\nName another column, or give its type with "
            f"types={{{target!r}: 'number'}}."
        )


def _on_a_grid(rows: SeriesRows, gaps: str | None) -> SeriesRows:
    """The rows with their usual step as their frequency, if a gap can then be filled."""
    series = rows.series
    if series.frequency or series.gaps != "fill":
        return rows
    if (step := rows.step()) and not frequency.open_hours(step, rows.clocks):
        steps = step.steps(rows.times, rows.clocks)[rows.within]
        if ((steps >= 1) & (steps % 1 == 0)).all() and 1 / steps.mean() >= _LEAST_FILLED_SHARE:
            return replace(rows, series=replace(series, frequency=step))
    if gaps == "fill":
        raise ConfigError('gaps="fill" needs the step between rows, as in frequency="day".')
    return replace(rows, series=replace(series, gaps="warn"))


def _suitable_calendar(rows: SeriesRows) -> list[str]:
    """The calendar's cycles that are longer than a step, and that the rows go through twice."""
    step = rows.series.frequency
    if step is None or rows.times.dtype.kind != "M":
        return []
    is_monthly = step.unit == "month"
    parts = {
        "hour": step.unit == "ns",
        "weekday": not is_monthly and (step.unit == "ns" or step.count % 7 != 0),
        "year_day": np.ptp(rows.times) >= _TWO_YEARS and not (is_monthly and step.count % 12 == 0),
    }
    return [part for part, suits in parts.items() if suits]
