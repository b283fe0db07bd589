"""`windows`: from an array or a table to a dataset of sliding windows."""

import inspect
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.codecs.window import WindowCodec
from axonal.core import frames
from axonal.core.errors import ConfigError, DataError
from axonal.core.options import whole
from axonal.data.batch import Array, Batch, as_array, as_batch, count, each
from axonal.data.dataset import Dataset
from axonal.data.series.frequency import Frequency
from axonal.data.series.windowing import Window, Windows, check_choices
from axonal.data.sources.arrays_and_loaders import native


def windows(
    source: Any,
    length: int | None = None,
    horizon: int | Sequence[int] | Literal["auto"] | None = "auto",
    *,
    features: Any = None,
    target: Any = None,
    time: str | Literal[False] | None = None,
    group: str | None = None,
    static: Any = None,
    future: Any = None,
    calendar: bool | Sequence[str] = False,
    exclude: str | Sequence[str] = (),
    stride: int = 1,
    per_step: bool = False,
    duplicates: str | None = None,
    frequency: str | float | timedelta | None = None,
    gaps: str | None = None,
    encoding: Mapping[str, Any] | None = None,
    missing: str = "raise",
    fill: Mapping[str, float] | None = None,
    unseen: str = "warn",
    quiet: bool = False,
    **options: Any,
) -> Dataset:
    """Sliding windows over an array or a table, gathered per batch and never materialised.

    Args:
        source: An array `(time, ...)`, a dict of them, or any source of `read_table`.
        length: The rows of a window: `x` is `(batch, length, ...)`.
        horizon: How many steps the target lies after the window's last row. A list of steps gives
            `y` an axis for them, and None gives windows without targets, to forecast from.
            "auto" is the encoding's, or else 1.
        features: Columns as in `from_table`, or positions in an array; by default all but the
            time, group, static and excluded ones, and with a horizon of 0 the target. An input that
            is just the group column comes once per window.
        target: The same, or an array as long as the series; by default the features.
        time: The column of dates or numbers that orders the rows. False keeps them as they come,
            whatever their dates.
        group: The column that tells series apart. No window crosses from one to the next.
        static: Columns that come once per window, from its last row.
        future: Columns that are known in advance, and are read at the target's times.
        calendar: Adds the input `calendar`, with a sine and a cosine at the target's times for
            each of "hour", "weekday", "day", "month" and "year_day". True chooses by the step.
        exclude: Columns to leave out of the default features.
        stride: The rows from the start of one window to the start of the next.
        per_step: Give every row of a window a target, `horizon` steps after that row, as a
            language model needs: `y` is `(batch, length, ...)`.
        duplicates: For a time repeated in a group: "raise", or keep the "first" or "last" row.
            The default is the encoding's, or else "raise".
        frequency: The step between rows, such as "day", "business day", "15 minutes" or a number.
        gaps: For windows over missing rows: "raise", "warn", "keep" them silently, "drop" them,
            or "fill" the gap with the row before it. The default is "raise" with a `frequency`.
            Without one it is "drop", and the rows' usual step shows the gaps.
        encoding: As in `from_table`. It also gives every option above but `stride`.
        missing: As in `from_table`; "drop" leaves out each window that needs a missing value, and
            "fill" repeats the group's last number.
        fill: As in `from_table`.
        unseen: As in `from_table`.
        quiet: As in `from_table`; it covers repeated rows and short groups too.
        **options: The options of `read_table`.

    Examples:
        >>> (batch,) = data.windows(np.arange(5), length=3).batch(2)
        >>> batch.x.tolist(), batch.y.tolist()
        ([[0, 1, 2], [1, 2, 3]], [3, 4])
    """
    trained = schema_of(encoding)
    codec = trained.windows if trained else None
    window, stride = _window(length, horizon, per_step, codec), whole("stride", stride)
    if duplicates is None:
        duplicates = codec.duplicates if codec else "raise"
    step, gaps = _step(frequency, gaps, codec)
    check_choices(duplicates, gaps, step)
    for option, key in (("time", None if time is False else time), ("group", group)):
        if not isinstance(key, str | None):
            raise ConfigError(f"{option} must be the name of one column, got {key!r:.60}.")
    extras = static is not None or future is not None or calendar or exclude
    tabular = time or group or encoding or fill or options or missing != "raise" or extras or step
    if not (_is_table(source) or (tabular and isinstance(source, Mapping))):
        if tabular:
            raise ConfigError(
                "windows over an array take only features, target, stride and per_step.\n"
                "For the other options, pass a table or a dict of columns."
            )
        if frames.has_time_index(source) and time is None:
            source, target = _in_order_of_time(source, target)
        return Dataset(_over_arrays(source, window, stride, features, target))

    from axonal.data.series.table import series_rows
    from axonal.data.series.table import windows as tables
    from axonal.data.table.load import default_features, inputs, loader, request
    from axonal.data.table.read import fragments, sources

    reading = fragments.ReadOptions.checked(options, inspect.signature(windows).parameters)
    table = sources.opened(source, request.as_trained(reading, trained))
    columns = None
    if trained is not None:
        if extras:
            raise ConfigError("an encoding gives static, future, calendar and exclude. Omit them.")
        target = trained.target if target is None else target
        target = trained.features if target is None else target
        time, group = tables.keys_as_trained(table, trained, time, group)
    else:
        chosen, keys = features is not None, [key for key in (time, group) if key]
        if chosen and exclude:
            raise ConfigError("exclude= applies to the default features, not to features=.")
        if not chosen:
            taken = Batch(keys or None, static, target if window.reads_target else None)
            features = default_features.other_columns(table, taken, exclude)
        columns = inputs.InputColumns.checked(features, chosen, static, future, bool(calendar))
        features = loader.columns_of(columns.features, columns.static, columns.future)
    _check_times(
        window, time, step, codec.future if codec else future, codec.calendar if codec else calendar
    )
    spec = Batch(features, None if window.horizon is None else target)
    asked = request.TableRequest.checked(spec, trained, missing, fill, unseen, quiet)
    series = series_rows.SeriesOptions(time, group, stride, duplicates, gaps, step, codec)
    return Dataset(tables.windows(table, asked, window, series, columns, calendar))


