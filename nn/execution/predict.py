"""Prediction: check, batch, run and return NumPy."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from axonal import devices
from axonal.errors import ConfigError, DataError, DeviceError, ShapeError, unknown
from axonal.mesh import Mesh, spans_hosts
from axonal.nn import weights as _weights
from axonal.nn.execution import compiler
from axonal.nn.execution.boundary import Boundary
from axonal.nn.execution.default_plan import default_plan
from axonal.nn.execution.inference import infer
from axonal.nn.execution.lowering import check_plan, lower
from axonal.nn.execution.result import Outputs
from axonal.nn.execution.xla import Compiled
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray, as_numbers, locate_from
from axonal.nn.plan import Plan
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights

MODES = ("compiled", "eager")

Predictions = HostArray | dict[str, HostArray]
_Batch = dict[str, HostArray]
# From the weights, and the inputs with the number of real rows, to the outputs and `Result.failed`.
Program = Compiled[Weights, tuple[compiler.Inputs, Array | np.int32], tuple[Outputs, Array | None]]


class _Checked(NamedTuple):
    """Weights that have passed their check, and the devices that they are committed to."""

    weights: Callable[[], Weights | None]
    devices: tuple[devices.Device, ...]


def input_batches(dataset: Any, size: int) -> Iterator[Any]:
    """The batches of a dataset, which `nn` knows only by its shape: it never imports `data`."""
    yield from dataset if getattr(dataset, "batched", True) else dataset.batch(size)


class Prediction:
    """A graph's compiled inference, and the host code around it."""

    def __init__(self, graph: Graph, precision: Precision, boundary: Boundary) -> None:
        self._graph, self._precision, self._boundary = graph, precision, boundary
        self._specs = _weights.abstract(graph, precision)
        self._checked = _Checked(lambda: None, ())
        self._program = functools.cache(self._make_program)

    def __call__(
        self,
        weights: Weights,
        inputs: object,
        batch_size: int,
        mode: str,
        device: devices.DeviceSpec,
        plan: Plan | None,
    ) -> Predictions:
        """See `Model.predict`."""
        if mode not in MODES:
            raise ConfigError(unknown("mode", mode, MODES))
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ConfigError(f"batch_size must be a whole number above 0, but is {batch_size!r}.")
        if plan is not None:
            check_plan(plan, self._graph, "inference")
        size = int(batch_size)
        if not self._graph.mixes_rows_in_inference:
            size = 1 << (size.bit_length() - 1)  # See `_padded`.
        with self._precision.scope():
            weights, program = self._place(weights, device, plan)
            parts = [
                self._run(program, weights, batch, mode) for batch in self._split(inputs, size)
            ]
        if len(parts) == 1:
            return parts[0]
        if not parts:
            raise DataError("there is nothing to predict: the dataset has no batches.")
        joined: Predictions = jax.tree.map(_join, *parts)
        return joined

    def trace(
        self, inputs: Mapping[str, jax.ShapeDtypeStruct], plan: Plan | None, platform: str
    ) -> jax.stages.Traced:
        """The program for abstract inputs, on one device of a platform."""
        if plan is not None:
            check_plan(plan, self._graph, "inference")
        return self._program(plan, platform, 1).inline.trace(self._specs, (inputs, np.int32(0)))

    def _place(
        self, weights: Weights, spec: devices.DeviceSpec, plan: Plan | None
    ) -> tuple[Weights, Program]:
        """Checked weights on the devices that will run them, and the program for those."""
        # Serving calls this with the same weights again and again, so they are checked once.
        checked = self._checked
        if weights is None or checked.weights() is not weights:
            _weights.check(weights, self._specs, self._precision)
            if any(map(spans_hosts, jax.tree.leaves(weights))):
                weights = jax.tree.map(_own_copy, weights)
            checked = self._checked = _Checked(weakref.ref(weights), _committed_to(weights))
        if spec is None:
            there = checked.devices or (devices.default(),)
            return weights, self._program(plan, there[0].platform, len(there))
        # Each host predicts its own inputs, so it can do so without the others.
        chosen = tuple(d for d in devices.resolve(spec) if d.process_index == jax.process_index())
        if not chosen:
            raise DeviceError('device= names no device of this host. Pass device="all".')
        if len(chosen) == 1:
            return jax.device_put(weights, chosen[0]), self._program(plan, chosen[0].platform, 1)
        program = self._program(plan, chosen[0].platform, len(chosen), chosen)
        return jax.tree.map(Mesh(chosen).take, weights), program

    def _make_program(
        self, plan: Plan | None, platform: str, count: int, split: Sequence[devices.Device] = ()
    ) -> Program:
        """The program for so many devices of a platform. `split` are those that share the rows."""
        graph, precision = self._graph, self._precision

        def predict(
            weights: Weights, batch: tuple[compiler.Inputs, Array | np.int32]
        ) -> tuple[Outputs, Array | None]:
            _weights.check(weights, self._specs, precision)
            inputs, rows = batch
            shapes = {name: x.shape for name, x in inputs.items()}
            chosen = plan or default_plan(graph, shapes, platform, "inference", count)
            lowering = lower(graph, chosen, platform, "inference")
            inputs = Mesh(split).split(inputs) if split else inputs
            result = infer(graph, precision, lowering, weights, inputs, rows)
            return result.outputs(graph, precision), result.failed

        return Compiled(predict, platform)

    def _split(self, inputs: object, size: int) -> Iterator[_Batch]:
        boundary = self._boundary
        if isinstance(inputs, np.ndarray) and inputs.shape[:1] <= (size,):
            yield boundary.on_host(inputs)
            return
        if hasattr(inputs, "batches"):
            sources: Iterator[object] = (batch.x for batch in input_batches(inputs, size))
            if getattr(inputs, "shuffled", False):
                raise DataError(
                    "this dataset is shuffled, so predictions would not line up with its rows.\n"
                    "Predict on dataset.shuffle(None), which has them in their natural order."
                )
        else:
            named = {
                name: as_numbers(value, f"input {name!r}")
                for name, value in boundary.by_name(inputs).items()
            }
            boundary.check_shapes(tuple((name, value.shape) for name, value in named.items()))
            sources = _cut(named, size)
        row = 0
        for source in sources:
            batch = boundary.on_host(source, lambda name, row=row: locate_from(row))  # type: ignore[misc]
            row += _rows(batch)
            # A dataset's own batches stay whole where their rows may affect each other.
            yield from [batch] if self._graph.mixes_rows_in_inference else _cut(batch, size)

    def _run(self, program: Program, weights: Weights, batch: _Batch, mode: str) -> Predictions:
        graph, precision, rows = self._graph, self._precision, _rows(batch)
        if mode == "compiled":
            padded = batch if graph.mixes_rows_in_inference else _padded(batch)
            outputs, failed = program(weights, (padded, np.int32(rows)))
            if failed is None or not np.asarray(failed):
                return _to_numpy(outputs, rows)
        # Op by op, a condition that failed can raise with the value at fault.
        with jax.disable_jit(mode == "eager"):
            result = compiler.run(graph, precision, weights, batch)
            result.raise_faults()
            return _to_numpy(result.outputs(graph, precision), rows)


