"""The numerical report: where each precision policy loses accuracy."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from axonal.core.errors import ConfigError
from axonal.core.report import Report, Table
from axonal.nn.execution import compiler, unrounded
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.scaling import Unstandardize
from axonal.nn.layers.window_scaling import UnstandardizeWindow
from axonal.nn.model import Model, boundary_of
from axonal.nn.precision import DType, Precision, is_float
from axonal.nn.weights import Weights, on_device

_POLICIES = ("float32", "mixed_bfloat16", "mixed_float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class PrecisionRow:
    """One layer's outputs under one policy, against float64.

    Attributes:
        error: The norm of the difference over the norm of the float64 values. It includes what
            earlier layers lost, and is infinite after an overflow.
        overflow: The share of values that are finite in float64, and here are not.
        underflow: The share of values that are not 0, but below the dtype's least normal number.
    """

    layer: str
    policy: str
    dtype: str
    error: float
    overflow: float
    underflow: float


@dataclasses.dataclass(frozen=True, repr=False)
class PrecisionComparison(Report):
    """The result of `compare_precision`. `report["dense_0", "bfloat16"]` gives a row.

    Attributes:
        errors: By policy, the largest error among the model's outputs and the inputs of its
            `Unstandardize` layers.
        tolerance: The error up to which a policy counts as safe.
    """

    rows: tuple[PrecisionRow, ...]
    errors: Mapping[str, float]
    tolerance: float

    def __getitem__(self, key: tuple[str, str]) -> PrecisionRow:
        return {(row.layer, row.policy): row for row in self.rows}[key]

    @property
    def safe(self) -> list[str]:
        """The policies under which nothing overflows and the outputs are within the tolerance."""
        overflows = {row.policy for row in self.rows if row.overflow}
        return [p for p, e in self.errors.items() if e <= self.tolerance and p not in overflows]

    def culprit(self, policy: str) -> str | None:
        """The layer to pin: the first to overflow, or else the first beyond the tolerance."""
        rows = [] if policy in self.safe else [row for row in self.rows if row.policy == policy]
        wrong = [r for r in rows if r.overflow] or [r for r in rows if r.error > self.tolerance]
        return wrong[0].layer if wrong else None

    def table(self) -> Table:
        def cell(row: PrecisionRow) -> str:
            shares = {"overflow": row.overflow, "underflow": row.underflow}
            notes = (f"{100 * share:.3g}% {name}" for name, share in shares.items() if share)
            return "\n".join([f"{row.error:.1e}", *notes])

        def verdict(policy: str) -> str:
            if policy in self.safe:
                return f"{policy}: safe, with an output error of {self.errors[policy]:.1e}."
            layer = self.culprit(policy)
            return (
                f"{policy}: not safe from {layer!r} on. Scale that layer's input, or pin it and "
                f"what feeds it with precision.pin({layer!r}, ...)."
            )

        cells: dict[str, list[str]] = {}
        for row in self.rows:
            cells.setdefault(row.layer, [row.layer]).append(cell(row))
        notes = list(map(verdict, self.errors))
        title = "Relative error against float64"
        return Table(title, ("Layer", *self.errors), list(cells.values()), notes)


def compare_precision(
    model: Model,
    weights: Weights,
    inputs: object,
    policies: str | Precision | Iterable[str | Precision] = _POLICIES,
    *,
    tolerance: float = 0.05,
) -> PrecisionComparison:
    """Run a model under each policy, and compare every layer's outputs with float64's.

    Args:
        model: What to run.
        weights: The model's weights, which are rounded to each policy in turn.
        inputs: One batch of real data.
        policies: Names of presets, or `Precision`s. A name keeps the model's pinned layers.
        tolerance: The relative error of the outputs up to which a policy counts as safe.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"compare_precision takes an nn.Model, not {type(model).__name__}.")
    model.check(weights)
    exact = model.with_precision("float64")
    named = boundary_of(exact).on_host(inputs)
    expected = _layer_values(exact, weights, named, strict=True)
    # After `Unstandardize` an error is relative to the target's offset, which hides it.
    scalers = Unstandardize | UnstandardizeWindow
    unscaled = [call.inputs[0] for call in model.graph.calls if isinstance(call.layer, scalers)]
    judged = [model.graph.source(node) for node in (*model.graph.outputs.values(), *unscaled)]
    rows: list[PrecisionRow] = []
    errors: dict[str, float] = {}
    for given in [policies] if isinstance(policies, str | Precision) else policies:
        policy = Precision.of(given)
        policy = policy.pin(*model.precision.pinned) if isinstance(given, str) else policy
        pins = policy.pinned and not isinstance(given, str)
        label = policy.name + (f" (pinned: {', '.join(policy.pinned)})" if pins else "")
        if label in errors:
            continue
        actual = _layer_values(model.with_precision(policy), weights, named, strict=False)
        by_layer = {name: _row(name, label, actual[name], expected[name]) for name in expected}
        errors[label] = max(
            (by_layer[name].error for name in judged if name in by_layer), default=0.0
        )
        rows += by_layer.values()
    if not errors:
        raise ConfigError("policies is empty. Name at least one, such as 'mixed_bfloat16'.")
    return PrecisionComparison(tuple(rows), errors, tolerance)


