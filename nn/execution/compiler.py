"""The graph compiler: one pass over the calls, with every cast that the policy asks for."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.errors import ConfigError
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.graph.shape_inference import concrete, explain
from axonal.nn.node import Call, Node
from axonal.nn.precision import DType, Precision, is_float
from axonal.nn.scope import Facts, Fault, Scope, spread_masks
from axonal.nn.weights import Tree, Weights, abstract

Tap = Callable[[Node, Array], Array]
"""Sees each node's value as its layer gives it, and returns the value to go on with."""

LAYER_SCOPE = "layer:"
"""What precedes a layer's name in the name stack of a traced program."""


@dataclasses.dataclass
class Result:
    """What one pass over a graph produced.

    Attributes:
        values: The value of every node.
        state: The layers' state after the pass.
        losses: Extra loss terms by layer, one value per row.
        faults: The conditions on values that layers required.
        facts: What each call declared at these shapes.
    """

    values: dict[Node, Array]
    state: Tree
    losses: dict[str, Array] = dataclasses.field(default_factory=dict)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    facts: dict[Call, Facts] = dataclasses.field(default_factory=dict)

    def mask(self, node: Node) -> Array | None:
        """A node's mask, broadcastable to its value, or `None`."""
        mask: Array | None = spread_masks(node, {a: self.values[m] for a, m in node.masks.items()})
        return mask

    def failed(self) -> Array | None:
        """Whether any required condition failed; `None` if there is none to fail."""
        flags = [fault.failed for fault in self.faults]
        return functools.reduce(jnp.logical_or, flags) if flags else None

    def raise_faults(self) -> None:
        """Raise the first failed condition among those that are not being traced."""
        for fault in self.faults:
            if not isinstance(fault.failed, jax.core.Tracer) and fault.failed:
                raise fault.error(f"layer {fault.layer!r}: {fault.message()}")

    def outputs(self, graph: Graph, precision: Precision) -> Any:
        """The graph's outputs in the output dtype, spoilt if a required condition failed."""
        outputs, failed = {}, self.failed()
        for name, node in graph.outputs.items():
            value = self.values[node]
            value = value.astype(precision.output) if node.dtype is None else value
            outputs[name] = value if failed is None else spoil(value, failed)
        return outputs.get(None, outputs)


def spoil(value: Array, failed: Array) -> Array:
    """NaN where `failed`, or the largest integer: compiled code has no way to raise."""
    if is_float(value.dtype):
        return value * jnp.where(failed, jnp.nan, 1).astype(value.dtype)
    most = True if value.dtype == jnp.bool_ else np.iinfo(value.dtype).max
    return jnp.where(failed, jnp.asarray(most, value.dtype), value)


def run(
    graph: Graph,
    precision: Precision,
    weights: Weights,
    inputs: Mapping[str, Any],
    *,
    key: Array | None = None,
    rows: Array | None = None,
    frozen: Collection[str] = (),
    kernels: Mapping[Call, Callable[..., Any]] = {},
    tap: Tap | None = None,
    only: Iterable[Node] | None = None,
) -> Result:
    """Run a graph on inputs of checked shapes, inside `precision.scope()`.

    Args:
        graph: What to run.
        precision: The policy.
        weights: Weights that fit the graph.
        inputs: Arrays by input name.
        key: A random key makes this a training pass.
        rows: Each row's number in the whole batch, where the inputs are a tile of it.
        frozen: Layers whose state is neither updated nor replaced by batch statistics.
        kernels: Faster functions that stand in for the `forward` of some calls.
        tap: Sees, and may replace, every layer's outputs.
        only: Compute just these nodes and what they need.
    """
    values, batch = _enter(graph, precision, inputs)
    result = Result(values, dict(weights.state))
    pinned = graph.select(precision.pinned)
    uses: Counter[str] = Counter()
    for call in graph.calls if only is None else walk(only)[1]:
        name = graph.name(call)
        training = key is not None and not (name in frozen and call.facts.state)
        given = [values[node] for node in call.inputs]
        dtype = layer_dtype(call, precision, name in pinned, [value.dtype for value in given])
        with jax.named_scope(LAYER_SCOPE + name):
            given = [value.astype(dtype) if is_float(value.dtype) else value for value in given]
            scope = Scope(
                training,
                dtype,
                precision.full,
                name,
                call.inputs,
                given,
                {axis: values[mask] for node in call.inputs for axis, mask in node.masks.items()},
                lambda: _require_key(key),
                lambda: jnp.arange(batch, dtype=jnp.int32) if rows is None else rows,
                weights.params.get(name, {}),
                result.state.get(name, {}),
                uses[name],
            )
            outputs = _forward(kernels.get(call, call.layer.forward), scope, given, name)
        uses[name] += 1
        for node, value in zip(call.outputs, outputs, strict=True):
            values[node] = value if tap is None else tap(node, value)
        if training and scope.updates:
            result.state[name] = result.state[name] | scope.updates
        for loss in scope.losses:
            result.losses[name] = result.losses[name] + loss if name in result.losses else loss
        result.faults += scope.faults
        result.facts[call] = scope.facts
    return result


