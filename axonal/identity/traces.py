"""A traced program by its operations and all the arrays that it closes over."""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from axonal.identity.digests import bytes_digest, digest
from axonal.identity.literals import literal_text

_CALLBACKS = ("pure_callback", "io_callback")
_PACKAGES = ("data", "identity", "nn", "train")


def closed_over(program: ClosedJaxpr) -> list[Any]:
    """The arrays and references that a program holds, also within the programs that it calls."""
    held: list[Any] = []
    for part in _programs(program):
        held += getattr(part, "consts", ())
        jaxpr = _jaxpr(part)
        operands = [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]
        held += [v.val for v in operands if isinstance(v, Literal) and np.ndim(v.val)]
    return held


def calls_python(program: ClosedJaxpr) -> bool:
    """Whether a program gets values from a callback, of which its trace shows nothing."""
    equations = (equation for part in _programs(program) for equation in _jaxpr(part).eqns)
    return any(equation.primitive.name in _CALLBACKS for equation in equations)


def trace_digest(
    program: ClosedJaxpr, ignores_constants: Callable[[JaxprEqn], bool] | None = None
) -> str:
    """A digest of what a program computes. It is the same in any process, with any devices.

    Names, prints and operations whose results are unused do not count.

    Args:
        program: The trace.
        ignores_constants: Tells the operations whose constant operands do not count either.
    """
    digests: dict[int, str] = {}

    def of_program(part: Any) -> str:
        jaxpr = _jaxpr(part)
        constants = dict(zip(jaxpr.constvars, getattr(part, "consts", ()), strict=False))
        inputs = [v for v in (*jaxpr.constvars, *jaxpr.invars) if v not in constants]
        numbers = {variable: number for number, variable in enumerate(inputs)}

        def operand(variable: Any, equation: JaxprEqn | None = None) -> object:
            if not isinstance(variable, Literal) and variable not in constants:
                return numbers[variable]
            if equation and ignores_constants and ignores_constants(equation):
                return None
            value = variable.val if isinstance(variable, Literal) else constants[variable]
            return constant_text(value)

        lines: list[object] = [str(variable.aval) for variable in inputs]
        for equation in _live(jaxpr):
            options = {k: of_option(v) for k, v in sorted(equation.params.items()) if k != "name"}
            operands = [operand(variable, equation) for variable in equation.invars]
            lines.append((equation.primitive.name, options, operands))
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
        return digest(lines, [operand(variable) for variable in jaxpr.outvars])

    def of_option(option: Any) -> object:
        if isinstance(option, Jaxpr | ClosedJaxpr):
            if id(option) not in digests:
                digests[id(option)] = of_program(option)
            return digests[id(option)]
        if isinstance(option, tuple | list):
            return [of_option(item) for item in option]
        # What is left are devices, and Python functions such as the rule of a custom gradient.
        return literal_text(option)

    return of_program(program)


def constant_text(value: Any) -> str | None:
    """One of a program's constants as text. A reference counts by what it holds now."""
    if isinstance(value, jax.Ref):
        value = value[...]
    return literal_text(value if isinstance(value, jax.Array) else np.asarray(value))


@functools.cache
def libraries() -> str:
    """A digest of all the code besides the user's that decides a trace."""
    versions = [importlib.metadata.version(name) for name in ("jax", "optax", "flax", "numpy")]
    packages = [importlib.import_module(f"axonal.{name}") for name in _PACKAGES]
    files = [file for p in packages for file in sorted(Path(p.__path__[0]).rglob("*.py"))]
    return digest(versions, bytes_digest(file.read_bytes() for file in files))


def _jaxpr(program: Any) -> Jaxpr:
    """Up to JAX 0.10, a program that has constants wraps its `Jaxpr`."""
    return program if isinstance(program, Jaxpr) else program.jaxpr


def _programs(program: ClosedJaxpr) -> Iterator[Jaxpr | ClosedJaxpr]:
    """A program and those that it calls, each once and with its constants."""
    pending: list[Any] = [program]
    seen = set[int]()
    while pending:
        part = pending.pop()
        if isinstance(part, tuple | list):
            pending += part
        elif isinstance(part, Jaxpr | ClosedJaxpr) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += (v for equation in _jaxpr(part).eqns for v in equation.params.values())


def _live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The operations that the results depend on, and those that write to references."""
    needed = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        has_effect = equation.effects and not equation.primitive.name.startswith("debug_")
        if has_effect or not needed.isdisjoint(equation.outvars):
            live.append(equation)
            needed |= {v for v in equation.invars if not isinstance(v, Literal)}
    return live[::-1]
