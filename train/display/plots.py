"""Figures of a run. Matplotlib is imported on use."""

import io
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.atomic import replacing
from axonal.errors import ConfigError, brief
from axonal.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE = "#0072b2", "#d55e00"


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def new_figure(*, shown: bool) -> "Figure":
    """An empty figure. Only one that is to be shown joins pyplot, which keeps it alive."""
    if shown and not in_notebook():
        make = require("matplotlib.pyplot", "plot").figure
    else:
        make = require("matplotlib.figure", "plot").Figure
    figure: Figure = make(layout="constrained")
    if shown and in_notebook():
        # As a cell's value, a figure of pyplot's would appear twice, and a plain one not at all.
        vars(figure)["_repr_png_"] = lambda: png(figure)
    return figure


def png(figure: "Figure") -> bytes:
    """A figure as an image."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def save(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Write a figure, if there is a path, so that a viewer never sees half of it."""
    if path is not None:
        try:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write the plot to {path} ({brief(error)}).") from None
    return figure


def style(axes: Any, title: str, xlabel: str) -> None:
    """The look that all plots share."""
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", parse_math=False)
    axes.set_xlabel(xlabel)
    axes.grid(color="0.9", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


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
    ticker = require("matplotlib.ticker", "plot")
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
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        if until and epochs:
            margin = max(0.3, (until - epochs[0]) * 0.03)
            axes.set_xlim(epochs[0] - margin, until + margin)
        if drawn:
            axes.legend(frameon=False)
            # A fall by orders of magnitude would flatten the part that matters.
            if min(drawn) > 0 and max(drawn) > 50 * min(drawn):
                axes.set_yscale("log")
