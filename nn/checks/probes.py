"""One pass over a graph that keeps every layer's values and gradients, for comparing runs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn import noise
from axonal.nn.execution import compiler
from axonal.nn.execution.graph_pass import Taps
from axonal.nn.execution.lowering import Lowering
from axonal.nn.execution.result import Result
from axonal.nn.graph.graph import Graph
from axonal.nn.microbatches import over_microbatches
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision, cast_floats, is_float
from axonal.nn.weights import Tree, Weights

Port = tuple[int, int]
"""A call's place in the graph, and the position of one of its inputs or outputs."""
ByPort = dict[Port, Array]


class Probed(NamedTuple):
    """What a pass gave. A value that stays inside a kernel is left out.

    Attributes:
        values: The calls' outputs.
        real: The same, with 0 at masked positions, which may hold anything.
        by_inputs: The gradients that the calls send back to their floating inputs.
        by_params: The gradients of the parameters, by layer.
    """

    values: ByPort
    real: ByPort
    by_inputs: ByPort
    by_params: Tree


def probe(
    graph: Graph,
    precision: Precision,
    lowering: Lowering,
    weights: Weights,
    inputs: compiler.Inputs,
    anchors: ByPort,
    key: Array | None,
) -> Probed:
    """Run a graph as it is lowered, and differentiate a fixed random projection of its outputs.

    With `anchors`, another run's `values`, each layer is differentiated at that run's inputs.
    Otherwise a value that rounds to the other side of a ReLU's kink would pass for a fault.
    """
    calls, rows = graph.calls, len(next(iter(inputs.values())))
    tile = lowering.plan.tile or rows

    def by_row(values: ByPort, side: str) -> tuple[ByPort, ByPort]:
        """The values that have a row for each example, and the others, as a parameter's."""
        batched = {p: x for p, x in values.items() if _batched(getattr(calls[p[0]], side)[p[1]])}
        return batched, {port: x for port, x in values.items() if port not in batched}

    def one(
        part: tuple[compiler.Inputs, ByPort, Array],
    ) -> tuple[tuple[ByPort, Tree], tuple[ByPort, ByPort, ByPort]]:
        inputs, tile_anchors, numbers = part
        probed = _probe(
            graph, precision, lowering, weights, inputs, anchors | tile_anchors, key, numbers
        )
        by_inputs, summed = by_row(probed.by_inputs, "inputs")
        values = [x if tile >= rows else by_row(x, "outputs")[0] for x in probed[:2]]
        return (summed, probed.by_params), (values[0], values[1], by_inputs)

    parts = inputs, by_row(anchors, "outputs")[0], jnp.arange(rows, dtype=jnp.int32)
    (summed, by_params), (values, real, by_inputs) = over_microbatches(one, parts, tile)
    return Probed(values, real, by_inputs | summed, by_params)


def _batched(node: Node) -> bool:
    return node.shape[:1] == (None,)


def _probe(
    graph: Graph,
    precision: Precision,
    lowering: Lowering,
    weights: Weights,
    inputs: compiler.Inputs,
    anchors: ByPort,
    key: Array | None,
    rows: Array,
) -> Probed:
    """`probe` for one tile, whose rows have these numbers in the batch."""
    place = {call: number for number, call in enumerate(graph.calls)}
    ports = {node: (place[c], i) for c in graph.calls for i, node in enumerate(c.outputs)}
    zeros: ByPort = {}

    def run(params: Tree, taps: Taps, remat: bool = False) -> Result:
        given = graph, precision, Weights(params, weights.state), inputs
        return compiler.run(*given, lowering=lowering, key=key, rows=rows, taps=taps, remat=remat)

    def note(call: Call, position: int, value: Array) -> Array:
        if is_float(value.dtype):
            zeros[place[call], position] = jnp.zeros_like(value)
        return value

    def anchor(node: Node, value: Array) -> Array:
        return _anchored(value, anchors[ports[node]]) if anchors and node.dtype is None else value

    # The gradient by a call's input is the gradient by a zero that is added to it.
    def project(params: Tree, zeros: Mapping[Port, Array]) -> Array:
        def add(call: Call, position: int, value: Array) -> Array:
            return value + zeros[place[call], position] if is_float(value.dtype) else value

        result = run(params, Taps(anchor, add), lowering.plan.remat)
        total = jnp.zeros((), precision.full)
        for number, node in enumerate(graph.outputs.values()):
            if node.dtype is None:
                y = result.values[node].astype(precision.full)
                bits = noise.bits(jax.random.key(number), rows, y.shape[1:])
                direction = (bits.astype(precision.full) / 2.0**32 - 0.5) * math.sqrt(12)
                total += jnp.sum(y * direction, where=result.mask(node))
        return total

    params = cast_floats(weights.params, precision.full)
    forward = run(params, Taps(inputs=note))
    forward.raise_faults()
    with precision.products():
        by_params, by_inputs = jax.grad(project, (0, 1))(params, zeros)
    values = {node: value for node, value in forward.values.items() if node.call}
    real = {ports[node]: unmasked(value, forward.mask(node)) for node, value in values.items()}
    return Probed({ports[n]: value for n, value in values.items()}, real, by_inputs, by_params)


def unmasked(value: Array, mask: Array | None) -> Array:
    """A value with 0 at its masked positions."""
    return value if mask is None else jnp.where(mask, value, jnp.zeros((), value.dtype))


@jax.custom_jvp
def _anchored(value: Array, anchor: Array) -> Array:
    """`anchor`, with the derivative of `value`."""
    return anchor.astype(value.dtype)


_anchored.defjvps(lambda change, *_: change, None)
