"""Weights from other frameworks, matched by name."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from axonal.core.errors import ConfigError, DataError, ShapeError, columns, listing
from axonal.core.report import Report, Table
from axonal.nn.host_arrays import HostArray, as_numbers
from axonal.nn.layer import Layer
from axonal.nn.layers.convolution import Conv, ConvTranspose, DepthwiseConv
from axonal.nn.model import Model
from axonal.nn.saving import container, shards
from axonal.nn.saving.files import check_model
from axonal.nn.saving.layouts import LayoutDoubts
from axonal.nn.weights import Weights, converted, on_device

Rename = Mapping[str, str | Sequence[str]] | Callable[[str], str | Sequence[str] | None]
_Convert = Mapping[str, Callable[[HostArray], Any]]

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


class _VariablePath(NamedTuple):
    part: str
    layer: str
    name: str
    spec: jax.ShapeDtypeStruct

    def __str__(self) -> str:
        return f"{self.layer}.{self.name}"


_Targets = dict[_VariablePath, str]
"""The variables that one tensor fills, in order, each with the name that matched it."""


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
    """Take weights by name from any safetensors files, or from a flat dict of arrays.

    The tensor `a.b.kernel`, with dots or slashes, fills `kernel` of the layer `a/b`. PyTorch's and
    Keras's names for variables are understood, and a kernel called `weight` is taken to have
    PyTorch's layout and is transposed. Values are cast to the model's policy.

    Args:
        source: A file, the index of its shards, a folder with either, or arrays by name.
        model: The model to fill.
        rename: `{old: new}` replacements, made in order within each tensor's name; or a function
            that gives a tensor's new name, or `None` to skip it. Several new names split a fused
            tensor among those variables, as in `{"qkv": ("query", "key", "value")}`.
        convert: For a glob pattern of original names, a function such as `np.transpose` that
            gives the tensor in Axonal's layout. It takes the place of the automatic transposition.
        weights: The values of variables that are not found. Without it, all must be found.

    Returns:
        The weights, and a report of what matched.
    """
    specs = check_model(model).weight_specs
    if weights is not None:
        model.check(weights)
    tensors, from_axonal = (source, False) if isinstance(source, Mapping) else _read(source)
    for pattern in convert:
        if not any(fnmatch.fnmatchcase(key, pattern) for key in tensors):
            raise ConfigError(f"convert: {pattern!r} matches none of {listing(tensors)}.")
    keys = _renamed(tensors, rename or {})
    variables = [
        _VariablePath(part, layer, name, spec)
        for part in ("params", "state")
        for layer, layer_specs in getattr(specs, part).items()
        for name, spec in layer_specs.items()
    ]
    targets = _match_names(variables, keys)
    filled = {variable for group in targets.values() for variable in group}
    missing = [str(variable) for variable in variables if variable not in filled]
    unused = tuple(key for key in tensors if key not in targets)

    reader = _TensorReader(model, tensors, from_axonal, convert)
    # Reading a tensor takes room for a copy, so the largest go first, while little else is held.
    for key in sorted(targets, key=lambda key: -sum(v.spec.size for v in targets[key])):
        reader.read(key, targets[key])
    misfits = [reader.misfits[variable] for variable in variables if variable in reader.misfits]
    matched = {str(v): reader.matched[v] for v in variables if v in reader.matched}
    if misfits:
        raise ShapeError(
            "some tensors do not fit the variables of their name\n\n"
            f"{columns([('variable', 'needs', 'tensor', 'has'), *misfits])}\n\n"
            "Rearrange them with convert={pattern: function}, or skip them with rename=."
        )
    if not matched:
        raise ConfigError(
            f"no tensor matches a variable.\nTensors: {listing(map(repr, keys))}.\n"
            f"Variables: {listing(missing)}.\nPass rename={{old: new}}, or name the layers alike."
        )
    if missing and weights is None:
        raise ConfigError(
            f"some variables have no tensor: {listing(missing)}.\n"
            f"Unused tensors: {listing(map(repr, unused)) or 'none'}.\n"
            "Match them with rename={old: new}, or pass weights=model.init() to start them afresh."
        )
    reader.layouts.refuse()
    parts: dict[str, Any] = {"params": {}, "state": {}}
    for v in variables:
        array = reader.arrays[v] if v in filled else getattr(weights, v.part)[v.layer][v.name]
        parts[v.part].setdefault(v.layer, {})[v.name] = array
    placed = on_device(
        Weights(**parts, encoding=weights.encoding if weights else None), model.precision
    )
    return placed, ImportReport(matched, tuple(missing), unused)


def _read(path: container.FilePath) -> tuple[Mapping[str, HostArray], bool]:
    """The tensors at a path, and whether Axonal wrote them."""
    entry = shards.find(container.check_path(path))
    if entry.suffix != ".json":
        with container.reading(entry) as file:
            if container.is_axonal_file(file):
                return container.read_tensors(file, container.read_document(file)), True
    return shards.Shards(entry), False


def _dotted(name: str) -> str:
    first, _, rest = name.replace("/", ".").partition(".")
    return rest if first in _COLLECTIONS and "." in rest else name.replace("/", ".")


def _renamed(tensors: Mapping[str, Any], rename: Rename) -> dict[str, str]:
    """Each tensor's original name, by its new ones."""
    keys: dict[str, str] = {}
    for key in tensors:
        names = _as_list(rename(key) if callable(rename) else key)
        for old, new in () if callable(rename) else rename.items():
            changed = (name.replace(old, text) for name in names for text in _as_list(new))
            names = list(dict.fromkeys(changed))
        for name in names:
            if (first := keys.setdefault(_dotted(name), key)) != key:
                raise ConfigError(f"the tensors {first!r} and {key!r} both get the name {name!r}.")
    return keys


