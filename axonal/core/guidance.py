"""Turning Python's errors for a wrong name or call into the tips in `advice`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from axonal.core import advice
from axonal.core.errors import ConfigError, unknown

F = TypeVar("F", bound=Callable[..., Any])


class UnknownAttribute(ConfigError, AttributeError):
    """A name that another framework has."""


class WrongCall(ConfigError, TypeError):
    """Arguments that do not fit a signature."""


class WrongUnpacking(ConfigError, ValueError):
    """A batch unpacked into two names."""


def missing(owner: str, name: str) -> NoReturn:
    """For `__getattr__`: raise an `AttributeError`, with advice if there is any."""
    problem = f"{owner} has no attribute {name!r}."
    if tip := advice.look_up(advice.ATTRIBUTES[owner], name):
        raise UnknownAttribute(f"{problem}\n{tip}", name="")
    raise AttributeError(problem)


def guided(target: F) -> F:
    """Make a function, or a class's constructor, explain arguments that do not fit it."""
    if isinstance(target, type):
        if "__init__" in vars(target):
            target.__init__ = _explaining(vars(target)["__init__"], target.__name__)  # type: ignore[misc]
        return cast(F, target)
    return cast(F, _explaining(target, target.__qualname__))


def _explaining(function: Callable[..., Any], title: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            signature = inspect.signature(function)
            try:
                signature.bind(*args, **kwargs)
            except TypeError as misfit:
                raise WrongCall(_explain(title, signature, list(kwargs), misfit)) from None
            raise

    return call


def _explain(title: str, signature: inspect.Signature, given: list[str], misfit: TypeError) -> str:
    known = [name for name in signature.parameters if name != "self" and name[0] != "_"]
    strange = [name for name in given if name not in signature.parameters]
    tips = {name: tip for name in strange if (tip := advice.look_up(advice.KEYWORDS, name))}
    if tips:
        options = ", ".join(f"{name}=" for name in tips)
        return "\n".join([f"{title} takes no {options}.", *dict.fromkeys(tips.values())])
    problem = unknown("option", strange[0], known) if strange else f"{misfit}."
    usage = advice.CALLS.get(title, "" if strange else f"It takes {', '.join(known)}.")
    return f"{title}: {problem}\n{usage}".strip()