def _step(
    frequency: object, gaps: str | None, codec: WindowCodec | None
) -> tuple[Frequency | None, str]:
    """The stated frequency and what to do at a gap, by default as in an encoding's `codec`."""
    trained_frequency = codec.frequency if codec else None
    frequency = trained_frequency if frequency is None else frequency
    step = None if frequency is None else Frequency.of(frequency)
    if gaps is None:
        usual = (codec.gaps or "warn") if codec else "drop"  # An encoding leaves out "warn".
        gaps = "raise" if step and not trained_frequency and usual in ("warn", "drop") else usual
    return step, gaps


def _check_times(window: Window, time: object, step: object, future: Any, calendar: Any) -> None:
    if (step or calendar) and not time:
        raise ConfigError("frequency= and calendar= need the column of times: pass time=.")
    if (future or calendar) and (window.per_step or window.horizon is None):
        raise ConfigError(
            "future= and calendar= are read at the target's times, so they need a horizon, and "
            "no per_step.\nTo forecast beyond the data, use run.predictor().forecast(history)."
        )
    if future and (window.ahead < window.length).any():
        raise ConfigError("a horizon of 0 is not in the future. List those columns in features=.")


def _window(length: int | None, horizon: Any, per_step: bool, codec: WindowCodec | None) -> Window:
    """The window of the options that were given, with the others from an encoding's `codec`."""
    is_auto = isinstance(horizon, str) and horizon == "auto"
    if codec is None:
        if length is None:
            raise ConfigError(
                "windows needs length=, or the encoding of windows that were trained on."
            )
        return Window.checked(length, 1 if is_auto else horizon, per_step)
    horizon = codec.horizon if is_auto else horizon
    per_step = per_step or (codec.per_step and isinstance(horizon, int))
    return Window.checked(codec.length if length is None else length, horizon, per_step)


def _is_table(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    records = first is not source and isinstance(first, Mapping)
    return frames.is_frame(source) or records or isinstance(first, str | os.PathLike)


def _in_order_of_time(series: Any, target: Any) -> tuple[Any, Any]:
    """A pandas series sorted by its dates, and an array of targets in the same order."""
    if series.index.is_monotonic_increasing:
        return series, target
    if not series.index.is_unique or series.index.hasnans:
        raise DataError(
            "the series is not in the order of its dates, and some of them repeat or are missing.\n"
            "Pass a table with time= and group=, or time=False to keep its order."
        )
    order = series.index.argsort()
    has_rows = getattr(target, "shape", ())[:1] == order.shape
    return series.iloc[order], np.asarray(target)[order] if has_rows else target


def _other_features(series: Array | dict[str, Array], target: Any) -> Any:
    """The positions or names that are not the target's."""
    chosen = [
        np.ravel(part) for part in (target.values() if isinstance(target, Mapping) else [target])
    ]
    if isinstance(series, dict):
        others: list[Any] = [name for name in series if name not in np.concatenate(chosen)]
    else:
        others = np.delete(np.arange(series.shape[1]), np.concatenate(chosen)).tolist()
    if not others:
        raise ConfigError(
            "with a horizon of 0 the target cannot be an input, and no other column is left.\n"
            "To forecast, use horizon=1. To reconstruct the inputs, leave out target=."
        )
    return others


def _over_arrays(source: Any, window: Window, stride: int, features: Any, target: Any) -> Windows:
    series = as_batch(source).x
    x = series if features is None else _select(series, features, "features")
    if window.horizon is None:
        y = None
    elif hasattr(target, "shape") and target.shape:
        y = as_array(target, "target")
    else:
        y = x if target is None else _select(series, target, "target")
        if window.reads_target and target is not None and features is None:
            x = _select(series, _other_features(series, target), "features")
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
