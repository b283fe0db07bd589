"""What `fit` returns."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from axonal.codecs import compare
from axonal.codecs.encoding import Encoding, schema_of
from axonal.core import figures, guidance
from axonal.core.errors import ConfigError, unknown
from axonal.core.extras import require
from axonal.nn import Model, Weights
from axonal.predictor.outputs import Output
from axonal.predictor.predictor import Predictor
from axonal.train.display import plots
from axonal.train.state import TrainState, provenance_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Table = Mapping[str, Sequence[Any]]


class History(Mapping[str, list[Any]]):
    """The logs of each completed epoch: `history["val_loss"]` is a list of floats.

    Attributes:
        epochs: The number of each of those epochs, counted from 1.
        by_step: The logs at the steps at which `Validate` or `event.log` added some, as lists by
            name. `by_step["step"]` has the steps.
        kept_epoch: The epoch whose weights the run ended with, if `EarlyStopping` chose one.
    """

    def __init__(
        self,
        columns: Table,
        by_step: Table | None = None,
        *,
        epochs: int = 0,
        kept_epoch: int | None = None,
    ) -> None:
        self.kept_epoch = kept_epoch
        self._columns = {name: list(values) for name, values in columns.items()}
        self.by_step = {name: list(values) for name, values in (by_step or {}).items()}
        rows = len(next(iter(self._columns.values()), ()))
        self.epochs = range(max(epochs, rows) - rows + 1, max(epochs, rows) + 1)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            guidance.missing("History", name)

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._columns:
            raise KeyError(unknown("log", name, self._columns))
        return list(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"History({self._columns})"

    def to_dataframe(self) -> Any:
        """A pandas frame with a column for each log, indexed by `epoch`."""
        pandas = require("pandas", "pandas")
        return pandas.DataFrame(self._columns, pandas.Index(self.epochs, name="epoch"))

    def plot(self, *names: str, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure with a panel for each log, which its `val_` curve shares.

        Args:
            names: The logs to draw. By default, all that are numbers.
            path: An image file to write.
        """
        for name in names:
            if name not in self._columns:
                raise ConfigError(unknown("log", name, self._columns))
        figure = figures.new_figure(shown=path is None)
        plots.draw_history(figure, self.epochs, self._columns, names, kept=self.kept_epoch)
        return figures.save(figure, path)


class Trained(NamedTuple):
    """A run's model, and what its outputs mean."""

    model: Model
    outputs: tuple[Output, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The result of training. Pass `.state` to `fit` to continue it."""

    state: TrainState
    history: History
    _trained: Trained | None = dataclasses.field(default=None, compare=False)

    @property
    def encoding(self) -> Encoding | None:
        """How the training data was read. Pass it as `encoding=` to read new data alike."""
        return noted.encoding if (noted := provenance_of(self.state)) else None

    @property
    def weights(self) -> Any:
        """The trained weights or, after a custom step, your own state."""
        return self.state.weights

    def predictor(self, weights: Weights | None = None) -> Predictor:
        """The model with its encoding and the meaning of its outputs, for raw rows.

        Args:
            weights: Others than the last, such as those of a checkpoint.
        """
        if self._trained is None:
            raise ConfigError("a custom step does not say what its model is, or what it gives.")
        model, outputs = self._trained
        weights = self.weights if weights is None else weights
        model.check(weights)
        weights = weights.with_encoding(weights.encoding or self.encoding)
        schema = schema_of(weights.encoding)
        compare.check(schema, schema_of(self.encoding), "this run's data", "Pass its own weights.")
        return Predictor(model, weights, outputs)

    def __repr__(self) -> str:
        return f"<Run of {int(self.state.epoch)} epochs and {int(self.state.step)} steps>"


_interrupted: Run | None = None


def remember(run: Run | None) -> None:
    """Keep a run that did not return, or let go of it."""
    global _interrupted
    _interrupted = run


def interrupted_run() -> Run:
    """The run so far of the latest `fit`, if Ctrl-C or an error kept it from returning.

    It is kept until the next `fit` starts to train.
    """
    if _interrupted is None:
        raise ConfigError(
            "the latest fit left no run behind: it returned, made no step, diverged (see that "
            "error's .state), or was broken off in mid-step by a second Ctrl-C."
        )
    return _interrupted
