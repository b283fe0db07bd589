"""A graph as JSON. `decode` is the way back."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from axonal.core.errors import AxonalError, CheckpointError, listing
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import infer
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Input, Node
from axonal.nn.saving import decode, limits, registry
from axonal.nn.saving.container import Tensors

_WEIGHTS_ALONE = "Or save the weights alone, with nn.save_weights(path, weights)."


def encode(graph: Graph, weights: Tensors) -> tuple[dict[str, Any], Tensors]:
    """A graph's description, and the arrays among its layers' options."""
    writer = _GraphWriter(graph)
    for call in graph.calls:
        writer.add(call)
    description = {
        "outputs": [[name, writer.node(node)] for name, node in graph.outputs.items()],
        "layers": writer.layers,
        "steps": writer.steps,
        "names": [[writer.layer(layer), name] for layer, name in graph.names.items()],
        "retired": sorted(graph.retired),
    }
    writer.verify(description, limits.largest_size((weights | writer.tensors).values()))
    return description, writer.tensors


class _GraphWriter:
    def __init__(self, graph: Graph) -> None:
        self.layers: list[dict[str, Any]] = []
        self.steps: list[dict[str, Any]] = []
        self.tensors: Tensors = {}
        self._graph = graph
        self._names = {id(value): name for name, value in registry.known().items()}
        self._numbers: dict[Layer, int] = {}
        self._nodes: dict[Node, list[int]] = {}
        self._initialisers = {
            id(variable.init)
            for table in (graph.params, graph.state)
            for variables in table.values()
            for variable in variables.values()
        }
        self._unsaved: dict[Layer, tuple[str, Any]] = {}  # Initialisers that the file leaves out.

    def add(self, call: Call) -> None:
        step = {"layer": self.layer(call.layer), "inputs": list(map(self.node, call.inputs))}
        self._nodes |= {node: [len(self.steps), i] for i, node in enumerate(call.outputs)}
        self.steps.append(step)

    def node(self, node: Node) -> list[int]:
        """A node as `[step, output]`. An input becomes a step when it is first needed."""
        if isinstance(node, Input) and node not in self._nodes:
            step = {
                "input": node.name,
                "shape": list(node.shape),
                "dtype": None if node.dtype is None else node.dtype.name,
                "masks": list(map(self.node, node.masks.values())),
                "default": node.default,
            }
            self._nodes[node] = [len(self.steps), 0]
            self.steps.append(step)
        return self._nodes[node]

    def layer(self, layer: Layer) -> int:
        """A layer's place in the table, which comes after the layers that its options hold."""
        if layer not in self._numbers:
            kind = type(layer)
            if id(kind) not in self._names:
                raise CheckpointError(
                    f"{self._title(layer)} is of the class {kind.__name__}, which is not "
                    "registered, and a file holds no code.\n"
                    "Put @nn.register above the class, here and in the program that loads it.\n"
                    + _WEIGHTS_ALONE
                )
            options = {
                field.name: self._value(value, layer, field.name)
                for field in dataclasses.fields(layer)
                for value in [getattr(layer, field.name)]
                if not (callable(value) and value is field.default)
            }
            self._numbers[layer] = len(self.layers)
            self.layers.append({"class": self._names[id(kind)], "options": options})
        return self._numbers[layer]

    def verify(self, description: dict[str, Any], largest: int) -> None:
        """Run the loader's checks, so that a file which would not load is never written."""
        limits.check_nesting(description)
        decode.check_steps(description)
        for node in self._nodes:
            limits.check_shape(node.shape, largest)
        copies = decode.layers(description, self.tensors, largest)
        for layer, number in self._numbers.items():
            lost = [
                name
                for name in vars(layer).keys() - vars(copies[number]).keys()
                if not isinstance(getattr(type(layer), name, None), cached_property)
            ]
            if lost:
                raise CheckpointError(
                    f"{self._title(layer)} keeps {listing(sorted(lost))} outside its options.\n"
                    f"Declare each as a field of the class, with a type.\n{_WEIGHTS_ALONE}"
                )
        for call in self._graph.calls:
            if call.layer in self._unsaved:
                try:
                    infer(copies[self._numbers[call.layer]], call.inputs)
                except AxonalError:
                    raise self._unregistered(call.layer, *self._unsaved[call.layer]) from None

    def _value(self, value: Any, layer: Layer, option: str) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._names:
            return {"registered": self._names[id(value)]}
        if isinstance(value, Layer):
            return {"layer": self.layer(value)}
        if isinstance(value, np.generic):
            return self._value(value.item(), layer, option)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biufV":
            name = f"options/{len(self.tensors)}"
            self.tensors[name] = np.asarray(value)
            return {"tensor": name}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if type(value) in (tuple, list):
            return [self._value(item, layer, option) for item in value]
        if isinstance(value, Mapping):
            return {"dict": self._value(list(value.items()), layer, option)}
        if isinstance(value, slice):
            return {"slice": self._value([value.start, value.stop, value.step], layer, option)}
        if callable(value) and (id(value) in self._initialisers or option.endswith("_init")):
            self._unsaved[layer] = option, value
            return {"unsaved": option}
        raise self._unregistered(layer, option, value)

    def _unregistered(self, layer: Layer, option: str, value: Any) -> CheckpointError:
        what = getattr(value, "__name__", f"a {type(value).__name__}")
        return CheckpointError(
            f"{self._title(layer)} holds {what} as {option}, which is not registered, and a file "
            "holds no code.\n"
            f"Call nn.register({option}, name='...') here and wherever the file is loaded.\n"
            + _WEIGHTS_ALONE
        )

    def _title(self, layer: Layer) -> str:
        name = self._graph.names.get(layer.owner)
        return f"layer {name!r}" if name else layer.title
