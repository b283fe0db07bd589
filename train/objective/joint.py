"""A loss over several outputs at once, with or without a target."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError, listing, unknown
from axonal.nn.execution.result import Result
from axonal.nn.graph.shape_inference import explain
from axonal.nn.node import Node
from axonal.nn.precision import DType, is_float
from axonal.train import user_scores
from axonal.train.objective.heads import LossTerm
from axonal.train.objective.scored_batch import ScoredBatch, Supervision
from axonal.train.scores import Score, weighted
from axonal.train.targets import Target


@dataclasses.dataclass(frozen=True)
class JointLoss:
    """A loss that is a function of several outputs, or that needs no target.

    Give it as a trainer's `loss`, or in the dict of losses under a name of your choice:

    ```python
    loss = {"student": "cross_entropy", "match": train.JointLoss(kl, ["student", "teacher"])}
    ```

    Attributes:
        fn: Takes the outputs, and gives one value for each example or position. It sees the whole
            batch, on several devices too, unless `row_wise` declares that it need not.
        outputs: Their names, in the order of its arguments. By default, all of the model's.
        target: Whether its last argument is the batch's `y`, or the entry under this loss's name.
    """

    fn: Callable[..., Any]
    outputs: str | Sequence[str] = ()
    target: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.fn) or isinstance(self.fn, Score):
            raise ConfigError(f"JointLoss takes a function of the outputs, not {self.fn!r}.")
        if not isinstance(self.outputs, str | list | tuple) or not isinstance(self.target, bool):
            raise ConfigError("JointLoss takes a list of output names, and target=True or False.")
        names = (self.outputs,) if isinstance(self.outputs, str) else tuple(self.outputs)
        object.__setattr__(self, "outputs", names)


class Joint:
    """A `JointLoss` on a model's outputs. Its `name` is `None` if it is the trainer's only loss."""

    def __init__(
        self, name: str | None, loss: JointLoss, outputs: Mapping[str | None, Node], full: DType
    ) -> None:
        self.name, self.loss, self._full = name, loss, full
        self._score = user_scores.FunctionLoss(loss.fn, name=name)
        self.title = f"the loss {self._score.label!r}"
        self.mixes_rows = self._score.mixes_rows
        for output in loss.outputs:
            if output not in outputs:
                known = filter(None, outputs)
                raise ConfigError(f"in {self.title}: {unknown('output', output, known)}")
        self.nodes = [outputs[output] for output in loss.outputs] or list(outputs.values())

    def term(
        self, result: Result, y: Array | None, weight: Array | None, real: Array | None
    ) -> LossTerm:
        """The loss on a batch. Positions that any of the outputs masks do not count."""
        arrays = [result.values[node] for node in self.nodes] + ([] if y is None else [y])
        values = self._values([self._widened(array) for array in arrays])
        flags = [mask for mask in map(result.mask, self.nodes) if mask is not None]
        # Only the weights are wanted, so the values stand in for the prediction and the target.
        supervision = Supervision(values, weight, real)
        batch = ScoredBatch(self._score, values, Target(values.shape), supervision, flags)
        weights, count = batch.weights(values.shape)
        total, total_weight = weighted(values, weights)["mean"]
        return LossTerm(total, total_weight, count)

    def _widened(self, array: Array) -> Array:
        if is_float(array.dtype):
            return array.astype(self._full)
        return array.astype(jnp.int32) if array.dtype.kind in "iu" and array.itemsize < 4 else array

    def _values(self, arrays: Sequence[Array]) -> Array:
        shapes = [array.shape for array in arrays]
        try:
            values = self.loss.fn(*arrays)
            user_scores.check_values(values, *shapes)
            user_scores.check_broadcasts(self.loss.fn, *arrays)
        except Exception as error:
            raise explain(error, f"{self.title} failed on {listing(map(str, shapes))}") from error
        return jnp.asarray(values).astype(self._full)
