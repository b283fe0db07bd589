"""The host side of `fit`: epochs, validation and events around the device loop."""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from axonal.errors import ConfigError, DivergenceError, unknown
from axonal.train import run as runs
from axonal.train.display.bar import Display
from axonal.train.events import EVENTS, SAVES, Event, Handler, added_names, hears
from axonal.train.loop.device_loop import Kernel
from axonal.train.loop.evaluation import evaluate, read_logs
from axonal.train.loop.feed import Chunk, Feed
from axonal.train.loop.interrupts import Interrupts
from axonal.train.loop.rewind import Rewind, at_position
from axonal.train.run import History, Run
from axonal.train.state import TrainState
from axonal.train.step.dtype_proof import check_same
from axonal.train.step.program import Program
from axonal.train.totals import Totals

Columns = dict[str, list[Any]]


@dataclasses.dataclass
class Progress:
    """All that a run must remember besides its `TrainState` in order to resume exactly.

    Attributes:
        history: The logs of each epoch.
        by_step: The logs at the steps at which a handler added some.
        memories: Each handler's `event.memory`, by the handler's name.
        totals: The sums of the current epoch.
        in_epoch: Whether the current epoch's start has been announced.
        stop_epoch: Whether a handler has cut the current epoch short.
        finished: Whether a handler has ended the run for good.
    """

    history: Columns = dataclasses.field(default_factory=dict)
    by_step: Columns = dataclasses.field(default_factory=dict)
    memories: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    totals: Totals | None = None
    in_epoch: bool = False
    stop_epoch: bool = False
    finished: bool = False


