"""Curves to watch while a run goes on: in TensorBoard, in a notebook or in an image file."""

import dataclasses
import importlib
import os
import time
from collections.abc import Sequence
from typing import Any

from axonal.core import figures
from axonal.core.atomic import local
from axonal.core.errors import ConfigError, unknown, warn
from axonal.core.extras import require
from axonal.train.display import plots
from axonal.train.events.event import Event
from axonal.train.events.handler import Handler, check_periods, if_periodic
from axonal.train.handlers.logs import reporting_failure


@dataclasses.dataclass(frozen=True)
class TensorBoard(Handler):
    """Writes the logs for TensorBoard, against the step: as `epoch/loss` and so on after each
    epoch, and as `step/loss` every `every_steps` or `every_seconds`.

    A resumed run has TensorBoard drop what was written after its checkpoint. A new run does the
    same to an earlier run's curves, whose file stays, so give each run a directory of its own.
    """

    directory: str | os.PathLike[str]
    every_steps: int | None = None
    every_seconds: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | os.PathLike):
            raise ConfigError(f"TensorBoard takes the path of a folder, not {self.directory!r}.")
        local(self.directory)
        check_periods(self)

    def on_run_start(self, event: Event) -> None:
        records = require("tensorboard.summary.writer.record_writer", "tensorboard")
        event.scratch["protos"] = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        if not event.is_main:
            return
        directory = local(self.directory)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        with reporting_failure(f"to {os.fspath(self.directory)}"):
            directory.mkdir(parents=True, exist_ok=True)
            file = (directory / f"events.out.tfevents.{seconds}.{nanoseconds:09d}").open("xb")
        event.scratch["writer"] = records.RecordWriter(file)
        self._write(event, file_version="brain.Event:2")
        self._write(event, step=event.step + 1, session_log={"status": "START"})

    @if_periodic
    def on_step(self, event: Event) -> None:
        self._scalars(event, "step")

    def on_epoch_end(self, event: Event) -> None:
        self._scalars(event, "epoch")

    def on_close(self, event: Event) -> None:
        if "writer" in event.scratch:
            event.scratch["writer"].close()

    def _scalars(self, event: Event, group: str) -> None:
        if event.is_main:
            values = [
                {"tag": f"{group}/{name}", "simple_value": value}
                for name, value in event.logs.items()
                if isinstance(value, float)
            ]
            self._write(event, step=event.step, summary={"value": values})

    def _write(self, event: Event, **fields: Any) -> None:
        record = event.scratch["protos"].Event(wall_time=time.time(), **fields)
        with reporting_failure(f"to {os.fspath(self.directory)}"):
            event.scratch["writer"].write(record.SerializeToString())
            event.scratch["writer"].flush()


class LivePlot(Handler):
    """Redraws the history as it grows, in a notebook's cell or in an image file.

    Args:
        names: The logs to draw. By default, all that are numbers.
        path: An image file to keep up to date.
    """

    def __init__(self, *names: str, path: str | os.PathLike[str] | None = None) -> None:
        self.names: Sequence[str] = names
        self.path = None if path is None else local(path)

    def on_run_start(self, event: Event) -> None:
        require("matplotlib.figure", "plot")
        known = event.setup.log_names
        for name in self.names:
            if name not in known:
                raise ConfigError(f"LivePlot: {unknown('log', name, known)}")
        visible = self.path is not None or figures.in_notebook()
        if not visible:
            warn("LivePlot shows nothing outside a notebook; pass path=.")
        event.scratch.update(active=visible and event.is_main, due=0.0)
        if event.scratch["active"] and figures.in_notebook():
            # Reserve the output area now, or the plot would appear between two epochs' lines.
            display = importlib.import_module("IPython.display").display
            event.scratch["handle"] = display({"text/plain": ""}, raw=True, display_id=True)

    def on_epoch_end(self, event: Event) -> None:
        if event.scratch["active"] and (began := time.monotonic()) >= event.scratch["due"]:
            self._draw(event, event.setup.epochs)
            # Drawing takes at most a tenth of the time.
            event.scratch["due"] = began + 10 * (time.monotonic() - began)

    def on_run_end(self, event: Event) -> None:
        if event.scratch["active"]:
            self._draw(event, None)

    on_interrupt = on_run_end

    def _draw(self, event: Event, until: int | None) -> None:
        history, figure = event.history, figures.new_figure(shown=False)
        plots.draw_history(figure, history.epochs, history, self.names, until, history.kept_epoch)
        figures.save(figure, self.path)
        if figures.in_notebook():
            image = importlib.import_module("IPython.display").Image(figures.png(figure))
            event.scratch["handle"].update(image)
