"""The program that runs a step of the user's own, and its checks."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.data import Batch, Dataset
from axonal.errors import ConfigError, DataError, PrecisionError, columns, listing
from axonal.nn import Precision, host_arrays
from axonal.nn.graph.shape_inference import explain
from axonal.nn.kernels.kernel import Mode
from axonal.nn.precision import cast_floats, is_float
from axonal.train import provenance
from axonal.train.devices.placement import Placement
from axonal.train.objective.batch_check import Where, by_row, narrowed
from axonal.train.state import AnyWeights, TrainState
from axonal.train.step import dtype_proof
from axonal.train.step.augmentation import augment
from axonal.train.step.program import Program
from axonal.train.step.update import all_finite, strong
from axonal.train.totals import Logs, Statistics


class Custom(Program):
    """The program of a `CustomTrainer`. The user's state rides in `TrainState.weights`."""

    def __init__(
        self,
        step: Callable[..., object],
        measure: Callable[..., object] | None,
        precision: Precision,
        placement: Placement,
    ) -> None:
        self._step, self._measure, self.precision, self.placement = (
            step,
            measure,
            precision,
            placement,
        )
        self.scales_updates = "lr_scale" in _parameters(step, "step(state, batch, key)")
        if measure is not None:
            _parameters(measure, "measure(state, batch)")
        self.log_names, self.measure_names = [], []

    def pads(self, mode: Mode) -> bool:
        return False  # The step may well mix the rows of a batch.

    def as_arrays(self, state: AnyWeights) -> AnyWeights:
        """A user's state as arrays that follow the policy. Python numbers get its dtypes."""

        def convert(path: tuple[object, ...], leaf: object) -> object:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if isinstance(leaf, jax.Array):
                return strong(leaf) if getattr(leaf, "weak_type", False) else leaf
            if type(leaf) is float:
                return np.array(leaf, self.precision.full)
            if not isinstance(leaf, int | np.ndarray | np.generic) or (
                np.asarray(leaf).dtype.kind in "OSUMm"
            ):
                raise ConfigError(
                    f"the state's leaf {name!r} is a {type(leaf).__name__}, not an array or a "
                    "number.\nKeep models, optimizers and options outside the state, and let the "
                    "step close over them."
                )
            array = np.asarray(leaf)
            if array.dtype.kind in "iu":
                dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
                return host_arrays.convert(array, dtype, f"the state's leaf {name!r}", str)
            return array

        state = jax.tree.map_with_path(convert, state)
        self._check_policy(state)
        return state

    def validate(self, state: TrainState) -> None:
        if not isinstance(state, TrainState):
            raise ConfigError(
                f"expected a TrainState, but got {type(state).__name__}.\n"
                "Your own state goes inside it: event.state.replace(weights=yours)."
            )
        leaves = dtype_proof.named_leaves(state)
        if plain := [path for path, leaf in leaves.items() if not hasattr(leaf, "dtype")]:
            raise ConfigError(f"a running state holds only arrays, unlike {listing(plain)}.")
        self._check_policy(state.weights)

    def _check_policy(self, state: AnyWeights) -> None:
        policy, leaves = self.precision, dtype_proof.named_leaves(state)
        allowed = list(dict.fromkeys((policy.params, policy.optimizer, policy.full)))
        expected = " or ".join(map(str, allowed))
        if wrong := [
            (path, expected, x.dtype)
            for path, x in leaves.items()
            # As in Optax's states, a scalar needs only to keep its type.
            if is_float(x.dtype)
            and x.dtype not in allowed
            and (x.ndim or x.dtype.itemsize > policy.full.itemsize)
        ]:
            raise PrecisionError(
                f"the state does not follow the {policy.name} policy "
                f"({len(wrong)} of {len(leaves)} leaves)\n\n"
                f"{columns([('leaf', 'policy', 'found'), *wrong])}\n\n"
                "Cast these leaves, or give CustomTrainer the precision= that they have.\n"
                "For float64, make the state inside `with nn.Precision.of('float64').scope():`."
            )

    def learn_log_names(self, state: TrainState, dataset: Dataset) -> None:
        """Trace the step on a dataset's first batch, which also proves its fixed point."""

        def trace(state: TrainState, batch: Batch) -> None:
            if dataset.augmentations:
                batch = augment(state.step_key(), self.widen(batch), dataset.augmentations)
            self.log_names = list(self.step(state, batch, None)[1])

        jax.eval_shape(trace, state, self._first_batch(dataset))

    def learn_measure_names(self, weights: AnyWeights, dataset: Dataset) -> None:
        """Trace `measure` on a dataset's first batch."""
        if self._measure is None:
            raise ConfigError(
                "this CustomTrainer cannot evaluate.\n"
                "Give it measure=, a function (state, batch) -> logs."
            )

        def trace(weights: AnyWeights, batch: Batch) -> None:
            self.measure_names = list(self.measure(weights, batch, None)[0])

        jax.eval_shape(trace, weights, self._first_batch(dataset))

    def _first_batch(self, dataset: Dataset) -> Batch:
        with closing(dataset.batches()) as batches:
            if (batch := next(batches, None)) is None:
                raise DataError("the dataset gave no batches.")
            return self.check(batch, by_row())

    def check(self, batch: Batch, where: Where) -> Batch:
        return narrowed(batch, self.precision.full, where)

    def widen(self, batch: Batch) -> Batch:
        wide: Batch = cast_floats(batch, self.precision.full)
        return wide

    def step(
        self, state: TrainState, batch: Batch, real: Array | None
    ) -> tuple[TrainState, Statistics, Array]:
        extra = {"lr_scale": state.lr_scale} if self.scales_updates else {}
        key = state.step_key()
        with self._products():
            result = _call("step", self._step, state.weights, self.widen(batch), key, **extra)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"the step must return (state, logs), not {type(result).__name__}.")
        new = _call("step", strong, result[0])
        dtype_proof.check_fixed_point(state.weights, new)
        statistics = self._statistics("step", result[1], batch)
        return state.replace(weights=new, step=state.step + 1), statistics, all_finite(statistics)

    def measure(
        self, weights: AnyWeights, batch: Batch, real: Array | None
    ) -> tuple[Statistics, Array]:
        with self._products():
            logs = _call("measure", self._measure, weights, self.widen(batch))
        return self._statistics("measure", logs, batch), jnp.array(True)

    def _products(self) -> AbstractContextManager[object]:
        return self.precision.products(self.precision.full)

    def _statistics(self, source: str, logs: object, batch: Batch) -> Statistics:
        if not isinstance(logs, Mapping) or not all(
            isinstance(name, str) and isinstance(value, int | float | np.number | Array)
            for name, value in logs.items()
        ):
            raise ConfigError(
                f"the logs of {source} must be a flat dict of numbers, as in {{'loss': loss}}; "
                f"got {jax.tree.structure(logs)}."
            )
        rows = jnp.asarray(len(jax.tree.leaves(batch)[0]), self.precision.full)
        return {
            name: {"total": jnp.asarray(value).astype(rows.dtype).mean() * rows, "rows": rows}
            for name, value in logs.items()
        }

    def logs(self, totals: Statistics) -> Logs:
        names = self.log_names if set(self.log_names) == set(totals) else totals
        return {name: totals[name]["total"] / totals[name]["rows"] for name in names}

    def is_sound(self, state: TrainState) -> Array:
        return _sound(state.weights)

    def diagnose(
        self, state: TrainState, batch: Batch, real: Array | None
    ) -> tuple[str | None, str]:
        new, statistics, _ = jax.jit(self.step)(state, batch, real)
        logs = [f"the log {name!r}" for name, sums in statistics.items() if not all_finite(sums)]
        leaves = dtype_proof.named_leaves(new.weights)
        bad = logs + [path for path, leaf in leaves.items() if not _sound(leaf)]
        return None, (
            f"the step gave values that are not finite, in {listing(bad)}.\n"
            "Lower the learning rate or clip the gradients; mode='eager' lets you look inside."
        )

    def hyperparameters(self, state: TrainState) -> dict[str, Any]:
        # Only a first state shows what the optimizer was given.
        return {} if int(state.step) else provenance.injected(state)

    def describe(self) -> dict[str, object]:
        return {"step": "custom", "precision": self.precision, "logs": list(self.log_names)}


def _sound(tree: object) -> Array:
    # A scalar such as the best loss so far may well be infinite.
    leaves = [x for x in jax.tree.leaves(tree) if is_float(x.dtype)]
    return all_finite([x if x.ndim else jnp.where(jnp.isinf(x), 0, x) for x in leaves])


def _parameters(function: Callable[..., object], form: str) -> Mapping[str, inspect.Parameter]:
    try:
        signature = inspect.signature(function)
        extra = {"lr_scale": None} if "lr_scale" in signature.parameters else {}
        signature.bind(*form.split(","), **extra)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"CustomTrainer needs a function {form} ({error}).") from None
    return signature.parameters


def _call(name: str, function: Any, *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except Exception as error:
        raise explain(error, f"the custom {name} failed") from error
