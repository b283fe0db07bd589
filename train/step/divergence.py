"""Finding the first layer at which a training step stops being finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import DivergenceError
from axonal.data import Batch
from axonal.nn import Node
from axonal.nn.execution.graph_pass import Taps
from axonal.nn.graph.graph import Graph
from axonal.nn.layers.arithmetic import Arithmetic, Divide
from axonal.nn.layers.combining import is_built_in
from axonal.nn.precision import is_float
from axonal.nn.weights import Tree, leaves
from axonal.train.state import TrainState
from axonal.train.step.gradient import combine
from axonal.train.step.step import Step
from axonal.train.step.update import all_finite

DivergenceCause = tuple[str | None, str]
"""The first layer with a non-finite value or gradient, if any, and the cause in words."""

_USUAL_FIX = "Lower the learning rate, clip the gradients, or scale the data with nn.Standardize."
_FIX_AT_START = (
    "No update has been made yet. Scale the data with nn.Standardize, and check the first weights."
)
_POLE = (
    "No earlier value is large, so look for a division by 0, a logarithm or root of a value that "
    "is 0 or less, or an exp. Add a small epsilon, or clip its argument."
)
_KINK = (
    "Its values are finite, so look for a point where it has no derivative, as a norm or a root "
    "has at 0. Add a small epsilon under the root."
)
_MODERATE = 1e4


def diagnose(step: Step, state: TrainState, batch: Batch, real: Array | None) -> DivergenceCause:
    """Run the step again by the plain definitions, watching each value and gradient."""
    graph, precision = step.objective.graph, step.update.precision
    for path, leaf in leaves(state.weights):
        if is_float(leaf.dtype) and not np.isfinite(np.asarray(leaf)).all():
            return path.split(".", 1)[1].rsplit(".", 1)[0], f"{path} was not finite to begin with."
    nodes = [node for call in graph.calls for node in call.outputs if node.dtype is None]
    report = jax.jit(lambda *arguments: _watch(step, nodes, *arguments))(state, batch, real)
    values, loss, failed, cotangents, params = jax.tree.map(np.asarray, report)
    if failed:
        # Op by op, the condition that failed raises its own error, with the value at fault.
        step.gradient(state, batch, real, reference=True).run({})

    usual = _USUAL_FIX if int(state.step) else _FIX_AT_START
    # Values that are all moderate have not grown out of bounds, so the fault is in a formula.
    is_moderate = all(size < _MODERATE for size in values if np.isfinite(size))

    def fix(layer: str, domain: str) -> str:
        advice = domain if is_moderate and _has_poles(graph, layer) else usual
        if precision.compute != jnp.float16:
            return advice
        return f"{advice}\nfloat16 ends at 65504: pin the layer with precision.pin({layer!r})."

    for node, size in zip(nodes, values, strict=True):
        if not np.isfinite(size):
            layer = graph.source(node)
            return layer, f"layer {layer!r} gave the first non-finite value.\n{fix(layer, _POLE)}"
    if not loss:
        return None, f"every layer's output is finite, but the loss is not.\n{usual}"
    finite_at = dict(zip(nodes, cotangents, strict=True))
    scored = [head.node for head in step.objective.heads]
    scored += [node for joint in step.objective.joints for node in joint.nodes]
    if not all(finite_at.get(node, True) for node in scored):
        return None, "the loss is finite, but its gradient is not. Check the loss function."
    for call in reversed(graph.calls):
        layer = graph.name(call)
        if not (params.get(layer, True) and all(finite_at.get(n, True) for n in call.inputs)):
            advice = fix(layer, _KINK)
            return layer, f"layer {layer!r} gave the first non-finite gradient.\n{advice}"
    return None, f"the loss and its gradients are finite, but the update is not.\n{_USUAL_FIX}"


def _has_poles(graph: Graph, name: str) -> bool:
    """Whether a layer may be undefined at some moderate values."""
    layers = (layer for layer, known in graph.names.items() if known == name)
    return any(isinstance(x, Divide | Arithmetic) or not is_built_in(x) for x in layers)


def bad_last_update(state: TrainState) -> DivergenceError:
    """The error for an epoch's last accumulated update, given the state before it."""
    return DivergenceError(
        f"training diverged at step {int(state.step)}, at the end of an epoch: the accumulated "
        f"gradients are finite, but the update is not.\n{_USUAL_FIX}",
        step=int(state.step),
        state=state,
    )


def _watch(
    step: Step, nodes: list[Node], state: TrainState, batch: Batch, real: Array | None
) -> Any:
    """Each value's largest size, and whether the loss and the gradients are finite."""
    gradient = step.gradient(state, batch, real, reference=True)

    def loss(params: Tree, probes: list[Array]) -> tuple[Array, Any]:
        probe = dict(zip(nodes, probes, strict=True))
        sizes = {}

        def tap(node: Node, value: Array) -> Array:
            if node not in probe:
                return value
            sizes[node] = jnp.where(jnp.isfinite(value).all(), jnp.abs(value).max(), jnp.inf)
            return _flag_gradient(value, probe[node])

        scored_pass = gradient.run(params, taps=Taps(tap))
        value = combine(scored_pass.terms, step.objective.factors)
        failed = False if scored_pass.failed is None else scored_pass.failed
        return value, ([sizes[node] for node in nodes], jnp.isfinite(value), failed)

    params = step.update.point(state, step.update.precision.full)
    probes = [jnp.zeros((), jnp.float32)] * len(nodes)
    (grads, flags), forward = jax.grad(loss, (0, 1), has_aux=True)(params, probes)
    by_layer = {layer: all_finite(grad) for layer, grad in grads.items()}
    return *forward, [flag == 0 for flag in flags], by_layer


@jax.custom_vjp
def _flag_gradient(value: Array, probe: Array) -> Array:
    """`value`; the gradient of `probe` is 1 if that of `value` is not finite, and else 0."""
    return value


_flag_gradient.defvjp(
    lambda value, probe: (value, None),
    lambda _, grad: (grad, 1 - jnp.isfinite(grad).all().astype(jnp.float32)),
)
