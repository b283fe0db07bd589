"""The public interface as JSON: each function, class, method and attribute, with its parameters."""

import dataclasses
import importlib
import inspect

PACKAGES = ("axonal", "axonal.data", "axonal.nn", "axonal.train")
# Members that the reference leaves out; see docs/api/options.py.
INTERNAL = {
    "resident",
    "signature",
    "batch_rows",
    "checksum",
    "plain_encoding",
    "unseen",
    "provenance",
    "with_provenance",
    "boundary",
    "members",
    "runner",
    "progress",
    "describe",
}
# Users receive these, and never construct them.
RECEIVED = {"Dataset", "Event", "Scope"}
KINDS = {
    "POSITIONAL_OR_KEYWORD": "",
    "POSITIONAL_ONLY": "positional ",
    "KEYWORD_ONLY": "keyword ",
    "VAR_POSITIONAL": "*",
    "VAR_KEYWORD": "**",
}


def parameters(function):
    """Each parameter as `name` or `name=default`, behind the mark of its kind."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
        suffix = "" if parameter.default is parameter.empty else f"={default}"
        found.append(f"{KINDS[parameter.kind.name]}{parameter.name}{suffix}")
    return found


def members(kind):
    from axonal import nn

    # A layer is used through its options; its methods are how it works.
    if issubclass(kind, nn.Layer) and kind not in (nn.Layer, nn.Composite):
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("axonal")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(names - INTERNAL):
        if not name.startswith("_") or name == "__call__":
            member = getattr(kind, name, None)
            yield name, parameters(member) if inspect.isfunction(member) else None


def describe():
    """Parameters by dotted name; `None` for an attribute, or where there are none to read."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            plain_error = isinstance(value, type) and not inspect.isfunction(value.__init__)
            plain_error = plain_error and issubclass(value, Exception)
            found[path] = None if plain_error or name in RECEIVED else parameters(value)
            if isinstance(value, type):
                found |= {f"{path}.{member}": each for member, each in members(value)}
    return found
