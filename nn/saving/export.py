"""A model as serialized StableHLO, which runs wherever JAX does."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from axonal import extras
from axonal.errors import AxonalError, ConfigError, ShapeError, brief, listing, unknown
from axonal.nn.execution import fit_scalers
from axonal.nn.model import Model
from axonal.nn.saving import container
from axonal.nn.saving.files import check_model
from axonal.nn.weights import Weights

Size = int | tuple[int, int | None]


def export(
    path: container.FilePath,
    model: Model,
    weights: Weights,
    *,
    sizes: Mapping[str, Size] = {},
    platforms: Sequence[str] | None = None,
) -> None:
    """Write `model.apply` with its weights as a function that needs JAX and no Axonal.

    Run it with `jax.export.deserialize(Path(path).read_bytes()).call(inputs)`. It takes an array,
    or a dict if the model has several inputs. The batch size and named axes stay variable.

    Args:
        path: The file, written atomically.
        model: Any model; its layers need no registration.
        weights: They become constants of the function.
        sizes: For a named axis, a fixed size, or its `(least, most)` size where a layer needs
            that known. `most` may be `None`.
        platforms: Where it may run, from `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`. By default,
            the platform in use.
    """
    container.check_path(path)
    check_model(model).check(weights)
    extras.require("flatbuffers", "export")
    if unfitted := fit_scalers.unfitted(model.graph, weights):
        raise ConfigError(
            f"{listing(map(model.graph.name, unfitted))} has no statistics yet. Export the weights "
            "that fit or model.adapt returns."
        )
    platforms = [platforms] if isinstance(platforms, str) else platforms
    for platform in set(platforms or ()) - set(known := ("cpu", "cuda", "rocm", "tpu")):
        raise ConfigError(unknown("platform", platform, known))
    inputs = _symbolic_inputs(model, sizes)
    function = jax.jit(lambda inputs: model.apply(weights, inputs))
    try:
        with model.precision.scope():
            exported = jax.export.export(function, platforms=platforms)(inputs)
    except Exception as error:
        cause = error if isinstance(error, AxonalError) else brief(error)
        raise ShapeError(
            f"this model cannot be exported for every size of its varying axes: {cause}\n"
            "Bound a named axis, as in sizes={'time': (8, 512)}, or fix it: sizes={'time': 128}."
        ) from error
    with container.writing(path) as temporary:
        temporary.write_bytes(exported.serialize())


def _symbolic_inputs(model: Model, sizes: Mapping[str, Size]) -> Any:
    nodes = model.graph.inputs
    axes = list(dict.fromkeys(s for n in nodes.values() for s in n.shape if isinstance(s, str)))
    for axis in sizes.keys() - set(axes):
        raise ConfigError(unknown("axis", axis, axes))
    symbols: dict[Any, str] = {None: "batch"}
    constraints = []
    for number, axis in enumerate(axes):
        # The number keeps apart names that JAX could not parse, or would take for its own.
        symbols[axis] = f"{axis if axis.isascii() and axis.isidentifier() else 'axis'}_{number}"
        match sizes.get(axis, (1, None)):
            case int(size) if size > 0:
                symbols[axis] = str(size)
            case (int(least), int() | None as most) if 0 < least <= (most or least):
                constraints += [f"{symbols[axis]} >= {least}"] * (least > 1)
                constraints += [f"{symbols[axis]} <= {most}"] * (most is not None)
            case other:
                raise ConfigError(f"sizes[{axis!r}] is a size or (least, most), not {other!r}.")
    scope = jax.export.SymbolicScope(constraints)
    specs = {
        name: jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(
                ", ".join(symbols.get(size, str(size)) for size in node.shape), scope=scope
            ),
            model.boundary.dtypes[name],
        )
        for name, node in nodes.items()
    }
    return specs if len(specs) > 1 else next(iter(specs.values()))
