"""A block with a connection around it."""

from axonal.nn.graph.composite import Composite
from axonal.nn.layer import Layer, as_layer
from axonal.nn.layers.arithmetic import Add
from axonal.nn.node import Node


class Residual(Composite):
    """`x + block(x)`, or `shortcut(x) + block(x)` where the block changes the shape."""

    block: Layer
    shortcut: Layer | None = None
    transparent = True

    def check(self) -> None:
        object.__setattr__(self, "block", as_layer(self.block))

    def build(self, x: Node) -> Node:
        return Add()(x if self.shortcut is None else x >> self.shortcut, x >> self.block)
