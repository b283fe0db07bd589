"""The program that runs a step of the user's own, and its checks."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from axonal.core.errors import ConfigError, DataError, PrecisionError, columns, listing
from axonal.data import Batch, Dataset
from axonal.identity.facts import Facts, describe
from axonal.nn import Precision, host_arrays
from axonal.nn.graph.shape_inference import explain
from axonal.nn.kernels.kernel import Mode
from axonal.nn.precision import cast_floats, is_float
from axonal.nn.weights import without_encodings
from axonal.train import provenance
from axonal.train.devices.placement import Placement
from axonal.train.objective.batch_check import Where, by_row, narrowed
from axonal.train.state import AnyWeights, TrainState, provenance_of, with_provenance
from axonal.train.step import dtype_proof
from axonal.train.step.augmentation import augment
from axonal.train.step.custom_logs import CustomLogs
from axonal.train.step.divergence import DivergenceCause
from axonal.train.step.program import Program
from axonal.train.step.step import SKIPPED, StepResult
from axonal.train.step.update import MIN_SCALE, all_finite, first_scale, next_scale, strongly_typed
from axonal.train.totals import Logs, Statistics

CUSTOM_STEP = "custom step"


class Custom(Program):
    """The program of a `CustomTrainer`. The user's state rides in `TrainState.weights`."""

    is_custom = True

    def __init__(
        self,
        step: Callable[..., object],
        measure: Callable[..., object] | None,
        metrics: object,
        precision: Precision,
        placement: Placement,
    ) -> None:
        self._step, self._measure = step, measure
        self.precision, self.placement = precision, placement
        self._logs = CustomLogs(metrics, precision.full)
        self.logged_metrics = self._logs.metrics
        parameters = _parameters(step, "step(state, batch, key)")
        self.scales_updates = "lr_scale" in parameters
        self._scales_loss = "loss_scale" in parameters
        if measure is not None:
            _parameters(measure, "measure(state, batch)")
        self.log_names, self.measure_names = [], []

    def pads(self, mode: Mode) -> bool:
        return False  # The step may well mix the rows of a batch.

    def with_loss_scale(self, state: TrainState) -> TrainState:
        """The state with a loss scale, if the step takes one and the policy needs one."""
        needed = first_scale(self.precision) if self._scales_loss else None
        if bool(needed) == bool(state.loss_scale):
            return state
        return with_provenance(state.replace(loss_scale=needed), provenance_of(state))

    def as_arrays(self, state: AnyWeights) -> AnyWeights:
        """A user's state as arrays that follow the policy. Python numbers get its dtypes."""

        def convert(path: tuple[object, ...], leaf: object) -> object:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if isinstance(leaf, jax.Array):
                return strongly_typed(leaf) if getattr(leaf, "weak_type", False) else leaf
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

        state = jax.tree.map_with_path(convert, without_encodings(state))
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
        """Trace the step on a dataset's first batch, which also checks that it keeps the dtypes."""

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

    def step(self, state: TrainState, batch: Batch, real: Array | None) -> StepResult:
        extra = {"lr_scale": state.lr_scale} if self.scales_updates else {}
        if self._scales_loss:
            one = jnp.ones((), self.precision.full)
            extra["loss_scale"] = state.loss_scale.scale if state.loss_scale else one
        key = state.step_key()
        with self.precision.products(self.precision.full):
            result = _call("step", self._step, state.weights, self.widen(batch), key, **extra)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"the step must return (state, logs), not {type(result).__name__}.")
        new = _call("step", strongly_typed, without_encodings(result[0]))
        dtype_proof.check_fixed_point(state.weights, new)
        with self.precision.products():
            means, scores = self._logs.statistics("step", result[1], batch)
        if state.loss_scale:
            state, means, healthy = _unless_overflowed(state, new, means)
        else:
            state = state.replace(weights=new)
            healthy = all_finite(means)
        return state.replace(step=state.step + 1), means | scores, healthy

    def measure(
        self, weights: AnyWeights, batch: Batch, real: Array | None
    ) -> tuple[Statistics, Array]:
        with self.precision.products(self.precision.full):
            logs = _call("measure", self._measure, weights, self.widen(batch))
        with self.precision.products():
            means, scores = self._logs.statistics("measure", logs, batch)
        return means | scores, jnp.array(True)

    def logs(self, totals: Statistics) -> Logs:
        names = self.log_names if set(self.log_names) == set(totals) else totals
        return {name: self._logs.value(name, totals) for name in names}

    def is_sound(self, state: TrainState) -> Array:
        return _sound(state.weights)

    def diagnose(self, state: TrainState, batch: Batch, real: Array | None) -> DivergenceCause:
        new, statistics, _ = jax.jit(self.step)(state, batch, real)
        logs = [f"the log {name!r}" for name, sums in statistics.items() if not all_finite(sums)]
        leaves = dtype_proof.named_leaves(new.weights)
        bad = logs + [path for path, leaf in leaves.items() if not _sound(leaf)]
        return None, (
            f"the step gave values that are not finite, in {listing(bad or ['the state'])}.\n"
            "Lower the learning rate or clip the gradients; mode='eager' lets you look inside."
        )

    def hyperparameters(self, state: TrainState) -> dict[str, Any]:
        # Only a first state shows what the optimizer was given.
        return {} if int(state.step) else provenance.injected(state)

    def facts(self) -> Facts:
        parts = {
            CUSTOM_STEP: self._step,
            "measure": self._measure,
            "precision": self.precision,
            "logs": list(self.log_names),
            **{f"metric {metric.label}": metric for metric in self.logged_metrics.values()},
        }
        return {name: describe(value) for name, value in parts.items()}

    def plain_pass(self, state: TrainState, batch: Batch, held_out: Batch | None) -> object:
        measured = None if held_out is None else self.measure(state.weights, held_out, None)
        return self.step(state, batch, None), measured