def trace(
    graph: Graph,
    precision: Precision,
    shapes: Mapping[str, tuple[int, ...]],
    only: Iterable[Node] | None = None,
) -> Result:
    """Run a graph abstractly on inputs of these shapes. Values are `jax.ShapeDtypeStruct`s."""
    results = []

    def values(weights: Weights, inputs: dict[str, Array]) -> list[Array]:
        results.append(run(graph, precision, weights, inputs, only=only))
        return list(results[0].values.values())

    with precision.scope():
        inputs = {
            name: jax.ShapeDtypeStruct(shape, entry_dtype(graph.inputs[name], precision))
            for name, shape in shapes.items()
        }
        specs = jax.eval_shape(values, abstract(graph, precision), inputs)
    return Result(dict(zip(results[0].values, specs, strict=True)), {}, facts=results[0].facts)


def entry_dtype(node: Node, precision: Precision) -> DType:
    """The dtype in which an input enters. 64-bit ids need 64-bit mode, so else they are 32-bit."""
    if node.dtype is None:
        return precision.full
    narrowed = node.dtype.itemsize > precision.full.itemsize
    return jnp.dtype(f"{node.dtype.kind}4") if narrowed else node.dtype


def layer_dtype(call: Call, precision: Precision, pinned: bool, given: Sequence[DType]) -> DType:
    """The floating dtype in which a call computes, for inputs of the given dtypes."""
    if pinned or call.layer.computes_in == "full":
        return precision.full
    if call.layer.computes_in == "compute":
        return precision.compute
    floats = [dtype for dtype in given if is_float(dtype)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=precision.full)


def _enter(
    graph: Graph, precision: Precision, inputs: Mapping[str, Any]
) -> tuple[dict[Node, Array], int]:
    """The inputs' values in their entry dtypes, with defaults filled in, and the batch size."""
    sizes = {
        axis: size
        for name, value in inputs.items()
        for axis, size in zip(graph.inputs[name].shape, value.shape, strict=True)
        if not isinstance(axis, int)
    }
    values: dict[Node, Array] = {}
    for name, node in graph.inputs.items():
        dtype = entry_dtype(node, precision)
        if name not in inputs:
            values[node] = jnp.full(concrete(node.shape, sizes), node.default, dtype)  # type: ignore[arg-type]
            continue
        value = jnp.asarray(inputs[name])
        # Narrowing traced ids could wrap one into range, so they keep a wider type.
        wider = (
            node.dtype is not None and dtype.kind != "b" and not jnp.can_cast(value.dtype, dtype)
        )
        values[node] = value if wider else value.astype(dtype)
    return values, sizes[None]


def _forward(
    function: Callable[..., Any], scope: Scope, inputs: list[Array], name: str
) -> Sequence[Array]:
    try:
        outputs = function(scope, *inputs)
    except Exception as error:
        if type(error).__name__ == "BdbQuit":  # Leaving the debugger is no fault of the layer.
            raise
        shapes = ", ".join(str(value.shape) for value in inputs)
        raise explain(error, f"layer {name!r} cannot take {shapes}") from error
    return outputs if isinstance(outputs, tuple | list) else (outputs,)


def _require_key(key: Array | None) -> Array:
    if key is None:
        raise ConfigError("random values are drawn in training only; check scope.training first.")
    return key
