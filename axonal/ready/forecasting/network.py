"""The forecaster's graph: exponential smoothing, and a network that learns what that leaves."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from axonal import nn
from axonal.codecs.date import CALENDAR
from axonal.codecs.schema import Schema
from axonal.codecs.window import NEVER_NEGATIVE, OBSERVED
from axonal.nn.host_arrays import HostArray

FROZEN = "fixed_*"
_HIDDEN, _DROPOUT = (256, 256), 0.3
_STEP_FEATURES, _STEP_HIDDEN = 4, 32
_CATEGORY_FEATURES, _MOST_ONE_HOT = 4, 16
_MOST_RECENT_STEPS, _MOST_RECENT_VALUES = 24, 256
_COVARIATE_DROPOUT = 0.2
_SOFT_LIMIT = 4
_TINY = 1e-9
_PRIOR_PAIRS, _FEW_VALUES = 2, 6


class Start(NamedTuple):
    """What the untrained graph forecasts, in each window's own units.

    Attributes:
        smoothing: `(length, horizon)`, from a window to the median.
        spread: `(horizon,)`, the standard deviation about that.
        season: The steps of a season, or 1.
        change: A window's usual mean absolute change in one season.
        effects: `(features, 1)`, the effect on the target of each feature of `known_columns`.
    """

    smoothing: HostArray
    spread: HostArray
    season: int
    change: float
    effects: HostArray | float = 0.0


def quantiles(
    inputs: Mapping[str, nn.Node], schema: Schema, start: Start, levels: Sequence[float]
) -> nn.Node:
    """The forecast `(batch, horizon, levels)`, for sorted levels that have the median."""
    length, horizon = start.smoothing.shape
    history = inputs["past"] >> nn.Select(0, name="target")
    scaled = nn.StandardizeWindow(name="scaled")(history, inputs[OBSERVED])
    by_step = [inputs[CALENDAR]] if CALENDAR in inputs else []
    known_effect: nn.Node | float = 0
    if known := known_columns(inputs, schema, horizon):
        regression = known >> nn.Dense(
            1, use_bias=False, kernel_init=start.effects, name="regression"
        )
        effect = regression + (known >> _mlp("effect", [_STEP_HIDDEN], 1)) >> nn.Reshape(-1)
        scaled, known_effect = scaled - (effect >> nn.Slice(0, length)), effect >> nn.Slice(length)
        by_step.append(known >> nn.Slice(length, axis=1))

    noise = _relative_noise(scaled, inputs[OBSERVED], start)
    if start.season > 1:
        scaled = _filled_by_season(scaled, inputs[OBSERVED], length, start.season)
    smoothed = scaled >> _fixed("smoothing", start.smoothing)
    linear = scaled >> nn.Dense(horizon, kernel_init="zeros", name="linear")
    median = (smoothed + linear + known_effect) >> nn.Reshape((horizon, 1))

    flags = [1.0 - (inputs[name] >> nn.Reshape(-1)) for name in (OBSERVED, NEVER_NEGATIVE)]
    hidden = nn.Concatenate()(scaled, *flags, *_other_columns(inputs, schema, length))
    for layer, units in enumerate(_HIDDEN):
        hidden = hidden >> nn.Dense(units, name=f"hidden_{layer}") >> nn.ReLU()
        hidden = hidden >> nn.Dropout(_DROPOUT)
    learnt = hidden >> nn.Dense(horizon * len(levels), kernel_init="zeros", name="head")
    learnt = learnt >> nn.Reshape((horizon, -1))
    if by_step:
        steps = hidden >> nn.Dense(horizon * _STEP_FEATURES, name="steps")
        steps = nn.Concatenate()(steps >> nn.Reshape((horizon, -1)), median, *by_step)
        corrections = steps >> _mlp("by_step", [_STEP_HIDDEN], 1 + len(levels))
        # A promotion moves a steady series as far as a noisy one.
        median = median + (corrections >> nn.Slice(0, 1))
        learnt = learnt + (corrections >> nn.Slice(1))
    forecast = median + noise * _offsets(learnt, start.spread, levels)
    return nn.UnstandardizeWindow(name="forecast")(forecast, history, inputs[OBSERVED])


def _filled_by_season(scaled: nn.Node, observed: nn.Node, length: int, season: int) -> nn.Node:
    """Each step that was not observed takes the like steps of the nearest seasons that were."""
    count = math.ceil(length / season)
    nearness = 1 / (1 + np.abs(np.subtract.outer(range(count), range(count)))) ** 2
    over_seasons = nn.Block(
        nn.Pad((0, count * season - length), axis=1),
        nn.Reshape((count, season)),
        nn.Transpose((2, 1)),
        _fixed("nearness", nearness),
        nn.Transpose((2, 1)),
        nn.Reshape(-1),
        nn.Slice(0, length),
        name="fixed_filling",
    )
    weights = 1.0 * observed
    means = over_seasons(weights * scaled) / (over_seasons(weights) + _TINY)
    return nn.Where(name="filled")(observed, scaled, means)


def _relative_noise(scaled: nn.Node, observed: nn.Node, start: Start) -> nn.Node:
    """`(batch, 1, 1)`: a window's mean change in one season, over the usual one.

    It scales the network's part, so that a steady series gets narrow intervals beside noisy ones.
    A window with few observed values understates its spread, so it counts as very noisy.
    """
    later, earlier, weights = nn.Slice(start.season), nn.Slice(0, -start.season), 1.0 * observed
    counts = later(weights) * earlier(weights)
    changes = (later(scaled) - earlier(scaled)) * counts / start.change
    total = nn.Sum(keepdims=True)(nn.ReLU()(changes) + nn.ReLU()(-changes))
    pairs, values = nn.Sum(keepdims=True)(counts), nn.Sum(keepdims=True)(weights)
    # The change that is to be expected before any pair is seen, and how many pairs that is worth.
    prior, worth = (1 + _FEW_VALUES / (1 + values)) / start.change, _PRIOR_PAIRS / (1 + pairs)
    noise = (total + worth * prior) / (pairs + worth)
    return noise >> nn.Reshape((1, 1), name="noise")


def _fixed(name: str, matrix: HostArray) -> nn.Layer:
    """A product with a matrix that does not train."""
    return nn.Dense(matrix.shape[1], use_bias=False, kernel_init=matrix, name=f"fixed_{name}")


def _offsets(learnt: nn.Node, spread: HostArray, levels: Sequence[float]) -> nn.Node:
    """Quantiles that cannot cross. Where `learnt` is 0, they are a centred normal's."""
    middle, normal = levels.index(0.5), [NormalDist().inv_cdf(level) for level in levels]
    parts = {middle: learnt >> nn.Slice(middle, middle + 1)}
    for i in (*range(middle + 1, len(levels)), *range(middle - 1, -1, -1)):
        inner = i - 1 if i > middle else i + 1
        gap = spread * (normal[i] - normal[inner]) / math.log(2)
        factor = learnt >> nn.Slice(i, i + 1) >> nn.Softplus()
        parts[i] = parts[inner] + factor * nn.Constant(gap.reshape(1, -1, 1))
    return _joined([parts[i] for i in sorted(parts)])


