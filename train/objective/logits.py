"""How an output's graph ends: where its logits are, and which units it is in."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal import nn
from axonal.core.errors import AxonalError, ShapeError
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Group
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.nn.layers.arithmetic import Arithmetic
from axonal.nn.layers.combining import is_built_in
from axonal.nn.layers.window_scaling import window_of
from axonal.nn.node import Call, Node, Shape
from axonal.nn.precision import Precision
from axonal.nn.scope import Scope
from axonal.nn.weights import Weights, abstract
from axonal.train.scores import SIGMOID

_BLENDS = (
    *(nn.Add, nn.Multiply, nn.Concatenate, nn.Dropout, nn.Mean, nn.Max, nn.Slice, nn.Select),
    *(nn.GlobalAveragePool, nn.GlobalMaxPool, nn.AveragePool, nn.MaxPool),
)


class Ending(NamedTuple):
    """An output's last layer, seen through reshapes.

    Attributes:
        inner: The output before an activation or a scaler, and else the output.
        activation: A final softmax or sigmoid, or the logarithm of one.
        units: The mean and standard deviation that a final scaler applies.
        misaligned: Whether a final softmax is over another axis than the output's last.
        naive_error: After an `UnstandardizeWindow`, gives the node of MASE's scale for a season.
    """

    inner: Node
    activation: Layer | None = None
    units: tuple[Node, ...] = ()
    misaligned: bool = False
    naive_error: Callable[[int], Node] | None = None


class _Units(Layer):
    """The mean and standard deviation that an `Unstandardize` applies, for each element."""

    scaler: nn.Unstandardize

    computes_in = "full"
    mixes_rows = False
    mixed_axes = ()

    @property
    def owner(self) -> Layer:
        return self.scaler

    def forward(self, scope: Scope, x: Array, group: Array | None = None) -> tuple[Array, ...]:
        offset, mean, std = self.scaler.statistics(scope, x, group)
        return jnp.broadcast_to(offset + mean, x.shape), jnp.broadcast_to(std, x.shape)


class _WindowUnits(Layer):
    """The same for an `UnstandardizeWindow`. With a season, only the error of repeating that."""

    scaler: nn.UnstandardizeWindow
    season: int | None = None

    computes_in = "full"
    mixes_rows = False

    def forward(
        self, scope: Scope, y: Array, values: Array, observed: Array | None = None
    ) -> tuple[Array, ...]:
        window = window_of(scope, 1, values, observed)
        if self.season and self.season >= values.shape[1]:
            raise ShapeError(f"MASE needs a window that is longer than its season, {self.season}.")
        statistics = [window.naive_error(self.season)] if self.season else window.moments()
        aligned = (self.scaler.aligned(scope, statistic, y) for statistic in statistics)
        return tuple(jnp.broadcast_to(jax.lax.stop_gradient(s), y.shape) for s in aligned)


def find(output: Node) -> Ending:
    """The ending of an output."""
    tail: list[Layer] = []
    end = output
    while (call := end.call) and call.layer.keeps_values and len(call.inputs + call.outputs) == 2:
        tail.insert(0, call.layer)
        end = call.inputs[0]

    def rearranged(node: Node) -> Node:
        for layer in tail:
            node = node >> layer
        return node

    if call is None:
        return Ending(output)
    layer = call.layer
    if isinstance(layer, nn.Unstandardize) and not tail:
        return Ending(call.inputs[0], units=tuple(_Units(layer)(*call.inputs)))
    if isinstance(layer, nn.UnstandardizeWindow):
        inputs = call.inputs
        return Ending(
            rearranged(inputs[0]),
            units=tuple(map(rearranged, _WindowUnits(layer)(*inputs))),
            naive_error=lambda season: rearranged(*_WindowUnits(layer, season)(*inputs)),
        )
    if isinstance(layer, nn.Softmax | nn.LogSoftmax):
        inner, axis = call.inputs[0], end.axis(layer.axis)
        last = axis % len(end.shape) == len(end.shape) - 1
        if tail or inner.masks or not last:
            # Use log-probabilities as the logits: they stay valid after a reshape and under a mask.
            inner = inner >> nn.LogSoftmax(layer.axis)
        aligned = end.shape[axis] == output.shape[-1] if tail else last
        return Ending(rearranged(inner), layer, misaligned=not aligned)
    if isinstance(layer, SIGMOID):
        return Ending(rearranged(call.inputs[0]), layer)
    return Ending(output)


def _keeps_probabilities(layer: Layer) -> bool:
    if isinstance(layer, Arithmetic):
        # Scaling a sigmoid up, or shifting it, is a way to bound logits.
        divides = layer.symbol == "/" and layer.scalar >= 1 and not layer.reflected
        return divides or (layer.symbol == "*" and 0 < layer.scalar <= 1)
    return layer.keeps_values or isinstance(layer, _BLENDS)


def _stays_within_0_and_1(call: Call) -> bool:
    """Whether a user's layer gives only values that look like probabilities, on wide inputs."""
    rng, precision = np.random.default_rng(0), Precision.of("float32")
    if not call.inputs or any(node.dtype is not None for node in (*call.inputs, *call.outputs)):
        return False

    def drawn(shape: Shape) -> HostArray:
        return 10 * rng.standard_normal(concrete(shape, defaultdict(lambda: 16)), np.float32)

    graph = Graph(call.outputs[0])
    values = {node: drawn(node.shape) for node in call.inputs}
    masks = {
        mask: drawn(mask.shape) < np.inf for node in call.inputs for mask in node.masks.values()
    }
    specs = abstract(graph, precision)
    name = graph.name(call)
    params = {name: {key: drawn(s.shape) for key, s in specs.params.get(name, {}).items()}}
    state = {name: {key: np.ones(s.shape, s.dtype) for key, s in specs.state.get(name, {}).items()}}

    def run(weights: Weights, arrays: list[Array]) -> Array:
        given = dict(zip([*values, *masks], arrays, strict=True))
        return compiler.run_group(graph, precision, weights, Group((call,)), given)[0]

    try:
        with precision.scope():
            arrays = [*values.values(), *masks.values()]
            y = np.asarray(jax.jit(run)(Weights(params, state), arrays))  # type: ignore[arg-type]
    except AxonalError:  # It needs other sizes than these.
        return False
    return bool(0 <= y.min() < y.max() <= 1 + 1e-6)


def holds_probabilities(output: Node) -> bool:
    """Whether an output only blends probabilities, as an ensemble does, and so has no logits."""
    pending, seen = [output], {output}
    while pending:
        call = pending.pop().call
        if call is None:
            return False
        layer = call.layer
        if isinstance(layer, nn.Softmax | nn.Sigmoid | nn.HardSigmoid):
            continue
        if not is_built_in(layer) and _stays_within_0_and_1(call):
            continue
        if not (call.inputs and _keeps_probabilities(layer)):
            return False
        pending += [node for node in call.inputs if node not in seen]
        seen.update(call.inputs)
    return True
