"""A model's inputs with symbols for the batch size and the named axes, as an export traces it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax import Array

from axonal.core.errors import AxonalError, ConfigError, ShapeError, brief, unknown
from axonal.nn.execution import unrounded
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.layer import Pointwise
from axonal.nn.layers.convolution import Conv
from axonal.nn.model import Model, boundary_of
from axonal.nn.node import Node
from axonal.nn.weights import Weights

_LARGE = 1 << 16  # A size for the axes that vary, in which any window fits.

Size = int | tuple[int, int | None]


def inputs(
    model: Model, weights: Weights, sizes: Mapping[str, Size]
) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and dtype of each input, by name. One that must not be rounded is float64."""
    nodes = model.graph.inputs
    centred = unrounded.input_names(model.graph, weights)
    axes = list(dict.fromkeys(s for n in nodes.values() for s in n.shape if isinstance(s, str)))
    for axis in sizes.keys() - set(axes):
        raise ConfigError(unknown("axis", axis, axes))
    symbols: dict[int | str | None, str] = {None: "batch"}
    constraints = []
    for number, axis in enumerate(axes):
        # The number keeps apart names that JAX could not parse, or would take for its own.
        symbols[axis] = f"{axis if axis.isascii() and axis.isidentifier() else 'axis'}_{number}"
        match sizes.get(axis, (_smallest_size(model.graph, axis), None)):
            case int(size) if size > 0:
                symbols[axis] = str(size)
            case (int(least), int() | None as most) if 0 < least <= (most or least):
                constraints += [f"{symbols[axis]} >= {least}"] * (least > 1)
                constraints += [f"{symbols[axis]} <= {most}"] * (most is not None)
            case other:
                raise ConfigError(f"sizes[{axis!r}] is a size or (least, most), not {other!r}.")
    scope = jax.export.SymbolicScope(constraints)
    return {
        name: jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(
                ", ".join(symbols.get(size, str(size)) for size in node.shape), scope=scope
            ),
            np.float64 if name in centred else boundary_of(model).dtypes[name],
        )
        for name, node in nodes.items()
    }


def _smallest_size(graph: Graph, axis: str) -> int:
    """The widest window of an unpadded convolution that reads an input's axis, or else 1."""
    unchanged: set[Node] = set(graph.inputs.values())
    least = 1
    for call in graph.calls:
        if not (call.inputs and call.inputs[0] in unchanged):
            continue
        layer, shape = call.layer, call.inputs[0].shape
        if isinstance(layer, Pointwise):
            unchanged.update(call.outputs)
        elif type(layer) is Conv and layer.padding == "valid" and axis in shape[1:-1]:
            spans = layer.geometry(concrete(shape, defaultdict(lambda: _LARGE))).spans
            least = max(least, spans[shape.index(axis) - 1])
    return least


def rounded(x: Array) -> tuple[Array, Array]:
    """A float64 input as float32, and what that rounding took from it."""
    # Without the barrier, XLA may drop the two conversions as a needless loss of precision.
    narrow = jax.lax.optimization_barrier(x.astype(np.float32))
    return narrow, (x - narrow.astype(x.dtype)).astype(np.float32)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turn an error in tracing with those inputs into one that says how to bound them."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, AxonalError) else brief(error)
        raise ShapeError(
            f"this model cannot be exported for every size of its varying axes: {cause}\n"
            "Bound a named axis, as in sizes={'time': (8, 512)}, or fix it: sizes={'time': 128}."
        ) from error