def known_columns(inputs: Mapping[str, nn.Node], schema: Schema, horizon: int) -> nn.Node | None:
    """The columns that are known in advance, as `(batch, length + horizon, features)`."""
    assert schema.windows
    parts = []
    for name in schema.windows.future:
        column, coming = schema.inputs[name][0], inputs[name]
        if column in schema.categories:
            ids = nn.Concatenate(1)(inputs[f"past_{column}"], coming)
            size = schema.categories[column].size
            one_hot = np.eye(size, min(max(size - 1, 1), _MOST_ONE_HOT), -1)
            label = f"{name.replace('/', '_')}_vectors"
            parts.append(ids >> nn.Embedding(*one_hot.shape, embedding_init=one_hot, name=label))
            continue
        past = inputs["past"] >> nn.Slice(1, 1 + int(coming.shape[-1] or 0))
        numbers = nn.Concatenate(1)(past, coming)
        is_past = inputs[OBSERVED] >> nn.Pad((0, horizon), axis=1)
        overall = _softly_clipped(numbers >> nn.Standardize(name="known_scaling"))
        own = _softly_clipped(nn.StandardizeWindow(name="known_scaled")(numbers, is_past))
        # The square lets a regression bend, as the demand for power does with the temperature.
        parts += [overall, overall * overall / 2, own]
    return _joined(parts) if parts else None


