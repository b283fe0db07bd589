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
from axonal.nn.precision import is_float
from axonal.nn.weights import Tree, leaves
from axonal.train.state import TrainState
from axonal.train.step.gradient import combine
from axonal.train.step.step import Step
from axonal.train.step.update import all_finite

_USUAL = "Lower the learning rate, clip the gradients, or scale the data with nn.Standardize."


def diagnose(
    step: Step, state: TrainState, batch: Batch, real: Array | None
) -> tuple[str | None, str]:
    """The first layer with a non-finite value or gradient, if any, and the cause in words."""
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

    def fix(layer: str) -> str:
        if precision.compute != jnp.float16:
            return _USUAL
        return f"{_USUAL}\nfloat16 ends at 65504: pin the layer with precision.pin({layer!r})."

    for node, finite in zip(nodes, values, strict=True):
        if not finite:
            layer = graph.source(node)
            return layer, f"layer {layer!r} gave the first non-finite value.\n{fix(layer)}"
    if not loss:
        return None, f"every layer's output is finite, but the loss is not.\n{_USUAL}"
    finite_at = dict(zip(nodes, cotangents, strict=True))
    scored = [head.node for head in step.objective.heads]
    scored += [node for joint in step.objective.joints for node in joint.nodes]
    if not all(finite_at.get(node, True) for node in scored):
        return None, "the loss is finite, but its gradient is not. Check the loss function."
    for call in reversed(graph.calls):
        layer = graph.name(call)
        if not (params.get(layer, True) and all(finite_at.get(n, True) for n in call.inputs)):
            return layer, f"layer {layer!r} gave the first non-finite gradient.\n{fix(layer)}"
    return None, f"the loss and its gradients are finite, but the update is not.\n{_USUAL}"


def bad_last_update(state: TrainState) -> DivergenceError:
    """The error for an epoch's last accumulated update, given the state before it."""
    return DivergenceError(
        f"training diverged at step {int(state.step)}, at the end of an epoch: the accumulated "
        f"gradients are finite, but the update is not.\n{_USUAL}",
        step=int(state.step),
        state=state,
    )


def _watch(
    step: Step, nodes: list[Node], state: TrainState, batch: Batch, real: Array | None
) -> Any:
    """Whether each value, the loss, each value's gradient and each layer's gradient are finite."""
    gradient = step.gradient(state, batch, real, reference=True)

    def loss(params: Tree, probes: list[Array]) -> tuple[Array, Any]:
        probe, seen = dict(zip(nodes, probes, strict=True)), {}

        def tap(node: Node, value: Array) -> Array:
            if node not in probe:
                return value
            seen[node] = jnp.isfinite(value).all()
            return _flag_gradient(value, probe[node])

        done = gradient.run(params, taps=Taps(tap))
        value = combine(done.terms, step.objective.factors)
        failed = False if done.failed is None else done.failed
        return value, ([seen[node] for node in nodes], jnp.isfinite(value), failed)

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
