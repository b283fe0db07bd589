"""A head: one output of a model with its loss and metrics, and how a batch is scored on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.errors import AxonalError, ConfigError, ShapeError
from axonal.nn.compiler import Result, spoil
from axonal.nn.inference import explain
from axonal.nn.layer import Layer
from axonal.nn.layers.activations import LogSoftmax, Sigmoid, Softmax
from axonal.nn.layers.scaling import Unstandardize
from axonal.nn.node import Node
from axonal.nn.precision import DType
from axonal.train import targets
from axonal.train.scores import Loss, Metric, Score, Task, weighted
from axonal.train.targets import Dims, Target, can_lead, lead


class Term(NamedTuple):
    """One part of the loss on one batch.

    Attributes:
        total: The weighted sum of its values.
        weight: The sum of the weights, by which the reported loss divides.
        count: The number of real positions, by which the gradient divides.
    """

    total: Array
    weight: Array
    count: Array  # type: ignore[assignment]


class Reading(NamedTuple):
    """What a head takes from a pass over the graph. Each array has a row per example."""

    output: Array
    logits: Array
    mask: Array | None
    units: tuple[Array, Array] | None


class _Units(Layer):
    """The mean and standard deviation that an `Unstandardize` applies, for each element."""

    scaler: Unstandardize

    computes_in = "full"
    mixes_rows = False
    mixed_axes = ()

    @property
    def owner(self) -> Layer:
        return self.scaler

    def forward(self, scope: Any, x: Array, group: Array | None = None) -> tuple[Array, ...]:
        statistics = self.scaler.statistics(scope, x, group)
        return tuple(jnp.broadcast_to(part, x.shape) for part in statistics)


def find_logits(node: Node) -> tuple[Layer | None, Node]:
    """A final `Softmax` or `Sigmoid`, seen through reshapes, and a node of its logits."""
    tail, end = [], node
    while (call := end.call) and call.layer.keeps_values and len(call.inputs + call.outputs) == 2:
        tail.append(call.layer)
        end = call.inputs[0]
    if not (call and isinstance(call.layer, Softmax | Sigmoid)):
        return None, node
    logits = call.inputs[0]
    plain = not tail and not logits.masks
    if isinstance(call.layer, Softmax) and not (plain and call.layer.axis == -1):
        # Log-probabilities are logits that stay right along any axis and under any mask.
        logits = logits >> LogSoftmax(call.layer.axis)
    for layer in reversed(tail):
        logits = logits >> layer
    return call.layer, logits


@dataclasses.dataclass
class Head:
    """An output, its loss and its metrics.

    Attributes:
        name: The output's name; `None` for a model's only, unnamed output.
        metrics: The metrics by their key in the logs.
        class_weight: A factor on the training loss for some classes.
    """

    name: str | None
    node: Node
    loss: Loss | None
    metrics: dict[str, Metric]
    class_weight: Mapping[int, float] | None
    full: DType

    def __post_init__(self) -> None:
        self.activation, self.logits = find_logits(self.node)
        self.task: Task = self.loss.task if self.loss else "values"
        if self.activation:
            self.task = "binary" if isinstance(self.activation, Sigmoid) else "classes"
        self.metrics = {key: metric.for_task(self.task) for key, metric in self.metrics.items()}
        self.scores: list[Score] = [*([self.loss] if self.loss else []), *self.metrics.values()]
        for score in self.scores:
            if self.activation and score.undoes and not isinstance(self.activation, score.undoes):
                raise ConfigError(
                    f"{score.label!r} takes logits or the output of {score.undoes[0].__name__}, "
                    f"but {self.title} ends in {type(self.activation).__name__}.\n"
                    "Use Softmax with 'cross_entropy', and Sigmoid with 'binary_cross_entropy'."
                )
        call = self.node.call
        self.units: tuple[Node, ...] = ()
        if call and isinstance(call.layer, Unstandardize):
            self.logits, self.units = call.inputs[0], tuple(_Units(call.layer)(*call.inputs))
        self._class_table = None if self.class_weight is None else self._weights_by_class()

    @property
    def title(self) -> str:
        """How messages name this output."""
        return "the output" if self.name is None else f"output {self.name!r}"

    def nodes(self) -> list[Node]:
        """The nodes that `read` needs."""
        return [self.node, self.logits, *self.units]

    def read(self, result: Result) -> Reading:
        """Take this head's values from a pass, in full precision."""
        output, logits, *units = (result.values[node].astype(self.full) for node in self.nodes())
        return Reading(output, logits, result.mask(self.node), tuple(units) or None)  # type: ignore[arg-type]

    def target(self, score: Score, prediction: Dims, given: Dims) -> Target:
        """What a score needs of the target, or a `ShapeError` that names the score."""
        try:
            return score.target(prediction, given)
        except AxonalError as error:
            raise explain(error, f"{score.label!r} on {self.title}") from None

    def term(self, reading: Reading, y: Array, weight: Any, real: Any, training: bool) -> Term:
        """The loss on a batch. `real` marks the rows that are not padding."""
        assert self.loss
        view = _View(self, self.loss, reading, y, weight, real)
        if reading.units and view.target.shape == reading.output.shape:
            mean, std = reading.units
            view.prediction, view.target = reading.logits, (view.target - mean) / std
        values = view.values()
        weights, count = view.weights(values.shape)
        if training and self._class_table is not None:
            factors = lead(self._class_factors(view.target), values.ndim)
            weights = jnp.broadcast_to(
                factors if weights is None else weights * factors, values.shape
            )
        total, weight = weighted(values, weights)["mean"]
        return Term(total if view.invalid is None else spoil(total, view.invalid), weight, count)

    def statistics(self, reading: Reading, y: Array, weight: Any, real: Any) -> dict[str, Any]:
        """Each metric's statistics on a batch."""
        statistics = {}
        for key, metric in self.metrics.items():
            view = _View(self, metric, reading, y, weight, real)
            if metric.is_mean:
                values = view.values()
                statistics[key] = weighted(values, view.weights(values.shape)[0])
            else:
                shape = metric.positions(view.prediction.shape, view.target.shape)
                weights = view.weights(shape)[0]
                weights = jnp.ones(shape, self.full) if weights is None else weights
                statistics[key] = view.call(metric.statistics, weights)
        return statistics

    def _weights_by_class(self) -> np.ndarray[Any, Any]:
        size = self.node.shape[-1] if self.task == "classes" else 2
        if self.task == "values" or not isinstance(size, int):
            raise ConfigError(
                "class_weight needs a classification loss and a fixed set of classes."
            )
        if not isinstance(self.class_weight, Mapping):
            raise ConfigError("class_weight maps classes to weights, as in {0: 1.0, 1: 5.0}.")
        table = np.ones(size, self.full)
        for label, weight in self.class_weight.items():
            if not isinstance(label, int | np.integer) or not 0 <= label < size:
                raise ConfigError(
                    f"class_weight names class {label!r}, but {self.title} has {size} classes, "
                    f"0 to {size - 1}."
                )
            if not isinstance(weight, int | float | np.number) or not 0 <= weight < np.inf:
                raise ConfigError(f"the weight of class {label} must be 0 or more, not {weight!r}.")
            table[int(label)] = weight
        return table

    def _class_factors(self, target: Array) -> Array:
        table = jnp.asarray(self._class_table)
        if self.task == "binary":
            share = jnp.clip(target, 0, 1)
            return table[0] * (1 - share) + table[1] * share
        return (target * table).sum(-1) if target.ndim == len(self.node.shape) else table[target]


