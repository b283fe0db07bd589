"""The handler that saves a run."""

import contextlib
import dataclasses
import math
import os
import time
from pathlib import Path

from axonal.core.errors import CheckpointError
from axonal.core.guidance import guided
from axonal.core.options import whole
from axonal.train.checkpoints import contents, store
from axonal.train.events.event import Event, run_of
from axonal.train.events.handler import Handler, Stage, check_periods, if_periodic
from axonal.train.handlers.monitor import Mode, Monitor

_PAUSE_SECONDS = 10.0


@guided
@dataclasses.dataclass(frozen=True)
class Checkpoint(Handler):
    """Saves the run in the background, so that `fit(resume=directory)` can continue it exactly.

    It saves after each epoch, unless a period is given, and always at the run's end, on Ctrl-C
    and on SIGTERM.

    Attributes:
        directory: Where to save. It must not hold the checkpoints of another run.
        every_steps: Save after each multiple of this many steps.
        keep: How many of the latest checkpoints stay; `None` keeps all.
        every_seconds: Save about this often.
        monitor: Also save whenever this log is at its best, and keep the best checkpoint.
        mode: Whether the best is the `"min"` or the `"max"`. By default, the name decides.
    """

    directory: str | os.PathLike[str]
    every_steps: int | None = None
    keep: int | None = 3
    _: dataclasses.KW_ONLY
    every_seconds: float | None = None
    monitor: str | None = None
    mode: Mode = None
    _stage = Stage.SAVES

    def __post_init__(self) -> None:
        store.as_directory("directory", self.directory)
        check_periods(self)
        if self.keep is not None:
            whole("keep", self.keep)
        if self.monitor is not None:
            Monitor(self.monitor, self.mode)

    def on_run_start(self, event: Event) -> None:
        resumed_from, memory = event.setup.resumed_from, event.memory
        directory = store.as_directory("directory", self.directory)
        folders = store.folders(directory)
        if folders and not (
            resumed_from and _saved_run_id(folders) == run_of(event).progress.run_id
        ):
            raise CheckpointError(
                f"{directory} holds the checkpoints of another run (the latest is "
                f"{folders[0].name}).\nPass resume={os.fspath(self.directory)!r} to continue that "
                "run, or choose another directory."
            )
        if memory.get("folder") not in [folder.name for folder in folders]:
            memory.clear()
        if self.monitor:
            Monitor(self.monitor, self.mode).start(event)
        event.scratch["writer"] = store.Writer(directory, event.is_main)
        event.scratch["saved"] = _position(event) if resumed_from == directory else None
        event.all_hosts()  # No host saves before the first has cleared the directory of leftovers.

    @if_periodic
    def on_step(self, event: Event) -> None:
        # A training log is only the mean of the epoch so far, so it cannot be the best yet.
        self._note_if_best(event, comparable=self.monitor not in event.setup.training_names)
        self._save(event)

    def on_epoch_end(self, event: Event) -> None:
        event.scratch["writer"].check()
        is_periodic = self.every_steps or self.every_seconds
        # A loader that shuffles can only resume between epochs.
        needs_epoch_start = event.setup.has_loader and _is_time_to_save(event)
        if self._note_if_best(event, comparable=True) or not is_periodic or needs_epoch_start:
            self._save(event)

    def on_run_end(self, event: Event) -> None:
        if event.scratch["saved"] != _position(event):
            self._save(event)

    on_interrupt = on_run_end

    def on_close(self, event: Event) -> None:
        if "writer" in event.scratch:
            event.scratch["writer"].close()

    def _note_if_best(self, event: Event, *, comparable: bool) -> bool:
        if not (self.monitor and comparable and self.monitor in event.logs):
            return False
        if best := Monitor(self.monitor, self.mode).improved(event.logs, event.memory):
            event.memory["folder"] = event.scratch["writer"].next_name(event.step)
        return best

    def _save(self, event: Event) -> None:
        # Earlier copies of the state go before the next is made.
        event.scratch.pop("held", None)
        event.scratch["writer"].wait()
        self._write(event, *self._pack(event))
        event.scratch["saved"] = _position(event)

    def _pack(self, event: Event) -> tuple[contents.Packer, store.Manifest]:
        packer, manifest = contents.pack(
            run_of(event).progress, event.snapshot(), event.setup.frozen
        )
        return packer, manifest | {"best": event.memory.get("folder")} | run_of(event).describe()

    def _write(self, event: Event, packer: contents.Packer, manifest: store.Manifest) -> None:
        event.scratch["writer"].wait()
        event.all_hosts()  # If one host's save has failed, all stop here.
        event.scratch["writer"].save(packer.arrays(), packer.frozen, manifest, self.keep)
        if not manifest["batch"]:
            event.scratch["epoch saved at"] = time.monotonic()


@dataclasses.dataclass(frozen=True)
class PacedCheckpoint(Checkpoint):
    """The handler that `resume=` adds. It saves after an epoch, unless it has just saved.

    An epoch that it skips is held in memory, and written if the run then fails. A large state is
    not held while the previous save is under way, as that would take a second copy.
    """

    every_seconds: float | None = dataclasses.field(default=600, kw_only=True)

    def on_epoch_end(self, event: Event) -> None:
        event.scratch["writer"].check()
        if _is_time_to_save(event):
            self._save(event)
        # After a failure, hosts can no longer write together.
        elif event.setup.hosts == 1 and not event.scratch["writer"].is_busy:
            event.scratch.pop("held", None)
            event.scratch["held"] = self._pack(event)

    def on_close(self, event: Event) -> None:
        try:
            if "held" in event.scratch:
                self._write(event, *event.scratch["held"])
        finally:
            super().on_close(event)


def _is_time_to_save(event: Event) -> bool:
    """Whether the last save at an epoch's end, if there was one, is some seconds old."""
    waited = time.monotonic() - event.scratch.get("epoch saved at", -math.inf)
    return event.all_hosts(waited >= _PAUSE_SECONDS)


def _position(event: Event) -> tuple[int, ...]:
    progress = run_of(event).progress
    return event.step, event.epoch, progress.in_epoch, progress.stop_epoch, progress.finished


def _saved_run_id(folders: list[Path]) -> object:
    for folder in folders:
        with contextlib.suppress(store.Damaged):
            return store.read_manifest(folder)["run"]
    return None
