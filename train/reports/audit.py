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
    Place,
    floats,
    inner,
    spec,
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
class Row:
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
    rows: tuple[Row, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether the whole step follows the policy."""
        return not self.findings

    def __getitem__(self, name: str) -> Row:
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
    reader = _Reader(graph, precision)
    reader.read(jaxpr, [_Origin(data=True)] * len(jaxpr.invars), Place())

    def names(*keys: tuple[Place | str, str]) -> tuple[str, ...]:
        dtypes = next((reader.seen[key] for key in keys if reader.seen[key]), ())
        return tuple(dtype.name for dtype in sorted(dtypes, key=lambda d: (d.itemsize, d.name)))

    rows = [
        Row(
            name,
            # A layer that only moves values shows the dtype that it moves.
            names((Place(name), "computes"), (Place(name), "moves")),
            names((Place(name, True), "computes"), (Place(name, True), "moves")),
            (*["tensorfloat32"] * (name in reader.rough), *names((name, "products"))),
            reader.notes.get(name, ""),
        )
        for name in dict.fromkeys([*listed, LOSS, OPTIMIZER])
    ]
    return Audit(precision, tuple(rows), tuple(reader.findings.values()))


class _Origin(NamedTuple):
    """Whether a value depends on the step's arguments, and where it was an integer, if it was."""

    data: bool = False
    integer: tuple[str, str] | None = None

    def join(self, other: "_Origin") -> "_Origin":
        return _Origin(self.data or other.data, self.integer or other.integer)


class _Reader:
    """One walk over a jaxpr and all that it calls."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._policy, self._layers = precision, frozenset(graph.names.values())
        self.notes = {graph.name(c): "full" for c in graph.calls if c.layer.computes_in == "full"}
        # A tied layer has its owner's name. The name may use the full dtype only if both may.
        for call in graph.calls:
            if call.layer.computes_in != "full":
                self.notes.pop(graph.name(call), None)
        self.notes |= dict.fromkeys(graph.select(precision.pinned), "pinned")
        self.seen: dict[tuple[Place | str, str], set[DType]] = defaultdict(set)
        self.rough: set[str] = set()
        self.findings: dict[tuple[str, Kind], Finding] = {}

    def read(self, jaxpr: core.Jaxpr, arguments: Sequence[_Origin], outer: Place) -> list[_Origin]:
        """Check each equation, and return the origins of the jaxpr's results."""
        # Match from the end: extra operands, such as a branch index, precede the body's arguments.
        origins = dict(zip(reversed(jaxpr.invars), reversed(arguments), strict=False))

        def origin(atom: core.Var | core.Literal) -> _Origin:
            return _Origin() if isinstance(atom, core.Literal) else origins.get(atom, _Origin())

        for equation in jaxpr.eqns:
            place, given = outer.of(equation, self._layers), list(map(origin, equation.invars))
            if inner(equation) and not equation.primitive.name.startswith(("scatter", "reduce")):
                results = self._call(equation, given, place)
            else:
                for own in place.each():
                    self._check(equation, own)
                results = [self._follow(equation, given, place)] * len(equation.outvars)
            origins.update(zip(equation.outvars, results, strict=True))
        return list(map(origin, jaxpr.outvars))

    def _call(self, equation: core.JaxprEqn, given: list[_Origin], place: Place) -> list[_Origin]:
        results = [_Origin(any(each.data for each in given))] * len(equation.outvars)
        for body in inner(equation):
            if len(found := self.read(body, given, place)) == len(results):
                results = list(map(_Origin.join, results, found))
        if equation.primitive.name not in ("scan", "while"):
            return results
        # An integer may enter a loop's carry as a float in one turn, and leave it in the next.
        carried = {v.aval: r for v, r in zip(equation.outvars, results, strict=True) if r.integer}
        again = [
            g.join(carried.get(v.aval, g)) for v, g in zip(equation.invars, given, strict=True)
        ]
        return results if again == given else self._call(equation, again, place)

    def _check(self, equation: core.JaxprEqn, place: Place) -> None:
        name, owner, policy = equation.primitive.name, place.owner, self._policy
        made = floats(equation.outvars)
        if name != CAST:
            self.seen[place, "moves" if name in MOVES else "computes"].update(made)
        if library.is_call(equation) and "kernel" in dict(equation.params["attributes"]):
            self.seen[owner, "products"].update(made)
        if name in PRODUCTS and (operands := floats(equation.invars)):
            widest = max(operands, key=lambda dtype: dtype.itemsize)
            allowed = owner in self.notes or owner not in self._layers
            wide = widest.itemsize > policy.compute.itemsize and not allowed
            if widest == jnp.float32 and not wide and (level := _level(equation)) != "HIGHEST":
                self.rough.add(owner)
                if allowed or not (policy.tensorfloat32 and level == "HIGH"):
                    problem = "a float32 product whose operands a GPU or TPU would round"
                    fix = "Leave out its precision=, or use the tensorfloat32 policy."
                    self._flag(equation, place, "narrow_product", problem, fix)
            else:
                self.seen[owner, "products"].update(operands)
            if wide:
                problem = f"a {widest} matrix product under a {policy.compute} policy"
                fix = "Cast its operands to scope.dtype, or pin the layer if that is meant."
                self._flag(equation, place, "wide_product", problem, fix)
        if name in MOVES or not made or _is_optimizers_scalar(equation, place):
            return
        least = policy.full if owner in self.notes else policy.compute
        if owner == OPTIMIZER:
            least = policy.optimizer
        if name == CAST:
            source = spec(equation.invars[0]).dtype
            if source == jnp.bool_ or (
                floats(equation.invars) and source.itemsize <= made[0].itemsize
            ):
                return  # This cast loses nothing.
        if name in (CAST, "add_any"):
            # Gradients go back to the previous layer's dtype, and parameters to their own.
            least = _narrowest([least, policy.params if owner == OPTIMIZER else policy.compute])
        if (found := _narrowest(made)).itemsize < least.itemsize:
            problem = f"a {found} detour ({name}) where the policy has {least}"
            wanted = "scope.dtype" if owner in self._layers else "the dtype of its arguments"
            self._flag(equation, place, "narrow_detour", problem, f"Use {wanted}, not {found}.")

    def _follow(self, equation: core.JaxprEqn, given: list[_Origin], place: Place) -> _Origin:
        """The origin of an operation's results. It flags an integer's return from a float."""
        origin, made = functools.reduce(_Origin.join, given, _Origin()), floats(equation.outvars)
        if equation.primitive.name == CAST and not _is_optimizers_scalar(equation, place):
            source, target = spec(equation.invars[0]).dtype, spec(equation.outvars[0]).dtype
            # Positions worked out from shapes are safe in float32; half floats stop at 256.
            if made and source.kind in "iu" and (origin.data or target.itemsize == 2):
                return origin._replace(integer=(place.owner, target.name))
            if origin.integer and target.kind in "iu":
                start, via = origin.integer
                since = "" if start == place.owner else f" (from {start})"
                problem = f"an integer passes through {via}{since} and back"
                fix = "A float rounds large integers: keep integer arithmetic, such as // and %."
                self._flag(equation, place, "integer_round_trip", problem, fix)
        # Arithmetic with real floating data gives a number that is no longer the integer.
        mixed = equation.primitive.name not in MOVES and any(
            each.data and not each.integer and floats([atom])
            for atom, each in zip(equation.invars, given, strict=True)
        )
        return origin if made and not mixed else _Origin(origin.data)

    def _flag(
        self, equation: core.JaxprEqn, place: Place, kind: Kind, problem: str, fix: str
    ) -> None:
        source = os.path.basename(source_info_util.summarize(equation.source_info).split(" (")[0])
        problem += ", in the backward pass" * place.backward
        finding = Finding(place.owner, kind, problem, fix, source)
        self.findings.setdefault((place.owner, kind), finding)


def _level(equation: core.JaxprEqn) -> str:
    """The name of the lowest `jax.lax.Precision` that a product may use."""
    given = equation.params["precision"]
    names = {getattr(each, "name", "DEFAULT") for each in jax.tree.leaves(given)} or {"DEFAULT"}
    if names <= {"HIGHEST", "F32_F32_F32", "F64_F64_F64"}:
        return "HIGHEST"
    return "HIGH" if names <= {"HIGH", "HIGHEST", "TF32_TF32_F32"} else "DEFAULT"


def _is_optimizers_scalar(equation: core.JaxprEqn, place: Place) -> bool:
    return place.owner == OPTIMIZER and all(spec(v).size == 1 for v in equation.outvars)


def _narrowest(dtypes: Iterable[DType]) -> DType:
    return min(dtypes, key=lambda dtype: dtype.itemsize)
