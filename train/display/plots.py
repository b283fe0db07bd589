"""The figures of a run's history and of a study."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.core.errors import ConfigError
from axonal.core.figures import BLUE, ORANGE, style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SETTINGS_SHOWN, _CURVES_SHOWN = 20, 6


def draw_history(
    figure: "Figure",
    epochs: Sequence[int],
    columns: Mapping[str, Sequence[Any]],
    names: Sequence[str] = (),
    until: int | None = None,
    kept: int | None = None,
) -> None:
    """Draw a panel for each log, up to the epoch `until` if given, with a line at epoch `kept`."""
    numbers = {n: np.array(c, float) for n, c in columns.items() if not any(map(np.ndim, c))}
    if lists := [name for name in names if name not in numbers]:
        raise ConfigError(f"the log {lists[0]!r} is not one number per epoch, so it has no curve.")
    panels = list(dict.fromkeys(name.removeprefix("val_") for name in names or numbers))
    across = 2 if len(panels) == 4 else max(1, min(3, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure.set_size_inches(max(5.6, 4.2 * across), 3.3 * down)
    for place, name in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place)
        curves = (name, "training", BLUE), (f"val_{name}", "validation", ORANGE)
        drawn = []
        for key, label, color in curves:
            if key in numbers and (finite := np.isfinite(numbers[key])).any():
                x, y = np.array(epochs)[finite], numbers[key][finite]
                marker = "o" if len(x) <= 30 else None
                axes.plot(x, y, color=color, marker=marker, ms=3.5, label=f"{label} {y[-1]:.4g}")
                drawn.extend(y)
        if kept and kept in epochs:
            axes.axvline(kept, color="0.4", linestyle="--", lw=1, label=f"kept epoch {kept}")
        style(axes, name, "epoch")
        axes.locator_params("x", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        if until and epochs:
            margin = max(0.3, (until - epochs[0]) * 0.03)
            axes.set_xlim(epochs[0] - margin, until + margin)
        if drawn:
            axes.legend(frameon=False)
            # A fall by orders of magnitude would flatten the part that matters.
            if min(drawn) > 0 and max(drawn) > 50 * min(drawn):
                axes.set_yscale("log")


def draw_study(
    figure: "Figure", name: str, settings: Sequence[tuple[str, list[float], list[list[float]]]]
) -> None:
    """Draw the first settings, each given as its label, its members' scores and their curves."""
    shown = settings[:_SETTINGS_SHOWN]
    figure.set_size_inches(11, max(3.3, 1.2 + 0.28 * len(shown)))
    scores, curves = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for place, (_, values, histories) in enumerate(shown):
        color = f"C{place}" if place < _CURVES_SHOWN else "0.5"
        scores.plot(values, [place] * len(values), "o", color=color, ms=4, alpha=0.4)
        scores.plot(np.mean(values), place, "|", color=color, ms=14, mew=2.5)
        if place < _CURVES_SHOWN:
            # The mean ends with the first member to stop, or it would be one of the others alone.
            mean = np.mean([h[: min(map(len, histories))] for h in histories], 0)
            curves.plot(range(1, len(mean) + 1), mean, color=color, marker="." * (len(mean) < 30))
    scores.set_yticks(range(len(shown)), [label for label, _, _ in shown], parse_math=False)
    scores.set_ylim(len(shown) - 0.5, -0.5)
    style(scores, f"{name} of each member, and the mean", "")
    style(curves, f"mean {name}", "epoch")
    curves.locator_params("x", steps=None, integer=True, min_n_ticks=1)
