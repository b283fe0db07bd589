"""One pass over a graph that keeps every layer's values and gradients, for comparing runs."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.execution import compiler
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Call, Node
from axonal.nn.precision import DType, cast_floats, is_float
from axonal.nn.weights import Tree, Weights

if TYPE_CHECKING:
    from axonal.nn.model import Model

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}
"""How far two runs' outputs may differ, as `difference` measures it, by compute dtype."""

GRADIENT_FACTOR = 4
"""Gradients pass through each layer twice and add up over rows, so they get this much more."""


def tolerance(dtype: DType, *, gradients: bool = False) -> float:
    """The `difference` that rounding explains between two runs in this compute dtype."""
    return TOLERANCES[dtype.name] * (GRADIENT_FACTOR if gradients else 1)


def difference(found: Any, expected: Any, floor: float = 0.0) -> float:
    """The largest difference between two pytrees, relative to the largest expected magnitude.

    It is infinite where they differ in shape or in which values are not finite. `floor` is the
    least magnitude to divide by, for values that are mere rounding noise around zero.
    """
    gap, scale = 0.0, floor
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        finite = np.isfinite(b)
        if a.shape != b.shape or not np.isfinite(a[finite]).all():
            return np.inf
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return np.inf
        gap = max(gap, np.abs(a[finite] - b[finite]).max(initial=0))
        scale = max(scale, np.abs(b[finite]).max(initial=0))
    return float(gap / scale) if scale else np.inf if gap else 0.0


class Probed(NamedTuple):
    """What a pass gave, as lists with an entry for each call of the graph.

    Attributes:
        values: The call's outputs.
        real: The same, with 0 at masked positions, which may hold anything.
        by_inputs: The gradients that the call sends back to its floating inputs.
        by_params: The gradients of the parameters, by layer.
    """

    values: list[list[Array]]
    real: list[list[Array]]
    by_inputs: list[list[Array]]
    by_params: Tree


def probe(
    model: "Model",
    weights: Weights,
    inputs: Mapping[str, HostArray | Array],
    anchors: list[list[Array]] | None = None,
    *,
    key: Array | None = None,
    kernels: Mapping[Call, Callable[..., Any]] = {},
) -> Probed:
    """Run a model, and differentiate a fixed random projection of its outputs.

    With `anchors`, another run's `values`, each layer is differentiated at that run's inputs.
    Otherwise a value that rounds to the other side of a ReLU's kink would pass for a fault.
    """
    graph, precision, calls = model.graph, model.precision, model.graph.calls
    nodes = [node for call in calls for node in call.outputs]
    anchor = dict(zip(nodes, jax.tree.leaves(anchors), strict=bool(anchors)))
    entered: dict[Call, list[Array]] = {}

    def run(params: Tree, zeros: Mapping[Call, list[Array]], **options: Any) -> compiler.Result:
        # The gradient by a call's input is the gradient by a zero that is added to it.
        def forward(call: Call, scope: Any, *given: Array) -> Any:
            entered[call] = [x for x in given if is_float(x.dtype)]
            added = iter(zeros.get(call, ()))
            moved = [x + next(added) if zeros and is_float(x.dtype) else x for x in given]
            return kernels.get(call, call.layer.forward)(scope, *moved)

        watched = {call: functools.partial(forward, call) for call in calls}
        given = Weights(params, weights.state)
        return compiler.run(graph, precision, given, inputs, key=key, kernels=watched, **options)

    def tap(node: Node, value: Array) -> Array:
        return _anchored(value, anchor[node]) if anchor and node.dtype is None else value

    def project(params: Tree, zeros: list[list[Array]]) -> Array:
        result = run(params, dict(zip(calls, zeros, strict=True)), tap=tap)
        total, rng = jnp.zeros((), precision.full), np.random.default_rng(0)
        for node in graph.outputs.values():
            if node.dtype is None:
                y = result.values[node].astype(precision.full)
                direction = rng.standard_normal(y.shape).astype(precision.full)
                total += jnp.sum(y * direction, where=result.mask(node))
        return total

    def real(node: Node) -> Array:
        value, mask = plain.values[node], plain.mask(node)
        return value if mask is None else jnp.where(mask, value, jnp.zeros((), value.dtype))

    params = cast_floats(weights.params, precision.full)
    plain = run(params, {})
    plain.raise_faults()
    zeros = [list(map(jnp.zeros_like, entered[call])) for call in calls]
    by_params, by_inputs = jax.grad(project, (0, 1))(params, zeros)
    values = [[plain.values[node] for node in call.outputs] for call in calls]
    return Probed(values, [list(map(real, call.outputs)) for call in calls], by_inputs, by_params)


@jax.custom_jvp
def _anchored(value: Array, anchor: Array) -> Array:
    """`anchor`, with the derivative of `value`."""
    return anchor.astype(value.dtype)


_anchored.defjvps(lambda change, *_: change, None)
