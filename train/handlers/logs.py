"""Logs in CSV and JSON Lines files, which stay right when a run is resumed."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from axonal.core.atomic import local
from axonal.core.errors import ConfigError, brief
from axonal.core.report import inert
from axonal.train.events.event import Event
from axonal.train.events.handler import Handler, check_periods, if_periodic
from axonal.train.totals import Logs


@dataclasses.dataclass(frozen=True)
class _Log(Handler):
    """A row for each epoch, and for each period of steps or seconds if one is given.

    The memory has the size and checksum of what was written. A resumed run cuts the file back to
    that, since it repeats whatever came after its checkpoint.
    """

    path: str | os.PathLike[str]
    every_steps: int | None = None
    every_seconds: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ConfigError(f"{type(self).__name__} takes the path of a file, not {self.path!r}.")
        local(self.path)
        check_periods(self)

    def _header(self, names: list[str]) -> str:
        return ""

    def _row(self, names: list[str], values: Logs) -> str:
        raise NotImplementedError

    def on_run_start(self, event: Event) -> None:
        if not event.is_main:
            return
        event.scratch["names"] = ["event", "epoch", "step", *event.setup.log_names]
        header = self._header(event.scratch["names"]).encode()
        path = local(self.path)
        with reporting_failure(f"the log {os.fspath(self.path)}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            existing = path.read_bytes() if path.is_file() else b""
            kept = existing[: event.memory.get("size")]
            if "size" in event.memory:
                is_this_run = zlib.crc32(kept) == event.memory["crc"]
            else:
                is_this_run = event.step > 0  # A run that `state=` continues.
            if not (is_this_run and kept.startswith(header)):
                kept = b""
                if existing != header and existing:
                    path.rename(_unused(path))
            file = event.scratch["file"] = path.open("ab", buffering=0)
            if path.is_file():
                file.truncate(len(kept))
        event.memory.update(size=len(kept), crc=zlib.crc32(kept))
        self._write(event, b"" if kept else header)

    @if_periodic
    def on_step(self, event: Event) -> None:
        self._record(event, "step", event.epoch + 1)

    def on_epoch_end(self, event: Event) -> None:
        self._record(event, "epoch", event.epoch)

    def on_close(self, event: Event) -> None:
        if "file" in event.scratch:
            event.scratch["file"].close()

    def _record(self, event: Event, kind: str, epoch: int) -> None:
        if event.is_main:
            values = {**event.logs, "event": kind, "epoch": epoch, "step": event.step}
            self._write(event, self._row(event.scratch["names"], values).encode())

    def _write(self, event: Event, data: bytes) -> None:
        with reporting_failure(f"the log {os.fspath(self.path)}"):
            rest = data
            while rest:
                rest = rest[event.scratch["file"].write(rest) :]
        memory = event.memory
        memory.update(size=memory["size"] + len(data), crc=zlib.crc32(data, memory["crc"]))


class CSVLog(_Log):
    """Writes the logs to a CSV file, after each epoch and every `every_steps` or `every_seconds`.

    The columns are `event` (`epoch` or `step`), `epoch`, `step` and the logs. A file left by
    another run is renamed, as in `log.1.csv`.
    """

    def _header(self, names: list[str]) -> str:
        return _line(map(inert, names))

    def _row(self, names: list[str], values: Logs) -> str:
        return _line(values.get(name, "") for name in names)


class JSONLog(_Log):
    """Writes the logs as JSON Lines, after each epoch and every `every_steps` or `every_seconds`.

    Each line has `event` (`epoch` or `step`), `epoch`, `step` and the logs, with `null` for a value
    that is not finite. A file left by another run is renamed, as in `log.1.jsonl`.
    """

    def _row(self, names: list[str], values: Logs) -> str:
        return json.dumps({name: _finite(values[name]) for name in names if name in values}) + "\n"


@contextlib.contextmanager
def reporting_failure(target: str) -> Iterator[None]:
    """Turn an `OSError` into the error "cannot write <target>"."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {target} ({brief(error)}).") from None


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()


def _finite(value: object) -> object:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _unused(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())
