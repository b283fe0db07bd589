"""The plan that is used unless one is given: a rule on shapes, so that runs reproduce."""

import dataclasses
import math
from collections.abc import Iterable

import jax

from axonal.nn import weights
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import lower, mixes_rows
from axonal.nn.execution.xla import largest_value, mostly_native, slow_in_loops
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels.kernel import Mode
from axonal.nn.microbatches import microbatch_size
from axonal.nn.plan import Plan
from axonal.nn.precision import Precision

# A tile's activations should fit in the cache. They should also be much larger than the
# parameters, which every tile reads and, in training, adds a gradient to.
_TILE_BYTES, _TILE_PARAMS = 5 << 20, 12
_SMALL_ROW_BYTES = 4 << 10
# Native kernels keep to the cache by themselves. Their tiles bound the largest activation, since
# working memory of over 32 MiB comes afresh from the system in each call.
_NATIVE_BYTES = 4 << 20


def default_plan(
    graph: Graph,
    precision: Precision,
    shapes: compiler.Shapes,
    platform: str,
    mode: Mode,
    devices: int = 1,
) -> Plan:
    """The plan for inputs of these shapes, on so many devices of a platform."""
    if not graph.calls:
        return Plan()
    plan = Plan(fast="*")
    # Tiles are for a CPU's cache, and would undo the division of a batch among devices.
    if platform != "cpu" or devices > 1:
        return plan
    rows = next(iter(shapes.values()))[0]
    if rows == 1 or mixes_rows(graph, mode):
        return plan
    lowering = lower(graph, plan, platform, mode)

    def activations(given: weights.Weights, inputs: dict[str, jax.Array]) -> list[jax.Array]:
        key = jax.random.key(0) if mode == "training" else None
        result = compiler.run(graph, precision, given, inputs, lowering=lowering, key=key)
        return [value for node, value in result.values.items() if node.call]

    with precision.scope():
        specs, inputs = (
            weights.abstract(graph, precision),
            compiler.input_specs(graph, precision, shapes),
        )
        traced = jax.make_jaxpr(activations)(specs, inputs)
    used = _bytes(value.shape for value in traced.out_avals)
    params = _bytes(spec.shape for spec in jax.tree.leaves(specs))
    if mostly_native(traced.jaxpr) and not slow_in_loops(traced.jaxpr):
        largest = 4 * largest_value(traced.jaxpr)
        budget = max(_NATIVE_BYTES, params * (_TILE_PARAMS if mode == "training" else 1))
        tile = microbatch_size(rows, rows * budget // largest)
        return dataclasses.replace(plan, tile=tile) if largest > 2 * budget else plan
    budget = max(_TILE_BYTES, _TILE_PARAMS * params)
    if used < 1.5 * budget or slow_in_loops(traced.jaxpr):
        return plan
    # `predict` starts threads for its tiles, which a few tiles of small rows do not repay.
    if mode == "inference" and used < 4 * budget and used < rows * _SMALL_ROW_BYTES:
        return plan
    return dataclasses.replace(plan, tile=microbatch_size(rows, rows * budget // used))


def _bytes(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(4 * math.prod(shape) for shape in shapes)
