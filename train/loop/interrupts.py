"""Ctrl-C and SIGTERM, held back while the state is in flight."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Interrupts:
    """Delivers a signal at once, unless inside `held()`: then at its end, or on a second signal."""

    def __init__(self, *, terminate: bool) -> None:
        self._signals = [signal.SIGINT, *[signal.SIGTERM] * terminate]
        self._previous: dict[signal.Signals, Any] = {}
        self._depth = 0
        self._pending: int | None = None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A stretch that a first signal does not break into."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self._pending is not None and not self._depth:
            self._deliver(self._pending, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A signal to the process group ends a loader's workers too. PyTorch would then raise from
        # its handler of SIGCHLD, in the middle of the last checkpoint.
        child = getattr(signal, "SIGCHLD", None)
        if child and child not in self._previous and callable(signal.getsignal(child)):
            self._previous[child] = signal.signal(child, lambda *_: None)
        if self._depth and self._pending is None:
            self._pending = number
        else:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        self._pending = None
        previous = self._previous[signal.Signals(number)]
        if callable(previous):
            previous(number, frame)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
