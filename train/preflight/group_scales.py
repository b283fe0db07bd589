"""Refuses a forecast in units for all series, from a past that was scaled for each by itself."""

import numpy as np

from axonal import nn
from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError
from axonal.data import Dataset
from axonal.data.dataset import pipeline
from axonal.nn.execution import fit_scalers
from axonal.nn.host_arrays import HostArray
from axonal.train.objective.objective import Objective

_MOST_RATIO = 10  # Of the spread of all groups to that of one.


def check(objective: Objective, schema: Schema, dataset: Dataset) -> None:
    """Raise if the errors that the large series cause would swamp a small one."""
    resident = pipeline(dataset).resident() if schema.windows else None
    graph = objective.model.graph
    for head in objective.heads if resident else ():
        ending = head.node.call and head.node.call.layer
        if not isinstance(ending, nn.Unstandardize) or ending.groups:
            continue
        for call in fit_scalers.grouped(graph):
            past, group = (graph.source(node) for node in call.inputs)
            columns = set(schema.inputs.get(past, ())) & set(schema.target_of(head.name))
            if not (resident and columns and group in schema.inputs):
                continue
            y = objective.part(resident.arrays.y, head, "y")[resident.ids]
            ratio = _spread_ratio(y.reshape(len(y), -1), resident.arrays.x[group][resident.ids])
            if ratio > _MOST_RATIO:
                raise ConfigError(
                    f"the past of {min(columns)!r} is scaled for each {schema.inputs[group][0]!r}, "
                    f"but the output has one scale for all,\nwhich is {ratio:,.0f} times that of "
                    "the smallest series. Its forecasts would be far off.\nUse axonal.Forecaster, "
                    "or end the graph in nn.UnstandardizeWindow()(forecast, past)."
                )


def _spread_ratio(y: HostArray, groups: HostArray) -> float:
    """The standard deviation of `(rows, columns)` over the least that any group has, but for 0."""
    order = np.argsort(groups.ravel(), kind="stable")
    parts = np.split(y[order], np.flatnonzero(np.diff(groups.ravel()[order])) + 1)
    spreads = np.array([part.std(0, np.float64) for part in parts])
    return float((y.std(0, np.float64) / np.where(spreads > 0, spreads, np.inf)).max())
