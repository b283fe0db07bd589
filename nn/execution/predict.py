"""Prediction: check, batch, run and return NumPy."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from axonal import devices
from axonal.errors import ConfigError, DataError, DeviceError, ShapeError, unknown
from axonal.mesh import Mesh, spans_hosts
from axonal.nn.execution import compiler
from axonal.nn.host_arrays import HostArray, as_numbers, locate_from
from axonal.nn.weights import Weights

if TYPE_CHECKING:
    from axonal.nn.model import Model

MODES = ("compiled", "eager")


def input_batches(dataset: Any, size: int) -> Iterator[Any]:
    """The batches of a dataset, which `nn` knows only by its shape: it never imports `data`."""
    yield from dataset if getattr(dataset, "batched", True) else dataset.batch(size)


class Predictor:
    """A model's compiled inference function, and the host code around it."""

    def __init__(self, model: "Model") -> None:
        self._model = model
        self._compiled = jax.jit(self._infer)
        self._on = functools.cache(self._compile_for)
        self._checked: Any = lambda: None

    def __call__(
        self, weights: Weights, inputs: Any, batch_size: int, mode: str, device: devices.DeviceSpec
    ) -> Any:
        """See `Model.predict`."""
        if mode not in MODES:
            raise ConfigError(unknown("mode", mode, MODES))
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ConfigError(f"batch_size must be a whole number above 0, but is {batch_size!r}.")
        # Serving calls this with the same weights again and again, so they are checked once.
        if weights is None or self._checked() is not weights:
            self._model.check(weights)
            if any(map(spans_hosts, jax.tree.leaves(weights))):
                weights = jax.tree.map(_own_copy, weights)
            self._checked = weakref.ref(weights)
        with self._model.precision.scope():
            compiled = self._compiled
            if device is not None:
                weights, compiled = self._place(weights, device)
            parts = [
                self._run(compiled, weights, batch, batch_size, mode)
                for batch in self._split(inputs, batch_size)
            ]
        if len(parts) == 1:
            return parts[0]
        if not parts:
            raise DataError("there is nothing to predict: the dataset has no batches.")
        return jax.tree.map(_join, *parts)

    def _place(self, weights: Weights, spec: devices.DeviceSpec) -> tuple[Weights, Any]:
        # Each host predicts its own inputs, so it can do so without the others.
        chosen = tuple(d for d in devices.resolve(spec) if d.process_index == jax.process_index())
        if not chosen:
            raise DeviceError('device= names no device of this host. Pass device="all".')
        if len(chosen) == 1:
            return jax.device_put(weights, chosen[0]), self._compiled
        mesh, compiled = self._on(chosen)
        return jax.tree.map(mesh.take, weights), compiled

    def _compile_for(self, chosen: tuple[devices.Device, ...]) -> tuple[Mesh, Any]:
        mesh = Mesh(chosen)
        return mesh, jax.jit(lambda weights, inputs: self._infer(weights, mesh.split(inputs)))

    def _split(self, inputs: Any, size: int) -> Iterator[dict[str, HostArray]]:
        boundary = self._model.boundary
        if isinstance(inputs, np.ndarray) and inputs.shape[:1] <= (size,):
            yield boundary.on_host(inputs)
            return
        if hasattr(inputs, "batches"):
            sources: Any = (batch.x for batch in input_batches(inputs, size))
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
            shapes = tuple((name, value.shape) for name, value in named.items())
            boundary.check_shapes(shapes)
            sources = (
                {name: value[start : start + size] for name, value in named.items()}
                for start in range(0, shapes[0][1][0], size)
            )
        row = 0
        for source in sources:
            batch = boundary.on_host(source, lambda name, row=row: locate_from(row))  # type: ignore[misc]
            row += _rows(batch)
            yield batch

    def _run(
        self, compiled: Any, weights: Weights, batch: dict[str, HostArray], limit: int, mode: str
    ) -> Any:
        model, rows = self._model, _rows(batch)
        if mode == "compiled":
            padded = batch
            # Padding to a power of two bounds the number of compilations.
            size = max(rows, min(limit, 1 << (rows - 1).bit_length()))
            if size > rows and not model.graph.mixes_rows:
                padded = {name: value[np.arange(size) % rows] for name, value in batch.items()}
            outputs, failed = compiled(weights, padded)
            if failed is None or not np.asarray(failed):
                return _to_numpy(outputs, rows)
        # Op by op, a condition that failed can raise with the value at fault.
        with jax.disable_jit(mode == "eager"):
            return _to_numpy(model.apply(weights, batch), rows)

    def _infer(self, weights: Weights, inputs: dict[str, jax.Array]) -> Any:
        model = self._model
        model.check(weights)
        result = compiler.run(model.graph, model.precision, weights, inputs)
        return result.outputs(model.graph, model.precision), result.failed()


def _own_copy(leaf: Any) -> Any:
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


def _to_numpy(outputs: Any, rows: int) -> Any:
    if isinstance(outputs, dict):
        return {name: _to_numpy(value, rows) for name, value in outputs.items()}
    return np.asarray(outputs)[:rows].copy()


def _join(*parts: HostArray) -> HostArray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ShapeError(
            f"the batches give outputs of different shapes, {sorted(shapes)[:4]}, which cannot "
            "form one array.\nCall predict on each batch."
        )
    return np.concatenate(parts)
