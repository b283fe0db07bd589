"""The host side of `fit`: epochs, validation and events around the device loop."""

import dataclasses
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

from axonal.train.evaluation import evaluate, read_logs
from axonal.train.events import Event, Handler
from axonal.train.feed import Chunk, Feed
from axonal.train.fused import Kernel
from axonal.train.interrupts import Interrupts
from axonal.train.program import Program
from axonal.train.progress import Display
from axonal.train.rewind import Rewind, at_position
from axonal.train.run import History, Run
from axonal.train.state import TrainState
from axonal.train.totals import Totals


@dataclasses.dataclass
class Progress:
    """All that a run must remember besides its `TrainState` in order to resume exactly.

    Attributes:
        memories: Each handler's `event.memory`, in the order in which the handlers run.
        totals: The sums of the current epoch.
        in_epoch: Whether the current epoch's start has been announced.
        stop_epoch: Whether a handler has cut the current epoch short.
        finished: Whether a handler has ended the run for good.
    """

    history: dict[str, list[Any]]
    memories: list[dict[str, Any]]
    totals: Totals | None = None
    in_epoch: bool = False
    stop_epoch: bool = False
    finished: bool = False


class Loop:
    """One call of `fit`. It runs inside the policy's scope.

    Attributes:
        log_names: The keys that each epoch adds to the history.
        paused: Whether a handler has ended this call.
    """

    def __init__(
        self,
        program: Program,
        feed: Feed,
        validation: Feed | None,
        handlers: list[Handler],
        epochs: int,
        eager: bool,
        show: bool,
    ) -> None:
        self.program, self.feed, self.validation = program, feed, validation
        self.handlers, self.epochs, self._eager = handlers, epochs, eager
        measured = [f"val_{name}" for name in program.measure_names] if validation else []
        self.log_names = [*program.log_names, *measured]
        self.progress = Progress({name: [] for name in self.log_names}, [{} for _ in handlers])
        self.paused = False
        layout = program.layout
        self._display = Display(show and layout.is_main, layout.name, epochs, feed.dataset.steps)
        self._interrupts = Interrupts(terminate=any(handler.saves for handler in handlers))
        self._rewind = Rewind(program)
        self._whole = True

    def start_from(self, state: TrainState) -> None:
        """Take a copy of a validated state, so that the caller's arrays stay usable."""
        self._state = self.program.layout.copy_state(state)
        self.step, self.epoch, self.batch = int(state.step), int(state.epoch), int(state.batch)

    def copy_state(self) -> TrainState:
        """The current state, in buffers that no later step consumes."""
        state = self.program.layout.copy_state(self._state)
        return at_position(state, self.program, self.epoch, self.batch)

    def replace_state(self, state: TrainState) -> None:
        """Go on from a handler's state."""
        self.program.validate(state)
        self._state = self.program.layout.copy_state(state.replace(step=self._state.step))
        self._rewind.forget()

    def evaluate(self, feed: Feed) -> dict[str, Any]:
        """The current weights' logs on a feed, with `val_` before each name."""
        logs = evaluate(self.program, self._state.weights, feed, eager=self._eager)
        return {f"val_{name}": value for name, value in logs.items()}

    def logs(self) -> dict[str, Any]:
        """The logs of the epoch so far, or else of the latest one."""
        if self.progress.totals:
            return read_logs(self.program, self.progress.totals)
        return {name: values[-1] for name, values in self.progress.history.items() if values}

    def result(self) -> Run:
        """The run so far."""
        state = at_position(self._state, self.program, self.epoch, self.batch)
        return Run(self.program.layout.release(state), History(self.progress.history))

    def run(self) -> Run:
        """Train until `epochs` are complete or a handler stops the run."""
        with self._interrupts, ExitStack() as closing, self.program.layout.together():
            closing.callback(self._display.close)
            for handler in reversed(self.handlers):
                closing.callback(self._announce, "on_close", [handler])
            self._announce("on_run_start")
            self._last_called = [time.monotonic()] * len(self.handlers)
            try:
                while self.epoch < self.epochs and not self._stopping:
                    self._epoch()
            except (KeyboardInterrupt, SystemExit) as interrupt:
                # A second signal may have broken into a call, which leaves nothing sound to keep.
                if self._whole and self.program.layout.all_raise(interrupt):
                    interrupt.run = self.result()  # type: ignore[union-attr]
                    self._announce("on_interrupt")
                raise
            self._announce("on_run_end")
        return self.result()

    @property
    def _stopping(self) -> bool:
        return self.paused or self.progress.finished

    def _epoch(self) -> None:
        progress = self.progress
        if not progress.in_epoch:
            with self._interrupts.held():
                progress.in_epoch = True
                self._announce("on_epoch_start")
        self._mark = time.perf_counter()
        with self.feed.epoch(self.epoch, self.batch) as chunks:
            while not (self._stopping or progress.stop_epoch) and (chunk := next(chunks, None)):
                self._train(chunk)
        if self._stopping:
            return
        with self._interrupts.held():
            before, self._state = self._state, self.program.end_epoch(self._state)
            if self._state is not before:
                self._rewind.forget()
        logs = read_logs(self.program, progress.totals) if progress.totals else {}
        logs |= self.evaluate(self.validation) if self.validation else {}
        with self._interrupts.held():
            for name, values in progress.history.items():
                values.append(logs.get(name, float("nan")))
            self._display.end_epoch(self.epoch, logs)
            self.epoch, self.batch = self.epoch + 1, 0
            progress.totals, progress.in_epoch, progress.stop_epoch = None, False, False
            self._announce("on_epoch_end")
            progress.stop_epoch = False

    def _train(self, chunk: Chunk) -> None:
        began = time.perf_counter()
        kernel = self.program.training.kernel(self._state, chunk, eager=self._eager)
        self._mark += time.perf_counter() - began  # The rate leaves compilation out.
        start = chunk.start
        while start < chunk.stop and not (self._stopping or self.progress.stop_epoch):
            stop = min(chunk.stop, start + self._steps_until_event(kernel))
            self._rewind.before(self._state, kernel, chunk, start, stop)
            with self._interrupts.held():
                self._whole = False
                outcome = kernel(self._state, self.progress.totals, chunk, start, stop)
                if not outcome.healthy:
                    raise self._rewind.diverged(self.epoch, self.batch)
                self._state, self.progress.totals = outcome.state, outcome.totals
                self.step, self.batch = self.step + stop - start, self.batch + stop - start
                seconds = time.perf_counter() - self._mark
                self._display.advance(self.epoch, self.batch, stop - start, seconds, self.logs)
                self._announce("on_step", self._due())
                self._mark, self._whole = time.perf_counter(), True
            start = stop

    def _steps_until_event(self, kernel: Kernel) -> int:
        steps = kernel.steps_per_call
        for handler in self.handlers:
            if handler.every_steps:
                steps = min(steps, handler.every_steps - self.step % handler.every_steps)
            if handler.every_seconds:
                steps = min(steps, kernel.steps_in(handler.every_seconds))
        return self.program.layout.agree(steps)

    def _due(self) -> list[Handler]:
        due, now = [], time.monotonic()
        for number, handler in enumerate(self.handlers):
            by_steps = handler.every_steps and self.step % handler.every_steps == 0
            waited, period = now - self._last_called[number], handler.every_seconds
            if by_steps or (period and self.program.layout.agree(waited >= period)):
                self._last_called[number] = now
                due.append(handler)
        return due

    def _announce(self, method: str, only: Iterable[Handler] | None = None) -> None:
        chosen = {id(handler) for handler in (self.handlers if only is None else only)}
        logs: Mapping[str, Any] | None = None
        for handler, memory in zip(self.handlers, self.progress.memories, strict=True):
            if id(handler) in chosen and getattr(type(handler), method) is not getattr(
                Handler, method
            ):
                logs = MappingProxyType(self.logs()) if logs is None else logs
                event = Event(self, logs, memory)
                try:
                    getattr(handler, method)(event)
                finally:
                    event.expire()
