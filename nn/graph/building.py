"""Adding a layer to a graph: infer its outputs, carry the masks, and note the enclosing blocks."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import cast

from axonal.core.errors import ConfigError, ShapeError
from axonal.nn.graph.composite import Composite, members_of
from axonal.nn.graph.shape_inference import Inferred, infer
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Node, aliases


@dataclasses.dataclass
class _BuildContext:
    """One run of a composite's `build`."""

    composite: Composite
    blocks: tuple[Composite, ...]
    seen: dict[Layer, Layer] = dataclasses.field(default_factory=dict)
    counts: Counter[tuple[type, str | None]] = dataclasses.field(default_factory=Counter)

    def member(self, layer: Layer) -> Layer:
        """The layer that held this place in the first `build`, so that a reused block shares."""
        if layer not in self.seen:
            kind = type(layer), layer.name
            self.counts[kind] += 1
            self.seen[layer] = members_of(self.composite).setdefault(
                (*kind, self.counts[kind]), layer
            )
        return self.seen[layer]


_context: ContextVar[_BuildContext | None] = ContextVar("axonal_build_context", default=None)


def apply(layer: Layer, inputs: Sequence[Node]) -> Node:
    """What `layer(*inputs)` does."""
    for node in inputs:
        if not isinstance(node, Node):
            fix = "To run on data, build an nn.Model and call its predict or apply."
            if isinstance(node, tuple | list):
                fix = "Pass several nodes as separate arguments: layer(a, b)."
            raise ConfigError(f"{layer.title} takes nodes, but got {type(node).__name__}. {fix}")
    if outer := _context.get():
        layer = outer.member(layer)
    if not isinstance(layer, Composite):
        return connect(layer, inputs)
    adds_prefix = layer.name is not None or not layer.transparent
    with inside(enclosing() + (layer,) * adds_prefix, layer):
        return cast(Node, layer.build(*inputs))


@contextlib.contextmanager
def inside(blocks: tuple[Composite, ...], composite: Composite | None = None) -> Iterator[None]:
    """Put the layers that are applied meanwhile in these blocks, as members of `composite`."""
    token = _context.set(_BuildContext(composite or Composite(), blocks))
    try:
        yield
    finally:
        _context.reset(token)


def enclosing() -> tuple[Composite, ...]:
    """The blocks being built that give their layers a prefix, outermost first."""
    context = _context.get()
    return context.blocks if context else ()


def connect(layer: Layer, inputs: Sequence[Node]) -> Node:
    """Add a call of exactly this primitive layer. Several outputs come back as a tuple."""
    masks = _merge_masks(layer, inputs)
    inferred = infer(layer, inputs)
    new_masks = {str(inputs[-1].shape[1]): inputs[-1]} if layer.gives_mask else {}
    _check_masks(layer, inputs, inferred, new_masks)
    masks |= new_masks
    call = Call(layer, tuple(inputs), enclosing(), inferred.facts)
    call.outputs = tuple(
        Node(shape, dtype, {axis: masks[axis] for axis in masks if axis in shape}, call)
        for shape, dtype in inferred.outputs
    )
    return cast(Node, call.outputs) if inferred.several else call.outputs[0]


def _merge_masks(layer: Layer, inputs: Sequence[Node]) -> dict[str, Node]:
    masks: dict[str, Node] = {}
    for node in inputs:
        for axis, mask in node.masks.items():
            if masks.setdefault(axis, mask) is not mask:
                raise ShapeError(
                    f"{layer.title}: its inputs have different masks on axis {axis!r}.\n"
                    "Give sequences that are padded differently their own axis names."
                )
    return masks


def _check_masks(
    layer: Layer, inputs: Sequence[Node], inferred: Inferred, new_masks: Collection[str]
) -> None:
    for node in inputs:
        for axis in (axis for axis in node.masks if axis not in new_masks):
            context = f"{layer!r} on {node.shape}: axis {axis!r} has a mask"
            if axis in inferred.resized:
                raise ShapeError(
                    f"{context}, which cannot follow a change of that axis's size.\n"
                    "Keep the size (padding='same' and a stride of 1), or reduce the axis whole."
                )
            mixes = layer.mixed_axes is None or aliases(node, axis) & set(layer.mixed_axes)
            if mixes and not inferred.facts.reads_mask:
                raise ShapeError(
                    f"{context}, which this layer would ignore, mixing padding into real values.\n"
                    "Reduce that axis first with a layer that honours masks. In your own layer, "
                    "read scope.mask(), or list the axes that it does mix in mixed_axes."
                )
