"""A model as a layer of another model."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

from axonal.core.errors import ConfigError, ShapeError, listing, unknown
from axonal.nn.graph import building, surgery
from axonal.nn.graph.composite import Composite
from axonal.nn.graph.graph import Graph
from axonal.nn.layer import Layer
from axonal.nn.node import Input, Node, Shape

_renamed_inputs: weakref.WeakKeyDictionary[Input, dict[Shape, Input]] = weakref.WeakKeyDictionary()


class Nested(Composite):
    """A model's layers, under the names that they have in it. See `Model.as_layer`."""

    graph: Graph

    op = "model"

    @property
    def title(self) -> str:
        return f"the model {self.name!r}" if self.name else "the inner model"

    @property
    def inner_names(self) -> Mapping[Layer, str]:
        return self.graph.names

    def __call__(self, *inputs: Any) -> Any:
        declared = self.graph.inputs
        data = [name for name, node in declared.items() if node not in self.graph.masks]
        required = [name for name in data if declared[name].default is None] or data[:1]
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            supplied = dict(inputs[0])
        elif len(inputs) == len(required) == 1:
            supplied = {required[0]: inputs[0]}
        else:
            raise ConfigError(f"{self.title} takes a dict of nodes by name: {listing(required)}.")
        for name in supplied.keys() - declared.keys():
            raise ConfigError(unknown("input", name, declared))
        if missing := [name for name in required if name not in supplied]:
            raise ConfigError(f"{self.title} also needs the input {listing(map(repr, missing))}.")
        # An optional input that is left out becomes an input of the outer model, if it is used.
        axes = {
            inner: outer
            for name, node in supplied.items()
            for inner, outer in zip(declared[name].shape, getattr(node, "shape", ()), strict=False)
            if isinstance(inner, str) and inner != outer
        }
        supplied = {name: _on_axes(declared[name], axes) for name in data} | supplied
        return building.apply(self, [supplied.get(name, node) for name, node in declared.items()])

    def build(self, *inputs: Node) -> Any:
        bound: dict[Node, Node] = dict(zip(self.graph.inputs.values(), inputs, strict=True))
        for inner in self.graph.inputs.values():
            if (outer := bound[inner]) is not inner:
                self._check(inner, outer)
                for axis, mask in inner.masks.items():
                    self._follow_mask(bound, mask, outer, inner.axis(axis))
        return surgery.rebuild(self.graph, bound, lambda c, nodes: building.connect(c.layer, nodes))

    def _check(self, inner: Input, outer: Node) -> None:
        sizes = zip(inner.shape, outer.shape, strict=False)
        fits = len(inner.shape) == len(outer.shape) and all(
            isinstance(expected, str) or expected == actual for expected, actual in sizes
        )
        if not fits or (inner.dtype is None) != (outer.dtype is None):
            raise ShapeError(
                f"{self.title} needs {inner.shape} {inner.dtype or 'float'} as its input "
                f"{inner.name!r}, but got {outer.shape} {outer.dtype or 'float'}."
            )

    def _follow_mask(self, bound: dict[Node, Node], mask: Node, outer: Node, axis: int) -> None:
        """Masks travel with the outer nodes, so one supplied in any other way would be ignored."""
        carried = outer.masks.get(str(outer.shape[axis]))
        passed = bound.get(mask, mask)
        if (passed is not mask or mask.call) and (carried is None or passed not in (mask, carried)):
            raise ShapeError(
                f"{self.title} masks axis {axis}, but the node given to it does not carry that "
                "mask.\nDeclare it on the outer input, as nn.Input(..., mask=mask)."
            )
        if carried is not None and not mask.call:
            bound[mask] = carried


def _on_axes(node: Input, axes: Mapping[str, Any]) -> Input:
    """An optional input on the outer model's axes. It is then named after those, as `types_7`."""
    shape = tuple(axes.get(axis, axis) if isinstance(axis, str) else axis for axis in node.shape)
    if shape == node.shape or node.masks:
        return node
    name = "_".join(map(str, [node.name, *(axes[a] for a in axes if a in node.shape)]))
    renamed = Input(name, shape, node.dtype, default=node.default)
    return _renamed_inputs.setdefault(node, {}).setdefault(shape, renamed)


def unshared(graph: Graph) -> Graph:
    """The same graph and names, made of new layer objects, which have weights of their own."""

    @cache
    def clone(layer: Layer) -> Layer:
        new = copy.copy(layer)
        for field in dataclasses.fields(layer):
            if isinstance(option := getattr(layer, field.name), Layer):
                object.__setattr__(new, field.name, clone(option))
        return new

    outputs = surgery.rebuild(graph, {}, lambda c, nodes: building.connect(clone(c.layer), nodes))
    return Graph(outputs, {clone(layer): name for layer, name in graph.names.items()})
