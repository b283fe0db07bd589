"""A row of the layer contract. Each module in `rows/` lists its family's rows as `ROWS`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from axonal import nn

# Rows that use the same shapes share their eagerly compiled operations.
VECTOR = (None, 4)
SEQUENCE = (None, "time", 4)
IMAGE = (None, 5, 6, 4)
VOLUME = (None, 3, 4, 3, 2)


class Typed(NamedTuple):
    """An integer or bool input, such as `Typed((None, 3), "int32")`."""

    shape: tuple
    dtype: str


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One use of a layer, with what to expect of it.

    Attributes:
        layer: The layer under test.
        inputs: A shape, or a `Typed`, for each input. They are named `x0`, `x1`, ...
            Named axes run at size 6, and are masked and padded by the test of masks.
        output: The inferred shape, or a list of them for several outputs.
        params: The number of stored values, parameters and state together.
        wire: `wire(layer, *inputs)` builds the graph, where `layer(*inputs)` is not enough.
        ranges: `(low, high)` by input name, where sample values need a range.
        refuses_masks: Whether a mask on the named axes must raise when the layer is added.
        flat: Whether the layer takes a table's columns alone, and refuses an axis of positions.
        opaque: Whether the layer says that it mixes rows only because it cannot know.
        saves: False for a layer that holds an unregistered function, which `save` must refuse.
    """

    layer: nn.Layer
    inputs: Sequence[tuple]
    output: tuple | list[tuple]
    params: int = 0
    _: dataclasses.KW_ONLY
    wire: Callable = lambda layer, *inputs: layer(*inputs)
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    refuses_masks: bool = False
    flat: bool = False
    opaque: bool = False
    saves: bool = True

    @property
    def specs(self):
        return [each if isinstance(each, Typed) else Typed(each, None) for each in self.inputs]

    @property
    def axes(self):
        """The names of the inputs' varying axes."""
        return sorted({size for spec in self.specs for size in spec.shape if isinstance(size, str)})

    def outputs(self, masked=False, prefix="x"):
        """Apply the layer to fresh inputs. A mask input has the name of its axis."""
        masks = {axis: nn.Input(axis, (None, axis), bool) for axis in self.axes if masked}
        inputs = [
            nn.Input(f"{prefix}{i}", shape, dtype, mask=[masks[a] for a in masks if a in shape])
            for i, (shape, dtype) in enumerate(self.specs)
        ]
        result = self.wire(self.layer, *inputs)
        nodes = result if isinstance(result, tuple) else (result,)
        return {f"{prefix}_out{i}": node for i, node in enumerate(nodes)}
