"""The plan: choices that change how fast a graph runs, and not what it computes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from axonal.errors import ConfigError
from axonal.nn import weights
from axonal.nn.execution import compiler
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels import KERNELS
from axonal.nn.kernels.cpu import direct_convolution
from axonal.nn.kernels.cpu.barriers import block_size
from axonal.nn.layer import Layer
from axonal.nn.node import Call
from axonal.nn.precision import Precision
from axonal.nn.scope import Scope

# A tile's activations should stay in cache, yet outweigh the gradients that each tile adds up.
_TILE_BYTES, _TILE_PARAMS = 5 << 20, 12
# Up to this size, waking a second core for an elementwise loop costs more than it saves.
_ONE_CORE_VALUES = 1 << 15


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a graph is run in training. `Plan()` is the reference: the layers' plain definitions.

    Attributes:
        fast: Names or glob patterns of the layers that use their fast CPU kernel, if any.
        tile: Cut each batch into tiles of this many rows, and sum their gradients. No layer, loss
            or metric may mix rows.
        unroll: The number of steps that one turn of a recurrent layer's loop does.
        remat: Whether the backward pass recomputes what lies between matrix products, to save
            memory.
    """

    fast: str | Iterable[str] = ()
    tile: int | None = None
    unroll: int = 1
    remat: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "fast", (self.fast,) if isinstance(self.fast, str) else (*self.fast,)
        )
        for option, value in (
            ("tile", 1 if self.tile is None else self.tile),
            ("unroll", self.unroll),
        ):
            if type(value) is not int or value < 1:
                raise ConfigError(
                    f"a plan's {option} must be a whole number above 0, not {value!r}."
                )


def bind(plan: Plan, graph: Graph) -> dict[Call, Callable[..., Any]]:
    """The functions that stand in for the `forward` of a graph's calls under a plan."""
    fast = graph.select(plan.fast)

    def run(layer: Layer, kernel: Any, scope: Scope, *inputs: jax.Array) -> Any:
        scope.unroll = plan.unroll
        result = kernel(layer, scope, *inputs) if kernel else None
        return layer.forward(scope, *inputs) if result is None else result

    kernels = {
        c: KERNELS.get(type(c.layer)) if graph.name(c) in fast else None for c in graph.calls
    }
    return {
        call: functools.partial(run, call.layer, kernel)
        for call, kernel in kernels.items()
        if kernel or plan.unroll > 1
    }


def default_plan(graph: Graph, shapes: Mapping[str, tuple[int, ...]], platform: str) -> Plan:
    """The plan for inputs of these shapes: a fixed rule, so that runs reproduce."""
    if platform != "cpu" or not graph.calls:
        return Plan()
    plan, policy = Plan(fast="*"), Precision.of("float32")
    if graph.mixes_rows:
        return plan

    def activations(given: weights.Weights, inputs: Any) -> list[jax.Array]:
        result = compiler.run(graph, policy, given, inputs, kernels=bind(plan, graph))
        return [result.values[node] for call in graph.calls for node in call.outputs]

    specs = weights.abstract(graph, policy)
    inputs = {
        name: jax.ShapeDtypeStruct(shape, compiler.entry_dtype(graph.inputs[name], policy))
        for name, shape in shapes.items()
    }
    traced = jax.make_jaxpr(activations)(specs, inputs)
    rows, used = next(iter(shapes.values()))[0], _bytes(traced.out_avals)
    budget = max(_TILE_BYTES, _TILE_PARAMS * _bytes(jax.tree.leaves(specs.params)))
    if used < 1.5 * budget or slow_in_loops(traced.jaxpr):
        return plan
    return dataclasses.replace(plan, tile=block_size(rows, rows * budget // used))


def slow_in_loops(jaxpr: Any) -> bool:
    """Whether a program holds a plain convolution, whose gradient a CPU runs slowly in a loop."""
    found = (e for e in _equations(jaxpr) if e.primitive.name == "conv_general_dilated")
    return any(direct_convolution.SCOPE not in str(e.source_info.name_stack) for e in found)


def cpu_options(jaxpr: Any) -> dict[str, Any]:
    """Compiler options for a step on a CPU. They affect speed only; XLA ignores unknown passes."""
    # JAX 0.10 would drop the kernels' barriers before it fuses. Once they are kept, it cannot make
    # a single kernel of a tiny loop that holds one.
    passes = ["cse_barrier_expander", "small-while-loop-hoisting"]
    results = (v.aval for equation in _equations(jaxpr) for v in equation.outvars)
    if all(math.prod(getattr(value, "shape", ())) <= _ONE_CORE_VALUES for value in results):
        passes.append("cpu-parallel-task-assigner")
    # The width is an upper bound: a processor without such vectors uses its widest.
    return {"xla_disable_hlo_passes": ",".join(passes), "xla_cpu_prefer_vector_width": 512}


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _bytes(specs: Iterable[Any]) -> int:
    return sum(4 * math.prod(spec.shape) for spec in specs)
