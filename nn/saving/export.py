"""A model as ONNX, or as serialized StableHLO, which runs wherever JAX does."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from axonal.core import extras
from axonal.core.errors import CheckpointError, ConfigError, listing, unknown
from axonal.nn.execution import fit_scalers, unrounded
from axonal.nn.model import Model, boundary_of
from axonal.nn.saving import container, symbolic
from axonal.nn.saving.files import check_model
from axonal.nn.saving.symbolic import Size
from axonal.nn.weights import Weights


def export(
    path: container.FilePath,
    model: Model,
    weights: Weights,
    *,
    sizes: Mapping[str, Size] = {},
    platforms: Sequence[str] | None = None,
) -> None:
    """Write `model.apply` with its weights, to run without Axonal.

    A name that ends in `.onnx` gives ONNX, which needs no JAX. Any other gives StableHLO, for
    `jax.export.deserialize(Path(path).read_bytes()).call(inputs)`, which takes an array, or a dict
    if the model has several inputs. In both, the batch size and named axes stay variable.

    Args:
        path: The file, written atomically.
        model: Any model; its layers need no registration.
        weights: They become constants of the function.
        sizes: For a named axis, a fixed size, or its `(least, most)` size where a layer needs
            that known. `most` may be `None`.
        platforms: Where StableHLO may run, from `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`. By
            default, the platform in use.
    """
    suffix = container.check_path(path).suffix.lower()
    if suffix == ".safetensors" or _holds_tensors(container.check_path(path)):
        raise ConfigError(
            f"{path} names a model file, and nn.load cannot read an export.\n"
            "Name it .onnx, or .jax for StableHLO. nn.save writes a model file."
        )
    check_model(model).check(weights)
    if unfitted := fit_scalers.unfitted(model.graph, weights):
        raise ConfigError(
            f"{listing(map(model.graph.name, unfitted))} has no statistics yet. Export the weights "
            "that fit or model.adapt returns."
        )
    platforms = [platforms] if isinstance(platforms, str) else platforms
    for platform in set(platforms or ()) - set(known := ("cpu", "cuda", "rocm", "tpu")):
        raise ConfigError(unknown("platform", platform, known))
    if suffix == ".onnx":
        from axonal.nn.saving.onnx import file

        file.export(path, model, weights, sizes)
        return
    extras.require("flatbuffers", "export")
    specs = symbolic.inputs(model, weights, sizes)
    centred = unrounded.input_names(model.graph, weights)

    def apply(inputs: Any) -> Any:
        named = boundary_of(model).by_name(inputs)
        named |= {name: jax.lax.complex(*symbolic.rounded(named[name])) for name in sorted(centred)}
        with model.precision.scope():
            return model.apply(weights, named)

    inputs = specs if len(specs) > 1 else next(iter(specs.values()))
    scope = jax.enable_x64(True) if centred else model.precision.scope()
    with scope, symbolic.explaining(), _without_source_paths():
        exported = jax.export.export(jax.jit(apply), platforms=platforms)(inputs)
    with container.writing(path) as temporary:
        temporary.write_bytes(exported.serialize())


def _holds_tensors(path: Path) -> bool:
    with contextlib.suppress(CheckpointError), container.reading(path):
        return True
    return False


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keep JAX from storing each operation's Python file, and the functions that led to it."""
    options = {
        "jax_hlo_source_file_canonicalization_regex": ".*",  # What it matches is removed.
        "jax_traceback_in_locations_limit": 0,
    }
    with contextlib.ExitStack() as restoring:
        for name, value in options.items():
            restoring.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield
