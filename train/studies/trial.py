"""A member while it trains: its state on the host, its history and its early stopping."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.core.errors import DivergenceError
from axonal.data import Dataset
from axonal.nn import Weights
from axonal.train.handlers.monitor import Monitor
from axonal.train.progress import Columns
from axonal.train.provenance import Provenance
from axonal.train.run import History, Run
from axonal.train.state import TrainState, start
from axonal.train.studies.study import Member
from axonal.train.totals import Logs
from axonal.train.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Rules:
    """The options of `search` that hold for every member."""

    batch_size: int
    epochs: int
    monitor: Monitor
    patience: int | None


@dataclasses.dataclass(eq=False)
class Trial:
    """One setting on one fold with one seed.

    Attributes:
        trainer: The setting's. It is let go at the end, and with it what it has compiled.
        remake: Calls `make` again, before a user's code is traced: it may read what `make` set.
        state: None before the first epoch, and after the last.
        best: The weights of the best epoch so far, under early stopping.
        member: What the study gets, once the trial is over.
    """

    rules: Rules
    setting: int
    params: Mapping[str, Any]
    fold: int
    seed: int
    trainer: Trainer
    remake: Callable[[], object]
    data: tuple[Dataset, Dataset]
    state: TrainState | None = None
    history: Columns = dataclasses.field(default_factory=dict)
    best: Weights | None = None
    member: Member | None = None

    def __post_init__(self) -> None:
        self.memory = self.rules.monitor.first_memory()
        self.kept_epoch: int | None = None

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return len(self.history.get("loss", ()))

    @property
    def training(self) -> Dataset:
        """The batches to train on."""
        return self.data[0].shuffle(self.seed).batch(self.rules.batch_size)

    @property
    def validation(self) -> Dataset:
        """The batches to score on."""
        return self.data[1].shuffle(None).batch(self.rules.batch_size)

    def epochs_ahead(self, until: int) -> int:
        """How many more epochs are certain to be trained, whatever their logs."""
        if self.member:
            return 0
        ahead, patience = until - self.epoch, self.rules.patience
        return ahead if patience is None else min(ahead, patience - self.memory["waited"])

    def record(self, logs: Logs, weights: Callable[[], Weights] | None = None) -> None:
        """Add an epoch's logs. `weights` gives those that it ended with."""
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)
        if self.rules.monitor.improved(logs, self.memory) and self.rules.patience is not None:
            self.best, self.kept_epoch = weights and weights(), self.epoch

    def pause(self, state: TrainState) -> None:
        """Take the state after the recorded epochs, and finish if there will be no more."""
        self.state = state.replace(epoch=np.array(self.epoch, np.int32))
        if self.epochs_ahead(self.rules.epochs) <= 0:
            self.finish()

    def score(self, until: int) -> float:
        """The monitored log, as it stood for this member after so many epochs."""
        values = np.array(self.history[self.rules.monitor.name][:until])
        if self.rules.patience is None or not np.isfinite(values).any():
            return float(values[-1])
        sign = self.rules.monitor.sign()
        return float(sign * np.min(sign * values[np.isfinite(values)]))

    def finish(self) -> None:
        """End with the weights so far, or the best of them. The optimizer's state is let go."""
        assert self.state
        self.conclude(self.best or self.state.weights, int(self.state.step))

    def conclude(self, weights: Weights, steps: int) -> None:
        """End with these weights."""
        program, training = self.trainer.runner.program, self.data[0]
        own: Any = jax.tree.map(np.array, weights)  # Not views of a whole group's arrays.
        counts = {"step": np.array(steps, np.int32), "epoch": np.array(self.epoch, np.int32)}
        state = start(own, None, self.seed, program.precision.full).replace(**counts)
        history = History(self.history, epochs=self.epoch, kept_epoch=self.kept_epoch)
        provenance = Provenance(training.encoding, of_study=True)
        self._end(Run(state.with_provenance(provenance), history, program.trained(training)), None)

    def fail(self, error: DivergenceError) -> None:
        """End in this error, less its state and its traceback, which would hold arrays."""
        self._end(None, DivergenceError(error.problem, step=error.step, layer=error.layer))

    def _end(self, run: Run | None, error: DivergenceError | None) -> None:
        self.member = Member(dict(self.params), self.fold, self.seed, run, error)
        self.state = self.best = None
        del self.trainer
