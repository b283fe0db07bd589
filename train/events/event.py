"""`Event`: all that a handler can see of a run and do to it, whether built in or a user's own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from axonal.core.errors import ConfigError, unknown
from axonal.train.devices.hosts import Hosts
from axonal.train.progress import Memory, Progress
from axonal.train.run import History
from axonal.train.state import AnyWeights, TrainState
from axonal.train.totals import Logs


@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same during one call of `fit`.

    Attributes:
        epochs: The total that the run is to reach.
        log_names: The keys that each epoch adds to the history.
        training_names: Those of them that the training steps give.
        validation_names: The keys that validation gives or, without validation data, would give.
        added_names: The keys that handlers add.
        has_validation: Whether there is validation data.
        scales_updates: Whether the step heeds `state.lr_scale`.
        handlers: The run's handlers, in the order in which they run.
        hosts: The number of processes that train together.
        shows_progress: Whether this process prints the run's progress.
        resumed_from: The directory that this call resumed from, if it did.
        frozen: The parameters that do not train, each as `(layer, name)`.
        has_loader: Whether the training data is a generator or loader, which chooses its own order.
    """

    epochs: int
    log_names: tuple[str, ...]
    training_names: tuple[str, ...]
    validation_names: tuple[str, ...]
    added_names: tuple[str, ...]
    has_validation: bool
    scales_updates: bool
    handlers: tuple[object, ...]
    hosts: int
    shows_progress: bool
    resumed_from: Path | None = None
    frozen: frozenset[tuple[str, str]] = frozenset()
    has_loader: bool = False


class Running(Protocol):
    """The run behind an event. `Event` says what each member is for."""

    progress: Progress
    paused: bool
    hosts: Hosts

    def copy_state(self) -> TrainState: ...
    def snapshot(self) -> TrainState: ...
    def copy_weights(self) -> AnyWeights: ...
    def lr_scale(self) -> float: ...
    def history(self) -> History: ...
    def replace_state(self, state: TrainState) -> None: ...
    def validate(self, weights: AnyWeights = None) -> Logs: ...
    def describe(self) -> dict[str, Any]:
        """What tells this run from others, as a checkpoint holds it."""


class Event:
    """A moment in a run, as one handler sees it.

    Attributes:
        step: The number of steps done.
        epoch: The number of epochs completed.
        in_epoch: Whether a further epoch has begun.
        logs: The loss and metrics of the current or latest epoch.
        memory: This handler's own dict, which is saved in checkpoints. It may hold JSON values,
            arrays, and trees with the structure of the weights or of the state.
        scratch: This handler's own dict for this call of `fit`, for open files and the like.
        is_main: Whether this is the process that should print and write files.
        setup: What stays the same during this call of `fit`, such as `setup.epochs`.
    """

    def __init__(
        self,
        moment: str,
        run: Running,
        setup: Setup,
        logs: Logs,
        memory: Memory,
        scratch: dict[str, Any],
        handler: str,
    ) -> None:
        self._moment, self._logs, self._handler = moment, logs, handler
        self._running: Running | None = run
        self.step, self.epoch = run.progress.step, run.progress.epoch
        self.in_epoch = run.progress.in_epoch
        self.is_main = run.hosts.is_main
        self.setup = setup
        self.logs: Mapping[str, Any] = MappingProxyType(logs)
        self.memory, self.scratch = memory, scratch

    @property
    def state(self) -> TrainState:
        """A copy of the state, which stays valid."""
        return self._run.copy_state()

    @property
    def weights(self) -> Any:
        """A copy of the weights alone, which stays valid."""
        return self._run.copy_weights()

    @property
    def lr_scale(self) -> float:
        """`state.lr_scale`, without a copy of the state."""
        return self._run.lr_scale()

    @property
    def history(self) -> History:
        """The logs of the completed epochs."""
        return self._run.history()

    def snapshot(self) -> TrainState:
        """The state for saving: read-only arrays on the host, which take no room on the device."""
        return self._run.snapshot()

    def log(self, **values: float) -> None:
        """Add numbers to the logs and the history, in `on_step` or `on_epoch_end`."""
        progress, known = self._run.progress, self.setup.added_names
        # An epoch's row may hold a list, as a confusion matrix gives.
        as_is = list if self._moment == "epoch_end" else ()
        numbers = {k: v if isinstance(v, as_is) else float(v) for k, v in values.items()}
        if self._moment not in ("step", "epoch_end"):
            raise ConfigError("event.log works only at a step or at an epoch's end.")
        for name in numbers:
            if name not in known:
                fix = f"Declare it with the handler's adds=[{name!r}]."
                raise ConfigError(f"{unknown('added log', name, known)}\n{fix}")
        self._logs.update(numbers)
        if self._moment == "step":
            progress.add_to_step(self._logs)
        else:
            progress.add_to_epoch(numbers)

    def validate(self, weights: Any = None) -> Logs:
        """The `val_` logs of these weights, or of the current ones, which join a step's logs."""
        if not self.setup.has_validation:
            raise ConfigError("event.validate needs validation data. Pass validation= to fit.")
        logs = self._run.validate(weights)
        if self._moment == "step" and weights is None:
            self._logs.update(logs)
            self._run.progress.add_to_step(self._logs)
        return logs

    def reset_means(self) -> None:
        """Start the epoch's loss and metrics afresh, so that they cover only the steps to come."""
        self._run.progress.totals = None

    def replace_state(self, state: TrainState) -> None:
        """Go on from another state, which is validated. The step count and position stay."""
        self._run.replace_state(state)

    def keep_weights(
        self, weights: Any, *, epoch: int | None = None, step: int | None = None
    ) -> None:
        """In `on_run_end`: end the run with these weights, such as those of an earlier moment.

        Args:
            weights: They take the place of the last ones.
            epoch: The epoch that they are from, which the history's plot marks.
            step: The step that they are from. Unless it is the last, `fit(state=run.state)` warns
                that the weights do not belong with the optimizer's state.
        """
        if self._moment != "run_end":
            raise ConfigError("event.keep_weights works only at the run's end. Use replace_state.")
        self.replace_state(self.state.replace(weights=weights))
        progress = self._run.progress
        replaced_by = None if step == self.step else self._handler
        progress.provenance = dataclasses.replace(progress.provenance, replaced_by=replaced_by)
        progress.kept_epoch = epoch

    def all_hosts(self, condition: bool = True) -> bool:
        """Whether a condition holds on every host. It is a barrier: all must call it."""
        return self._run.hosts.all(condition)

    def stop_epoch(self) -> None:
        """Skip the rest of this epoch's batches."""
        progress = self._run.progress
        progress.stop_epoch = progress.in_epoch

    def stop_run(self, *, resumable: bool = False) -> None:
        """End the run. With `resumable`, resuming it from a checkpoint trains on."""
        self._run.paused = True
        self._run.progress.finished |= not resumable

    @property
    def _run(self) -> Running:
        if self._running is None:
            raise ConfigError(
                "this event is over. Read event.state inside the handler and keep that."
            )
        return self._running


def run_of(event: Event) -> Running:
    """The run behind an event, for the built-in handlers that save or read more than it offers."""
    return event._run


@contextlib.contextmanager
def lasting(event: Event) -> Iterator[Event]:
    """The time in which an event is valid. One that a handler keeps holds no run in memory."""
    try:
        yield event
    finally:
        event._running = None
