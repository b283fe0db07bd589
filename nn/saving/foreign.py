"""Weights from other frameworks, matched by name."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from axonal.errors import ConfigError, DataError, ShapeError, columns, listing
from axonal.nn.host_arrays import HostArray, as_numbers
from axonal.nn.layer import Layer
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.model import Model
from axonal.nn.saving import container
from axonal.nn.saving.files import check_model
from axonal.nn.saving.layouts import Layouts
from axonal.nn.weights import Weights
from axonal.report import Report, Table

Rename = Mapping[str, str] | Callable[[str], str | None]

# What PyTorch and Keras call Axonal's variables.
_ALIASES = {
    "kernel": ("weight",),
    "scale": ("weight", "gamma"),
    "embedding": ("weight", "embeddings"),
    "bias": ("beta",),
    "mean": ("running_mean", "moving_mean"),
    "var": ("running_var", "moving_variance"),
}
_COLLECTIONS = ("params", "state", "batch_stats")


class Match(NamedTuple):
    """The tensor that a variable was taken from, and what was done to it."""

    tensor: str
    changes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class ImportReport(Report):
    """What `import_weights` did. Variables are named `layer.variable`.

    Attributes:
        matched: The source of each variable that was found.
        missing: Variables that kept their values from `weights=`.
        unused: Tensors that no variable took.
    """

    matched: Mapping[str, Match]
    missing: tuple[str, ...]
    unused: tuple[str, ...]

    def table(self) -> Table:
        rows = [(name, m.tensor, ", ".join(m.changes)) for name, m in self.matched.items()]
        rows += [(name, "", "missing") for name in self.missing]
        rows += [("", tensor, "unused") for tensor in self.unused]
        title = (
            f"{len(self.matched)} matched, {len(self.missing)} missing, {len(self.unused)} unused"
        )
        return Table(title, ("Variable", "Tensor", "Note"), rows)


def import_weights(
    source: container.FilePath | Mapping[str, Any],
    model: Model,
    *,
    rename: Rename | None = None,
    convert: Mapping[str, Callable[[HostArray], Any]] = {},
    weights: Weights | None = None,
) -> tuple[Weights, ImportReport]:
    """Take weights by name from any safetensors file, or from a flat dict of arrays.

    The tensor `a.b.kernel`, with dots or slashes, fills `kernel` of the layer `a/b`. PyTorch's and
    Keras's names for variables are understood, and a kernel called `weight` is taken to have
    PyTorch's layout and is transposed. Values are cast to the model's policy.

    Args:
        source: A path, or arrays by name.
        model: The model to fill.
        rename: `{old: new}` replacements, made in order within each tensor's name; or a function
            that gives a tensor's new name, or `None` to skip it.
        convert: For a glob pattern of original names, a function such as `np.transpose` that
            gives the tensor in Axonal's layout. It takes the place of the automatic transposition.
        weights: The values of variables that are not found. Without it, all must be found.

    Returns:
        The weights, and a report of what matched.
    """
    base = check_model(model).init() if weights is None else weights
    model.check(base)
    tensors, ours = (source, False) if isinstance(source, Mapping) else _read(source)
    for pattern in convert:
        if not any(fnmatch.fnmatchcase(key, pattern) for key in tensors):
            raise ConfigError(f"convert: {pattern!r} matches none of {listing(tensors)}.")
    keys = _renamed(tensors, rename or {})
    layers = {name: layer for layer, name in model.graph.names.items()}
    parts: list[dict[str, dict[str, Any]]] = [
        {layer: dict(tree[layer]) for layer in tree} for tree in (base.params, base.state)
    ]
    matched, missing, wrong = {}, [], []
    layouts = Layouts(model.graph)
    for layer, arrays in (item for part in parts for item in part.items()):
        for name, old in arrays.items():
            variable = f"{layer}.{name}"
            spellings = [_dotted(f"{layer}.{each}") for each in (name, *_ALIASES.get(name, ()))]
            if (found := next((each for each in spellings if each in keys), None)) is None:
                missing.append(variable)
                continue
            key = keys[found]
            array, changes = as_numbers(tensors[key], f"tensor {key!r}"), []
            if own := [convert[p] for p in convert if fnmatch.fnmatchcase(key, p)]:
                given, array, changes = array, np.asarray(own[0](array)), ["converted"]
                if name == "kernel" and found.endswith(".weight"):
                    layouts.note_converted(given, array)
            elif name == "kernel" and found.endswith(".weight"):
                array, changes = _from_torch(array, layers[layer], key), ["transposed"]
                layouts.note_transposed(layer, key, array)
            elif not ours:
                layouts.note_unchanged(layer, name, key)
            if array.shape != old.shape:
                wrong.append((variable, old.shape, key, " ".join([*changes, str(array.shape)])))
            if not np.isfinite(array).all():
                raise DataError(f"tensor {key!r} holds NaN or inf, so it cannot be {variable}.")
            changes += [f"cast from {array.dtype}"] * (array.dtype != old.dtype)
            arrays[name], matched[variable] = array, Match(key, tuple(changes))
    if wrong:
        raise ShapeError(
            "some tensors do not fit the variables of their name\n\n"
            f"{columns([('variable', 'needs', 'tensor', 'has'), *wrong])}\n\n"
            "Rearrange them with convert={pattern: function}, or skip them with rename=."
        )
    if not matched:
        raise ConfigError(
            f"no tensor matches a variable.\nTensors: {listing(map(repr, keys))}.\n"
            f"Variables: {listing(missing)}.\nPass rename={{old: new}}, or name the layers alike."
        )
    used = {match.tensor for match in matched.values()}
    unused = tuple(key for key in tensors if key not in used)
    if missing and weights is None:
        raise ConfigError(
            f"some variables have no tensor: {listing(missing)}.\n"
            f"Unused tensors: {listing(map(repr, unused)) or 'none'}.\n"
            "Match them with rename={old: new}, or pass weights=model.init() to start them afresh."
        )
    layouts.tell()
    return model.cast(Weights(*parts)), ImportReport(matched, tuple(missing), unused)


def _read(path: container.FilePath) -> tuple[container.Tensors, bool]:
    """A file's tensors, and whether Axonal wrote them."""
    with container.reading(path) as file:
        if container.is_ours(file):
            return container.read_tensors(file, container.read_document(file)), True
        return {name: file.get_tensor(name) for name in list(file.keys())}, False


