"""The progress display: a bar in a terminal or notebook, and one plain line per epoch anywhere."""

import contextlib
import importlib.util
import math
import shutil
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from axonal.core.figures import in_notebook
from axonal.core.report import printable
from axonal.train.totals import Logs

_REFRESH_SECONDS = 0.1
_BAR_WIDTH = 20
_AROUND_BAR = len("  100% || 00:00:00 left ")


class Display:
    """Shows a run's progress on standard output."""

    def __init__(self, enabled: bool, device: str, epochs: int, steps: int | None) -> None:
        self._enabled, self._device, self._epochs, self._steps = enabled, device, epochs, steps
        self._bar: Any = None
        self._live = enabled and _is_watched()
        self._widget = self._live and _has_widgets()
        self._drawn_at, self._timed_from = 0.0, 0.0
        self._seconds, self._timed_steps = 0.0, 0

    def start_epoch(self) -> None:
        """Bring the bar back, and start to time the steps."""
        self._redraw()
        self._timed_from = time.perf_counter()

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """A stretch, such as compilation, that does not count for the steps per second."""
        began = time.perf_counter()
        yield
        self._timed_from += time.perf_counter() - began

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """An untimed stretch in which others may print."""
        with self.untimed():
            self._hide()
            yield
            self._redraw()

    def advance(self, epoch: int, batch: int, steps: int, logs: Callable[[], Logs]) -> None:
        """Note that `steps` more were done, which brings the run to this batch."""
        now = time.perf_counter()
        self._seconds += now - self._timed_from
        self._timed_steps += steps
        self._timed_from = now
        if not self._live or time.monotonic() - self._drawn_at < _REFRESH_SECONDS:
            return
        self._drawn_at = time.monotonic()
        done = epoch * self._steps + batch if self._steps else batch
        title, facts = self._title(epoch), [*_show(logs()), self._rate()]
        # The bar keeps its width, and the facts that do not fit beside it are left out.
        room = min(self._width(), 120) - len(title) - _AROUND_BAR - _BAR_WIDTH * bool(self._steps)
        while facts and len("  ".join(facts)) > room:
            facts.pop()
        if self._bar is None:
            self._bar = _open(self._steps and self._steps * self._epochs, done)
        self._bar.n, self._bar.desc, self._bar.unit = done, title, "  ".join(facts)
        self._bar.refresh()

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        """Print the line of the epoch that has just ended, counted from 0.

        The bar stays away until `start_epoch`, so that handlers can print lines of their own.
        """
        self._hide()
        if self._enabled:
            title, width = self._title(epoch), self._width()
            lines = [title]
            for fact in _show(logs):
                if len(lines[-1]) + 2 + len(fact) > width:
                    lines.append(" " * len(title))
                lines[-1] += f"  {fact}"
            rate = f"  {self._rate()}" if self._timed_steps else ""
            # The steps per second are shown only if they fit on the last line.
            print("\n".join(lines) + rate * (len(lines[-1] + rate) <= width), flush=True)
        self._seconds, self._timed_steps = 0.0, 0

    def _hide(self) -> None:
        if self._bar is not None and not self._widget:
            self._bar.clear()

    def _redraw(self) -> None:
        if self._bar is not None and not self._widget:
            self._bar.refresh()

    def close(self) -> None:
        """Take the bar away."""
        _close(self._bar)
        self._bar = None

    def _width(self) -> float:
        """A terminal's columns. Elsewhere, lines may be of any length."""
        terminal = self._live and not in_notebook()
        return shutil.get_terminal_size().columns if terminal else math.inf

    def _title(self, epoch: int) -> str:
        return f"{self._device} epoch {epoch + 1:>{len(str(self._epochs))}}/{self._epochs}"

    def _rate(self) -> str:
        rate = self._timed_steps / max(self._seconds, 1e-9)
        return f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"


class StudyBar:
    """One bar for all the members of a study or, where nobody watches, a line for each tenth."""

    def __init__(self, enabled: bool, device: str, members: int, resumed: int) -> None:
        self._enabled, self._device, self._members = enabled, device, members
        self._shares: dict[Hashable, float] = {}
        self._failed: set[Hashable] = set()
        self._total_share, self._finished = 0.0, 0
        self._drawn_at = 0.0
        self._tenths = 10 * resumed // members
        if enabled and resumed:
            print(f"Resumed with {resumed} of {members} members.", flush=True)
        self._bar = _open(members, resumed) if enabled and _is_watched() else None

    def advance(self, member: Hashable, share: float, failed: bool) -> None:
        """Note what share of its training a member has completed."""
        before, self._shares[member] = self._shares.get(member, 0), share
        self._total_share += share - before
        self._finished += before < 1 <= share
        if failed:
            self._failed.add(member)
        digits = len(str(self._members))
        title = f"{self._device} members {self._finished:>{digits}}/{self._members}"
        facts = f"{len(self._failed)} diverged" * bool(self._failed)
        if self._bar is not None and time.monotonic() - self._drawn_at >= _REFRESH_SECONDS:
            self._drawn_at = time.monotonic()
            self._bar.n, self._bar.desc = min(self._total_share, self._members), title
            self._bar.unit = facts
            self._bar.refresh()
        elif self._bar is None and (tenths := 10 * self._finished // self._members) > self._tenths:
            self._tenths = tenths
            if self._enabled:
                print(f"{title}  {facts}".rstrip(), flush=True)

    def close(self) -> None:
        """Take the bar away."""
        _close(self._bar)


def _is_watched() -> bool:
    return in_notebook() or bool(sys.stdout and sys.stdout.isatty())


def _has_widgets() -> bool:
    return in_notebook() and importlib.util.find_spec("ipywidgets") is not None


def _open(total: int | None, done: int) -> Any:
    tqdm = importlib.import_module("tqdm.notebook" if _has_widgets() else "tqdm.std").tqdm
    bar = "{bar}" if _has_widgets() else f"|{{bar:{_BAR_WIDTH}}}|"
    # The facts go in `unit`, as tqdm puts a comma before a postfix.
    known = f"{{desc}}  {{percentage:3.0f}}% {bar} {{remaining}} left  {{unit}}"
    return tqdm(
        total=total,
        initial=done,
        unit="",
        file=sys.stdout,
        leave=False,
        dynamic_ncols=not in_notebook(),
        bar_format=known if total else "{desc}  step {n}  {unit}",
    )


def _close(bar: Any) -> None:
    if bar is not None:
        if _has_widgets():
            bar.n = bar.total or 0  # An unfinished widget stays on show, in red.
        bar.close()


def _show(logs: Logs) -> list[str]:
    return [printable(f"{n} {value:.4g}") for n, value in logs.items() if isinstance(value, float)]
