"""Handlers that change the course of a run."""

import dataclasses
import datetime
import functools
import time
from typing import Any

import jax
import numpy as np

from axonal.core.errors import ConfigError
from axonal.core.guidance import guided
from axonal.core.options import number, whole
from axonal.core.report import printable
from axonal.nn.precision import is_float
from axonal.train.events.event import Event, run_of
from axonal.train.events.handler import Handler, Stage, check_periods, if_periodic
from axonal.train.handlers.monitor import Mode, Monitor
from axonal.train.progress import Memory
from axonal.train.state import AnyWeights

_AVERAGE = "average_"


class _Periodic(Handler):
    """Acts after each epoch or, with `every_steps`, at those steps instead."""

    def _act(self, event: Event) -> None:
        raise NotImplementedError

    @if_periodic
    def on_step(self, event: Event) -> None:
        self._act(event)

    def on_epoch_end(self, event: Event) -> None:
        if not self.every_steps:
            self._act(event)


def _averager_memory(monitor: str, event: Event) -> Memory | None:
    """If the log scores an `AverageWeights` handler's average, that handler's memory."""
    if monitor in (f"{_AVERAGE}{name}" for name in event.setup.validation_names):
        memories = run_of(event).progress.memories.values()
        for handler, memory in zip(event.setup.handlers, memories, strict=True):
            if isinstance(handler, AverageWeights) and handler.validate:
                return memory
    return None


def _average(memory: Memory, event: Event) -> AnyWeights:
    """The average in the dtypes of the weights, which stand in for it before the first sample."""
    weights = event.weights
    return jax.tree.map(_cast_like, memory["average"], weights) if "average" in memory else weights


def _refuse_rivals(handler: Handler, event: Event) -> None:
    """Only one handler can choose the final weights."""
    choosers = [
        other
        for other in event.setup.handlers
        if isinstance(other, AverageWeights)
        or (isinstance(other, EarlyStopping) and other.restore_best)
    ]
    # EarlyStopping on a log of the average chooses among averages, so those two agree.
    if any(_averager_memory(getattr(c, "monitor", ""), event) is not None for c in choosers):
        choosers = [other for other in choosers if not getattr(other, "validate", False)]
    if len(choosers) > 1 and choosers[-1] is handler:
        names = [type(other).__name__ for other in choosers]
        raise ConfigError(
            f"{' and '.join(names)} would each choose the run's final weights.\nPass "
            "restore_best=False to EarlyStopping to let it only stop the run. For the best "
            "average, let it follow 'average_val_loss', with AverageWeights(validate=True)."
        )


@guided
@dataclasses.dataclass(frozen=True)
class EarlyStopping(_Periodic):
    """Ends the run once a log has stopped improving.

    Attributes:
        monitor: The log to follow.
        patience: Stop after this many checks in a row without a new best.
        restore_best: End with the best weights, also if the run reaches its last epoch.
        min_delta: A new best must beat the old by more than this.
        mode: Whether the best is the `"min"` or the `"max"`. By default, the name decides.
        every_steps: Check at these steps in place of each epoch's end; see `Validate`.

    Examples:
        >>> batches = data.from_arrays(np.ones((8, 1)), np.ones(8)).batch(8)
        >>> model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1))
        >>> stuck = train.Trainer(model, "mse", optax.sgd(0.0))
        >>> stop = train.EarlyStopping("val_loss", patience=2)
        >>> run = stuck.fit(batches, 100, validation=batches, handlers=[stop], progress=False)
        >>> len(run.history["loss"])
        3
    """

    monitor: str = "val_loss"
    patience: int = 5
    restore_best: bool = True
    _: dataclasses.KW_ONLY
    min_delta: float = 0.0
    mode: Mode = None
    every_steps: int | None = None

    def __post_init__(self) -> None:
        whole("patience", self.patience, 0)
        check_periods(self)
        Monitor(self.monitor, self.mode, self.min_delta)

    def on_run_start(self, event: Event) -> None:
        Monitor(self.monitor, self.mode).start(event, self.every_steps)
        _refuse_rivals(self, event)

    def _act(self, event: Event) -> None:
        memory = event.memory
        if Monitor(self.monitor, self.mode, self.min_delta).improved(event.logs, event.memory):
            memory["weights"] = self._monitored_weights(event) if self.restore_best else None
            memory.update(epoch=event.epoch + event.in_epoch, step=event.step)
        elif memory["waited"] >= self.patience:
            memory["stopped"] = True
            event.stop_run()

    def _monitored_weights(self, event: Event) -> AnyWeights:
        averager = _averager_memory(self.monitor, event)
        return event.weights if averager is None else _average(averager, event)

    def on_run_end(self, event: Event) -> None:
        memory, notes = event.memory, []
        unit = "step" if self.every_steps else "epoch"
        if memory.get("stopped"):
            now, waited = getattr(event, unit), memory["waited"]
            checks = f"{waited} {'check' if self.every_steps else 'epoch'}{'s' * (waited != 1)}"
            notes.append(f"Stopped early at {unit} {now}: no better {self.monitor} in {checks}.")
        if self.restore_best and memory.get("weights") is not None:
            # A checkpoint of the first release does not say when the best was.
            step = memory.get("step") if _averager_memory(self.monitor, event) is None else None
            event.keep_weights(memory["weights"], epoch=memory.get("epoch"), step=step)
            best = f"weights of {unit} {memory[unit]}" if unit in memory else "best weights"
            if memory.get("step") != event.step and memory["best"] is not None:
                notes.append(f"Kept the {best}, with {self.monitor} {memory['best']:.4g}.")
        if notes and event.setup.shows_progress:
            print(printable(" ".join(notes)), flush=True)


