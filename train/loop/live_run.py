"""A run in progress: its state on the devices, and everything that changes that state."""

import numpy as np

from axonal.errors import DivergenceError
from axonal.train import totals as sums
from axonal.train.loop.device_loop import CompiledLoop, Runner
from axonal.train.loop.evaluation import evaluate, final_logs, read_logs
from axonal.train.loop.feed import Chunk, Feed
from axonal.train.loop.rewind import Rewind, at_position
from axonal.train.progress import Progress
from axonal.train.run import History, Run
from axonal.train.state import AnyWeights, TrainState, with_encoding
from axonal.train.step.dtype_proof import check_same
from axonal.train.step.program import Program
from axonal.train.totals import Logs


class LiveRun:
    """Owns the state, which each call to the device consumes. Others only ever get copies.

    Attributes:
        paused: Whether a handler has ended this call of `fit`.
        has_state: False while a call has consumed the state and not yet given the next.
    """

    def __init__(
        self,
        runner: Runner[Program],
        feed: Feed,
        validation: Feed | None,
        state: TrainState,
        progress: Progress,
        *,
        eager: bool,
    ) -> None:
        self.program, self.feed, self.progress = runner.program, feed, progress
        self.paused, self.has_state = False, True
        self._runner, self._validation, self._eager = runner, validation, eager
        self._placement = runner.program.placement
        self._state = self._placement.copy_state(state)  # The caller's arrays stay usable.
        self._rewind = Rewind(runner)
        self._told: set[str] = set()

    @property
    def stopping(self) -> bool:
        """Whether a handler has stopped the run."""
        return self.paused or self.progress.finished

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self._placement.hosts.is_main

    def compiled(self, chunk: Chunk) -> CompiledLoop:
        """The device loop that trains on this chunk."""
        return self._runner.training.compiled(self._state, chunk, eager=self._eager)

    def train(self, loop: CompiledLoop, chunk: Chunk, start: int, stop: int) -> None:
        """Train on the chunk's batches from `start` to `stop`, in one call to the device."""
        progress = self.progress
        self._rewind.before(self._state, loop, chunk, start, stop)
        self.has_state = False
        outcome = loop(self._state, progress.totals, chunk, start, stop)
        if not outcome.healthy:
            error = self._rewind.diverged(progress.epoch, progress.batch)
            error.state = error.state.with_provenance(progress.provenance)
            raise error
        self._state, progress.totals = outcome.state, outcome.totals
        progress.step += stop - start
        progress.batch += stop - start
        self.has_state = True

    def flush(self) -> None:
        """Apply what an epoch's last batches have left pending."""
        try:
            before, self._state = self._state, self.program.end_epoch(self._state)
        except DivergenceError as error:
            error.state = self._positioned(error.state)
            raise
        if self._state is not before:
            self._rewind.forget()

    def replace_state(self, state: TrainState) -> None:
        """Go on from a handler's state."""
        self.program.validate(state)
        fix = "A handler may change values, but must keep every leaf's shape and dtype."
        check_same(self._state, state, "a handler changes the state", ("before", "after"), fix)
        self._state = self._placement.copy_state(state.replace(step=self._state.step))
        self._rewind.forget()

    def copy_state(self) -> TrainState:
        """The current state, in buffers that no later step consumes."""
        state = self._positioned(self._placement.copy_state(self._state))
        return state.with_provenance(self.progress.provenance)

    def copy_weights(self) -> AnyWeights:
        """The current weights, in buffers that no later step consumes."""
        weights = self._placement.copy_state(self._state.weights)
        return with_encoding(weights, self.progress.provenance)

    def lr_scale(self) -> float:
        """The current factor on updates."""
        # On a CPU, a view of the buffer would keep it from being donated.
        return float(np.array(self._state.lr_scale))

    def validate(self) -> Logs:
        """The current weights' logs on the validation data, with `val_` before each name."""
        if self._validation is None:
            return {}
        logs = evaluate(
            self._runner, self._state.weights, self._validation, eager=self._eager, told=self._told
        )
        return {f"val_{name}": value for name, value in logs.items()}

    def epoch_logs(self) -> Logs:
        """The training logs of the epoch so far; none before its first step."""
        return read_logs(self.program, self.progress.totals) if self.progress.totals else {}

    def final_logs(self) -> Logs:
        """The training logs of an epoch that has ended, with a warning of any that may be off."""
        totals = self.progress.totals
        return final_logs(self.program, sums.read(totals), self._told) if totals else {}

    def logs(self) -> Logs:
        """The logs of the epoch so far, or else of the latest one."""
        if self.progress.totals:
            return self.epoch_logs()
        return {name: values[-1] for name, values in self.progress.history.items() if values}

    def history(self) -> History:
        """The logs of the completed epochs."""
        done = self.progress
        return History(done.history, done.by_step, epochs=done.epoch, kept_epoch=done.kept_epoch)

    def result(self) -> Run:
        """The run so far. It shares the state's buffers, so no step may follow."""
        state = self._placement.release(self._positioned(self._state))
        trained = self.program.trained(self.feed.dataset)
        return Run(state.with_provenance(self.progress.provenance), self.history(), trained)

    def all_hosts(self, condition: bool) -> bool:
        """Whether a condition holds on every host."""
        return self._placement.hosts.all(condition)

    def describe(self) -> dict[str, object]:
        """What a resumed run must find unchanged, besides the form of its state."""
        return describe(self.program, self.feed)

    def _positioned(self, state: TrainState) -> TrainState:
        return at_position(state, self.program, self.progress.epoch, self.progress.batch)


def describe(program: Program, feed: Feed) -> dict[str, object]:
    """The program's description, and how the data is batched."""
    batching = {f"data {name}": value for name, value in feed.dataset.signature().items()}
    return program.describe() | batching
