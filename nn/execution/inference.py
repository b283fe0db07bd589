"""A pass in inference as its lowering has it: by its kernels, and a tile at a time."""

import jax.numpy as jnp
from jax import Array

from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Lowering
from axonal.nn.execution.result import Result
from axonal.nn.graph.graph import Graph
from axonal.nn.microbatches import over_microbatches
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

# The number of tiles in which a condition failed, then the values and extra losses of each row.
_Tile = tuple[Array | None, tuple[list[Array], dict[str, Array]]]


def infer(
    graph: Graph,
    precision: Precision,
    lowering: Lowering,
    weights: Weights,
    inputs: compiler.Inputs,
) -> Result:
    """Run a graph in inference. Of a tiled pass, only the outputs and their masks are kept."""
    rows = len(next(iter(inputs.values())))
    if (lowering.plan.tile or rows) >= rows:
        return compiler.run(graph, precision, weights, inputs, lowering=lowering)
    outputs = graph.outputs.values()
    nodes = list(dict.fromkeys([*outputs, *(m for node in outputs for m in node.masks.values())]))

    def run(inputs: compiler.Inputs) -> _Tile:
        result = compiler.run(graph, precision, weights, inputs, lowering=lowering)
        failures = None if result.failed is None else result.failed.astype(jnp.int32)
        return failures, ([result.values[node] for node in nodes], result.losses)

    done: _Tile = over_microbatches(run, inputs, lowering.plan.tile or rows)
    failures, (values, losses) = done
    failed = None if failures is None else failures > 0
    return Result(dict(zip(nodes, values, strict=True)), weights.state, losses, failed)