class Loop:
    """One call of `fit`. It runs inside the policy's scope.

    Attributes:
        log_names: The keys that each epoch adds to the history.
        paused: Whether a handler has ended this call.
        run_id: Tells this run's checkpoints from those of another.
        resumed_from: The directory that this call resumed from, if it did.
    """

    def __init__(
        self,
        program: Program,
        feed: Feed,
        validation: Feed | None,
        handlers: dict[str, Handler],
        epochs: int,
        eager: bool,
        show: bool,
    ) -> None:
        self.program, self.feed, self.validation = program, feed, validation
        self.handlers, self.epochs, self._eager = handlers, epochs, eager
        measured = [f"val_{name}" for name in program.measure_names] if validation else []
        self._added = [name for handler in handlers.values() for name in added_names(handler)]
        self.log_names = [*program.log_names, *measured, *self._added]
        for name in self._added:
            if name in ("epoch", "step") or self.log_names.count(name) > 1:
                raise ConfigError(f"a handler adds the log {name!r}, but that name is taken.")
        self.paused, self.run_id = False, ""
        self.resumed_from: Path | None = None
        self._hearing = {e: [n for n, h in handlers.items() if hears(h, e)] for e in EVENTS}
        # A run that may not use its directory must fail before a log is cut back. And the last
        # checkpoint precedes the best or averaged weights, so that a longer run can go on from it.
        for moment in ("run_start", "run_end"):
            self._hearing[moment].sort(key=lambda name: handlers[name]._stage != SAVES)
        self._periodic = {n: h for n, h in handlers.items() if h.every_steps or h.every_seconds}
        self._scratch: dict[str, dict[str, Any]] = {name: {} for name in handlers}
        placement = program.placement
        self._display = Display(
            show and placement.is_main, placement.name, epochs, feed.dataset.steps
        )
        self._interrupts = Interrupts(terminate=any(h._stage == SAVES for h in handlers.values()))
        self._rewind = Rewind(program)
        self._whole = True  # False while a call has consumed the state and not yet given the next.

    def start_from(self, state: TrainState, progress: Progress) -> None:
        """Take a copy of a validated state, so that the caller's arrays stay usable."""
        self._state, self.progress = self.program.placement.copy_state(state), progress
        self.step, self.epoch, self.batch = int(state.step), int(state.epoch), int(state.batch)
        _add_columns(progress.history, self.log_names)
        progress.memories = {name: progress.memories.get(name, {}) for name in self.handlers}

    def copy_state(self) -> TrainState:
        """The current state, in buffers that no later step consumes."""
        state = self.program.placement.copy_state(self._state)
        return at_position(state, self.program, self.epoch, self.batch)

    def copy_weights(self) -> Any:
        """The current weights, in buffers that no later step consumes."""
        return self.program.placement.copy_state(self._state.weights)

    def lr_scale(self) -> Any:
        """The current factor on updates, on the host."""
        return np.array(self._state.lr_scale)

    def replace_state(self, state: TrainState) -> None:
        """Go on from a handler's state."""
        self.program.validate(state)
        fix = "A handler may change values, but must keep every leaf's shape and dtype."
        check_same(self._state, state, "a handler changes the state", ("before", "after"), fix)
        self._state = self.program.placement.copy_state(state.replace(step=self._state.step))
        self._rewind.forget()

    def validate(self) -> dict[str, Any]:
        """The current weights' logs on the validation data, with `val_` before each name."""
        if self.validation is None:
            return {}
        logs = evaluate(self.program, self._state.weights, self.validation, eager=self._eager)
        return {f"val_{name}": value for name, value in logs.items()}

    def logs(self) -> dict[str, Any]:
        """The logs of the epoch so far, or else of the latest one."""
        if self.progress.totals:
            return read_logs(self.program, self.progress.totals)
        return {name: values[-1] for name, values in self.progress.history.items() if values}

    def log(self, values: Mapping[str, Any], *, declared: bool = False) -> None:
        """Add to the logs of the event that is being announced, and to the history."""
        if self._event not in ("step", "epoch_end"):
            raise ConfigError("event.log works only at a step or at an epoch's end.")
        for name in values:
            if not declared and name not in self._added:
                fix = f"Declare it with the handler's adds=[{name!r}]."
                raise ConfigError(f"{unknown('added log', name, self._added)}\n{fix}")
        self._logs.update(values)
        table = self.progress.history
        if self._event == "step":
            table, values = self.progress.by_step, {"step": self.step, **self._logs}
            _add_columns(table, values)
            if table["step"][-1:] != [self.step]:
                _add_row(table, {})
        for name, value in values.items():
            table[name][-1] = value

    def history(self) -> History:
        """The logs of the completed epochs."""
        return History(self.progress.history, self.progress.by_step, epochs=self.epoch)

    def run(self) -> Run:
        """Train until `epochs` are complete or a handler stops the run."""
        runs.remember(None)
        placement = self.program.placement
        try:
            with self._interrupts, ExitStack() as closing, placement.together():
                for name in reversed(self._hearing["close"]):
                    closing.callback(self._announce, "close", [name])
                closing.callback(self._display.close)
                self._run()
        except BaseException:
            # One host that has failed cannot gather a state from the others.
            if self._whole and self.step and not placement.share:
                runs.remember(self._result())
            raise
        return self._result()

    def _run(self) -> None:
        self._announce("run_start")
        self._last_called = dict.fromkeys(self._periodic, time.monotonic())
        try:
            while self.epoch < self.epochs and not self._stopping:
                self._epoch()
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # A second signal may have broken into a call, which leaves nothing sound to keep.
            if self._whole and self.program.placement.all_raise(interrupt):
                interrupt.run = self._result()  # type: ignore[union-attr]
                self._display.close()
                with self._interrupts.held():  # Launchers often signal twice.
                    self._announce("interrupt")
            raise
        self._display.close()
        with self._interrupts.held():
            self._announce("run_end")

    def _result(self) -> Run:
        state = at_position(self._state, self.program, self.epoch, self.batch)
        return Run(self.program.placement.release(state), self.history())

    @property
    def _stopping(self) -> bool:
        return self.paused or self.progress.finished

    def _epoch(self) -> None:
        progress = self.progress
        if not progress.in_epoch:
            with self._interrupts.held():
                progress.in_epoch = True
                self._announce("epoch_start")
        self._display.redraw()
        self._mark = time.perf_counter()
        with self.feed.epoch(self.epoch, self.batch) as chunks:
            while not (self._stopping or progress.stop_epoch) and (chunk := next(chunks, None)):
                self._train(chunk)
        if self._stopping:
            return
        with self._interrupts.held():
            try:
                before, self._state = self._state, self.program.end_epoch(self._state)
            except DivergenceError as error:
                error.state = at_position(error.state, self.program, self.epoch, self.batch)
                raise
            if self._state is not before:
                self._rewind.forget()
        logs = read_logs(self.program, progress.totals) if progress.totals else {}
        logs |= self.validate()
        with self._interrupts.held():
            _add_row(progress.history, logs)
            self._display.end_epoch(self.epoch, logs)
            self.epoch, self.batch = self.epoch + 1, 0
            progress.totals, progress.in_epoch, progress.stop_epoch = None, False, False
            self._announce("epoch_end")

    def _train(self, chunk: Chunk) -> None:
        began = time.perf_counter()
        kernel = self.program.training.kernel(self._state, chunk, eager=self._eager)
        self._mark += time.perf_counter() - began  # The rate leaves compilation out.
        start = chunk.start
        while start < chunk.stop and not (self._stopping or self.progress.stop_epoch):
            stop = min(chunk.stop, start + self._steps_until_event(kernel))
            with self._interrupts.held():
                self._rewind.before(self._state, kernel, chunk, start, stop)
                self._whole = False
                outcome = kernel(self._state, self.progress.totals, chunk, start, stop)
                if not outcome.healthy:
                    raise self._rewind.diverged(self.epoch, self.batch)
                self._state, self.progress.totals = outcome.state, outcome.totals
                self.step, self.batch = self.step + stop - start, self.batch + stop - start
                self._whole, seconds = True, time.perf_counter() - self._mark
                self._display.advance(self.epoch, self.batch, stop - start, seconds, self.logs)
                if due := self._due():
                    self._display.hide()
                    self._announce("step", due)
                    self._display.redraw()
                self._mark = time.perf_counter()
            start = stop

    def _steps_until_event(self, kernel: Kernel) -> int:
        steps = kernel.steps_per_call
        for handler in self._periodic.values():
            if handler.every_steps:
                steps = min(steps, handler.every_steps - self.step % handler.every_steps)
            if handler.every_seconds:
                steps = min(steps, kernel.steps_in(handler.every_seconds))
        return self.program.placement.agree(steps)

    def _due(self) -> list[str]:
        due, now = [], time.monotonic()
        for name, handler in self._periodic.items():
            by_steps = handler.every_steps and self.step % handler.every_steps == 0
            waited, period = now - self._last_called[name], handler.every_seconds
            if by_steps or (period and self.program.placement.agree(waited >= period)):
                self._last_called[name] = now
                due.append(name)
        return due

    def _announce(self, moment: str, only: list[str] | None = None) -> None:
        names = self._hearing[moment] if only is None else only
        if not names:
            return
        self._event, self._logs = moment, self.logs() if self._whole else {}
        interrupt = None
        for name in names:
            event = Event(self, self._logs, self.progress.memories[name], self._scratch[name])
            try:
                getattr(self.handlers[name], f"on_{moment}")(event)
            except (KeyboardInterrupt, SystemExit) as error:
                # The others still hear of this event, or a checkpoint would find them one behind.
                if interrupt or moment == "run_start":
                    raise
                interrupt = error
            finally:
                event._loop = None
        if interrupt:
            raise interrupt


def _add_columns(table: Columns, names: Iterable[str]) -> None:
    rows = len(next(iter(table.values()), ()))
    table.update({name: [math.nan] * rows for name in names if name not in table})


def _add_row(table: Columns, values: Mapping[str, Any]) -> None:
    for name, column in table.items():
        column.append(values.get(name, math.nan))
