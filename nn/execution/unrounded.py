"""Inputs that keep more digits than float32 has, until a `Standardize` has centred them.

A timestamp in seconds has ten digits, and float32 keeps seven. Such an input enters as complex64:
the real part is the rounded value, and the imaginary part is what rounding took away. So it keeps
its shape, and is gathered, padded and divided among devices like any other array.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from axonal.nn import host_arrays
from axonal.nn.graph.graph import Graph
from axonal.nn.layers.scaling import Standardize
from axonal.nn.node import Input
from axonal.nn.precision import is_traced
from axonal.nn.weights import Weights


def input_names(graph: Graph, weights: Weights) -> frozenset[str]:
    """The inputs that go straight to a `Standardize` which has, or may have, an offset."""
    offsets = [
        (call.inputs[0], weights.state[graph.name(call)]["offset"])
        for call in graph.calls
        if isinstance(call.layer, Standardize)
    ]
    return frozenset(
        node.name
        for node, offset in offsets
        if isinstance(node, Input) and node.dtype is None and offset.dtype == np.float32
        if is_traced(offset) or np.asarray(offset).any()
    )


def restore(checked: Any, given: Any, names: Collection[str]) -> Any:
    """Checked inputs, a dict or one array, with the digits that the named ones were given with."""
    if not names:
        return checked
    if isinstance(checked, Mapping):
        return {
            name: restore(x, given[name], names) if name in names else x
            for name, x in checked.items()
        }
    if not isinstance(checked, np.ndarray):  # JAX has rounded it already.
        return checked
    array = host_arrays.as_numbers(given, "an input")
    is_exact = np.can_cast(array.dtype, np.float32)
    return checked if is_exact else host_arrays.narrow(array, host_arrays.UNROUNDED)
