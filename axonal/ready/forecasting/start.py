"""What the untrained network forecasts: exponential smoothing, and a regression on top."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from axonal import data, nn
from axonal.codecs.encoding import schema_of
from axonal.nn.host_arrays import HostArray
from axonal.predictor.features import input_nodes
from axonal.ready.forecasting import network, regression, smoothing
from axonal.ready.forecasting.stretches import Sample

_NORMAL_SPREAD = 1.48  # A normal distribution's deviation, over its median absolute error.
_LEAST_SPREAD = 0.01
_MOST_VALUES = 1 << 25  # Of the known columns, in all windows of a regression.


class _Scaled(NamedTuple):
    """A sample's windows and targets in each window's own units, and the targets that count."""

    windows: HostArray
    targets: HostArray
    counts: HostArray


def smoothed(sample: Sample, season: int) -> network.Start:
    """The smoothing that suits the windows best, and the spread of its errors."""
    windows, targets, counts = _scaled(sample)
    matrix = smoothing.best(windows, targets, counts, season)
    spread = _spread(np.abs(windows @ matrix - targets), counts)
    changes = np.abs(windows[:, season:] - windows[:, :-season]).mean(1)[counts.any(1)]
    change = max(float(np.median(changes)), _LEAST_SPREAD) if changes.size else 1.0
    return network.Start(matrix, spread, season, change)


def with_effects(start: network.Start, sample: Sample, precision: str) -> network.Start:
    """The same, with the effects that explain the smoothing's errors in this sample."""
    dataset, (length, horizon) = sample.dataset, start.smoothing.shape
    schema = schema_of(dataset.encoding)
    assert schema
    if not (known := network.known_columns(input_nodes(dataset), schema, horizon)):
        return start
    size = len(sample.ids) * (length + horizon) * int(known.shape[-1] or 1)
    sample = replace(sample, ids=sample.ids[:: math.ceil(size / _MOST_VALUES)])
    model = nn.Model(known, precision)
    x = next(iter(sample.dataset.batch(len(sample.ids)))).x
    x = {name: x[name] for name in model.graph.inputs}
    values = model.predict(model.adapt(model.init(), data.from_arrays(x)), x)
    # The smoothing carries on what the columns did to the window, so only the rest is new.
    features = values[:, length:] - start.smoothing.T @ values[:, :length]
    windows, targets, counts = _scaled(sample)
    in_time = np.argsort(sample.target_rows[counts], kind="stable")
    errors = targets - windows @ start.smoothing
    effects = regression.effects(features[counts][in_time], errors[counts][in_time])
    return start._replace(effects=effects[:, np.newaxis])


def _scaled(sample: Sample) -> _Scaled:
    series = sample.timeline.series
    past = np.ma.array(series.values[sample.past_rows], mask=~series.observed[sample.past_rows])
    mean, std = (np.asarray(moment(past, 1, keepdims=True)) for moment in (np.ma.mean, np.ma.std))
    has_scale = std > 1e-12 * np.abs(mean)
    windows, targets = (
        (series.values[rows] - mean) / np.where(has_scale, std, np.inf)
        for rows in (sample.past_rows, sample.target_rows)
    )
    # A forecast starts from a whole window where it can, so those decide.
    share = series.observed[sample.past_rows].mean(1, keepdims=True)
    counts = sample.counts[sample.target_rows] & has_scale & (share >= np.median(share))
    return _Scaled(windows, targets, counts)


def _spread(errors: HostArray, counts: HostArray) -> HostArray:
    """The standard deviation at each step, from absolute errors `(windows, horizon)`."""
    steps = np.flatnonzero(counts.any(0))
    if not steps.size:
        return np.ones(counts.shape[1])
    typical = [np.median(errors[counts[:, step], step]) for step in steps]
    # A far step has few errors, which may be small by luck.
    rising = np.maximum.accumulate(np.interp(range(counts.shape[1]), steps, typical))
    return np.asarray(np.maximum(_NORMAL_SPREAD * rising, _LEAST_SPREAD))
