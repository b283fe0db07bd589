"""Handlers, and the events that they see."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from axonal.errors import ConfigError
from axonal.train.run import History
from axonal.train.state import TrainState

if TYPE_CHECKING:
    from axonal.train.loop import Loop


class Handler:
    """Watches or steers a run. Define the methods that you need; each takes an `Event`.

    A handler keeps nothing between runs. What it must remember goes in `event.memory`, which is
    saved in checkpoints.

    Attributes:
        every_steps: `on_step` is called after each multiple of this many steps.
        every_seconds: `on_step` is called about this often.
        saves: Whether it saves the run. Such a handler runs last, and hears of SIGTERM too.
    """

    every_steps: int | None = None
    every_seconds: float | None = None
    saves: ClassVar[bool] = False

    def on_run_start(self, event: "Event") -> None:
        """Before the first step, also of a resumed run."""

    def on_epoch_start(self, event: "Event") -> None:
        """Before an epoch's first step."""

    def on_step(self, event: "Event") -> None:
        """Every `every_steps` or `every_seconds`, with the logs of the epoch so far."""

    def on_epoch_end(self, event: "Event") -> None:
        """After an epoch and its validation, with the logs that have just joined the history."""

    def on_run_end(self, event: "Event") -> None:
        """After the last epoch, or after a handler has stopped the run."""

    def on_interrupt(self, event: "Event") -> None:
        """On Ctrl-C or SIGTERM, in place of `on_run_end`."""

    def on_close(self, event: "Event") -> None:
        """Last of all, however the run ended. The state may be out of reach by then."""


class Event:
    """A moment in a run, as one handler sees it.

    Attributes:
        step: The number of steps done.
        epoch: The number of epochs completed.
        logs: The loss and metrics of the current or latest epoch.
        memory: This handler's own dict for this run, of JSON values and pytrees of arrays.
    """

    def __init__(self, loop: "Loop", logs: Mapping[str, Any], memory: dict[str, Any]) -> None:
        self._loop: Loop | None = loop
        self.step, self.epoch, self.logs, self.memory = loop.step, loop.epoch, logs, memory

    @property
    def loop(self) -> "Loop":
        """The running loop, for built-in handlers."""
        if self._loop is None:
            raise ConfigError(
                "this event is over. Read event.state inside the handler and keep that."
            )
        return self._loop

    def expire(self) -> None:
        """End the event, since the loop is about to move on."""
        self._loop = None

    @property
    def state(self) -> TrainState:
        """A copy of the state, which stays valid."""
        return self.loop.copy_state()

    @property
    def history(self) -> History:
        """The logs of the completed epochs."""
        return History(self.loop.progress.history)

    def replace_state(self, state: TrainState) -> None:
        """Go on from another state, which is validated. The step count and position stay."""
        self.loop.replace_state(state)

    def stop_epoch(self) -> None:
        """Skip the rest of this epoch's batches."""
        self.loop.progress.stop_epoch = True

    def stop_run(self, *, resumable: bool = False) -> None:
        """End the run. With `resumable`, resuming it from a checkpoint trains on."""
        self.loop.paused = True
        self.loop.progress.finished |= not resumable


@dataclasses.dataclass(frozen=True)
class _AtEpochEnd(Handler):
    function: Callable[[Event], Any]

    def on_epoch_end(self, event: Event) -> None:
        self.function(event)


def as_handlers(handlers: Any) -> list[Handler]:
    """Handlers in the order in which they run. A plain function is called at each epoch's end."""
    resolved = []
    for handler in handlers if isinstance(handlers, list | tuple) else [handlers]:
        if isinstance(handler, type) or not (isinstance(handler, Handler) or callable(handler)):
            raise ConfigError(
                f"a handler is a train.Handler object or a function, not {handler!r}."
            )
        resolved.append(handler if isinstance(handler, Handler) else _AtEpochEnd(handler))
    return sorted(resolved, key=lambda handler: handler.saves)