def _dotted(name: str) -> str:
    first, _, rest = name.replace("/", ".").partition(".")
    return rest if first in _COLLECTIONS and "." in rest else name.replace("/", ".")


def _renamed(tensors: Mapping[str, Any], rename: Rename) -> dict[str, str]:
    """Each tensor's original name, by its new one."""
    keys: dict[str, str] = {}
    for key in tensors:
        new = rename(key) if callable(rename) else key
        if new is None:
            continue
        for old, replacement in () if callable(rename) else rename.items():
            new = new.replace(old, replacement)
        if (first := keys.setdefault(_dotted(new), key)) != key:
            raise ConfigError(f"the tensors {first!r} and {key!r} both get the name {new!r}.")
    return keys


def _from_torch(array: HostArray, layer: Layer, key: str) -> HostArray:
    if isinstance(layer, ConvTranspose) and array.ndim > 2 and len(array) % layer.groups == 0:
        # (in, out / groups, *window) becomes a convolution's (out, in / groups, *window).
        grouped = array.reshape(layer.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        array = grouped.reshape(-1, *grouped.shape[2:])
    if array.ndim > 2 and not isinstance(layer, Conv | ConvTranspose | DepthwiseConv):
        raise ShapeError(
            f"cannot tell how the axes of {key!r}, {array.shape}, map to those of {layer.title}.\n"
            f"Pass convert={{{key!r}: function}}."
        )
    return array.transpose(*range(2, array.ndim), 1, 0) if array.ndim > 1 else array
