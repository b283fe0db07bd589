"""The graph compiler: one pass over the calls, with every cast that the policy asks for."""

import contextlib
import dataclasses
import functools
from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from axonal.errors import ConfigError
from axonal.nn.execution.lowering import Group, Lowering
from axonal.nn.execution.marks import Mark, marked
from axonal.nn.execution.result import Result
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.graph.shape_inference import concrete, explain
from axonal.nn.host_arrays import HostArray
from axonal.nn.kernels.kernel import Site
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Node
from axonal.nn.plan import Plan
from axonal.nn.precision import DType, Precision, is_float
from axonal.nn.scope import Scope
from axonal.nn.weights import Weights, abstract

Inputs = Mapping[str, Array | HostArray]
Shapes = Mapping[str, tuple[int, ...]]
Loss = TypeVar("Loss", bound=Callable[..., object])


@dataclasses.dataclass(frozen=True)
class Taps:
    """Functions that see the values of a pass, and return the values to go on with.

    Attributes:
        outputs: Gets each node's value as its layer gives it.
        inputs: Gets a call, the position of one of its inputs, and that input as the call takes it.
    """

    outputs: Callable[[Node, Array], Array] = lambda node, value: value
    inputs: Callable[[Call, int, Array], Array] = lambda call, position, value: value


def run(
    graph: Graph,
    precision: Precision,
    weights: Weights,
    inputs: Inputs,
    *,
    lowering: Lowering | None = None,
    key: Array | None = None,
    rows: Array | None = None,
    frozen: Collection[str] = (),
    taps: Taps | None = None,
) -> Result:
    """Run a graph on inputs of checked shapes, all rows at once, inside `precision.scope()`.

    Args:
        graph: What to run.
        precision: The policy.
        weights: Weights that fit the graph.
        inputs: Arrays by input name.
        lowering: The groups of calls to run. By default, every layer's plain definition.
        key: A random key makes this a training pass.
        rows: Each row's number in the whole batch, where the inputs are a tile of it.
        frozen: Layers whose state is neither updated nor replaced by batch statistics.
        taps: Sees, and may replace, what goes into and comes out of every layer.
    """
    values, batch = _enter(graph, precision, inputs)
    lowering = lowering or plain(graph)
    one = _Pass(
        graph,
        precision,
        weights,
        Result(values, dict(weights.state)),
        key,
        lambda: jnp.arange(batch, dtype=jnp.int32) if rows is None else rows,
        frozen,
        taps or Taps(),
        lowering.plan.unroll,
    )
    for group in lowering.groups:
        one.run(group)
    if flags := [fault.failed for fault in one.result.faults]:
        one.result.failed = functools.reduce(jnp.logical_or, flags)
    return one.result


def plain(graph: Graph, only: Iterable[Node] | None = None) -> Lowering:
    """The reference: each call by its layer's `forward`, or only those that some nodes need."""
    calls = graph.calls if only is None else walk(only)[1]
    return Lowering(tuple(Group((call,)) for call in calls), Plan())


def differentiable(loss: Loss, plan: Plan) -> Loss:
    """A function of a training pass, with the rematerialisation that the plan asks for."""
    if not plan.remat:
        return loss
    # Products cost the most to redo, so only what lies between them is recomputed.
    return cast(Loss, jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable))


def trace(
    graph: Graph, precision: Precision, shapes: Shapes, only: Iterable[Node] | None = None
) -> Result:
    """Run a graph abstractly on inputs of these shapes. Values are `jax.ShapeDtypeStruct`s."""
    results = []

    def values(weights: Weights, inputs: Inputs) -> list[Array]:
        results.append(run(graph, precision, weights, inputs, lowering=plain(graph, only)))
        return list(results[0].values.values())

    with precision.scope():
        inputs = input_specs(graph, precision, shapes)
        specs = jax.eval_shape(values, abstract(graph, precision), inputs)
    return Result(dict(zip(results[0].values, specs, strict=True)), {}, facts=results[0].facts)


def input_specs(
    graph: Graph, precision: Precision, shapes: Shapes
) -> dict[str, jax.ShapeDtypeStruct]:
    """Abstract inputs of these shapes."""
    return {
        name: jax.ShapeDtypeStruct(shape, entry_dtype(graph.inputs[name], precision))
        for name, shape in shapes.items()
    }


