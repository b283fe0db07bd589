"""Where a run stands, and what it has logged so far."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from axonal.train.provenance import Provenance
from axonal.train.totals import Logs, Totals

Columns = dict[str, list[Any]]
Memory = dict[str, Any]


@dataclasses.dataclass
class Progress:
    """All that a run must remember besides its `TrainState` in order to resume exactly.

    Attributes:
        run_id: Tells this run's checkpoints from those of another.
        step: The number of steps done.
        epoch: The number of epochs completed.
        batch: The number of batches done in the current epoch.
        history: The logs of each epoch.
        by_step: The logs at the steps at which a handler added some.
        memories: Each handler's `event.memory`, by the handler's name.
        totals: The sums of the current epoch.
        in_epoch: Whether the current epoch's start has been announced.
        stop_epoch: Whether a handler has cut the current epoch short.
        finished: Whether a handler has ended the run for good.
        provenance: What the states that the run hands out know of it.
        kept_epoch: The epoch whose weights a handler has ended the run with, if one has.
    """

    run_id: str
    step: int
    epoch: int
    batch: int
    history: Columns = dataclasses.field(default_factory=dict)
    by_step: Columns = dataclasses.field(default_factory=dict)
    memories: dict[str, Memory] = dataclasses.field(default_factory=dict)
    totals: Totals | None = None
    in_epoch: bool = False
    stop_epoch: bool = False
    finished: bool = False
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    kept_epoch: int | None = None

    def expect(self, logs: Iterable[str], handlers: Iterable[str]) -> None:
        """Give each of these logs a column in the history, and just these handlers a memory."""
        _add_columns(self.history, logs)
        self.memories = {name: self.memories.get(name, {}) for name in handlers}

    def end_epoch(self, logs: Logs) -> None:
        """Add an epoch's logs to the history, and move on to the next."""
        _add_row(self.history, logs)
        self.epoch, self.batch = self.epoch + 1, 0
        self.totals, self.in_epoch, self.stop_epoch = None, False, False

    def last_of_steps(self, names: Iterable[str]) -> Logs:
        """The last value that each of these logs got at a step of the current epoch."""
        first = bisect.bisect_right(self.by_step.get("step", []), self.step - self.batch)
        values = ((name, value) for name in names for value in self.by_step.get(name, [])[first:])
        return {name: value for name, value in values if not math.isnan(value)}

    def add_to_epoch(self, logs: Logs) -> None:
        """Add to the logs of the latest completed epoch."""
        for name, value in logs.items():
            self.history[name][-1] = value

    def add_to_step(self, logs: Logs) -> None:
        """Add to the logs of the current step."""
        logs = {"step": self.step, **logs}
        _add_columns(self.by_step, logs)
        if self.by_step["step"][-1:] != [self.step]:
            _add_row(self.by_step, {})
        for name, value in logs.items():
            self.by_step[name][-1] = value


def _add_columns(table: Columns, names: Iterable[str]) -> None:
    rows = len(next(iter(table.values()), ()))
    table.update({name: [math.nan] * rows for name in names if name not in table})


def _add_row(table: Columns, values: Mapping[str, object]) -> None:
    for name, column in table.items():
        column.append(values.get(name, math.nan))
