"""`Handler`: what watches or steers a run, and the order in which handlers run."""

import enum
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from axonal.core.errors import ConfigError, lookup, unknown
from axonal.core.options import number, whole
from axonal.train.events.event import Event

EVENTS = ("run_start", "epoch_start", "step", "epoch_end", "run_end", "interrupt", "close")

Method = TypeVar("Method", bound=Callable[..., None])
_OPTIONAL_ON_STEPS: set[object] = set()


class Stage(enum.IntEnum):
    """The order within an event: handlers that add logs come before those that may read them."""

    VALIDATES = enum.auto()
    ADDS = enum.auto()
    ADJUSTS = enum.auto()
    WATCHES = enum.auto()
    SAVES = enum.auto()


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
    _stage: ClassVar[Stage] = Stage.WATCHES

    @property
    def _validates_as(self) -> str | None:
        """If it adds the validation logs of other weights, the prefix of their names."""
        return None

    def on_run_start(self, event: Event) -> None:
        """Before the first step, also of a resumed run."""

    def on_epoch_start(self, event: Event) -> None:
        """Before an epoch's first step."""

    def on_step(self, event: Event) -> None:
        """Every `every_steps` or `every_seconds`, with the logs of the epoch so far."""

    def on_epoch_end(self, event: Event) -> None:
        """After an epoch and its validation, with the logs that have just joined the history."""

    def on_run_end(self, event: Event) -> None:
        """After the last epoch, or after a handler has stopped the run."""

    def on_interrupt(self, event: Event) -> None:
        """On Ctrl-C, or SIGTERM in a run with checkpoints, in place of `on_run_end`."""

    def on_close(self, event: Event) -> None:
        """Last of all, however the run ended. The state may be out of reach by then."""


def on(
    event: str,
    function: Callable[[Event], object],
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


def as_handlers(handlers: object) -> dict[str, Handler]:
    """Handlers in the order in which they run, by the names that find their memories on resume."""
    named: dict[str, Handler] = {}
    for item in handlers if isinstance(handlers, list | tuple) else [handlers]:
        if isinstance(item, type) or not (isinstance(item, Handler) or callable(item)):
            raise ConfigError(f"a handler is a train.Handler object or a function, not {item!r}.")
        handler = _checked(item) if isinstance(item, Handler) else on("epoch_end", item)
        name = getattr(handler, "_name", type(handler).__name__)
        while name in named:
            name += "'"
        named[name] = handler
    return dict(sorted(named.items(), key=lambda pair: stage(pair[1])))


def stage(handler: Handler) -> Stage:
    """When a handler runs within an event."""
    adds = handler.adds or handler._validates_as
    return Stage.ADDS if adds and handler._stage is Stage.WATCHES else handler._stage


def if_periodic(on_step: Method) -> Method:
    """Mark an `on_step` that need not be called, so that its handler may do without a period."""
    _OPTIONAL_ON_STEPS.add(on_step)
    return on_step


def hears(handler: Handler, event: str) -> bool:
    """Whether a handler defines the method of this event."""
    method = getattr(handler, f"on_{event}")
    return getattr(method, "__func__", method) is not getattr(Handler, f"on_{event}")


def added_names(handler: Handler, measured: Sequence[str]) -> list[str]:
    """The logs that a handler adds to a run with these validation logs."""
    declared = [handler.adds] if isinstance(handler.adds, str) else list(handler.adds)
    return declared + [f"{prefix}{name}" for name in measured if (prefix := handler._validates_as)]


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
    optional = getattr(handler.on_step, "__func__", None) in _OPTIONAL_ON_STEPS
    if hears(handler, "step") and not (periodic or optional):
        raise ConfigError(
            "a handler of steps needs every_steps or every_seconds.\n"
            "every_steps=1 sees each step, at the cost of a return to Python after each."
        )
    if periodic and not hears(handler, "step"):
        raise ConfigError("every_steps and every_seconds apply only to the step event (on_step).")
    return handler
