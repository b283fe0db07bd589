"""Handlers, and the events that they see."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from axonal.data.batch import whole
from axonal.errors import ConfigError, lookup, unknown
from axonal.train.run import History
from axonal.train.state import TrainState

if TYPE_CHECKING:
    from axonal.train.loop.host_loop import Loop

EVENTS = ("run_start", "epoch_start", "step", "epoch_end", "run_end", "interrupt", "close")

# Within an event, handlers that add logs run before those that may read them, and savers last.
VALIDATES, ADDS, ADJUSTS, WATCHES, SAVES = range(5)


class Handler:
    """Watches or steers a run. Define the methods that you need; each takes an `Event`.

    A handler keeps nothing between runs. What it must remember goes in `event.memory`, which is
    saved in checkpoints.

    Attributes:
        every_steps: `on_step` is called after each multiple of this many steps.
        every_seconds: `on_step` is called about this often.
        adds: The names that it gives to `event.log`. Such a handler runs before the others.
    """

    every_steps: int | None = None
    every_seconds: float | None = None
    adds: Sequence[str] = ()
    _stage: ClassVar[int] = WATCHES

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
        """On Ctrl-C, or SIGTERM in a run with checkpoints, in place of `on_run_end`."""

    def on_close(self, event: "Event") -> None:
        """Last of all, however the run ended. The state may be out of reach by then."""


class Event:
    """A moment in a run, as one handler sees it.

    Attributes:
        step: The number of steps done.
        epoch: The number of epochs completed.
        logs: The loss and metrics of the current or latest epoch.
        memory: This handler's own dict, which is saved in checkpoints. It may hold JSON values,
            arrays, and trees with the structure of the weights or of the state.
        scratch: This handler's own dict for this call of `fit`, for open files and the like.
        is_main: Whether this is the process that should print and write files.
    """

    def __init__(
        self, loop: "Loop", logs: dict[str, Any], memory: dict[str, Any], scratch: dict[str, Any]
    ) -> None:
        self._loop: Loop | None = loop
        self.step, self.epoch, self.is_main = loop.step, loop.epoch, loop.program.placement.is_main
        self.logs: Mapping[str, Any] = MappingProxyType(logs)
        self.memory, self.scratch = memory, scratch

    @property
    def state(self) -> TrainState:
        """A copy of the state, which stays valid."""
        return loop_of(self).copy_state()

    @property
    def weights(self) -> Any:
        """A copy of the weights alone, which stays valid."""
        return loop_of(self).copy_weights()

    @property
    def history(self) -> History:
        """The logs of the completed epochs."""
        return loop_of(self).history()

    def log(self, **values: float) -> None:
        """Add numbers to the logs and the history, in `on_step` or `on_epoch_end`."""
        loop_of(self).log({name: float(value) for name, value in values.items()})

    def replace_state(self, state: TrainState) -> None:
        """Go on from another state, which is validated. The step count and position stay."""
        loop_of(self).replace_state(state)

    def stop_epoch(self) -> None:
        """Skip the rest of this epoch's batches."""
        progress = loop_of(self).progress
        progress.stop_epoch = progress.in_epoch

    def stop_run(self, *, resumable: bool = False) -> None:
        """End the run. With `resumable`, resuming it from a checkpoint trains on."""
        loop = loop_of(self)
        loop.paused = True
        loop.progress.finished |= not resumable


def loop_of(event: Event) -> "Loop":
    """The running loop, for built-in handlers."""
    if event._loop is None:
        raise ConfigError("this event is over. Read event.state inside the handler and keep that.")
    return event._loop


def on(
    event: str,
    function: Callable[[Event], Any],
    *,
    every_steps: int | None = None,
    every_seconds: float | None = None,
    adds: str | Sequence[str] = (),
) -> Handler:
    """A handler that calls `function(event)`, as in `on("step", print_loss, every_steps=100)`.

    Args:
        event: `run_start`, `epoch_start`, `step`, `epoch_end`, `run_end`, `interrupt` or `close`.
        function: Takes the `Event`.
        every_steps: For `step`: how often, in steps.
        every_seconds: For `step`: how often, in seconds.
        adds: The names that the function gives to `event.log`.
    """
    method = lookup("event", event, {name: f"on_{name}" for name in EVENTS})
    if not callable(function):
        raise ConfigError(f"train.on takes a function of one event, not {function!r}.")
    handler = Handler()
    handler.every_steps, handler.every_seconds, handler.adds = every_steps, every_seconds, adds
    vars(handler).update({method: function, "_name": getattr(function, "__qualname__", "function")})
    return _checked(handler)


def as_handlers(handlers: Any) -> dict[str, Handler]:
    """Handlers in the order in which they run, by the names that find their memories on resume."""
    named: dict[str, Handler] = {}
    for given in handlers if isinstance(handlers, list | tuple) else [handlers]:
        if isinstance(given, type) or not (isinstance(given, Handler) or callable(given)):
            raise ConfigError(f"a handler is a train.Handler object or a function, not {given!r}.")
        handler = _checked(given) if isinstance(given, Handler) else on("epoch_end", given)
        name = getattr(handler, "_name", type(handler).__name__)
        while name in named:
            name += "'"
        named[name] = handler
    return dict(sorted(named.items(), key=lambda item: _stage(item[1])))


def _stage(handler: Handler) -> int:
    return ADDS if handler.adds and handler._stage == WATCHES else handler._stage


def hears(handler: Handler, event: str) -> bool:
    """Whether a handler defines the method of this event."""
    method = getattr(handler, f"on_{event}")
    return getattr(method, "__func__", method) is not getattr(Handler, f"on_{event}")


def added_names(handler: Handler) -> list[str]:
    """The logs that a handler adds."""
    return [handler.adds] if isinstance(handler.adds, str) else list(handler.adds)


def number(
    name: str, value: object, low: float, high: float = math.inf, *, on: bool = False
) -> None:
    """Check that an option lies strictly between two bounds, or `on` the lower one if allowed."""
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and (low < float(value) < high or (on and value == low))):  # type: ignore[arg-type]
        upper = f" and below {high}" if high < math.inf else ""
        lower = f"of at least {low}" if on else f"above {low}"
        raise ConfigError(f"{name} must be a number {lower}{upper}, got {value!r}.")


def check_periods(handler: Handler) -> None:
    """Check a handler's `every_steps` and `every_seconds`."""
    if handler.every_steps is not None:
        whole("every_steps", handler.every_steps)
    if handler.every_seconds is not None:
        number("every_seconds", handler.every_seconds, 0)


def _checked(handler: Handler) -> Handler:
    """Refuse a handler with a method that would silently never be called."""
    check_periods(handler)
    kind, methods = type(handler), [f"on_{name}" for name in EVENTS]
    for name in dir(kind):
        if name.startswith("on_") and name not in methods and callable(getattr(kind, name)):
            raise ConfigError(f"{kind.__name__} has an {unknown('event method', name, methods)}")
    periodic = bool(handler.every_steps or handler.every_seconds)
    # The built-in handlers have an `on_step` that is optional.
    optional = str(getattr(handler.on_step, "__module__", "")).startswith("axonal.")
    if hears(handler, "step") and not (periodic or optional):
        raise ConfigError(
            "a handler of steps needs every_steps or every_seconds.\n"
            "every_steps=1 sees each step, at the cost of a return to Python after each."
        )
    if periodic and not hears(handler, "step"):
        raise ConfigError("every_steps and every_seconds apply only to the step event (on_step).")
    return handler
