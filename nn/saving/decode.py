"""A graph from JSON that is not trusted. All cheap checks come before any layer is traced."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from axonal.core.errors import CheckpointError, unknown
from axonal.nn.graph.building import connect
from axonal.nn.graph.graph import Graph
from axonal.nn.initializers import Unsaved
from axonal.nn.layer import Layer
from axonal.nn.node import Input, Node
from axonal.nn.saving import limits, registry
from axonal.nn.saving.container import Tensors
from axonal.nn.storage import stored_as, tied_to

T = TypeVar("T")


def decode(description: Mapping[str, Any], tensors: Tensors) -> Graph:
    """The graph that `encode` described."""
    check_steps(description)
    largest = limits.largest_size(tensors.values())
    table = layers(description, tensors, largest)
    step_outputs: list[tuple[Node, ...]] = []

    def node(reference: Sequence[int]) -> Node:
        step, output = reference
        return _at(_at(step_outputs, step), output)

    for step in description["steps"]:
        if "input" in step:
            masks = list(map(node, step["masks"]))
            result: Any = Input(
                step["input"], step["shape"], step["dtype"], mask=masks, default=step["default"]
            )
        else:
            result = connect(_at(table, step["layer"]), list(map(node, step["inputs"])))
        step_outputs.append(result if isinstance(result, tuple) else (result,))
        for output in step_outputs[-1]:
            limits.check_shape(output.shape, largest)

    outputs = {name: node(reference) for name, reference in description["outputs"]}
    names = {_at(table, number): name for number, name in description["names"]}
    retired = description["retired"]
    all_names = [*names.values(), *retired]
    if not all(isinstance(name, str) for name in all_names) or len(set(all_names)) < len(all_names):
        raise CheckpointError("its layers' names are not distinct text.")
    return Graph(outputs[None] if list(outputs) == [None] else outputs, names, retired)


def check_steps(description: Mapping[str, Any]) -> None:
    """Check a graph's size, and that each step uses only earlier ones."""
    steps = description["steps"]
    limits.check(max(len(steps), len(description["layers"])), "layers")
    limits.check(len(description["names"]) + len(description["retired"]), "layers")
    for name in (*(name for _, name in description["names"]), *description["retired"]):
        limits.check_name(name)
    uses = [step["masks" if "input" in step else "inputs"] for step in steps]
    limits.check(sum(map(len, uses)) + len(description["outputs"]), "connections")
    axes = set()
    for number, step in enumerate(steps):
        for source, _ in uses[number]:
            _at(range(number), source)
        if "input" not in step:
            _at(description["layers"], step["layer"])
            continue
        limits.check_name(step["input"])
        axes |= {size for size in step["shape"] if isinstance(size, str)}
        limits.check(len(axes), "named axes")


def layers(description: Mapping[str, Any], tensors: Tensors, largest: int) -> list[Layer]:
    """The table of layers, not yet connected."""
    known = registry.known()
    table: list[Layer] = []
    # Layers hold layers, so a short file could otherwise describe an enormous tree.
    depths: list[int] = []
    sizes: list[int] = []

    def find(name: str) -> Any:
        if name not in known:
            fix = "Pass your own class or function to nn.register before loading."
            if built_in := name.startswith(registry.BUILT_IN):
                fix = "The file may come from a newer Axonal."
            similar = [other for other in known if other.startswith(registry.BUILT_IN) == built_in]
            raise CheckpointError(f"{unknown('class or function', name[:100], similar)}\n{fix}")
        return known[name]

    def value(item: Any) -> Any:
        sizes[-1] += 1
        limits.check(sizes[-1], "entries in a layer's options")
        match item:
            case int() if entry["class"].startswith(registry.BUILT_IN):
                limits.check_size(item, largest)
                return item
            case None | int() | float() | str():
                return item
            case list():
                return tuple(map(value, item))
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"registered": str(name)}:
                return find(name)
            case {"layer": number}:
                inner = _at(table, number)
                depths[-1] = max(depths[-1], depths[number] + 1)
                limits.check(depths[-1], "levels of nesting")
                sizes[-1] += sizes[number]
                return inner
            case {"tensor": str(name)}:
                return tensors[name]
            case {"dtype": str(name)} if name.isalnum():
                return np.dtype(name)
            case {"dict": list(pairs)}:
                return dict(value(pairs))
            case {"slice": list(parts)}:
                return slice(*value(parts))
            case {"unsaved": str()}:
                return Unsaved()
        raise CheckpointError(f"it has an option of an unknown kind: {str(item)[:100]}")

    for entry in description["layers"]:
        depths.append(0)
        sizes.append(0)
        options = {name: value(item) for name, item in entry["options"].items()}
        is_wrapper = entry["class"] == "axonal.Int8"
        table.append(
            _unwrapped(options) if is_wrapper else _construct(find(entry["class"]), options)
        )
    return table


def _unwrapped(options: Mapping[str, Any]) -> Layer:
    """The layer for an `Int8`, which up to version 2 of the file wrapped one that was quantized."""
    layer, tied = options["layer"], options["tied"]
    return stored_as(layer, "int8") if tied is None else tied_to(layer, tied)


def _construct(kind: Any, options: dict[str, Any]) -> Layer:
    """Set the fields and validate them. A class's own `__init__` may take other arguments."""
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise CheckpointError(f"it uses {kind!r} as a layer class, which it is not.")
    layer = object.__new__(kind)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in options.keys() - fields.keys():
        raise CheckpointError(
            f"{kind.__name__}: {unknown('option', name[:100], fields)}\n"
            "The file was saved with a newer or different definition of that layer."
        )
    for name, field in fields.items():
        default = field.default_factory() if callable(field.default_factory) else field.default
        if options.get(name, default) is dataclasses.MISSING:
            raise CheckpointError(f"{kind.__name__} needs the option {name!r}, which it lacks.")
        object.__setattr__(layer, name, options.get(name, default))
    layer.__post_init__()
    return layer


def _at(items: Sequence[T], index: Any) -> T:
    if type(index) is not int or not 0 <= index < len(items):
        raise CheckpointError("its graph refers to a layer or node that does not exist.")
    return items[index]