def _unless_overflowed(state: TrainState, new: AnyWeights, means: Statistics) -> StepResult:
    """Keep a step under a loss scale only if it made no value inf or NaN, and adjust the scale."""
    assert state.loss_scale
    if SKIPPED in means:
        raise ConfigError(f"the log {SKIPPED!r} belongs to loss scaling. Rename the step's own.")
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(state.weights), strict=True)
    finite = all_finite([jnp.where(x == old, 0, x) for x, old in pairs if is_float(x.dtype)])
    weights = optax.tree.where(finite, new, state.weights)

    def counted(name: str, sums: dict[str, Array]) -> dict[str, Array]:
        # The overflow may show in a log, such as the gradient's norm. It cannot explain the loss.
        keep = finite | all_finite(sums) | (name == "loss")
        return {key: jnp.where(keep, value, 0) for key, value in sums.items()}

    means = {name: counted(name, sums) for name, sums in means.items()}
    healthy = all_finite(means) & (finite | (state.loss_scale.scale > MIN_SCALE))
    state = state.replace(weights=weights, loss_scale=next_scale(state.loss_scale, finite))
    return state, means | {SKIPPED: {"count": ~finite}}, healthy


def _sound(tree: object) -> Array:
    # A scalar such as the best loss so far may well be infinite.
    leaves = [x for x in jax.tree.leaves(tree) if is_float(x.dtype)]
    return all_finite([x if x.ndim else jnp.where(jnp.isinf(x), 0, x) for x in leaves])


def _parameters(function: Callable[..., object], form: str) -> Mapping[str, inspect.Parameter]:
    try:
        signature = inspect.signature(function)
        extra = {name: None for name in ("lr_scale", "loss_scale") if name in signature.parameters}
        signature.bind(*form.split(","), **extra)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"CustomTrainer needs a function {form} ({error}).") from None
    return signature.parameters


def _call(name: str, function: Any, *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except Exception as error:
        raise explain(error, f"the custom {name} failed") from error
