"""A member while it trains: its state on the host, its history and its early stopping."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.core.errors import DataError, DivergenceError
from axonal.data import Dataset
from axonal.nn import Weights
from axonal.nn.execution import fit_scalers
from axonal.train.handlers.monitor import Monitor
from axonal.train.preflight.stage import checked_feed
from axonal.train.progress import Columns
from axonal.train.provenance import Provenance
from axonal.train.run import History, Run
from axonal.train.run_encoding import after_training, of_model_alone
from axonal.train.state import TrainState, encoding_of, for_user, start
from axonal.train.studies.fold import Fold
from axonal.train.studies.study import Member
from axonal.train.totals import Logs
from axonal.train.trainer import Trainer, program_of


@dataclasses.dataclass(frozen=True)
class StudyOptions:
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

    options: StudyOptions
    setting: int
    params: Mapping[str, Any]
    fold: int
    seed: int
    trainer: Trainer
    remake: Callable[[], object]
    data: Fold
    first_weights: Weights | None
    state: TrainState | None = None
    history: Columns = dataclasses.field(default_factory=dict)
    best: Weights | None = None
    member: Member | None = None

    def __post_init__(self) -> None:
        self.memory = self.options.monitor.first_memory()
        self.kept_epoch: int | None = None

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return len(self.history.get("loss", ()))

    @property
    def training(self) -> Dataset:
        """The batches to train on."""
        return self.data.training.shuffle(self.seed).batch(self.options.batch_size)

    @property
    def validation(self) -> Dataset:
        """The batches to evaluate after each epoch."""
        return self.data.watched.shuffle(None).batch(self.options.batch_size)

    def first_state(self) -> TrainState:
        """The state before the first step. A group that starts late still gets its statistics."""
        state, program = self.trainer.init(self.seed, self.first_weights), program_of(self.trainer)
        if not fit_scalers.grouped(program.model.graph):
            return state
        with program.precision.scope():
            rows = self.data.whole.shuffle(self.seed).batch(self.options.batch_size)
            feed = checked_feed(program, rows, trains=True)
            return program.with_scalers(state, feed.host_batches, schema_of(rows.encoding))

    def epochs_ahead(self, until: int) -> int:
        """How many more epochs are certain to be trained, whatever their logs."""
        if self.member:
            return 0
        ahead, patience = until - self.epoch, self.options.patience
        return ahead if patience is None else min(ahead, patience - self.memory["waited"])

    def record(self, logs: Logs, weights: Callable[[], Weights] | None = None) -> None:
        """Add an epoch's logs. `weights` gives those that it ended with."""
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)
        if self.options.monitor.improved(logs, self.memory) and self.options.patience is not None:
            self.best, self.kept_epoch = weights and weights(), self.epoch

    def pause(self, state: TrainState) -> None:
        """Take the state after the recorded epochs, and finish if there will be no more."""
        self.state = state.replace(epoch=np.array(self.epoch, np.int32))
        if self.epochs_ahead(self.options.epochs) <= 0:
            self.finish()

    def score(self, until: int) -> float:
        """The monitored log, as it stood for this member after so many epochs."""
        values = np.array(self.history[self.options.monitor.name][:until])
        if self.options.patience is None or not np.isfinite(values).any():
            return float(values[-1])
        sign = self.options.monitor.sign()
        return float(sign * np.min(sign * values[np.isfinite(values)]))

    def finish(self) -> None:
        """End with the weights so far, or the best of them. The optimizer's state is let go."""
        assert self.state
        name = self.options.monitor.name
        if self.data.held_out and np.isnan(self.history[name]).all():
            raise DataError(
                f"{name} is NaN on the rows that patience= set aside in fold {self.fold}, as when "
                "they lack a class.\nMonitor another log, or pass stop_on='validation'."
            )
        self.conclude(self.best or self.state.weights, int(self.state.step))

    def conclude(self, weights: Weights, steps: int) -> None:
        """End with these weights."""
        program, training = program_of(self.trainer), self.data.training
        copied: Any = jax.tree.map(np.array, weights)  # Not views of a whole group's arrays.
        counts = {"step": np.array(steps, np.int32), "epoch": np.array(self.epoch, np.int32)}
        state = start(copied, None, self.seed, program.precision.full).replace(**counts)
        history = History(self.history, epochs=self.epoch, kept_epoch=self.kept_epoch)
        trained, earlier = program.trained(), of_model_alone(encoding_of(self.first_weights))
        encoding = after_training(training.encoding, earlier, trained.outputs)
        run = Run(for_user(state, Provenance(encoding, of_study=True)), history, trained)
        scores = {}
        if self.data.held_out:
            if not program.key(trains=False):
                self.remake()
            batches = self.data.held_out.shuffle(None).batch(self.options.batch_size)
            batches = dataclasses.replace(batches, augmentations=training.augmentations)
            scores = self.trainer.evaluate(run.weights, batches)
        self._end(run, None, {f"val_{name}": value for name, value in scores.items()})

    def fail(self, error: DivergenceError) -> None:
        """End in this error, less its state and its traceback, which would hold arrays."""
        self._end(None, DivergenceError(error.problem, step=error.step, layer=error.layer), {})

    def _end(self, run: Run | None, error: DivergenceError | None, scores: Logs) -> None:
        self.member = Member(dict(self.params), self.fold, self.seed, run, error, scores)
        self.state = self.best = None
        del self.trainer
