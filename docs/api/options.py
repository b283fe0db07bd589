"""Shows the options of layers, losses and metrics in the reference.

Their base classes turn them into dataclasses at run time, which reading the source cannot see.
"""

import dataclasses
import inspect

import griffe

from axonal import nn


class Options(griffe.Extension):
    """Gives each dataclass its real signature, and its bases' descriptions of those options."""

    def on_class_members(self, *, cls, **_):
        real = griffe.dynamic_import(cls.path)
        if issubclass(real, nn.Layer) and real not in (nn.Layer, nn.Composite):
            # A layer is used through its options; its methods are how it works.
            for name, member in list(cls.members.items()):
                if member.is_function and name != "__init__":
                    cls.del_member(name)
        if "__init__" in cls.members or not (
            dataclasses.is_dataclass(real) or hasattr(real, "_fields")
        ):
            return
        options = {n: p for n, p in inspect.signature(real).parameters.items() if n[0] != "_"}
        parameters = griffe.Parameters(griffe.Parameter("self"), *map(_parameter, options.values()))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        if cls.docstring:
            own = _described(real)
            inherited = {
                name: text.replace("\n", " ")
                for base in reversed(real.__mro__[1:])
                for name, text in _described(base).items()
                if name in options and name not in own and name != "name"
            }
            if inherited:
                lines = "".join(f"\n    {name}: {text}" for name, text in inherited.items())
                cls.docstring.value += lines if own else f"\n\nAttributes:{lines}"


def _parameter(option):
    default = None if option.default is option.empty else repr(option.default)
    return griffe.Parameter(
        option.name, kind=griffe.ParameterKind[option.kind.name.lower()], default=default
    )


def _described(cls):
    sections = griffe.Docstring(cls.__doc__ or "").parse("google", warnings=False)
    return {
        attribute.name: attribute.description
        for section in sections
        if section.kind is griffe.DocstringSectionKind.attributes
        for attribute in section.value
    }
