"""Layers made of layers. They expand into the graph, so every tool sees their insides."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from axonal.nn.layer import Layer, as_layer
from axonal.nn.node import Node

Members = dict[tuple[type, str | None, int], Layer]
"""Layers by their class, their name, and their number among those that share both."""


class Composite(Layer):
    """A layer defined by `build(self, *nodes)`, which applies other layers and returns nodes.

    The layers inside are named `outer/inner`. Applying one composite twice shares their weights,
    also where `build` creates them.
    """

    # An unnamed transparent composite adds no prefix to the names inside it.
    transparent: ClassVar[bool] = False

    if TYPE_CHECKING:

        def build(self, *args: Any, **kwargs: Any) -> Any: ...

    @cached_property
    def _members(self) -> Members:
        return {}

    @property
    def inner_names(self) -> Mapping[Layer, str]:
        """Names that the layers inside already have."""
        return {}


def members_of(composite: Composite) -> Members:
    """The layers that `build` applied when it first ran."""
    return composite._members


class Block(Composite):
    """Layers applied in order. `a >> b` is `Block(a, b)`; a name prefixes the layers inside."""

    layers: tuple[Layer, ...]
    transparent = True

    def __init__(self, *layers: Layer, name: str | None = None) -> None:
        flat: list[Layer] = []
        for layer in map(as_layer, layers):
            # Splicing keeps a chain of thousands of `>>` flat, and so free of recursion.
            flat += layer.layers if isinstance(layer, Block) and not layer.name else [layer]
        object.__setattr__(self, "layers", tuple(flat))
        object.__setattr__(self, "name", name)
        self.__post_init__()

    def check(self) -> None:
        self.require("layers", bool(self.layers), "at least one layer")

    def build(self, *inputs: Node) -> Any:
        result: Any = inputs
        for layer in self.layers:
            result = layer(*result) if isinstance(result, tuple) else layer(result)
        return result
