"""A head: one output of a model with its loss and metrics, and how a batch is scored on it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.core.errors import AxonalError, ConfigError
from axonal.core.options import is_number
from axonal.nn.execution.result import Result, spoil
from axonal.nn.graph.shape_inference import explain
from axonal.nn.host_arrays import HostArray
from axonal.nn.kernels.losses import LossKernel
from axonal.nn.node import Input, Node
from axonal.nn.precision import DType
from axonal.nn.scope import spread_masks
from axonal.train.metrics import quantiles
from axonal.train.metrics.errors import MASE
from axonal.train.objective import fused_loss, logits
from axonal.train.objective.scored_batch import ScoredBatch, Supervision
from axonal.train.scores import SIGMOID, SOFTMAX, Loss, Metric, Score, Task, weighted
from axonal.train.targets import Dims, Target, line_up
from axonal.train.totals import Statistics


class LossTerm(NamedTuple):
    """One part of the loss on one batch.

    Attributes:
        total: The weighted sum of its values.
        weight: The sum of the weights, by which the reported loss divides.
        count: The number of real positions, by which the gradient divides.
    """

    total: Array
    weight: Array
    count: Array  # type: ignore[assignment]


class HeadValues(NamedTuple):
    """The values of a head's output and of the nodes of its `Ending`, each `(batch, ...)`.

    Attributes:
        naive_errors: The scale of each MASE, by its key in the logs.
    """

    output: Array
    inner: Array
    mask: Array | None = None
    units: tuple[Array, ...] = ()
    naive_errors: Mapping[str, Array] = {}


@dataclasses.dataclass
class Head:
    """An output, its loss and its metrics.

    Attributes:
        name: The output's name; `None` for a model's only, unnamed output.
        metrics: The metrics by their key in the logs.
        class_weight: A factor on the training loss for some classes. "balanced" and labels by
            name have no effect until `class_weights.settled` has replaced them.
    """

    name: str | None
    node: Node
    loss: Loss | None
    metrics: dict[str, Metric]
    class_weight: Mapping[Any, float] | str | None
    full: DType

    def __post_init__(self) -> None:
        self.ending = logits.find(self.node)
        self.task: Task | None = self.loss.task if self.loss else None
        if self.ending.activation:
            self.task = "binary" if isinstance(self.ending.activation, SIGMOID) else "classes"
        shape = self.node.shape
        self._naive_errors = {
            key: self._naive_error(metric)
            for key, metric in self.metrics.items()
            if isinstance(metric, MASE)
        }
        self.metrics = {
            key: quantiles.for_loss(self.loss, metric.for_output(self.task, shape), shape)
            for key, metric in self.metrics.items()
        }
        self.scores: list[Score] = [*([self.loss] if self.loss else []), *self.metrics.values()]
        for score in self.scores:
            self._check_ending(score)
        if self.loss and self.node.dtype is not None:
            raise ConfigError(
                f"{self.title} holds {self.node.dtype} values, so its loss has no gradient.\n"
                "Train on the scores, and leave ArgMax or the cast to prediction time."
            )
        self._class_table = None if self.class_weight is None else self._weights_by_class()

    @property
    def title(self) -> str:
        """How messages name this output."""
        return "the output" if self.name is None else f"output {self.name!r}"

    @property
    def awaits_data(self) -> bool:
        """Whether the class weights depend on the training data."""
        labels = self.class_weight or ()
        return isinstance(labels, str) or any(isinstance(label, str) for label in labels)

    @property
    def class_factors(self) -> dict[int, float] | None:
        """The class weights that training uses, less those of 1."""
        if self._class_table is None:
            return None
        return {label: w for label, w in enumerate(self._class_table.tolist()) if w != 1}

    @property
    def has_classes(self) -> bool:
        """Whether the loss is one of classification, over a fixed set of classes."""
        task = self.loss.task if self.loss else None
        return task == "binary" or (task == "classes" and isinstance(self.node.shape[-1], int))

    @property
    def classes(self) -> int:
        """The number of those classes."""
        size = self.node.shape[-1] if self.loss and self.loss.task == "classes" else 2
        if not (self.has_classes and isinstance(size, int)):
            raise ConfigError(
                f"class_weight on {self.title} needs a classification loss, such as "
                "'cross_entropy', and a fixed set of classes.\n"
                "Otherwise give the dataset weights: from_arrays(x, y, weight)."
            )
        return size

    def host_mask(self, inputs: Mapping[str, HostArray]) -> HostArray | None:
        """The output's mask, if the inputs on the host hold all of it."""
        masks = {
            axis: inputs[mask.name] != 0
            for axis, mask in self.node.masks.items()
            if isinstance(mask, Input) and mask.name in inputs
        }
        return spread_masks(self.node, masks) if len(masks) == len(self.node.masks) else None

    def nodes(self) -> list[Node]:
        """The nodes that `read` needs."""
        return [self.node, self.ending.inner, *self.ending.units, *self._naive_errors.values()]

    def read(self, result: Result) -> HeadValues:
        """Take this head's values from a pass, in full precision."""
        values = {node: result.values[node].astype(self.full) for node in self.nodes()}
        return HeadValues(
            values[self.node],
            values[self.ending.inner],
            result.mask(self.node),
            tuple(values[node] for node in self.ending.units),
            {key: values[node] for key, node in self._naive_errors.items()},
        )

    def target(self, score: Score, prediction: Dims, given: Dims) -> Target:
        """What a score needs of the target, or a `ShapeError` that names the score."""
        try:
            return score.target(prediction, given)
        except AxonalError as error:
            raise explain(error, f"{score.label!r} on {self.title}") from None

    def flags(self, score: Score, prediction: Dims, y: Any, mask: Any) -> list[Any]:
        """Host or device arrays that are false at masked and ignored positions."""
        if score.reads_mask:
            return []
        flags = []
        if mask is not None:
            # A softmax has already honoured a mask on its own axis.
            is_softmax = isinstance(self.ending.activation, SOFTMAX) and score.undoes
            flags.append(mask.any(-1) if is_softmax and mask.shape[-1] > 1 else mask)
        for source in [score] if self.loss is None or self.loss is score else [score, self.loss]:
            spec = self.target(source, prediction, y.shape)
            if spec.ignore is not None:
                # A narrow type would wrap the ignored label onto a real one.
                labels = y.astype(np.int32) if y.dtype.itemsize < 4 or y.dtype.kind == "u" else y
                flags.append(labels.reshape(spec.shape) != spec.ignore)
        return flags

    def term(
        self,
        outputs: HeadValues,
        supervision: Supervision,
        training: bool,
        kernels: Sequence[LossKernel] = (),
    ) -> LossTerm:
        """The loss on a batch. `kernels` are those that the lowering offers for it."""
        assert self.loss
        batch = self._batch_for(self.loss, outputs, supervision)
        shape = batch.target.shape
        fits = shape in (outputs.output.shape, (*outputs.output.shape[:-1], 1))
        if outputs.units and self.loss.standardized and fits:
            mean, std = outputs.units
            if self.ending.naive_error:  # A window of zeros has no scale.
                std = batch.where_positive(std)
            batch.prediction, batch.target = outputs.inner, (batch.target - mean) / std
        values = fused_loss.values(batch, kernels)
        weights, count = batch.weights(values.shape)
        if training and self._class_table is not None:
            factors = self._class_factors(batch.target, values.shape)
            weights = factors if weights is None else weights * factors
        total, weight = weighted(values, weights)["mean"]
        if batch.invalid is not None:
            total = spoil(total, batch.invalid)
        return LossTerm(total, weight, count)

    def statistics(
        self, outputs: HeadValues, supervision: Supervision, keep_as: str | None = None
    ) -> Statistics:
        """Each metric's statistics on a batch."""
        statistics = {}
        for key, metric in self.metrics.items():
            batch = self._batch_for(metric, outputs, supervision)
            if key in outputs.naive_errors:
                batch.divide_by(outputs.naive_errors[key])
            statistics[key] = batch.statistics(metric, keep_as)
            # A bad label makes the metric NaN, unless the loss already reports it.
            if batch.invalid is not None and not (self.loss and self.loss.task == "classes"):
                factor = spoil(jnp.ones((), self.full), batch.invalid)
                statistics[key] = jax.tree.map(factor.__mul__, statistics[key])
        return statistics

    def _batch_for(
        self, score: Score, outputs: HeadValues, supervision: Supervision
    ) -> ScoredBatch:
        shape = outputs.output.shape
        prediction = outputs.inner if score.undoes and self.ending.activation else outputs.output
        spec = self.target(score, shape, supervision.y.shape)
        flags = self.flags(score, shape, supervision.y, outputs.mask)
        return ScoredBatch(score, prediction, spec, supervision, flags, outputs.mask)

    def _naive_error(self, metric: MASE) -> Node:
        if self.ending.naive_error is None:
            raise ConfigError(
                f"{metric.label!r} takes its scale from each window, so {self.title} must end in\n"
                "nn.UnstandardizeWindow()(forecast, window)."
            )
        return self.ending.naive_error(metric.season)

    def _check_ending(self, score: Score) -> None:
        if not score.undoes:
            return
        activation = self.ending.activation
        takes = f"{score.label!r} takes logits"
        if activation and not isinstance(activation, score.undoes):
            raise ConfigError(
                f"{takes} or the output of {score.undoes[0].__name__}, but {self.title} ends in "
                f"{type(activation).__name__}.\n"
                "Use Softmax with 'cross_entropy', and Sigmoid with 'binary_cross_entropy'."
            )
        if self.ending.misaligned:
            raise ConfigError(
                f"{takes} with the classes on the last axis, but the softmax of {self.title} is "
                "over another axis.\nTranspose the classes to the end."
            )
        if self.ending.units and score is self.loss:
            raise ConfigError(
                f"{takes}, but {self.title} ends in Unstandardize. Remove that layer."
            )
        # A metric may take logits or probabilities, since `for_output` tells it which.
        needs_logits = getattr(score, "task", "classes") in ("binary", "classes")
        reads_logits = (needs_logits or score is self.loss) and not activation
        if reads_logits and logits.holds_probabilities(self.node):
            raise ConfigError(
                f"{takes}, but {self.title} holds probabilities whose logits are out of reach.\n"
                "Make Softmax or Sigmoid the last layer, or turn them back into logits with a "
                "final\nLambda of jnp.log for classes, or of jax.scipy.special.logit for yes-or-no."
            )

    def _weights_by_class(self) -> HostArray:
        table = np.ones(size := self.classes, self.full)
        if self.class_weight == "balanced":
            return table
        if not isinstance(self.class_weight, Mapping):
            raise ConfigError(
                'class_weight is "balanced", or maps classes to weights, as in {0: 1.0, 1: 5.0}.'
            )
        for label, weight in self.class_weight.items():
            if not is_number(weight):
                raise ConfigError(f"the weight of class {label} must be 0 or more, not {weight!r}.")
            if isinstance(label, str):
                continue
            if not isinstance(label, int | np.integer) or not 0 <= label < size:
                raise ConfigError(
                    f"class_weight names class {label!r}, but {self.title} has {size} classes, "
                    f"0 to {size - 1}.\nWrite a table's label as text, as in {str(label)!r}."
                )
            table[int(label)] = weight
        return table

    def _class_factors(self, target: Array, shape: Dims) -> Array:
        table = jnp.asarray(self._class_table)
        if self.task == "binary":
            positive = jnp.clip(target, 0, 1)
            factors = table[0] * (1 - positive) + table[1] * positive
        else:
            soft = target.ndim == len(self.node.shape)
            factors = (target * table).sum(-1) if soft else table[target]
        if factors.size > np.prod(shape):
            raise ConfigError(f"class_weight needs a loss for each label, but got shape {shape}.")
        return jnp.broadcast_to(line_up(factors, len(shape)), shape)