def _layer_values(
    model: Model, weights: Weights, inputs: Mapping[str, HostArray], *, strict: bool
) -> dict[str, list[HostArray]]:
    """Each layer's outputs at their real positions, flat and in the dtype that it gave them."""

    def run(weights: Weights, inputs: compiler.Inputs) -> object:
        result = compiler.run(model.graph, model.precision, weights, inputs)
        nodes = [node for call in model.graph.calls for node in call.outputs]
        return [(result.values[node], result.mask(node)) for node in nodes], result.failed

    def rounded(array: ArrayLike, dtype: DType) -> HostArray:
        # Unlike `model.cast`, this lets a value overflow: that is what the report is to show.
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(dtype)

    weights = jax.tree.map(lambda w, spec: rounded(w, spec.dtype), weights, model.weight_specs)
    narrow = {name: rounded(x, boundary_of(model).dtypes[name]) for name, x in inputs.items()}
    inputs = unrounded.restore(narrow, inputs, unrounded.input_names(model.graph, weights))
    with model.precision.scope():
        weights = on_device(weights, model.precision)
        # Otherwise the compiler may keep in float32 what the policy rounds to half.
        compiled = jax.jit(run, compiler_options={"xla_allow_excess_precision": False})
        results, failed = jax.device_get(compiled(weights, inputs))
        if strict and failed:
            compiler.run(model.graph, model.precision, weights, inputs).raise_faults()
    values: dict[str, list[HostArray]] = {}
    for name, (value, mask) in zip(_names(model), results, strict=True):
        real = value.ravel() if mask is None else value[np.broadcast_to(mask, value.shape)]
        values.setdefault(name, []).append(real)
    return values


def _names(model: Model) -> Iterator[str]:
    return (model.graph.name(call) for call in model.graph.calls for _ in call.outputs)


def _row(
    layer: str, policy: str, actual: list[HostArray], expected: list[HostArray]
) -> PrecisionRow:
    rounded_values, exact = (
        np.concatenate([a.astype(np.float64) for a in part]) for part in (actual, expected)
    )
    least = [float(jnp.finfo(a.dtype).tiny) if is_float(a.dtype) else 0.0 for a in actual]
    tiny = (exact != 0) & (np.abs(exact) < np.repeat(least, [a.size for a in actual]))
    finite, count = np.isfinite(exact), max(exact.size, 1)
    overflow = int(np.sum(finite & ~np.isfinite(rounded_values))) / count
    error = np.inf
    if not overflow:
        gap, norm = (
            np.linalg.norm(rounded_values[finite] - exact[finite]),
            np.linalg.norm(exact[finite]),
        )
        error = float(gap / norm) if norm else np.inf if gap else 0.0
    return PrecisionRow(
        layer, policy, actual[0].dtype.name, error, overflow, int(tiny.sum()) / count
    )
