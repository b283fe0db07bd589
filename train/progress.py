"""The progress display: a bar in a terminal or notebook, and one plain line per epoch anywhere."""

import importlib.util
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from axonal.report import printable

_REFRESH_SECONDS = 0.1


class Display:
    """Shows a run's progress on standard output."""

    def __init__(self, enabled: bool, device: str, epochs: int, steps: int | None) -> None:
        self._enabled, self._device, self._epochs, self._steps = enabled, device, epochs, steps
        self._bar: Any = None
        self._live = enabled and (_in_notebook() or sys.stdout.isatty())
        self._drawn = 0.0
        self._seconds, self._counted = 0.0, 0

    def advance(
        self,
        epoch: int,
        batch: int,
        steps: int,
        seconds: float,
        logs: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Note that `steps` more were done in `seconds`, which brings the run to this batch."""
        self._seconds, self._counted = self._seconds + seconds, self._counted + steps
        if not self._live or time.monotonic() - self._drawn < _REFRESH_SECONDS:
            return
        self._drawn = time.monotonic()
        done = epoch * self._steps + batch if self._steps else batch
        self._bar = self._bar or self._open(done)
        self._bar.n = done
        self._bar.set_description_str(self._title(epoch), refresh=False)
        self._bar.set_postfix_str(f"{_show(logs())}  {self._rate()}")

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        """Print the line of the epoch that has just ended, counted from 0."""
        line = f"{self._title(epoch)}  {_show(logs)}  {self._rate()}"
        self._seconds, self._counted = 0.0, 0
        if self._bar is not None:
            self._bar.write(line, file=sys.stdout)
        elif self._enabled:
            print(line, flush=True)

    def close(self) -> None:
        """Take the bar away."""
        if self._bar is not None:
            self._bar.close()

    def _title(self, epoch: int) -> str:
        return f"{self._device} epoch {epoch + 1:>{len(str(self._epochs))}}/{self._epochs}"

    def _rate(self) -> str:
        rate = self._counted / max(self._seconds, 1e-9)
        return f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"

    def _open(self, done: int) -> Any:
        widgets = _in_notebook() and importlib.util.find_spec("ipywidgets")
        tqdm = importlib.import_module("tqdm.notebook" if widgets else "tqdm.std").tqdm
        layout = "{desc} |{bar}| {remaining}{postfix}" if self._steps else "{desc} {n}{postfix}"
        total = self._steps and self._steps * self._epochs
        return tqdm(
            total=total,
            initial=done,
            file=sys.stdout,
            leave=False,
            dynamic_ncols=True,
            bar_format=layout,
        )


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _show(logs: Mapping[str, Any]) -> str:
    numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
    return printable("  ".join(f"{name} {value:.4g}" for name, value in numbers.items()))
