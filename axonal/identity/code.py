"""Users' code by its bytecode and the values that it refers to, without running it.

This sees less than a trace does, such as nothing inside a library's objects. It serves where there
is no trace to compare: for code that runs on the host, and after an upgrade that changes traces.
"""

import argparse
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from axonal.identity.digests import digest
from axonal.identity.literals import is_array, literal_text

# A function may close over a whole dataset, which must not hold up the start.
_MOST_VALUES, _LARGEST_ARRAY_BYTES = 200_000, 256 << 20
_SPECIAL_METHODS = ("__call__", "__iter__", "__getitem__")

Part = tuple[str, Any]
"""A value, after the name of the variable, attribute or key that holds it, if one does."""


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
    values, bytecode = list[object](), list[object]()
    for _, value in reached(objects, parts_of):
        if (text := literal_text(value)) is not None:
            values.append(text)
        elif codes := users_code(value):
            values.append(floats_in(codes))
            bytecode.append(instructions(codes))
    return Code(digest(values), digest(bytecode), sys.implementation.cache_tag)


def reached(objects: Iterable[object], parts: Callable[[Any], list[Part]]) -> Iterator[Part]:
    """These objects and all that they refer to, each with the name of the nearest variable."""
    pending: list[Part] = [("", value) for value in objects][::-1]
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used again.
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        name, value = pending.pop()
        if is_array(value):
            yield name, value if value.nbytes <= _LARGEST_ARRAY_BYTES else str(value.shape)
        elif literal_text(value) is not None:
            yield name, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            pending += [(inner or name, part) for inner, part in reversed(parts(value))]


def users_code(value: object) -> list[types.CodeType]:
    """The code of one of the user's functions and of those within it. Other values have none."""
    if isinstance(value, types.FunctionType) and is_users(value):
        return list(_nested(value.__code__))
    return []


def instructions(codes: Iterable[types.CodeType]) -> list[object]:
    """What some code does, without its line numbers and the names of its local variables."""
    return [(code.co_code, code.co_names, _constants(code)) for code in codes]


def floats_in(codes: Iterable[types.CodeType]) -> list[float]:
    """The constants that any Python has alike. Integers and signs depend on the version."""
    return sorted({abs(c) for code in codes for c in code.co_consts if isinstance(c, float)})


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


def parts_of(value: Any) -> list[Part]:
    """What a value refers to, in an order that is the same in every process."""
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else "", (key, v)) for key, v in list(value.items())]
    if isinstance(value, types.FunctionType) and is_users(value):
        defaults = [("", value.__defaults__), ("", value.__kwdefaults__)]
        return [*defaults, *closure_of(value).items(), *_globals(value)]
    has_variables = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if (has_variables or is_users(type(value))) and not isinstance(value, tuple | list | type):
        return [("", type(value)), *list(getattr(value, "__dict__", {}).items())]
    return [("", part) for part in _unnamed_parts(value)]


def _unnamed_parts(value: Any) -> list[object]:
    if isinstance(value, tuple | list):
        return [len(value), *value[:_MOST_VALUES]]
    if isinstance(value, set | frozenset):
        return [*sorted(filter(None, map(literal_text, list(value))))]
    if isinstance(value, functools.partial):
        return [value.func, value.args, list(value.keywords.items())]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        return [list(_members(base).items()) for base in value.__mro__ if is_users(base)]
    if isinstance(value, types.ModuleType):
        return []
    if "__wrapped__" in getattr(value, "__dict__", {}):  # As by `jax.jit`.
        return [value.__wrapped__]
    return [getattr(value, "__name__", None)] if callable(value) else []


def _globals(function: types.FunctionType) -> list[Part]:
    """The globals that a function may read, and the attributes of the user's own modules."""
    names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
    # Those include the names of attributes, which a global may have by chance.
    loaded = _loaded_globals(function.__code__) & function.__globals__.keys()
    used = [(name, function.__globals__[name]) for name in sorted(loaded)]
    modules = [vars(value) for _, value in used if inspect.ismodule(value) and is_users(value)]
    return used + [(name, module[name]) for module in modules for name in names if name in module]


@functools.lru_cache(1024)
def _loaded_globals(outer: types.CodeType) -> frozenset[str]:
    steps = (step for code in _nested(outer) for step in dis.get_instructions(code))
    return frozenset(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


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
