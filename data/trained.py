"""New rows, read as a trained model's encoding says. This is what a predictor uses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from axonal.codecs.encoding import Encoding
from axonal.core.errors import ConfigError
from axonal.data.batch import Batch
from axonal.data.dataset import Dataset
from axonal.data.series.frequency import Frequency
from axonal.data.series.table import latest, windows
from axonal.data.series.table.series_rows import Series
from axonal.data.series.windowing import Window, check_choices
from axonal.data.table.load import chunks
from axonal.data.table.load.request import Request, with_encoding
from axonal.data.table.read import sources
from axonal.data.table.read.fragments import Options

_OWN = {"missing": "raise", "unseen": "warn", "quiet": False}
_OF_SERIES = ("duplicates", "gaps")


@dataclass(frozen=True)
class NewRows:
    """A source of rows, and how to read them."""

    source: sources.Source
    request: Request
    encoding: Encoding
    form: Mapping[str, Any]

    @classmethod
    def opened(cls, rows: object, encoding: Encoding, given: Mapping[str, Any]) -> "NewRows":
        """`given` has the options of `read_table`, and those for missing and unseen values."""
        form = dict(encoding["windows"] or {})
        own = [*_OWN, *(_OF_SERIES if form else ())]
        options = Options.checked({k: v for k, v in given.items() if k not in own}, own)
        missing, unseen, quiet = (given.get(name, default) for name, default in _OWN.items())
        unfilled = (
            Encoding({**encoding, "fills": {}}) if given.get("missing") == "raise" else encoding
        )
        request = Request.checked(Batch(None), unfilled, missing, None, unseen, quiet)
        form |= {name: given[name] for name in _OF_SERIES if name in given}
        return cls(sources.opened(rows, with_encoding(options, encoding)), request, encoding, form)

    def chunks(self, keep: Sequence[str]) -> Iterator[chunks.Chunk]:
        """Every row, a part at a time."""
        return chunks.chunks(self.source, self.request, keep)

    def windows(self) -> Dataset:
        """Every window whose target's times lie within the rows."""
        return Dataset(windows.windows(self.source, self.request, self._window, self._series()))

    def latest(self, future: object) -> latest.Latest:
        """The last window of each group."""
        if self._window.horizon is None:
            raise ConfigError("this model was trained with horizon=None, so it forecasts nothing.")
        options = Options(date_format=self.source.options.date_format)
        options = replace(with_encoding(options, self.encoding), trained={})
        coming = None if future is None else sources.opened(future, options)
        return latest.latest(self.source, coming, self.request, self._window, self._series())

    def observations(self, column: str) -> Any:
        """A column of numbers, with the keys of each row as if it were a window's origin."""
        request = replace(self.request, spec=Batch(column))
        return latest.observations(self.source, request, self._series())

    @property
    def _window(self) -> Window:
        return Window.checked(self.form["length"], self.form["horizon"], self.form["per_step"])

    def _series(self) -> Series:
        form = self.form
        time, group = windows.keys_as_trained(self.source, self.encoding, None, None)
        step = Frequency.of(form["frequency"]) if "frequency" in form else None
        duplicates, gaps = form.get("duplicates", "raise"), form.get("gaps", "warn")
        check_choices(duplicates, gaps, step)
        return Series(time, group, 1, duplicates, gaps, step)
