"""The check that a batch on the host fits an objective, before any of it reaches an update."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from axonal.core.errors import DataError, ShapeError
from axonal.data import Batch
from axonal.nn import host_arrays
from axonal.nn.execution import compiler
from axonal.nn.host_arrays import HostArray, Locate
from axonal.nn.model import boundary_of
from axonal.nn.precision import DType, is_float
from axonal.train import targets
from axonal.train.objective.heads import Head, HeadValues
from axonal.train.objective.joint import Joint
from axonal.train.objective.objective import Objective
from axonal.train.objective.scored_batch import Supervision, counted
from axonal.train.targets import Dims

Where = Callable[[str, str | None], Locate]
"""Given a batch's field (`x`, `y` or `weight`) and dict key, how errors name positions in it."""

_LABEL = np.dtype(np.int32)


def by_row(first_row: int = 0) -> Where:
    """Name positions by their row, counted from `first_row`."""
    return lambda field, key: host_arrays.locate_from(first_row)


def narrowed(batch: Batch, full: DType, where: Where) -> Batch:
    """Any batch, checked to be finite, with its floats in `full` and its integers as JAX's."""

    def convert(field: str, key: str | None, value: object) -> object:
        if isinstance(value, Mapping):
            return {name: convert(field, name, part) for name, part in value.items()}
        if value is None:
            return None
        what = f"batch.{field}" + (f"[{key!r}]" if key else "")
        array = host_arrays.as_numbers(value, what)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
        return host_arrays.convert(
            array, full if is_float(dtype) else dtype, what, where(field, key)
        )

    return Batch(*(convert(field, None, value) for field, value in batch._asdict().items()))


class BatchCheck:
    """Checks every shape and value of a batch, and narrows it to the dtypes it enters in."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._model = objective, objective.model
        self.output_shapes = functools.lru_cache(64)(self._output_shapes)
        self._check_weight_shape = functools.lru_cache(64)(self._trace_scores)

    def __call__(self, batch: Batch, where: Where) -> Batch:
        """The batch in the structure that it came in, less targets that nothing reads."""
        named = isinstance(batch.x, Mapping)
        inputs = boundary_of(self._model).on_host(
            batch.x, lambda n: where("x", n if named else None)
        )
        rows = len(next(iter(inputs.values())))
        shapes = self.output_shapes(tuple((name, x.shape[1:]) for name, x in inputs.items()))
        ys, weights = {}, {}
        for number, (head, shape) in enumerate(zip(self._objective.heads, shapes, strict=True)):
            y_key, weight_key = _key(batch.y, head), _key(batch.weight, head)
            weight = self._objective.part(batch.weight, head, "weight")
            if weight is not None:
                weight = weights[weight_key] = self._weight(weight, where("weight", weight_key))
            y = self._objective.part(batch.y, head, "y")
            y = ys[y_key] = self._target(head, (rows, *shape), y, weight, inputs, where("y", y_key))
            if weight is not None and weight.shape != (rows,):
                self._check_weight_shape(number, (rows, *shape), y.shape, y.dtype, weight.shape)
        for joint in self._objective.joints:
            y_key, weight_key = _key(batch.y, joint), _key(batch.weight, joint)
            if (weight := self._objective.part(batch.weight, joint, "weight")) is not None:
                weights[weight_key] = self._weight(weight, where("weight", weight_key))
            if joint.loss.target and y_key not in ys:
                y = self._objective.part(batch.y, joint, "y")
                ys[y_key] = self._any_target(joint, y, rows, where("y", y_key))
        x = inputs if named else next(iter(inputs.values()))
        return Batch(x, ys.get(None, ys or None), weights.get(None, weights or None))

    def _output_shapes(self, examples: tuple[tuple[str, Dims], ...]) -> list[Dims]:
        nodes = [head.node for head in self._objective.heads]
        if all(isinstance(size, int) for node in nodes for size in node.shape[1:]):
            return [node.shape[1:] for node in nodes]  # type: ignore[misc]
        shapes = {name: (1, *shape) for name, shape in examples}
        values = compiler.trace(self._model.graph, self._model.precision, shapes, nodes).values
        return [values[node].shape[1:] for node in nodes]

    def _trace_scores(self, number: int, output: Dims, y: Dims, dtype: DType, weight: Dims) -> None:
        """Score abstractly: only a score's values tell which shapes of weights fit them."""
        head, precision = self._objective.heads[number], self._model.precision

        def score(output: jax.Array, y: jax.Array, weight: jax.Array) -> None:
            values = HeadValues(output, output)
            supervision = Supervision(y, weight, None)
            if head.loss:
                head.term(values, supervision, training=False)
            head.statistics(values, supervision)

        specs = (output, precision.full), (y, dtype), (weight, precision.full)
        with precision.scope():
            jax.eval_shape(score, *(jax.ShapeDtypeStruct(*spec) for spec in specs))

    def _weight(self, weight: object, locate: Locate) -> HostArray:
        array = host_arrays.as_numbers(weight, "the weight")
        array = host_arrays.convert(array, self._model.precision.full, "the weight", locate)
        host_arrays.refuse(array < 0, array, "the weight", locate, "weights must be 0 or more.")
        return array

    def _any_target(self, joint: Joint, target: object, rows: int, locate: Locate) -> HostArray:
        y = host_arrays.as_numbers(target, what := f"the target of {joint.title}")
        if y.shape[:1] != (rows,):
            raise ShapeError(f"{what} has shape {y.shape}, but the batch has {rows} rows.")
        dtype = _LABEL if y.dtype.kind in "iu" else self._model.precision.full
        return host_arrays.convert(y, dtype, what, locate)

    def _target(
        self,
        head: Head,
        prediction: Dims,
        target: object,
        weight: HostArray | None,
        inputs: dict[str, HostArray],
        locate: Locate,
    ) -> HostArray:
        what = "the target" if head.name is None else f"the target {head.name!r}"
        y = host_arrays.as_numbers(target, what)
        if y.shape[:1] != prediction[:1]:
            raise ShapeError(f"{what} has shape {y.shape}, but the batch has {prediction[0]} rows.")
        specs = [head.target(score, prediction, y.shape) for score in head.scores]
        is_integer = y.dtype.kind in "iu"
        integer = any(spec.integer or (spec.integer is None and is_integer) for spec in specs)
        dtype = _LABEL if integer else self._model.precision.full

        mask = head.host_mask(inputs)
        has_weight = [] if weight is None else [weight != 0]
        for score, spec in zip(head.scores, specs, strict=True):
            counted_at = counted(has_weight + head.flags(score, prediction, y, mask), y.shape)
            filled = y
            if counted_at is not None:
                filler = np.array(targets.filler(spec), None if spec.sums_to_one else y.dtype)
                filled = np.where(counted_at, y, filler)
            host_arrays.convert(filled, dtype, what, locate)
            targets.check(filled, spec, what, locate)
            if refusal := score.refusal(prediction, filled, mask):
                raise DataError(f"{what} at {locate(refusal[:1])}: {refusal[1]}")
        return host_arrays.narrow(y, dtype)


def _key(value: object, head: Head | Joint) -> str | None:
    """The key of a head's entry in a batch's `y` or `weight`; `None` if that is no dict."""
    if not isinstance(value, Mapping):
        return None
    return head.name or str(next(iter(value), ""))
