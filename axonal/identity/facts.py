"""Facts: the parts of a model or a run by value, in a form that can be saved and compared."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from axonal.identity.code import Code, describe_code
from axonal.identity.literals import is_array, literal_text

CODE = "<code>"
"""Stands in a fact's text for whatever is not described by its values alone."""


@dataclasses.dataclass(frozen=True)
class Fact:
    """One part of a model or a run, such as a layer, the loss or the batch size.

    Attributes:
        text: The value as text or, for an object with options, the name of its class.
        options: Each option of such an object, as text.
        inputs: For a layer, what feeds it.
        code: The digests of the user's functions and classes in it, if there are any.
        valid_for: If set, the fact is only compared with one that has the same, such as the
            version of the library that decides it.
        defaults: The default of each option, for comparing with a fact that was saved before its
            class had that option. It is not saved.
        array_bytes: The size of the arrays in it. It is not saved.
    """

    text: str
    options: Mapping[str, str] | None = None
    inputs: str = ""
    code: Code | None = None
    valid_for: str = ""
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    array_bytes: int = dataclasses.field(default=0, compare=False)


Facts = dict[str, Fact]
"""Facts by the name under which a table of differences lists them."""

_SAVED_FIELDS = [field.name for field in dataclasses.fields(Fact) if field.compare]


def describe(value: Any, inputs: str = "") -> Fact:
    """A value as a fact. A dataclass is described option by option."""
    writer = _FactWriter()
    if _has_options(value):
        kind = value.__class__
        fact = Fact(kind.__name__, writer.options(value), inputs, defaults=_defaults(kind))
        if not _is_built_in(kind):
            writer.code.append(value)
    else:
        fact = Fact(writer.text(value), inputs=inputs)
    code = describe_code(writer.code) if writer.code else None
    return dataclasses.replace(fact, code=code, array_bytes=writer.array_bytes)


def as_text(value: object) -> str:
    """A value as a fact would show it among its options."""
    return _FactWriter().text(value)


def default_options(kind: Any) -> dict[str, Any]:
    """The default of each option that has one: its field's, or else that of `__init__`."""
    parameters = inspect.signature(kind).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    for field in dataclasses.fields(kind):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def has_code(facts: Facts) -> bool:
    """Whether any of the facts depends on the user's code, and so on more than its text."""
    return any(fact.code for fact in facts.values())


def to_json(facts: Facts) -> dict[str, Any]:
    """Facts as a file holds them."""
    return {
        name: {"text": fact.text} | {k: v for k in _SAVED_FIELDS if (v := getattr(fact, k))}
        for name, fact in facts.items()
    }


def from_json(saved: Mapping[str, Any]) -> Facts:
    """The facts that `to_json` was given."""
    return {
        name: Fact(**fields | {"code": Code(*fields["code"]) if "code" in fields else None})
        for name, fields in saved.items()
    }


class _FactWriter:
    """Turns values into text, and collects what text cannot describe."""

    def __init__(self) -> None:
        self.code: list[object] = []
        self.array_bytes = 0

    def options(self, value: Any) -> dict[str, str]:
        return {f.name: self.text(getattr(value, f.name)) for f in dataclasses.fields(value)}

    def text(self, value: Any) -> str:
        if (text := literal_text(value)) is not None:
            self.array_bytes += value.nbytes if is_array(value) else 0
            return text
        if type(value) in (tuple, list):
            return f"[{', '.join(map(self.text, value))}]"
        if type(value) is dict:
            return f"{{{', '.join(f'{self.text(k)}: {self.text(v)}' for k, v in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self.text([value.start, value.stop, value.step])}"
        if _has_options(value) and _is_built_in(type(value)):
            # Defaults are left out, so that the text stays the same when the class gains an option.
            defaults = _defaults(value.__class__)
            given = [f"{k}={v}" for k, v in self.options(value).items() if defaults.get(k) != v]
            return f"{type(value).__name__}({', '.join(given)})"
        if inspect.isfunction(value) and _is_built_in(value) and not value.__closure__:
            return value.__qualname__
        self.code.append(value)
        return CODE


def _has_options(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_built_in(definition: Any) -> bool:
    return str(definition.__module__).startswith("axonal.")


@functools.lru_cache(512)
def _defaults(kind: Any) -> dict[str, str]:
    return {name: as_text(value) for name, value in default_options(kind).items()}
