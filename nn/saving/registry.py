"""The names by which a file refers to code. A name is only ever looked up, never imported."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from axonal.core.errors import ConfigError
from axonal.nn.layer import Layer
from axonal.nn.layers import ensemble  # noqa: F401  No export imports these layers.

T = TypeVar("T")

BUILT_IN = "axonal."
_registered: dict[str, Any] = {}


@overload
def register(*, name: str) -> Callable[[T], T]: ...
@overload
def register(value: T, /, *, name: str | None = None) -> T: ...
def register(value: Any = None, /, *, name: str | None = None) -> Any:
    """Let model files refer to a layer class, a function or another option of a layer.

    The program that loads the file registers the same name. It works as a decorator, bare or as
    `@register(name=...)`, and returns its argument.

    Args:
        value: The class, function or object.
        name: What files call it; by default its `__name__`.
    """
    if value is None:
        return functools.partial(register, name=name)
    name = getattr(value, "__name__", None) if name is None else name
    if not isinstance(name, str) or name in ("", "<lambda>"):
        raise ConfigError("this needs a name for files to use: nn.register(value, name='...').")
    if name.startswith(BUILT_IN):
        raise ConfigError(f"names that start with {BUILT_IN!r} are kept for built-in layers.")
    # A notebook cell that runs again defines the same thing anew, which is no clash.
    if _origin(_registered.get(name, value)) != _origin(value):
        raise ConfigError(
            f"the name {name!r} is already registered for {_origin(_registered[name])}.\n"
            "Choose another with nn.register(value, name='...')."
        )
    _registered[name] = value
    return value


def known() -> dict[str, Any]:
    """Everything that a file may name: the built-in layers, and what has been registered."""
    built_in = {}
    pending = [Layer]
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        if kind.__module__.startswith(BUILT_IN):
            built_in[BUILT_IN + kind.__name__] = kind
    return built_in | _registered


def _origin(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"
