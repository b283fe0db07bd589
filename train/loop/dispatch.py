"""Telling the handlers of a run's events, in their order and at their periods."""

import time
from collections.abc import Mapping
from typing import Any

from axonal.train.events.event import Event, Setup, lasting
from axonal.train.events.handler import EVENTS, Handler, Stage, hears, stage
from axonal.train.loop.compiled_loop import CompiledLoop
from axonal.train.loop.live_run import LiveRun


class Dispatcher:
    """Calls the handlers of one call of `fit`.

    Attributes:
        saves: Whether a handler writes checkpoints.
        listeners: For each event, the names of its handlers in order.
    """

    def __init__(self, run: LiveRun, setup: Setup, handlers: Mapping[str, Handler]) -> None:
        self._run, self.setup, self._handlers = run, setup, handlers
        savers = {name for name, handler in handlers.items() if stage(handler) is Stage.SAVES}
        self.saves = bool(savers)
        self.listeners = {
            moment: [name for name, handler in handlers.items() if hears(handler, moment)]
            for moment in EVENTS
        }
        # Checkpoint goes first at the start: if its directory is locked, the run must fail before
        # CSVLog truncates its file. It also goes first at the end, to save the latest weights
        # before EarlyStopping or AverageWeights replaces them.
        for moment in ("run_start", "run_end"):
            self.listeners[moment].sort(key=lambda name: name not in savers)
        self._periodic = {n: h for n, h in handlers.items() if h.every_steps or h.every_seconds}
        self._scratch: dict[str, dict[str, Any]] = {name: {} for name in handlers}
        self._last_called: dict[str, float] = {}

    def start_periods(self) -> None:
        """Count each `every_seconds` from now."""
        self._last_called = dict.fromkeys(self._periodic, time.monotonic())

    def steps_until_due(self, loop: CompiledLoop) -> int:
        """The length of the next call to the device, which ends where a handler may be due."""
        steps = loop.steps_per_call
        for handler in self._periodic.values():
            if period := handler.every_steps:
                steps = min(steps, period - self._run.progress.step % period)
            if handler.every_seconds:
                steps = min(steps, loop.steps_in(handler.every_seconds))
        return self._run.hosts.least(steps)

    def take_due(self) -> list[str]:
        """The handlers of steps that are due now. Their periods start again."""
        due, now = [], time.monotonic()
        for name, handler in self._periodic.items():
            by_steps = handler.every_steps and self._run.progress.step % handler.every_steps == 0
            waited, period = now - self._last_called[name], handler.every_seconds
            if by_steps or (period and self._run.hosts.all(waited >= period)):
                self._last_called[name] = now
                due.append(name)
        return due

    def announce(self, moment: str, only: list[str] | None = None) -> None:
        """Call the handlers of an event, or only these."""
        run = self._run
        names = self.listeners[moment] if only is None else only
        logs = run.logs() if names and run.has_state else {}
        interrupt = None
        for name in names:
            memory, scratch = run.progress.memories[name], self._scratch[name]
            try:
                with lasting(Event(moment, run, self.setup, logs, memory, scratch, name)) as event:
                    getattr(self._handlers[name], f"on_{moment}")(event)
            except (KeyboardInterrupt, SystemExit) as error:
                # Run the remaining handlers first, so that all are saved at the same event.
                if interrupt or moment == "run_start":
                    raise
                interrupt = error
        if interrupt:
            raise interrupt