class _View:
    """A batch as one score sees it: its prediction, its target and the positions that count."""

    def __init__(
        self, head: Head, score: Score, reading: Reading, y: Array, weight: Any, real: Any
    ) -> None:
        self.head, self.score, self.mask = head, score, reading.mask
        self.weight = None if weight is None else weight.astype(head.full)
        self.prediction = reading.logits if score.undoes and head.activation else reading.output
        needed = head.target(score, reading.output.shape, y.shape)
        self.flags = [] if real is None else [real]
        excused = [] if weight is None else [weight != 0]
        if self.mask is not None and not score.reads_mask:
            if isinstance(head.activation, Softmax) and self.mask.shape[-1] > 1 and score.undoes:
                self.mask = self.mask.any(-1)  # The softmax has already honoured that axis.
            self.flags.append(self.mask)
            excused.append(self.mask)
        labels = head.target(head.scores[0], reading.output.shape, y.shape)
        if labels.ignore is not None and not score.reads_mask:
            kept = y.reshape(labels.shape).astype(jnp.int32) != labels.ignore
            self.flags.append(kept)
            excused.append(kept)
        counts = None
        for flags in excused:
            if can_lead(flags.shape, needed.shape, broadcast=True):
                flags = lead(flags, len(needed.shape))
                counts = flags if counts is None else counts & flags
        self.target, self.invalid = targets.enter(y, needed, counts, head.full)

    def call(self, function: Any, *rest: Array) -> Any:
        keywords = {"mask": self.mask} if self.score.reads_mask else {}
        try:
            return function(self.prediction, self.target, *rest, **keywords)
        except Exception as error:
            shapes = f"prediction {self.prediction.shape} and target {self.target.shape}"
            raise explain(error, f"{self.score.label!r} failed on {shapes}") from error

    def values(self) -> Array:
        values: Array = self.call(self.score).astype(self.head.full)
        return values

    def weights(self, shape: Dims) -> tuple[Array | None, Array]:
        """The weight of each position, or `None` if all are 1, and the number of real ones."""
        label, full = self.score.label, self.head.full
        weights = None
        for flags in self.flags:
            if not can_lead(flags.shape, shape, broadcast=True):
                raise ShapeError(
                    f"{label!r} gives values of shape {shape}, so it has mixed masked or ignored "
                    f"positions into them.\nIt needs a value for each position of {flags.shape}."
                )
            factor = jnp.broadcast_to(lead(flags, len(shape)), shape).astype(full)
            weights = factor if weights is None else weights * factor
        count = jnp.asarray(np.prod(shape), full) if weights is None else weights.sum()
        if self.weight is not None:
            if not can_lead(self.weight.shape, shape):
                raise ShapeError(
                    f"the weights have shape {self.weight.shape}, but {label!r} gives values of "
                    f"shape {shape}.\nGive one weight for each example, or for each position."
                )
            factor = jnp.broadcast_to(lead(self.weight, len(shape)), shape)
            weights = factor if weights is None else weights * factor
        return weights, count