@dataclasses.dataclass
class _Pass:
    """Runs groups of calls, and collects what they give in `result`."""

    graph: Graph
    precision: Precision
    weights: Weights
    result: Result
    key: Array | None
    rows: Callable[[], Array]
    frozen: Collection[str]
    taps: Taps
    unroll: int

    def __post_init__(self) -> None:
        self._pinned = self.graph.select(self.precision.pinned)
        # Each use of a shared layer is numbered in the graph's order, which seeds its random bits.
        counts: Counter[str] = Counter()
        self._use: dict[Call, int] = {}
        for call in self.graph.calls:
            self._use[call] = counts[name := self.graph.name(call)]
            counts[name] += 1

    def run(self, group: Group) -> None:
        kernel, names = group.kernel, tuple(map(self.graph.name, group.calls))
        sites: dict[Call, Site[Layer]] = {}
        for call in group.calls:
            sites[call] = self._site(call, sites)
        first = sites[group.calls[0]]
        with marked(Mark(names[:1])), _explaining(names[0], first):
            declined = kernel is not None and not kernel.accepts(*sites.values())
        if declined:
            for part in group.otherwise:
                self.run(part)
            return
        with marked(Mark(names, kernel.name if kernel else None)), _explaining(names[0], first):
            if kernel:
                outputs = kernel.run(*sites.values())
            else:
                outputs = first.layer.forward(first.scope, *first.inputs)
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        for node, value in zip(group.outputs, outputs, strict=True):
            self.result.values[node] = self.taps.outputs(node, value)
        for call, site in sites.items():
            self._collect(call, site.scope)

    def _site(self, call: Call, earlier: Mapping[Call, Site[Layer]]) -> Site[Layer]:
        """A call's scope and its inputs, less those that earlier calls of its group give."""
        name, values = self.graph.name(call), self.result.values
        given = {i: values[node] for i, node in enumerate(call.inputs) if node.call not in earlier}
        dtypes = [value.dtype for value in given.values()]
        sources = [node.call for node in call.inputs]
        dtypes += [site.scope.dtype for source, site in earlier.items() if source in sources]
        dtype = layer_dtype(call, self.precision, name in self._pinned, dtypes)
        with marked(Mark((name,))):
            inputs = tuple(
                self.taps.inputs(call, i, value.astype(dtype) if is_float(value.dtype) else value)
                for i, value in given.items()
            )
        scope = Scope(
            self.key is not None and not (name in self.frozen and call.facts.state),
            dtype,
            self.precision.full,
            name,
            call.inputs,
            inputs,
            {axis: values[mask] for node in call.inputs for axis, mask in node.masks.items()},
            lambda: _require_key(self.key),
            self.rows,
            self.weights.params.get(name, {}),
            self.result.state.get(name, {}),
            self._use[call],
            unroll=self.unroll,
        )
        return Site(call.layer, scope, inputs, name in self.frozen)

    def _collect(self, call: Call, scope: Scope) -> None:
        name, result = self.graph.name(call), self.result
        if scope.training and scope.updates:
            result.state[name] = result.state[name] | scope.updates
        for loss in scope.losses:
            result.losses[name] = result.losses[name] + loss if name in result.losses else loss
        result.faults += scope.faults
        result.facts[call] = scope.facts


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


def _enter(graph: Graph, precision: Precision, inputs: Inputs) -> tuple[dict[Node, Array], int]:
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
        # Wide ids keep their type: narrowing could turn an invalid id into a valid one.
        wider = (
            node.dtype is not None and dtype.kind != "b" and not jnp.can_cast(value.dtype, dtype)
        )
        values[node] = value if wider else value.astype(dtype)
    return values, sizes[None]


@contextlib.contextmanager
def _explaining(name: str, site: Site[Layer]) -> Iterator[None]:
    """Turn an error inside a layer into one that names the layer and its inputs' shapes."""
    try:
        yield
    except BdbQuit:  # Leaving the debugger is no fault of the layer.
        raise
    except Exception as error:
        shapes = ", ".join(str(value.shape) for value in site.inputs)
        failure = explain(error, f"layer {name!r} cannot take {shapes}")
        failure.layer = name
        raise failure from error


def _require_key(key: Array | None) -> Array:
    if key is None:
        raise ConfigError("random values are drawn in training only; check scope.training first.")
    return key
