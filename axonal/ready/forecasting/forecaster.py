"""`Forecaster`: from a table of series to forecasts with intervals, with no options."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from axonal.core import frames, guidance
from axonal.core.errors import ConfigError, DataError
from axonal.core.extras import require
from axonal.core.hardware.devices import DeviceSpec
from axonal.core.options import is_number, whole
from axonal.data.series.frequency import Frequency
from axonal.predictor.predictor import Predictor

if TYPE_CHECKING:
    from axonal.ready.forecasting.backtest import Backtest

_FEWEST_VALUES = 8
_LONGEST_WINDOW = 10_000


class _Fitted(NamedTuple):
    predictor: Predictor
    backtest: "Backtest"
    history: tuple[object, Mapping[str, Any]]


@guidance.guided
@dataclasses.dataclass(eq=False)
class Forecaster:
    """Forecasts one column of one or many series, with calibrated intervals.

    It finds the season and the window's length, scales each window by itself, and tests itself on
    the latest stretch before it trains on all rows. It needs the `tables` extra.

    Attributes:
        horizon: How many steps to forecast.
        quantiles: The levels to forecast. The median is always among them.
        season: The steps of a season, or 1 for none. By default it is found from the data.
        length: The steps that the model looks back. By default several seasons and horizons.
        members: The networks whose forecasts are averaged.
        epochs: The most that a network trains.
        seed: Decides the first weights and the order of the windows.
        device: As for `train.Trainer`.

    Examples:
        >>> sold = np.tile([10.0, 12, 11, 13, 20, 30, 5], 12)
        >>> forecaster = axonal.Forecaster(horizon=3).fit({"sold": sold}, progress=False)
        >>> np.round(forecaster.forecast()["sold"].to_numpy()).tolist()
        [10.0, 12.0, 11.0]
    """

    horizon: int
    quantiles: Sequence[float] = (0.1, 0.5, 0.9)
    _: dataclasses.KW_ONLY
    season: int | None = None
    length: int | None = None
    members: int = 2
    epochs: int | None = None
    seed: int = 0
    device: DeviceSpec = None
    _fitted: _Fitted | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        whole("horizon", self.horizon)
        whole("members", self.members)
        whole("seed", self.seed, 0)
        for option in ("season", "length", "epochs"):
            if getattr(self, option) is not None:
                whole(option, getattr(self, option))
        if max(self.length or 0, 2 * (self.season or 0)) > _LONGEST_WINDOW:
            raise ConfigError(
                f"a window holds two seasons, and at most {_LONGEST_WINDOW:,} steps.\n"
                "Resample the series to a longer step."
            )
        if self.length is not None and self.length <= (self.season or 1):
            raise ConfigError(f"length must be more than a season of {self.season or 1} steps.")
        levels = np.ravel(self.quantiles).tolist()
        if not all(is_number(level) and 0 < level < 1 for level in levels):
            raise ConfigError(f"quantiles lie between 0 and 1, but got {self.quantiles!r:.60}.")

    def fit(
        self,
        source: Any,
        target: str | None = None,
        *,
        time: str | Literal[False] | None = None,
        group: str | None = None,
        features: str | Sequence[str] | None = None,
        static: str | Sequence[str] | None = None,
        future: str | Sequence[str] | None = None,
        calendar: bool | Sequence[str] | None = None,
        exclude: str | Sequence[str] = (),
        duplicates: str = "raise",
        frequency: str | float | timedelta | None = None,
        gaps: str | None = None,
        fill: Mapping[str, float] | None = None,
        quiet: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> Self:
        """Train on a table, and return this forecaster. The options are those of `data.windows`.

        Args:
            source: Any source of `read_table`, or one series as an array or a pandas series.
            target: The column to forecast, unless there is only one.
            time: The column of dates or numbers. For pandas it may be an index of dates.
            group: The column that tells series apart.
            features: Further columns whose past is known; by default all others.
            static: Columns that describe a series.
            future: Columns that are known in advance, such as prices and holidays.
            calendar: By default, the cycles that the dates go through at least twice.
            exclude: Columns to leave out of the default features.
            duplicates: For a time repeated in a series: "raise", or keep the "first" or "last".
            frequency: The step between rows; by default their usual one.
            gaps: By default a missing row counts as not observed. "keep" takes a gap for one
                step, and "raise" refuses it.
            fill: Values for the missing numbers of other columns than the target.
            quiet: Whether to say nothing of missing rows and values.
            progress: Whether to show the bar.
            **options: The options of `read_table`.
        """
        require("pyarrow", "tables")
        from axonal.data.series.table import panel
        from axonal.data.table.read.fragments import ReadOptions
        from axonal.ready.forecasting import seasons, stretches, training

        self.__post_init__()
        for name in options.keys() & {field.name for field in dataclasses.fields(self)}:
            raise ConfigError(f"{name}= is an option of Forecaster(...), and not of fit.")
        source = _as_table(source, target)
        if time is None and frames.has_time_index(source):
            time = source.index.name or "index"
        table = panel.read(
            source,
            panel.Roles(target, time, group, features, static, future, exclude),
            ReadOptions.checked(options, inspect.signature(self.fit).parameters),
            calendar=calendar,
            step=None if frequency is None else Frequency.of(frequency),
            duplicates=duplicates,
            gaps=gaps,
            values={"missing": "fill", "fill": fill, "unseen": "warn", "quiet": quiet},
        )
        series = table.series
        self._check_size(int(series.sizes.max(initial=0)))
        season = self.season or seasons.season(series, table.step)
        length = self.length or seasons.window_length(series, season, self.horizon)
        season = season if season < length else 1  # A given window may be too short to show it.
        windows = table.windows(length, self.horizon)
        predictor, backtest = training.Training(
            stretches.Timeline(windows, length, self.horizon, self.seed),
            season,
            sorted({0.5, *map(float, np.ravel(self.quantiles))}),
            self.members,
            self.epochs,
            self.device,
            progress,
        ).run()
        self._fitted = _Fitted(predictor, backtest, (source, options))
        return self

    def forecast(self, history: object = None, future: object = None, **options: Any) -> Any:
        """The forecast after each series' last row, as `Predictor.forecast` gives it.

        Args:
            history: Later rows, or those of other series. By default, the rows that `fit` got.
            future: A table of the times to come, if the model reads `future=` columns.
            **options: As for `Predictor.forecast`.
        """
        if history is None:
            history, reading = self._require_fit().history
            options = {"quiet": True, **reading, **options}
        target = self.predictor.answers[0].targets[0].name
        return self.predictor.forecast(_as_table(history, target), future, **options)

    @property
    def predictor(self) -> Predictor:
        """The trained model, to save, export, plot or print."""
        return self._require_fit().predictor

    @property
    def backtest(self) -> "Backtest":
        """How the forecaster did on the latest stretch. It prints as a table."""
        return self._require_fit().backtest

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            guidance.missing("Forecaster", name)

    def _require_fit(self) -> _Fitted:
        if self._fitted is None:
            raise ConfigError("this forecaster has not been trained. Call fit first.")
        return self._fitted

    def _check_size(self, longest: int) -> None:
        if longest < (needed := max(_FEWEST_VALUES, self.horizon + 1)):
            raise DataError(
                f"the longest series has {longest} values, but a forecast of {self.horizon} steps "
                f"needs one with at least {needed}.\nPass more rows, or a shorter horizon."
            )


def _as_table(source: Any, target: str | None) -> Any:
    """A single series as a table of one column. Any other source stays as it is."""
    if frames.is_pandas(source) and not frames.is_frame(source):
        return source.to_frame(target or (source.name if isinstance(source.name, str) else "value"))
    is_list = (
        isinstance(source, list | tuple) and bool(source) and isinstance(source[0], int | float)
    )
    if is_list or getattr(source, "ndim", None) == 1:
        return {target or "value": np.asarray(source)}
    return source