def _other_columns(inputs: Mapping[str, nn.Node], schema: Schema, length: int) -> list[nn.Node]:
    """The static columns, and the latest steps of the other past ones, each `(batch, width)`."""
    assert schema.windows
    known = {column for name in schema.windows.future for column in schema.inputs[name]}
    parts = []
    for name, columns in schema.inputs.items():
        node = inputs[str(name)]
        if name in schema.windows.future or columns[0] in known:
            continue
        if columns[0] in schema.categories:
            ids = node if len(node.shape) == 1 else node >> nn.Select(-1)
            parts.append(_embedded(ids, str(name), schema.categories[columns[0]].size))
        elif name != "past":
            parts.append(node >> nn.NumberEmbedding(_CATEGORY_FEATURES, 8, name=f"{name}_vectors"))
        elif others := [column for column in columns[1:] if column not in known]:
            width = sum(schema.codec(column).encoded_width for column in others)
            numbers = node >> nn.Slice(-width)
            recent = min(length, _MOST_RECENT_STEPS, math.ceil(_MOST_RECENT_VALUES / width))
            scaled = nn.StandardizeWindow(name="past_scaled")(numbers, inputs[OBSERVED])
            latest = numbers >> nn.Select(-1, axis=1) >> nn.Standardize(name="past_scaling")
            parts += map(_softly_clipped, (scaled >> nn.Slice(-recent, axis=1), latest))
    return [part >> nn.Reshape(-1) >> nn.Dropout(_COVARIATE_DROPOUT) for part in parts]


def _embedded(ids: nn.Node, name: str, size: int) -> nn.Node:
    """Vectors that start at zero, where that of an unseen category stays."""
    label = f"{name.replace('/', '_')}_vectors"
    return ids >> nn.Embedding(size, _CATEGORY_FEATURES, embedding_init="zeros", name=label)


def _mlp(name: str, hidden: Sequence[int], units: int) -> nn.Layer:
    """Layers whose output starts at zero."""
    layers = [layer for width in hidden for layer in (nn.Dense(width), nn.ReLU())]
    return nn.Block(*layers, nn.Dense(units, kernel_init="zeros"), name=name)


def _softly_clipped(node: nn.Node) -> nn.Node:
    return _SOFT_LIMIT * (node / _SOFT_LIMIT >> nn.Tanh())


def _joined(parts: Sequence[nn.Node]) -> nn.Node:
    return parts[0] if len(parts) == 1 else nn.Concatenate()(*parts)


def calibrated(
    forecast: nn.Node, never_negative: nn.Node, factors: HostArray, levels: Sequence[float]
) -> nn.Node:
    """The forecast with each quantile's distance from the median multiplied by its factor.

    A series that has had no negative value gets none.
    """
    middle = levels.index(0.5)
    median = forecast >> nn.Slice(middle, middle + 1, name="median")
    widened = median + (forecast - median) * nn.Constant(factors[np.newaxis], name="calibration")
    return nn.Where(name="floor")(
        never_negative >> nn.Reshape((1, 1)), widened >> nn.ReLU(), widened
    )
