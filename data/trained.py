"""New rows, read as a trained model's encoding says. This is what a predictor uses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from axonal.codecs.schema import Schema
from axonal.codecs.window import WindowCodec
from axonal.core.errors import ConfigError
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import latest, windows
from axonal.data.series.table.series_rows import SeriesOptions
from axonal.data.series.windowing import Window, check_choices
from axonal.data.table.load import chunks
from axonal.data.table.load.request import TableRequest, as_trained
from axonal.data.table.read import sources
from axonal.data.table.read.fragments import ReadOptions

_VALUE_DEFAULTS = {"missing": "raise", "unseen": "warn", "quiet": False}
_SERIES_OPTIONS = ("duplicates", "gaps", "time")


@dataclass(frozen=True)
class NewRows:
    """A source of rows, and how to read them."""

    source: sources.TableSource
    request: TableRequest
    schema: Schema

    @classmethod
    def opened(cls, rows: object, schema: Schema, keywords: Mapping[str, Any]) -> "NewRows":
        """`keywords` has the options of `read_table`, and those for missing and unseen values."""
        others = [*_VALUE_DEFAULTS, *(_SERIES_OPTIONS if schema.windows else ())]
        reading = {name: value for name, value in keywords.items() if name not in others}
        options = ReadOptions.checked(reading, others)
        missing, unseen, quiet = (keywords.get(*default) for default in _VALUE_DEFAULTS.items())
        request = TableRequest.checked(Batch(None), schema, missing, None, unseen, quiet)
        request = replace(request, refuses_missing=keywords.get("missing") == "raise")
        if schema.windows:
            choices = {name: keywords[name] for name in _SERIES_OPTIONS if name in keywords}
            schema = replace(schema, windows=replace(schema.windows, **choices))
        return cls(sources.opened(rows, as_trained(options, schema)), request, schema)

    @property
    def codec(self) -> WindowCodec:
        """The windows that the model was trained on."""
        assert self.schema.windows
        return self.schema.windows

    def chunks(self, keep: Sequence[str]) -> Iterator[chunks.RowChunk]:
        """Every row, a part at a time."""
        return chunks.chunks(self.source, self.request, keep)

    def windows(self) -> Dataset:
        """Every window whose target's times lie within the rows."""
        return Dataset(windows.windows(self.source, self.request, self._window, self._series()))

    def latest(self, future: object) -> latest.Latest:
        """The last window of each group."""
        if self._window.horizon is None:
            raise ConfigError("this model was trained with horizon=None, so it forecasts nothing.")
        options = ReadOptions(date_format=self.source.options.date_format)
        options = replace(as_trained(options, self.schema), trained={})
        coming = None if future is None else sources.opened(future, options)
        return latest.latest(self.source, coming, self.request, self._window, self._series())

    def observations(self, column: str) -> Any:
        """A column of numbers, with the keys of each row as if it were a window's origin."""
        request = replace(self.request, spec=Batch(column))
        return latest.observations(self.source, request, self._series())

    @property
    def _window(self) -> Window:
        return Window.checked(self.codec.length, self.codec.horizon, self.codec.per_step)

    def _series(self) -> SeriesOptions:
        codec = self.codec
        time, group = windows.keys_as_trained(self.source, self.schema, None, None)
        step = Frequency.of(codec.frequency) if codec.frequency else None
        gaps = codec.gaps or "warn"
        check_choices(codec.duplicates, gaps, step)
        return SeriesOptions(time, group, 1, codec.duplicates, gaps, step, codec)
