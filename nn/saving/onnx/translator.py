"""Walks a jaxpr, and has a rule turn each of its primitives into ONNX nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from axonal.nn.execution import marks
from axonal.nn.saving.onnx.builder import Builder, Value

Rule = Callable[..., str | Value | Sequence[str | Value]]
"""Called as `rule(t, equation, *inputs)`, where `t` is the `Translator`. It gives the outputs."""

# Runtimes have few kernels for these types, so they compute in the wider one and round back.
_WIDER = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    "uint32": "int64",
}


class Unsupported(Exception):
    """Raised by a rule for a use of its primitive that ONNX cannot express."""


class Translator(Builder):
    """A builder that also takes JAX functions."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        super().__init__()
        self._rules = rules

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Add what a JAX function computes, from trees of values to a tree of values."""
        values, tree = jax.tree.flatten(arguments, lambda leaf: isinstance(leaf, Value))
        specs = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in values])
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*specs)
        return jax.tree.unflatten(jax.tree.structure(shapes), self.inline(program, values))

    def inline(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        """Add a jaxpr, with or without its constants."""
        jaxpr = getattr(program, "jaxpr", program)
        outer_layer = self.layer
        constants = list(map(self._fixed, getattr(program, "consts", ())))
        variables = *jaxpr.constvars, *jaxpr.invars
        values: dict[object, Value] = dict(zip(variables, (*constants, *inputs), strict=True))

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return self._fixed(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return values[atom]

        for equation in jaxpr.eqns:
            self.layer = outer_layer or next(iter(marks.read(equation).layers), None)
            operands = list(map(read, equation.invars))
            fixed = all(value.fixed for value in operands)
            for var, result in zip(equation.outvars, self._apply(equation, operands), strict=True):
                if not isinstance(result, Value):
                    result = Value(result, var.aval.shape, var.aval.dtype, fixed)
                values[var] = result
        self.layer = outer_layer
        return list(map(read, jaxpr.outvars))

    def wide(self, value: Value) -> Value:
        """A value in a type that runtimes compute in."""
        dtype = np.dtype(_WIDER.get(value.dtype.name, value.dtype))
        return value._replace(name=self.cast(value, dtype), dtype=dtype)

    def narrow(self, name: str, like: Any) -> str:
        """The result of a `wide` computation, back in the type of a value or a variable."""
        dtype = getattr(like, "aval", like).dtype
        return self.cast(name, dtype) if dtype.name in _WIDER else name

    def _apply(self, equation: JaxprEqn, inputs: list[Value]) -> Sequence[str | Value]:
        name = equation.primitive.name.replace("-", "_")
        results = equation.outvars
        try:
            if name not in self._rules:
                raise Unsupported(f"JAX's {equation.primitive.name!r}")
            for dtype in (getattr(v.aval, "dtype", None) for v in (*equation.invars, *results)):
                if not isinstance(dtype, np.dtype) or dtype.kind == "c":
                    raise Unsupported(f"values of the type {dtype}")
            outputs = self._rules[name](self, equation, *inputs)
        except Unsupported as error:
            return self.refuse(str(error), len(results), *inputs)
        return [outputs] if isinstance(outputs, str | Value) else outputs

    def _fixed(self, array: Any) -> Value:
        if not isinstance(array.dtype, np.dtype):
            return Value(self.refuse("a random key", 1)[0], array.shape, array.dtype)
        scalar = None if array.shape else np.asarray(array).item()
        return Value(self.constant(array), array.shape, np.dtype(array.dtype), True, scalar)
