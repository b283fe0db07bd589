"""Inputs that keep more digits than float32 has, until a fitted layer has centred them.

A timestamp in seconds has ten digits, and float32 keeps seven. Such an input enters as complex64:
the real part is the rounded value, and the imaginary part is what rounding took away. So it keeps
its shape, and is gathered, padded and divided among devices like any other array.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from axonal.nn import host_arrays
from axonal.nn.graph.graph import Graph
from axonal.nn.layers.scaling import Centring, float32_blurs
from axonal.nn.node import Input
from axonal.nn.precision import is_traced
from axonal.nn.weights import Weights


def input_names(graph: Graph, weights: Weights) -> frozenset[str]:
    """The inputs that go straight to a centring layer which has, or may have, an offset."""
    return frozenset(
        name
        for name, offset, _ in _centred_inputs(graph, weights)
        if is_traced(offset) or np.asarray(offset).any()
    )


def needed_names(graph: Graph, weights: Weights) -> frozenset[str]:
    """Those of them that cannot do without their further digits."""
    return frozenset(
        name
        for name, offset, spread in _centred_inputs(graph, weights)
        if float32_blurs(np.asarray(offset), np.asarray(spread)).any()
    )


def _centred_inputs(graph: Graph, weights: Weights) -> Iterator[tuple[str, Any, Any]]:
    """Each float32 input that goes straight to a centring layer, with its offset and spread."""
    for call in graph.calls:
        if isinstance(call.layer, Centring) and isinstance(node := call.inputs[0], Input):
            state = weights.state[graph.name(call)]
            if node.dtype is None and state["offset"].dtype == np.float32:
                yield node.name, state["offset"], state[call.layer.spread_key]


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


def widened(x: host_arrays.HostArray) -> host_arrays.HostArray:
    """A restored input as a user would give it."""
    return x.real.astype(np.float64) + x.imag if x.dtype == host_arrays.UNROUNDED else x
