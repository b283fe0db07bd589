"""The summary table of a model."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax

from axonal.core.options import whole
from axonal.core.report import Report, Table, size
from axonal.nn import weights
from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node, Shape
from axonal.nn.precision import Precision, short_name


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    """One layer call.

    Attributes:
        inputs: The names of the inputs or layers that feed it.
        params: Its parameters' shapes and dtypes; empty where an earlier row holds them.
        state: Its untrained state, likewise, without bool flags.
        shared: Whether it uses the weights of an earlier row.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    options: Mapping[str, str]
    params: Mapping[str, jax.ShapeDtypeStruct]
    state: Mapping[str, jax.ShapeDtypeStruct]
    shared: bool
    pinned: bool
    frozen: bool

    @property
    def output_shape(self) -> Shape:
        """The shape of the first, and usually only, output."""
        return self.output_shapes[0]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Report):
    """A model's layers and totals. It prints as a table and renders as HTML in a notebook."""

    precision: Precision
    inputs: Mapping[str, str]
    rows: tuple[SummaryRow, ...]

    @property
    def total_params(self) -> int:
        """The number of stored values, trainable or not."""
        return sum(math.prod(spec.shape) for spec in self._specs())

    @property
    def trainable_params(self) -> int:
        """The number of values that the optimizer updates."""
        trained = (spec for row in self.rows if not row.frozen for spec in row.params.values())
        return sum(math.prod(spec.shape) for spec in trained)

    @property
    def param_bytes(self) -> int:
        """The memory that the weights take."""
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self._specs())

    def _specs(self) -> list[jax.ShapeDtypeStruct]:
        return [spec for row in self.rows for spec in (*row.params.values(), *row.state.values())]

    def table(self) -> Table:
        inputs = "; ".join(f"{name} {text}" for name, text in self.inputs.items())
        untrained = self.total_params - self.trainable_params
        only_input = next(iter(self.inputs)) if len(self.inputs) == 1 else ""
        previous = [only_input, *(row.name for row in self.rows)]
        cells = [self._cells(row, before) for row, before in zip(self.rows, previous, strict=False)]
        header = "Layer", "Input shape", "Output shape", "Options", "Parameters"
        # A layer's input is the output of the row above it, or of the rows that it names.
        narrow = [(layer, *rest) for layer, _, *rest in (header, *cells)]
        return Table(
            f"Model ({self.precision.name}) on {inputs}",
            header,
            cells,
            (
                f"Parameters: {self.total_params:,} "
                f"({self.trainable_params:,} trainable, {untrained:,} not trainable)",
                f"Memory: {size(self.param_bytes)}",
            ),
            narrow,
            ruled=False,
        )

    def _cells(self, row: SummaryRow, previous: str) -> list[str]:
        options = " ".join(f"{name}={value}" for name, value in row.options.items())
        options += f"\npinned to {short_name(self.precision.full)}" * row.pinned
        names_by_form: dict[str, list[str]] = {}
        for name, spec in (*row.params.items(), *row.state.items()):
            form = f"{short_name(spec.dtype)}{''.join(f'[{n}]' for n in spec.shape)}"
            names_by_form.setdefault(form, []).append(name)
        arrays = ", ".join(f"{', '.join(names)}: {form}" for form, names in names_by_form.items())
        arrays += "(shared)" * row.shared
        arrays += " (frozen)" * (row.frozen and bool(arrays))
        # An automatic name tells the kind of layer, and a chain tells the source.
        is_automatic = re.fullmatch(rf"(.*/)?{re.escape(row.op)}(_\d+)?", row.name)
        kind = "" if is_automatic else f" ({row.op})"
        sources = ", ".join(seen_from(row.name, name) for name in row.inputs)
        return [
            row.name + kind + ("" if row.inputs in ((previous,), ()) else f" <- {sources}"),
            ", ".join(map(_shape, row.input_shapes)),
            ", ".join(map(_shape, row.output_shapes)),
            options.lstrip(),
            arrays,
        ]


def seen_from(layer: str, source: str) -> str:
    """A source's name without the blocks that hold both, whose names would only repeat."""
    for block in layer.split("/")[:-1]:
        if not source.startswith(f"{block}/"):
            break
        source = source.removeprefix(f"{block}/")
    return source


def _shape(shape: Shape) -> str:
    return str(shape).replace("'", "")


def summarize(
    graph: Graph, precision: Precision, batch_size: int | None, frozen: Collection[str] = ()
) -> Summary:
    """Describe a graph, from its declarations alone."""
    if batch_size is not None:
        whole("batch_size", batch_size)

    def shape(node: Node) -> Shape:
        return tuple(batch_size if size is None else size for size in node.shape)

    specs = weights.abstract(graph, precision)
    pinned = graph.select(precision.pinned)
    params: dict[str, Any] = dict(specs.params)
    state: dict[str, Any] = dict(specs.state)
    rows = []
    for call in graph.calls:
        name = graph.name(call)
        # Only a layer's first call lists its variables.
        row_params, row_state = params.pop(name, {}), state.pop(name, {})
        has_variables = name in specs.params or name in specs.state
        rows.append(
            SummaryRow(
                name,
                call.layer.op,
                tuple(map(graph.source, call.inputs)),
                tuple(map(shape, call.inputs)),
                tuple(map(shape, call.outputs)),
                call.layer.options(),
                row_params,
                {key: spec for key, spec in row_state.items() if spec.dtype != bool},
                shared=has_variables and not (row_params or row_state),
                pinned=name in pinned,
                frozen=name in frozen,
            )
        )
    inputs = {
        name: _shape(shape(node)) + (f" {node.dtype}" if node.dtype is not None else "")
        for name, node in graph.inputs.items()
    }
    return Summary(precision, inputs, tuple(rows))
