"""A run in progress: its state on the devices, and everything that changes that state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from axonal.core.errors import DivergenceError
from axonal.nn.weights import without_encodings
from axonal.train import fixed_weights
from axonal.train import totals as sums
from axonal.train.loop.compiled_loop import CompiledLoop, PendingCall
from axonal.train.loop.device_loop import Runner
from axonal.train.loop.evaluation import evaluate, final_logs, read_logs
from axonal.train.loop.feed import Chunk, Feed
from axonal.train.loop.rewind import DeviceCall, Rewind, at_position
from axonal.train.progress import Progress
from axonal.train.run import History, Run
from axonal.train.state import AnyWeights, TrainState, for_program, for_user, with_encoding
from axonal.train.step.dtype_proof import check_same
from axonal.train.step.program import Program
from axonal.train.totals import Logs, Totals


class Unhealthy(Exception):
    """A call has failed. `LiveRun.diverged` finds out why, once the data has been closed."""

    def __init__(self, call: DeviceCall) -> None:
        self.call = call


class LiveRun:
    """Owns the state, which each call to the device consumes. Others only ever get copies.

    Attributes:
        paused: Whether a handler has ended this call of `fit`.
        has_state: False while a call has consumed the state and not yet given a healthy one.
    """

    def __init__(
        self,
        runner: Runner[Program],
        feed: Feed,
        validation: Feed | None,
        state: TrainState,
        progress: Progress,
        describe: Callable[[Progress], dict[str, Any]] | None,
        *,
        eager: bool,
    ) -> None:
        self.program, self.feed, self.progress = runner.program, feed, progress
        self._describe = describe
        self.paused = False
        self.has_state = True
        self._runner, self._validation, self._eager = runner, validation, eager
        self._placement = runner.program.placement
        self.hosts = self._placement.hosts
        self._state = state
        self._rewind = Rewind(runner, feed)
        self._pending: tuple[DeviceCall, PendingCall] | None = None
        self._received_totals: Totals | None = None
        self._warned: set[str] = set()

    @property
    def stopping(self) -> bool:
        """Whether a handler has stopped the run."""
        return self.paused or self.progress.finished

    def compiled(self, chunk: Chunk) -> CompiledLoop:
        """The device loop that trains on this chunk."""
        return self._runner.training.compiled(self._state, chunk, eager=self._eager)

    def train(self, loop: CompiledLoop, chunk: Chunk, start: int, stop: int) -> None:
        """Train on the chunk's batches from `start` to `stop`, in one call to the device.

        On an accelerator, it sends this call, reads the previous one's result, and returns.
        """
        progress = self.progress
        if self._rewind.is_due():
            self.wait()
            self._rewind.renew(self._state)
        call = DeviceCall(loop, chunk, start, stop, progress.step, progress.epoch, progress.batch)
        self._rewind.note(call)
        self.has_state = False
        pending = loop.send(self._state, progress.totals, chunk, start, stop)
        self._receive()
        self._pending = call, pending
        self._state, progress.totals = pending.state, pending.totals
        # Hosts exchange messages through their devices, which must then be idle.
        if self._eager or self.hosts.count > 1 or not self._placement.runs_ahead:
            self._receive()
        progress.step += stop - start
        progress.batch += stop - start
        self.has_state = True

    def wait(self) -> None:
        """Wait until the state is known to be healthy, as it must be for all but `train`."""
        if self.has_state:
            self.has_state = False
            self._receive()
            self.has_state = True

    def _receive(self) -> None:
        if self._pending:
            (call, pending), self._pending = self._pending, None
            if not call.loop.receive(pending).healthy:
                raise Unhealthy(call)
            self._received_totals = pending.totals

    def diverged(self, call: DeviceCall) -> DivergenceError:
        """The error for a call that failed."""
        del self._state  # The replay needs its room.
        error = self._rewind.diverged(call)
        error.state = self._with_provenance(error.state)
        return error

    def flush(self) -> None:
        """Apply what an epoch's last batches have left pending."""
        try:
            self._state = self.program.end_epoch(self._state)
        except DivergenceError as error:
            error.state = self._positioned(error.state)
            raise

    def replace_state(self, state: TrainState) -> None:
        """Go on from a handler's state."""
        self.program.validate(state)
        state = for_program(state)
        fix = "A handler may change values, but must keep every leaf's shape and dtype."
        check_same(self._state, state, "a handler changes the state", ("before", "after"), fix)
        state = state.replace(step=self._state.step)
        state = self._placement.place_state(state)
        self._state = self._copy(state)
        self._rewind.restart(state)

    def copy_state(self) -> TrainState:
        """The current state, in buffers that no later step consumes."""
        return self._with_provenance(self._positioned(self._copy(self._state)))

    def snapshot(self) -> TrainState:
        """The current state to be saved. What changes is on the host, unless hosts divide it."""
        if self._placement.divides_among_hosts:
            return self.copy_state()
        return self._positioned(self._rewind.renew(self._state))

    def copy_weights(self) -> AnyWeights:
        """The current weights, in buffers that no later step consumes."""
        weights = self._copy(self._state.replace(opt_state=None, accumulator=None)).weights
        return with_encoding(weights, self.progress.provenance.encoding)

    def lr_scale(self) -> float:
        """The current factor on updates."""
        # On a CPU, a view of the buffer would keep it from being donated.
        return float(np.array(self._state.lr_scale))

    def validate(self, weights: AnyWeights = None) -> Logs:
        """The validation logs of these or the current weights, with `val_` before each name."""
        if self._validation is None:
            return {}
        if weights is None:
            weights = self._state.weights
        else:
            weights = without_encodings(weights)
            fix = "Pass weights with the shapes and dtypes of event.weights."
            check_same(self._state.weights, weights, "cannot validate", ("run", "given"), fix)
            weights = self._placement.place_state(weights)
        logs = evaluate(
            self._runner, weights, self._validation, eager=self._eager, warned=self._warned
        )
        return {f"val_{name}": value for name, value in logs.items()}

    def received_logs(self) -> Logs:
        """The latest training logs that can be read without waiting for the device."""
        totals = self._received_totals
        return read_logs(self.program, sums.read(totals)) if totals else {}

    def final_logs(self) -> Logs:
        """The training logs of an epoch that has ended, with a warning of any that may be off."""
        totals = self.progress.totals
        return final_logs(self.program, sums.read(totals), self._warned) if totals else {}

    def logs(self) -> Logs:
        """The logs of the epoch so far, or else of the latest one."""
        if self.progress.totals:
            return read_logs(self.program, sums.read(self.progress.totals))
        return {name: values[-1] for name, values in self.progress.history.items() if values}

    def history(self) -> History:
        """The logs of the completed epochs."""
        progress = self.progress
        return History(
            progress.history,
            progress.by_step,
            epochs=progress.epoch,
            kept_epoch=progress.kept_epoch,
        )

    def result(self) -> Run:
        """The run so far. It shares the state's buffers, so no step may follow."""
        state = self._placement.release(self._positioned(self._state))
        return Run(self._with_provenance(state), self.history(), self.program.trained())

    def describe(self) -> dict[str, Any]:
        """What tells this run from others, as a checkpoint holds it."""
        assert self._describe, "only a run that saves checkpoints is described"
        return self._describe(self.progress)

    def _copy(self, state: TrainState) -> TrainState:
        return fixed_weights.copied(self.program.frozen, self._placement.copy_state, state)

    def _with_provenance(self, state: TrainState) -> TrainState:
        log = self.feed.log
        order = log.order_at(int(state.epoch), int(state.batch)) if log else None
        return for_user(state, dataclasses.replace(self.progress.provenance, order=order))

    def _positioned(self, state: TrainState) -> TrainState:
        return at_position(state, self.program, self.progress.epoch, self.progress.batch)