def _committed_to(weights: Weights) -> tuple[devices.Device, ...]:
    placed = (leaf for leaf in jax.tree.leaves(weights) if getattr(leaf, "committed", False))
    return next((tuple(leaf.devices()) for leaf in placed), ())


def _cut(batch: _Batch, size: int) -> Iterator[_Batch]:
    for start in range(0, _rows(batch), size):
        yield {name: value[start : start + size] for name, value in batch.items()}


def _padded(batch: _Batch) -> _Batch:
    """A batch filled up to a power of two by repeating its rows, so that few sizes compile."""
    rows = _rows(batch)
    size = 1 << (rows - 1).bit_length()
    return batch if size == rows else {k: x[np.arange(size) % rows] for k, x in batch.items()}


def _own_copy(leaf: Array) -> Array:
    if not spans_hosts(leaf):
        return leaf
    if not leaf.is_fully_replicated:
        raise DeviceError(
            "these weights are sharded across hosts, and predict runs on one host.\n"
            "Use the weights that fit returns, or trainer.evaluate on every host."
        )
    return leaf.addressable_data(0)


def _rows(batch: Mapping[str, HostArray]) -> int:
    return len(next(iter(batch.values())))


def _to_numpy(outputs: Outputs, rows: int) -> Predictions:
    if isinstance(outputs, dict):
        return {name: np.asarray(value)[:rows].copy() for name, value in outputs.items()}
    return np.asarray(outputs)[:rows].copy()


def _join(*parts: HostArray) -> HostArray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ShapeError(
            f"the batches give outputs of different shapes, {sorted(shapes)[:4]}, which cannot "
            "form one array.\nCall predict on each batch."
        )
    return np.concatenate(parts)
