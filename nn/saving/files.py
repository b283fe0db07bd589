"""Saving and loading models and weights."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np
from safetensors import safe_open

from axonal.core.errors import CheckpointError, ConfigError, brief
from axonal.core.guidance import guided
from axonal.nn import weights as _weights
from axonal.nn.model import Model
from axonal.nn.precision import Precision
from axonal.nn.saving import container, limits
from axonal.nn.saving.container import FilePath, Tensors
from axonal.nn.saving.decode import decode
from axonal.nn.saving.encode import encode
from axonal.nn.weights import Weights

_ROLES = ("params", "compute", "output", "optimizer")


@guided
def save(path: FilePath, model: Model, weights: Weights, metadata: Any = None) -> None:
    """Write a model and its weights as one safetensors file, atomically and durably.

    Args:
        path: The file. An earlier one is replaced only once the new one is complete.
        model: Its own layers and functions must have been passed to `register`.
        weights: The model's weights. Their `encoding` is saved with them.
        metadata: Any JSON value; see `read_metadata`.

    Examples:
        >>> model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(2, name="head"))
        >>> nn.save("model.safetensors", model, model.init())
        >>> model, weights = nn.load("model.safetensors")
        >>> weights.params["head"]["kernel"].shape
        (4, 2)
    """
    write_model(path, model, weights, metadata, {})


def write_model(
    path: FilePath, model: Model, weights: Weights, metadata: Any, more: Mapping[str, Any]
) -> None:
    """As `save`, with `more` entries in the file's document."""
    container.check_path(path)
    check_model(model).check(weights)
    policy: dict[str, Any] = {role: getattr(model.precision, role).name for role in _ROLES}
    policy |= {"tensorfloat32": True} if model.precision.tensorfloat32 else {}
    policy |= {"widened": model.precision.widened} if model.precision.widened else {}
    tensors = flatten(weights)
    try:
        _check_pins(model.precision)
        graph, option_arrays = encode(model.graph, tensors)
    except CheckpointError as error:
        raise CheckpointError(f"cannot save this model: {error}") from None
    document = {
        "graph": graph,
        "precision": policy | {"pinned": model.precision.pinned},
        **_notes(weights, metadata),
        **more,
    }
    container.write(path, document, tensors | option_arrays)


def load(path: FilePath) -> tuple[Model, Weights]:
    """Read a file written by `save`. Nothing is imported, and no code in the file can run."""
    with container.reading(path) as file:
        return read_model(file, container.read_document(file))


def read_model(file: safe_open, document: Mapping[str, Any]) -> tuple[Model, Weights]:
    """The model and weights of an open file."""
    if "graph" not in document:
        raise CheckpointError(
            "it holds weights alone. Build the model, and call nn.load_weights(path)."
        )
    tensors = container.read_tensors(file, document)
    precision = _check_pins(Precision(**document["precision"]))
    model = Model(decode(document["graph"], tensors), precision)
    weights = nest(tensors)
    model.check(weights)
    return model, _weights.on_device(weights, precision).with_encoding(document.get("encoding"))


def save_weights(path: FilePath, weights: Weights, metadata: Any = None) -> None:
    """Write weights without their graph, which works whatever code the model holds."""
    container.check_path(path)
    tensors = flatten(weights)
    container.write(path, _notes(weights, metadata), tensors)


def load_weights(path: FilePath) -> Weights:
    """The weights in a file written by `save` or `save_weights`, in their stored dtypes."""
    with container.reading(path) as file:
        document = container.read_document(file)
        weights = nest(container.read_tensors(file, document))
        weights = weights.with_encoding(document.get("encoding"))
    return _weights.on_device(weights, Precision.of("float64"))


def read_metadata(path: FilePath) -> Any:
    """The metadata that a file was saved with, or `None`. No weights are read."""
    with container.reading(path) as file:
        return container.read_document(file)["metadata"]


def check_model(model: object) -> Model:
    """The model, or an error for arguments in the wrong order."""
    if not isinstance(model, Model):
        raise ConfigError(f"expected an nn.Model after the path, but got {type(model).__name__}.")
    return model


def flatten(weights: Weights) -> dict[str, Any]:
    """Weights by tensor name, such as `params/encoder/dense_0/kernel`."""
    _weights.check_type(weights)
    return {
        f"{part}/{layer}/{quote(name, safe='')}": leaf
        for part, tree in (("params", weights.params), ("state", weights.state))
        for layer, arrays in tree.items()
        for name, leaf in arrays.items()
    }


def _check_pins(precision: Precision) -> Precision:
    patterns = precision.pinned + precision.widened
    limits.check(len(patterns), "pinned patterns")
    for pattern in patterns:
        limits.check_name(pattern)
    return precision


def nest(tensors: Tensors) -> Weights:
    """The weights among a file's tensors."""
    parts: dict[str, Any] = {"params": {}, "state": {}}
    for key, array in tensors.items():
        part, _, rest = key.partition("/")
        layer, _, name = rest.rpartition("/")
        if part != "options":
            parts[part].setdefault(layer, {})[unquote(name)] = array
    return Weights(**parts)


def _notes(weights: Weights, metadata: Any) -> dict[str, Any]:
    encoding = {"encoding": weights.encoding} if weights.encoding else {}
    return {"metadata": _as_json(metadata), **encoding}


def _as_json(metadata: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.loads(json.dumps(metadata, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"metadata must be JSON: dicts, lists, text and numbers ({brief(error)})."
        ) from None
