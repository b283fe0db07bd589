"""A figure of history, forecast and interval."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from axonal.codecs.number import NumberCodec
from axonal.core import figures
from axonal.core.errors import ConfigError, unknown
from axonal.core.extras import require
from axonal.nn.saving.container import FilePath
from axonal.predictor.answers import Answer, quantile_name

if TYPE_CHECKING:
    import pyarrow as pa
    from matplotlib.figure import Figure

    from axonal.data.trained import NewRows

_PANELS, _WINDOWS_SHOWN = 6, 3


def draw(
    answers: Sequence[Answer],
    rows: "NewRows",
    forecast: "pa.Table",
    groups: Any,
    path: FilePath | None,
) -> "Figure":
    """A panel for each group and each target that is a quantity."""
    targets = [
        (target.name, sorted(np.atleast_1d(answer.output.levels).tolist()))
        for answer in answers
        for target in answer.targets
        if answer.output.kind in ("values", "quantiles", "unknown")
        and isinstance(codec := rows.schema.codecs.get(target.name), NumberCodec)
        and codec.type == "number"
    ]
    if not targets:
        raise ConfigError("a plot needs a target of numbers, and this model forecasts classes.")
    observed = {name: rows.observations(name) for name, _ in targets}
    *group, _, _ = observed[targets[0][0]].column_names
    time = forecast.column_names[len(group) + 1]
    panels = [(title, *target) for title in _chosen(forecast, group, groups) for target in targets]
    grid_columns = min(2, len(panels))
    grid_rows = math.ceil(len(panels) / grid_columns)
    figure = figures.new_figure(shown=path is None)
    figure.set_size_inches(max(7.5, 5.5 * grid_columns), 3.1 * grid_rows)
    for number, (title, name, levels) in enumerate(panels, 1):
        past, ahead = (_of_group(table, group, title) for table in (observed[name], forecast))
        past = past[-_WINDOWS_SHOWN * max(rows.codec.length, len(ahead)) :]
        axes = figure.add_subplot(grid_rows, grid_columns, number)
        axes.plot(_clock(past[-2]), past[-1].to_numpy(), color=figures.BLUE, label="history")
        _draw_forecast(axes, ahead.sort_by(time), time, name, levels)
        figures.style(axes, name if title is None else f"{title}: {name}", "")
        if hasattr(past[-2].type, "tz"):
            dates = require("matplotlib.dates", "plot")
            axes.xaxis.set_major_formatter(
                dates.ConciseDateFormatter(axes.xaxis.get_major_locator())
            )
        if number == 1:
            axes.legend(frameon=False)
    return figures.save(figure, path)


def _draw_forecast(axes: Any, ahead: "pa.Table", time: str, name: str, levels: list[float]) -> None:
    times, color = _clock(ahead[time]), figures.ORANGE
    for low, high in list(zip(levels, reversed(levels), strict=True))[: len(levels) // 2]:
        ends = [ahead[quantile_name(name, level)].to_numpy() for level in (low, high)]
        style = {"color": color, "alpha": 0.2, "label": f"{100 * (high - low):g}% interval"}
        if len(times) > 1:
            axes.fill_between(times, *ends, linewidth=0, **style)
        else:
            axes.vlines(times, *ends, linewidth=8, **style)
    if name in ahead.column_names or len(levels) == 1:
        line = name if name in ahead.column_names else quantile_name(name, levels[0])
        axes.plot(times, ahead[line].to_numpy(), color=color, marker="o", ms=3, label="forecast")


def _chosen(forecast: "pa.Table", group: Sequence[str], groups: Any) -> list[object]:
    if not group:
        if groups is not None:
            raise ConfigError("this history is one series, so it takes no groups=.")
        return [None]
    known = {str(title): title for title in forecast[group[0]].unique().to_pylist()}
    if groups is None:
        return list(known.values())[:_PANELS]
    chosen = [str(title) for title in np.atleast_1d(groups).tolist()]
    for title in chosen or [""]:
        if title not in known:
            raise ConfigError(f"there is no forecast for an {unknown('group', title, known)}")
    return [known[title] for title in chosen]


def _of_group(table: "pa.Table", group: Sequence[str], title: object) -> "pa.Table":
    compute = require("pyarrow.compute", "tables")
    return table.filter(compute.field(group[0]) == title) if group else table


def _clock(times: Any) -> Any:
    """Times as their own clock shows them."""
    zoned = getattr(times.type, "tz", None)
    return (
        require("pyarrow.compute", "tables").local_timestamp(times) if zoned else times
    ).to_numpy()