@guided
@dataclasses.dataclass(frozen=True)
class ReduceOnPlateau(_Periodic):
    """Shrinks every update once a log has stopped improving, without a recompile.

    It multiplies `state.lr_scale`, so it works with any optimizer and on top of any schedule.
    The scale is logged as `lr_scale`.

    Attributes:
        monitor: The log to follow.
        factor: What the scale is multiplied by.
        patience: Reduce after this many checks in a row without a new best.
        min_scale: The scale goes no lower.
        cooldown: The checks after a reduction that do not count.
        min_delta: A new best must beat the old by more than this.
        mode: Whether the best is the `"min"` or the `"max"`. By default, the name decides.
        every_steps: Check at these steps in place of each epoch's end; see `Validate`.
    """

    monitor: str = "val_loss"
    factor: float = 0.1
    patience: int = 3
    _: dataclasses.KW_ONLY
    min_scale: float = 0.0
    cooldown: int = 0
    min_delta: float = 0.0
    mode: Mode = None
    every_steps: int | None = None
    adds = ("lr_scale",)
    _stage = Stage.ADJUSTS

    def __post_init__(self) -> None:
        number("factor", self.factor, 0, 1)
        number("min_scale", self.min_scale, 0, 1, includes_low=True)
        whole("patience", self.patience, 0)
        whole("cooldown", self.cooldown, 0)
        check_periods(self)
        Monitor(self.monitor, self.mode, self.min_delta)

    def on_run_start(self, event: Event) -> None:
        if not event.setup.scales_updates:
            raise ConfigError(
                "ReduceOnPlateau cannot reach the optimizer of a custom step.\n"
                "Define step(state, batch, key, lr_scale), and multiply your updates by lr_scale."
            )
        Monitor(self.monitor, self.mode).start(event, self.every_steps)

    def _act(self, event: Event) -> None:
        scale = event.lr_scale
        event.log(lr_scale=scale)
        monitor = Monitor(self.monitor, self.mode, self.min_delta)
        improved = monitor.improved(event.logs, event.memory)
        if not improved and event.memory["waited"] >= self.patience and scale > self.min_scale:
            event.memory["waited"] = -self.cooldown
            state = event.state
            reduced = np.array(max(scale * self.factor, self.min_scale), state.lr_scale.dtype)
            event.replace_state(state.replace(lr_scale=reduced))

    def on_epoch_end(self, event: Event) -> None:
        event.log(lr_scale=event.lr_scale)
        super().on_epoch_end(event)


