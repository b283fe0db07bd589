"""Users' code by its bytecode and the values that it refers to, without running it.

This sees less than a trace does, such as nothing inside a library's objects. It serves where there
is no trace to compare: for code that runs on the host, and after an upgrade that changes traces.
"""

import argparse
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from axonal.identity.digests import digest
from axonal.identity.literals import is_array, literal_text

# A function may close over a whole dataset, which must not hold up the start.
_MOST_VALUES, _LARGEST_ARRAY_BYTES = 100_000, 256 << 20
_SPECIAL_METHODS = ("__call__", "__iter__", "__getitem__")


class Code(NamedTuple):
    """Digests of some functions or objects. They hold none of their text.

    Attributes:
        values: Of the numbers, strings and arrays that the code refers to.
        bytecode: Of its instructions, which differ between versions of Python.
        python: The version that compiled them.
    """

    values: str
    bytecode: str
    python: str

    def differs_from(self, other: "Code") -> bool:
        """Whether the two are known to differ."""
        if self.python == other.python:
            return self != other
        return self.values != other.values


def describe_code(objects: Iterable[object]) -> Code:
    """The digests of these objects, and of the user's functions and classes that they reach."""
    values, bytecode, floats = list[str](), list[object](), set[float]()
    pending = list(objects)[::-1]
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used again.
    while pending and len(values) + len(seen) < _MOST_VALUES:
        value = pending.pop()
        if is_array(value) and value.nbytes > _LARGEST_ARRAY_BYTES:  # type: ignore[attr-defined]
            value = value.shape  # type: ignore[attr-defined]
        if (text := literal_text(value)) is not None:
            values.append(text)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, types.FunctionType) and is_users(value):
                for code in _nested(value.__code__):
                    bytecode.append((code.co_code, code.co_names, _constants(code)))
                    # Which integers and signs are among the constants depends on the version.
                    floats |= {abs(c) for c in code.co_consts if isinstance(c, float)}
            pending += _parts(value)[::-1]
    return Code(digest(values, sorted(floats)), digest(bytecode), sys.implementation.cache_tag)


def is_users(definition: types.FunctionType | types.ModuleType | type) -> bool:
    """Whether a function, module or class is not Axonal's, Python's or an installed library's."""
    if isinstance(definition, types.FunctionType):
        name = definition.__globals__.get("__name__", "")
    else:
        name = definition.__module__ if isinstance(definition, type) else definition.__name__
    if name.partition(".")[0] in ("axonal", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, less those that have no value yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            continue
    return variables


def _parts(value: Any) -> list[object]:
    """What a value refers to, in an order that is the same in every process."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple | list):
        return [len(value), *value[:_MOST_VALUES]]
    if isinstance(value, set | frozenset):
        return [*sorted(filter(None, map(literal_text, value)))]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.FunctionType) and is_users(value):
        return [value.__defaults__, value.__kwdefaults__, closure_of(value), *_globals(value)]
    if isinstance(value, type):
        return [_members(base) for base in value.__mro__ if is_users(base)]
    if isinstance(value, types.ModuleType):
        return []
    attributes = getattr(value, "__dict__", {})
    if is_users(type(value)) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return [type(value), attributes]
    if "__wrapped__" in attributes:  # As by `jax.jit`.
        return [attributes["__wrapped__"]]
    return [getattr(value, "__name__", None)] if callable(value) else []


def _globals(function: types.FunctionType) -> list[object]:
    """The globals that a function may read, and the attributes of the user's own modules."""
    names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(value) for value in used if inspect.ismodule(value) and is_users(value)]
    return used + [module[name] for module in modules for name in names if name in module]


def _members(kind: type) -> dict[str, object]:
    """A class's methods and constants, without those that Python adds."""
    members = sorted(vars(kind).items())
    return {n: v for n, v in members if not n.startswith("__") or n in _SPECIAL_METHODS}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _constants(code: types.CodeType) -> list[str]:
    constants = (c for c in code.co_consts if not isinstance(c, types.CodeType))
    return [repr(sorted(map(repr, c)) if isinstance(c, frozenset) else c) for c in constants]
