"""Looking inside a model: its activations and their gradients."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.execution import compiler
from axonal.nn.execution.compiler import Inputs
from axonal.nn.execution.graph_pass import Taps
from axonal.nn.execution.result import Outputs, Result
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Node
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

Names = str | Iterable[str] | None
Values = dict[str, HostArray | tuple[HostArray, ...]]


def activations(
    graph: Graph,
    precision: Precision,
    weights: Weights,
    inputs: Inputs,
    layers: Names,
    key: Array | None,
) -> Values:
    """See `Model.activations`."""
    chosen = _choose(graph, layers)
    with precision.scope():
        return _collect(chosen, _run(graph, precision, weights, inputs, key).values)


def gradients(
    graph: Graph,
    precision: Precision,
    weights: Weights,
    inputs: Inputs,
    of: Callable[[Outputs], ArrayLike] | None,
    layers: Names,
    key: Array | None,
) -> Values:
    """See `Model.gradients`."""
    if of is not None and not callable(of):
        raise ConfigError(f"of is a function of the outputs, not {of!r}. Name layers in layers=.")
    chosen = {
        name: floating
        for name, nodes in _choose(graph, layers).items()
        if (floating := [node for node in nodes if node.dtype is None])
    }
    nodes = [node for group in chosen.values() for node in group]

    # The gradient by a value is the gradient by a zero that is added to it.
    def objective(zeros: list[Array]) -> Array:
        added = dict(zip(nodes, zeros, strict=True))

        def tap(node: Node, value: Array) -> Array:
            return value + added[node] if node in added else value

        tapped_inputs = {name: tap(node, values[node]) for name, node in graph.inputs.items()}
        result = compiler.run(graph, precision, weights, tapped_inputs, key=key, taps=Taps(tap))
        outputs = result.outputs(graph, precision)
        if of is None:
            masked = [(result.values[node], result.mask(node)) for node in graph.outputs.values()]
            sums = [jnp.sum(y, None, precision.full, where=mask) for y, mask in masked]
            return jnp.sum(jnp.stack(sums))
        if jnp.shape(value := of(outputs)) != ():
            raise ShapeError(f"of must give one number, not shape {jnp.shape(value)}. Sum it.")
        return jnp.asarray(value)

    with precision.scope():
        values = _run(graph, precision, weights, inputs, key).values
        grads = jax.grad(objective)([jnp.zeros_like(values[node]) for node in nodes])
    return _collect(chosen, dict(zip(nodes, grads, strict=True)))


def _run(
    graph: Graph, precision: Precision, weights: Weights, inputs: Inputs, key: Array | None
) -> Result:
    result = compiler.run(graph, precision, weights, inputs, key=key)
    result.raise_faults()
    return result


def _choose(graph: Graph, layers: Names) -> dict[str, list[Node]]:
    """The nodes of the chosen inputs and layers, in graph order."""
    nodes: dict[str, list[Node]] = {name: [node] for name, node in graph.inputs.items()}
    for call in graph.calls:
        nodes.setdefault(graph.name(call), []).extend(call.outputs)
    if layers is None:
        return nodes
    names = [layers] if isinstance(layers, str) else list(layers)
    chosen = {*names, *graph.select(name for name in names if name not in graph.inputs)}
    return {name: group for name, group in nodes.items() if name in chosen}


def _collect(chosen: Mapping[str, list[Node]], values: Mapping[Node, Array]) -> Values:
    arrays = {name: tuple(np.array(values[n]) for n in nodes) for name, nodes in chosen.items()}
    return {name: group if len(group) > 1 else group[0] for name, group in arrays.items()}