class TimeLimit(Handler):
    """Ends this call of `fit` after so many seconds, or a `timedelta`. Resuming trains on."""

    def __init__(self, seconds: float | datetime.timedelta) -> None:
        if isinstance(seconds, datetime.timedelta):
            seconds = seconds.total_seconds()
        self.seconds = seconds
        number("seconds", self.seconds, 0)
        self.every_seconds = min(1.0, self.seconds / 20)

    def on_run_start(self, event: Event) -> None:
        event.scratch["deadline"] = time.monotonic() + self.seconds

    def on_step(self, event: Event) -> None:
        if event.all_hosts(time.monotonic() >= event.scratch["deadline"]):
            event.stop_run(resumable=True)

    on_epoch_end = on_step


@dataclasses.dataclass(frozen=True)
class StepLimit(Handler):
    """Ends the run after so many steps in all, or at its last epoch if that comes first.

    The epoch in which the limit falls ends there, with its validation and its row in the history.
    A run that goes on under a higher limit starts with the next epoch.
    """

    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "every_steps", whole("steps", self.steps))

    def on_step(self, event: Event) -> None:
        if event.step < self.steps:
            return
        if event.in_epoch:
            event.stop_epoch()
        else:
            event.stop_run(resumable=True)

    on_run_start = on_epoch_end = on_step


@dataclasses.dataclass(frozen=True)
class AverageWeights(_Periodic):
    """Ends the run with an average of the weights, sampled after each epoch.

    Batch statistics are averaged too. The `val_` logs are of the weights that are being trained.

    Attributes:
        decay: For a moving average, the share that the old average keeps at each sample; it is
            the plain mean until that would keep more. `None` gives the plain mean throughout.
        every_steps: Sample at these steps in place of each epoch's end.
        skip_epochs: Take no samples in the first so many epochs.
        validate: Also evaluate the average after each epoch, for the logs `average_val_...`.
            `EarlyStopping` on one of them ends the run with the best average.
    """

    decay: float | None = None
    _: dataclasses.KW_ONLY
    every_steps: int | None = None
    skip_epochs: int = 0
    validate: bool = False

    def __post_init__(self) -> None:
        if self.decay is not None:
            number("decay", self.decay, 0, 1)
        whole("skip_epochs", self.skip_epochs, 0)
        check_periods(self)

    @property
    def _validates_as(self) -> str | None:
        return _AVERAGE if self.validate else None

    def on_run_start(self, event: Event) -> None:
        if self.validate and not event.setup.has_validation:
            raise ConfigError("AverageWeights(validate=True) needs data. Pass validation= to fit.")
        _refuse_rivals(self, event)

    def on_epoch_end(self, event: Event) -> None:
        super().on_epoch_end(event)
        if self.validate:
            logs = event.validate(_average(event.memory, event))
            event.log(**{f"{_AVERAGE}{name}": value for name, value in logs.items()})

    def _act(self, event: Event) -> None:
        if event.epoch + event.in_epoch <= self.skip_epochs:
            return
        memory, weights = event.memory, event.weights
        memory["samples"] = memory.get("samples", 0) + 1
        share = max(1 / memory["samples"], 1 - (self.decay or 1))
        old = memory.get("average", weights)
        memory["average"] = _blend(old, weights, share, event.setup.frozen)

    def on_run_end(self, event: Event) -> None:
        if "average" in event.memory:
            event.keep_weights(_average(event.memory, event))


@functools.partial(jax.jit, static_argnums=3)
def _blend(average: Any, weights: Any, share: Any, frozen: frozenset[tuple[str, str]]) -> Any:
    def leaf(path: Any, old: Any, new: Any) -> Any:
        if not is_float(new.dtype) or tuple(getattr(k, "key", k) for k in path[1:]) in frozen:
            return new
        # Blend in float32, as half precision would lose a small share. `old + (new - old) * share`
        # leaves a value that does not change exactly as it is.
        old, new = (x.astype(jax.numpy.promote_types(x.dtype, np.float32)) for x in (old, new))
        return jax.numpy.where(jax.numpy.isfinite(old), old + (new - old) * share, new)

    return jax.tree.map_with_path(leaf, average, weights)


def _cast_like(average: Any, latest: Any) -> Any:
    return average.astype(latest.dtype) if is_float(latest.dtype) else latest