def _as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _match_names(
    variables: Sequence[_VariablePath], keys: Mapping[str, str]
) -> dict[str, _Targets]:
    """The targets of each tensor that is used, by its original name."""
    by_name = {}
    for variable in variables:
        aliases = variable.name, *_ALIASES.get(variable.name, ())
        spellings = (_dotted(f"{variable.layer}.{alias}") for alias in aliases)
        if spelling := next((name for name in spellings if name in keys), None):
            by_name[spelling] = variable
    targets: dict[str, _Targets] = {}
    for name, key in keys.items():
        if name in by_name:
            targets.setdefault(key, {})[by_name[name]] = name
    for name, key in keys.items():
        if key in targets and name not in by_name:
            raise ConfigError(f"the tensor {key!r} is to be split, but {name!r} is no variable.")
    return targets


class _TensorReader:
    """Reads tensors one at a time, and puts each on the device before the next."""

    def __init__(
        self, model: Model, tensors: Mapping[str, Any], from_axonal: bool, convert: _Convert
    ) -> None:
        self._precision = model.precision
        self._convert = convert
        self._from_axonal = from_axonal
        # An Axonal file is read whole, so each tensor is let go once it has been taken.
        self._take = cast(dict[str, Any], tensors).pop if from_axonal else tensors.__getitem__
        self._layers = {name: layer for layer, name in model.graph.names.items()}
        self.layouts = LayoutDoubts(model.graph)
        self.arrays: dict[_VariablePath, jax.Array] = {}
        self.matched: dict[_VariablePath, Match] = {}
        self.misfits: dict[_VariablePath, tuple[object, ...]] = {}

    def read(self, key: str, targets: _Targets) -> None:
        for variable, array in self._parts(key, targets).items():
            with self._precision.scope():
                self.arrays[variable] = jax.device_put(array).block_until_ready()

    def _parts(self, key: str, targets: _Targets) -> dict[_VariablePath, HostArray]:
        """The variables' values in their dtypes. A fused tensor is cut along its last axis."""
        array, changes = self._in_axonal_layout(key, *next(iter(targets.items())))
        parts = [array]
        if len(targets) > 1:
            ends = list(itertools.accumulate((1, *v.spec.shape)[-1] for v in targets))
            parts = np.split(np.atleast_1d(array), ends[:-1], -1)
            changes.append("split")
        arrays = {}
        for variable, part in zip(targets, parts, strict=True):
            shape, dtype = variable.spec.shape, variable.spec.dtype
            if part.shape != shape:
                self.misfits[variable] = variable, shape, key, " ".join([*changes, str(part.shape)])
                continue
            if not np.isfinite(part).all():
                raise DataError(f"tensor {key!r} holds NaN or inf, so it cannot be {variable}.")
            arrays[variable] = converted(f"{variable.part}.{variable}", part, dtype)
            recast = [f"cast from {part.dtype}"] * (part.dtype != dtype)
            self.matched[variable] = Match(key, (*changes, *recast))
        return arrays

    def _in_axonal_layout(
        self, key: str, target: _VariablePath, name: str
    ) -> tuple[HostArray, list[str]]:
        array = as_numbers(self._take(key), f"tensor {key!r}")
        from_torch = target.name == "kernel" and name.endswith(".weight")
        for pattern, function in self._convert.items():
            if fnmatch.fnmatchcase(key, pattern):
                result = np.asarray(function(array))
                if from_torch:
                    self.layouts.note_converted(array, result)
                return result, ["converted"]
        if from_torch:
            array = _from_torch(array, self._layers[target.layer], key)
            self.layouts.note_transposed(target.layer, key, array)
            return array, ["transposed"]
        if not self._from_axonal:
            self.layouts.note_unchanged(target.layer, target.name, key)
        return array, []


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
