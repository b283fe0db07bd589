"""The audit: the dtypes in which a traced step really computes, and where they break the policy."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from axonal.core.report import Report, Table
from axonal.nn import Precision
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels.native import library
from axonal.nn.precision import DType
from axonal.train.step.jaxpr_ops import (
    CAST,
    LOSS,
    MOVES,
    OPTIMIZER,
    PRODUCTS,
    OpSite,
    float_dtypes,
    spec,
    sub_jaxprs,
)

Kind = Literal["wide_product", "narrow_product", "narrow_detour", "integer_round_trip"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """An operation that does not follow the policy.

    Attributes:
        layer: A layer's name, `"(loss)"` or `"(optimizer)"`.
        source: The file and line of the operation, where JAX recorded them.
    """

    layer: str
    kind: Kind
    problem: str
    fix: str
    source: str

    def __str__(self) -> str:
        at = f" at {self.source}" if self.source else ""
        return f"{self.layer}: {self.problem}{at}. {self.fix}"


@dataclasses.dataclass(frozen=True)
class AuditRow:
    """The floating dtypes, by name, in which a layer, the loss or the optimizer computes.

    Attributes:
        products: Those of the operands of its matrix products and convolutions.
            It is `tensorfloat32` for float32 that a GPU may round.
        note: Why it may compute in the full dtype, if it may.
    """

    name: str
    forward: tuple[str, ...]
    backward: tuple[str, ...]
    products: tuple[str, ...]
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Report):
    """The result of `Trainer.audit`. `audit["dense_0"]` gives a layer's row."""

    precision: Precision
    rows: tuple[AuditRow, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether the whole step follows the policy."""
        return not self.findings

    def __getitem__(self, name: str) -> AuditRow:
        return {row.name: row for row in self.rows}[name]

    def table(self) -> Table:
        flagged = {finding.layer for finding in self.findings}
        return Table(
            f"Audit of a training step ({self.precision.name})",
            ("Layer", "Forward", "Backward", "Products", "Note"),
            [
                (
                    row.name,
                    *(", ".join(part) or "-" for part in (row.forward, row.backward, row.products)),
                    "FLAGGED" if row.name in flagged else row.note,
                )
                for row in self.rows
            ],
            [str(finding) for finding in self.findings] or ["The step follows the policy."],
        )


def audit(jaxpr: core.Jaxpr, graph: Graph, precision: Precision, listed: Iterable[str]) -> Audit:
    """Audit the jaxpr of a training step on `graph`, with a row for each listed layer."""
    walk = _JaxprWalk(graph, precision)
    walk.read(jaxpr, [_ValueOrigin(data=True)] * len(jaxpr.invars), OpSite())

    def names(*keys: tuple[OpSite | str, str]) -> tuple[str, ...]:
        dtypes = next((walk.dtypes[key] for key in keys if walk.dtypes[key]), ())
        return tuple(dtype.name for dtype in sorted(dtypes, key=lambda d: (d.itemsize, d.name)))

    rows = [
        AuditRow(
            name,
            # A layer that only moves values shows the dtype that it moves.
            names((OpSite(name), "computes"), (OpSite(name), "moves")),
            names((OpSite(name, True), "computes"), (OpSite(name, True), "moves")),
            (*["tensorfloat32"] * (name in walk.in_tensorfloat32), *names((name, "products"))),
            walk.notes.get(name, ""),
        )
        for name in dict.fromkeys([*listed, LOSS, OPTIMIZER])
    ]
    return Audit(precision, tuple(rows), tuple(walk.findings.values()))


class _ValueOrigin(NamedTuple):
    """Whether a value depends on the step's arguments, and where it was an integer, if it was."""

    data: bool = False
    integer: tuple[str, str] | None = None

    def join(self, other: "_ValueOrigin") -> "_ValueOrigin":
        return _ValueOrigin(self.data or other.data, self.integer or other.integer)


_CONSTANT = _ValueOrigin()


class _JaxprWalk:
    """One walk over a jaxpr and all that it calls."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._policy, self._layers = precision, frozenset(graph.names.values())
        self.notes = {graph.name(c): "full" for c in graph.calls if c.layer.computes_in == "full"}
        # A tied layer has its owner's name. The name may use the full dtype only if both may.
        for call in graph.calls:
            if call.layer.computes_in != "full":
                self.notes.pop(graph.name(call), None)
        self.notes |= dict.fromkeys(graph.select(precision.pinned), "pinned")
        self.dtypes: dict[tuple[OpSite | str, str], set[DType]] = defaultdict(set)
        self.in_tensorfloat32: set[str] = set()
        self.findings: dict[tuple[str, Kind], Finding] = {}

    def read(
        self, jaxpr: core.Jaxpr, arguments: Sequence[_ValueOrigin], outer: OpSite
    ) -> list[_ValueOrigin]:
        """Check each equation, and return the origins of the jaxpr's results."""
        # Match from the end: extra operands, such as a branch index, precede the body's arguments.
        origins = dict(zip(reversed(jaxpr.invars), reversed(arguments), strict=False))

        def origin(atom: core.Var | core.Literal) -> _ValueOrigin:
            return _CONSTANT if isinstance(atom, core.Literal) else origins.get(atom, _CONSTANT)

        for equation in jaxpr.eqns:
            site = outer.of(equation, self._layers)
            inputs = list(map(origin, equation.invars))
            is_reduction = equation.primitive.name.startswith(("scatter", "reduce"))
            if sub_jaxprs(equation) and not is_reduction:
                results = self._call(equation, inputs, site)
            else:
                for layer_site in site.by_layer():
                    self._check(equation, layer_site)
                results = [self._follow(equation, inputs, site)] * len(equation.outvars)
            origins.update(zip(equation.outvars, results, strict=True))
        return list(map(origin, jaxpr.outvars))

    def _call(
        self, equation: core.JaxprEqn, inputs: list[_ValueOrigin], site: OpSite
    ) -> list[_ValueOrigin]:
        results = [_ValueOrigin(any(operand.data for operand in inputs))] * len(equation.outvars)
        for body in sub_jaxprs(equation):
            if len(returned := self.read(body, inputs, site)) == len(results):
                results = list(map(_ValueOrigin.join, results, returned))
        if equation.primitive.name not in ("scan", "while"):
            return results
        # An integer may enter a loop's carry as a float in one turn, and leave it in the next.
        carried = {v.aval: r for v, r in zip(equation.outvars, results, strict=True) if r.integer}
        again = [
            g.join(carried.get(v.aval, g)) for v, g in zip(equation.invars, inputs, strict=True)
        ]
        return results if again == inputs else self._call(equation, again, site)

    def _check(self, equation: core.JaxprEqn, site: OpSite) -> None:
        name, owner, policy = equation.primitive.name, site.owner, self._policy
        produced = float_dtypes(equation.outvars)
        if name != CAST:
            self.dtypes[site, "moves" if name in MOVES else "computes"].update(produced)
        if library.is_call(equation) and "kernel" in dict(equation.params["attributes"]):
            self.dtypes[owner, "products"].update(produced)
        if name in PRODUCTS and (operands := float_dtypes(equation.invars)):
            widest = max(operands, key=lambda dtype: dtype.itemsize)
            allowed = owner in self.notes or owner not in self._layers
            wide = widest.itemsize > policy.compute.itemsize and not allowed
            level = _product_precision(equation)
            if widest == jnp.float32 and not wide and level != "HIGHEST":
                self.in_tensorfloat32.add(owner)
                if allowed or not (policy.tensorfloat32 and level == "HIGH"):
                    problem = "a float32 product whose operands a GPU or TPU would round"
                    fix = "Leave out its precision=, or use the tensorfloat32 policy."
                    self._flag(equation, site, "narrow_product", problem, fix)
            else:
                self.dtypes[owner, "products"].update(operands)
            if wide:
                problem = f"a {widest} matrix product under a {policy.compute} policy"
                fix = "Cast its operands to scope.dtype, or pin the layer if that is meant."
                self._flag(equation, site, "wide_product", problem, fix)
        if name in MOVES or not produced or _is_optimizers_scalar(equation, site):
            return
        least = policy.full if owner in self.notes else policy.compute
        if owner == OPTIMIZER:
            least = policy.optimizer
        if name == CAST:
            source = spec(equation.invars[0]).dtype
            widens = float_dtypes(equation.invars) and source.itemsize <= produced[0].itemsize
            if widens or source == jnp.bool_:
                return  # This cast loses nothing.
        if name in (CAST, "add_any"):
            # Gradients go back to the previous layer's dtype, and parameters to their own.
            least = _narrowest([least, policy.params if owner == OPTIMIZER else policy.compute])
        if (narrowest := _narrowest(produced)).itemsize < least.itemsize:
            problem = f"a {narrowest} detour ({name}) where the policy has {least}"
            wanted = "scope.dtype" if owner in self._layers else "the dtype of its arguments"
            self._flag(equation, site, "narrow_detour", problem, f"Use {wanted}, not {narrowest}.")

    def _follow(
        self, equation: core.JaxprEqn, inputs: list[_ValueOrigin], site: OpSite
    ) -> _ValueOrigin:
        """The origin of an operation's results. It flags an integer's return from a float."""
        origin = functools.reduce(_ValueOrigin.join, inputs, _CONSTANT)
        produced = float_dtypes(equation.outvars)
        if equation.primitive.name == CAST and not _is_optimizers_scalar(equation, site):
            source, target = spec(equation.invars[0]).dtype, spec(equation.outvars[0]).dtype
            # Positions worked out from shapes are safe in float32; half floats stop at 256.
            if produced and source.kind in "iu" and (origin.data or target.itemsize == 2):
                return origin._replace(integer=(site.owner, target.name))
            if origin.integer and target.kind in "iu":
                start, via = origin.integer
                since = "" if start == site.owner else f" (from {start})"
                problem = f"an integer passes through {via}{since} and back"
                fix = "A float rounds large integers: keep integer arithmetic, such as // and %."
                self._flag(equation, site, "integer_round_trip", problem, fix)
        # Arithmetic with real floating data gives a number that is no longer the integer.
        mixed = equation.primitive.name not in MOVES and any(
            operand.data and not operand.integer and float_dtypes([atom])
            for atom, operand in zip(equation.invars, inputs, strict=True)
        )
        return origin if produced and not mixed else _ValueOrigin(origin.data)

    def _flag(
        self, equation: core.JaxprEqn, site: OpSite, kind: Kind, problem: str, fix: str
    ) -> None:
        source = os.path.basename(source_info_util.summarize(equation.source_info).split(" (")[0])
        problem += ", in the backward pass" * site.backward
        finding = Finding(site.owner, kind, problem, fix, source)
        self.findings.setdefault((site.owner, kind), finding)


def _product_precision(equation: core.JaxprEqn) -> str:
    """The name of the lowest `jax.lax.Precision` that a product may use."""
    levels = jax.tree.leaves(equation.params["precision"])
    names = {getattr(level, "name", "DEFAULT") for level in levels} or {"DEFAULT"}
    if names <= {"HIGHEST", "F32_F32_F32", "F64_F64_F64"}:
        return "HIGHEST"
    return "HIGH" if names <= {"HIGH", "HIGHEST", "TF32_TF32_F32"} else "DEFAULT"


def _is_optimizers_scalar(equation: core.JaxprEqn, site: OpSite) -> bool:
    return site.owner == OPTIMIZER and all(spec(v).size == 1 for v in equation.outvars)


def _narrowest(dtypes: Iterable[DType]) -> DType:
    return min(dtypes, key=lambda dtype: dtype.itemsize)
