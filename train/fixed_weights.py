"""The frozen part of a state. No call consumes it, so a run shares it and never copies it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from axonal.nn import Weights
from axonal.train.selection import Frozen, merged
from axonal.train.state import TrainState

T = TypeVar("T")


def split(frozen: Frozen, state: TrainState) -> tuple[TrainState, Weights | None]:
    """A state with None for each frozen array, and those arrays."""
    if not (frozen.layers or frozen.params):
        return state, None
    weights = state.weights
    fixed = Weights(
        {
            layer: {name: x for name, x in arrays.items() if (layer, name) in frozen.params}
            for layer, arrays in weights.params.items()
        },
        {layer: arrays for layer, arrays in weights.state.items() if layer in frozen.layers},
    )
    params, untrained = (
        {layer: dict.fromkeys(arrays) for layer, arrays in tree.items()}
        for tree in (fixed.params, fixed.state)
    )
    return joined(state, Weights(params, untrained)), fixed  # type: ignore[arg-type]


def joined(state: TrainState, fixed: Weights | None) -> TrainState:
    """The inverse of `split`."""
    if fixed is None:
        return state
    weights = state.weights
    params, untrained = merged(weights.params, fixed.params), merged(weights.state, fixed.state)
    return state.replace(weights=weights.replace(params=params, state=untrained))


def copied(
    frozen: Frozen, copy: Callable[[TrainState], TrainState], state: TrainState
) -> TrainState:
    """What a function that copies arrays makes of a state, with the frozen ones as they are."""
    changing, fixed = split(frozen, state)
    return joined(copy(changing), fixed)


def shareable(weights: T) -> T:
    """Weights that their owner cannot change. A CPU would read NumPy's arrays where they are."""
    own: T = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, weights)
    return own
