"""Looking inside a model: its activations, their gradients, its diagram and its program."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.errors import ConfigError, ShapeError, unknown
from axonal.nn.execution import compiler, sample_inputs
from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node
from axonal.nn.weights import Weights

if TYPE_CHECKING:
    from axonal.nn.model import Model

Names = str | Iterable[str] | None
Form = Literal["jaxpr", "stablehlo"]


def activations(
    model: "Model", weights: Weights, inputs: Any, layers: Names, key: Array | None
) -> dict[str, Any]:
    """See `Model.activations`."""
    chosen = _choose(model.graph, layers)
    with model.precision.scope():
        return _collect(chosen, _run(model, weights, inputs, key).values)


def gradients(
    model: "Model",
    weights: Weights,
    inputs: Any,
    of: Callable[[Any], Any] | None,
    layers: Names,
    key: Array | None,
) -> dict[str, Any]:
    """See `Model.gradients`."""
    graph, precision = model.graph, model.precision
    if of is not None and not callable(of):
        raise ConfigError(f"of is a function of the outputs, not {of!r}. Name layers in layers=.")
    chosen = {
        name: floating
        for name, nodes in _choose(graph, layers).items()
        if (floating := [node for node in nodes if node.dtype is None])
    }
    nodes = [node for each in chosen.values() for node in each]

    # The gradient by a value is the gradient by a zero that is added to it.
    def objective(zeros: list[Array]) -> Array:
        added = dict(zip(nodes, zeros, strict=True))

        def tap(node: Node, value: Array) -> Array:
            return value + added[node] if node in added else value

        entered = {name: tap(node, values[node]) for name, node in graph.inputs.items()}
        result = compiler.run(graph, precision, weights, entered, key=key, tap=tap)
        outputs = result.outputs(graph, precision)
        if of is None:
            real = [(result.values[node], result.mask(node)) for node in graph.outputs.values()]
            return jnp.sum(jnp.stack([jnp.sum(y, None, precision.full, where=m) for y, m in real]))
        if jnp.shape(value := of(outputs)) != ():
            raise ShapeError(f"of must give one number, not shape {jnp.shape(value)}. Sum it.")
        return jnp.asarray(value)

    with precision.scope():
        values = _run(model, weights, inputs, key).values
        found = jax.grad(objective)([jnp.zeros_like(values[node]) for node in nodes])
    return _collect(chosen, dict(zip(nodes, found, strict=True)))


def _run(model: "Model", weights: Weights, inputs: Any, key: Array | None) -> compiler.Result:
    model.check(weights)
    named = model.boundary.on_host(inputs)
    result = compiler.run(model.graph, model.precision, weights, named, key=key)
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
    return {name: each for name, each in nodes.items() if name in chosen}


def _collect(chosen: Mapping[str, list[Node]], values: Mapping[Node, Array]) -> dict[str, Any]:
    arrays = {name: tuple(np.array(values[n]) for n in nodes) for name, nodes in chosen.items()}
    return {name: each if len(each) > 1 else each[0] for name, each in arrays.items()}


def to_mermaid(graph: Graph) -> str:
    """See `Model.to_mermaid`."""
    lines, ids = ["flowchart TD"], dict[Node, str]()

    def label(*parts: str) -> str:
        # Anything that Mermaid or HTML could read as syntax is written as a character code.
        safe = (re.sub(r"[^\w (),./+-]", lambda found: f"#{ord(found[0])};", p) for p in parts)
        return '"' + "<br/>".join(safe) + '"'

    def edge(node: Node, target: str) -> str:
        shape = str(node.shape).replace("'", "")
        return f"  {ids[node]} -->|{label(shape)}| {target}"

    for number, (name, source) in enumerate(graph.inputs.items()):
        ids[source] = f"in{number}"
        lines.append(f"  in{number}([{label(name)}])")
    for number, call in enumerate(graph.calls):
        ids |= dict.fromkeys(call.outputs, f"n{number}")
        lines.append(f"  n{number}[{label(graph.name(call), type(call.layer).__name__)}]")
        lines += [edge(node, f"n{number}") for node in call.inputs]
    for source in graph.inputs.values():
        lines += [f"  {ids[mask]} -.->|mask| {ids[source]}" for mask in source.masks.values()]
    for number, (output, node) in enumerate(graph.outputs.items()):
        lines += [f"  out{number}([{label(output or 'output')}])", edge(node, f"out{number}")]
    return "\n".join(lines)


def trace(
    model: "Model", form: Form, batch_size: int, sizes: Mapping[str, int], training: bool
) -> str:
    """See `Model.trace`."""
    inputs = {
        name: jax.ShapeDtypeStruct(shape, model.boundary.dtypes[name])
        for name, shape in sample_inputs.input_shapes(model, batch_size, sizes).items()
    }
    with model.precision.scope():
        if not training:
            return program(model.apply, (model.weight_specs, inputs), form)
        key = jax.eval_shape(jax.random.key, 0)
        return program(model.forward, (model.weight_specs, inputs, key), form)


def program(function: Callable[..., Any], arguments: Sequence[Any], form: Form) -> str:
    """A function's program as text, with the name of the layer behind each operation."""
    if form not in ("jaxpr", "stablehlo"):
        raise ConfigError(unknown("form", form, ("jaxpr", "stablehlo")))
    traced = jax.jit(function).trace(*arguments)
    if form == "jaxpr":
        return str(traced.jaxpr.pretty_print(name_stack=True, use_color=False))
    return str(traced.lower().as_text(debug_info=True))
