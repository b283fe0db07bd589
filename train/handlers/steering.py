"""Handlers that change the course of a run."""

import dataclasses
import datetime
import time
from typing import Any

import jax
import numpy as np

from axonal.data.batch import whole
from axonal.errors import ConfigError, warn
from axonal.guidance import guided
from axonal.nn.precision import is_float
from axonal.report import printable
from axonal.train.events import Event, Handler
from axonal.train.events.handler import Stage, check_periods, if_periodic
from axonal.train.handlers.monitor import Mode, Monitor
from axonal.train.options import number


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


def _warn_of_rivals(handler: Handler, event: Event) -> None:
    """Several handlers may choose the final weights, but only the last one's stay."""
    choosers = [
        other
        for other in event.setup.handlers
        if isinstance(other, AverageWeights)
        or (isinstance(other, EarlyStopping) and other.restore_best)
    ]
    if len(choosers) > 1 and choosers[-1] is handler:
        names = [type(other).__name__ for other in choosers]
        warn(
            f"{' and '.join(names)} each choose the run's final weights, and only those of the "
            f"last, {names[-1]}, are kept.\nPass restore_best=False to EarlyStopping to let it "
            "only stop the run, or leave one of them out."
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
        _warn_of_rivals(self, event)

    def _act(self, event: Event) -> None:
        memory = event.memory
        if Monitor(self.monitor, self.mode, self.min_delta).improved(event.logs, event.memory):
            memory["weights"] = event.weights if self.restore_best else None
            memory.update(epoch=event.epoch + event.in_epoch, step=event.step)
        elif memory["waited"] >= self.patience:
            memory["stopped"] = True
            event.stop_run()

    def on_run_end(self, event: Event) -> None:
        memory, said = event.memory, []
        unit = "step" if self.every_steps else "epoch"
        if memory.get("stopped"):
            now, waited = getattr(event, unit), memory["waited"]
            checks = f"{waited} {'check' if self.every_steps else 'epoch'}{'s' * (waited != 1)}"
            said.append(f"Stopped early at {unit} {now}: no better {self.monitor} in {checks}.")
        if self.restore_best and memory.get("weights") is not None:
            # A checkpoint of the first release does not say when the best was.
            event.keep_weights(
                memory["weights"], epoch=memory.get("epoch"), step=memory.get("step")
            )
            best = f"weights of {unit} {memory[unit]}" if unit in memory else "best weights"
            if memory.get("step") != event.step and memory["best"] is not None:
                said.append(f"Kept the {best}, with {self.monitor} {memory['best']:.4g}.")
        if said and event.setup.shows_progress:
            print(printable(" ".join(said)), flush=True)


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
        number("min_scale", self.min_scale, 0, 1, on=True)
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
        improved = Monitor(self.monitor, self.mode, self.min_delta).improved(
            event.logs, event.memory
        )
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
        self.seconds = (
            seconds.total_seconds() if isinstance(seconds, datetime.timedelta) else seconds
        )
        number("seconds", self.seconds, 0)
        self.every_seconds = min(1.0, self.seconds / 20)

    def on_run_start(self, event: Event) -> None:
        event.scratch["deadline"] = time.monotonic() + self.seconds

    def on_step(self, event: Event) -> None:
        if event.all_hosts(time.monotonic() >= event.scratch["deadline"]):
            event.stop_run(resumable=True)

    on_epoch_end = on_step


@dataclasses.dataclass(frozen=True)
class AverageWeights(_Periodic):
    """Ends the run with an average of the weights, sampled after each epoch.

    Batch statistics are averaged too. Validation sees the weights that are being trained.

    Attributes:
        decay: For a moving average, the share that the old average keeps at each sample; it is
            the plain mean until that would keep more. `None` gives the plain mean throughout.
        every_steps: Sample at these steps in place of each epoch's end.
        skip_epochs: Take no samples in the first so many epochs.
    """

    decay: float | None = None
    _: dataclasses.KW_ONLY
    every_steps: int | None = None
    skip_epochs: int = 0

    def __post_init__(self) -> None:
        if self.decay is not None:
            number("decay", self.decay, 0, 1)
        whole("skip_epochs", self.skip_epochs, 0)
        check_periods(self)

    def on_run_start(self, event: Event) -> None:
        _warn_of_rivals(self, event)

    def _act(self, event: Event) -> None:
        if event.epoch + event.in_epoch <= self.skip_epochs:
            return
        memory, weights = event.memory, event.weights
        memory["samples"] = memory.get("samples", 0) + 1
        share = max(1 / memory["samples"], 1 - (self.decay or 1))
        memory["average"] = _blend(memory.get("average", weights), weights, share)

    def on_run_end(self, event: Event) -> None:
        if "average" in event.memory:
            event.keep_weights(jax.tree.map(_like, event.memory["average"], event.weights))


@jax.jit
def _blend(average: Any, weights: Any, share: Any) -> Any:
    def leaf(old: Any, new: Any) -> Any:
        if not is_float(new.dtype):
            return new
        # Blend in float32, as half precision would lose a small share. `old + (new - old) * share`
        # leaves a frozen weight exactly as it is.
        old, new = (x.astype(jax.numpy.promote_types(x.dtype, np.float32)) for x in (old, new))
        return jax.numpy.where(jax.numpy.isfinite(old), old + (new - old) * share, new)

    return jax.tree.map(leaf, average, weights)


def _like(average: Any, latest: Any) -> Any:
    return average.astype(latest.dtype) if is_float(latest.dtype) else latest
