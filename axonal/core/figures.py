"""Making, styling and saving figures. Matplotlib is imported on use."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from axonal.core.atomic import replacing
from axonal.core.errors import ConfigError, brief
from axonal.core.extras import require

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
