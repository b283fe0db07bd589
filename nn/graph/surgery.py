"""New graphs from old ones. Surviving layers keep their names, and so their weights."""

from collections.abc import Callable, Mapping
from typing import Any

from axonal.core.errors import AxonalError, ConfigError, ShapeError, listing, unknown
from axonal.nn.graph import building
from axonal.nn.graph.composite import Composite
from axonal.nn.graph.graph import Graph, Outputs
from axonal.nn.layer import Layer, as_layer
from axonal.nn.node import Call, Input, Node
from axonal.nn.precision import Precision, with_layers

Replacement = Layer | Callable[..., Any]
"""A layer, a model, or a function from input nodes to output nodes."""

Rule = Callable[[str, Layer], Replacement | None]


class _Wiring(Composite):
    """A function of nodes. As a composite, it shares the layers that it makes between uses."""

    function: Callable[..., Any]
    transparent = True

    def build(self, *inputs: Node) -> Any:
        return self.function(*inputs)


def rebuild(
    graph: Graph, replaced: Mapping[Node, Node], step: Callable[[Call, tuple[Node, ...]], Any]
) -> Outputs:
    """The graph's outputs, with some inputs `replaced`, and each call made anew by `step`."""
    nodes = dict(replaced)

    def new(node: Node) -> Node:
        if node not in nodes:
            assert isinstance(node, Input)
            masks = list(map(new, node.masks.values()))
            nodes[node] = node
            if masks != list(node.masks.values()):
                nodes[node] = Input(
                    node.name, node.shape, node.dtype, mask=masks, default=node.default
                )
        return nodes[node]

    for call in graph.calls:
        result = step(call, tuple(map(new, call.inputs)))
        outputs = result if isinstance(result, tuple) else (result,)
        if len(outputs) != len(call.outputs) or not all(isinstance(n, Node) for n in outputs):
            raise ShapeError(
                f"what replaces {graph.name(call)!r} must give {len(call.outputs)} node(s), but "
                f"gave {result!r}."
            )
        nodes.update(zip(call.outputs, outputs, strict=True))
    named: Any = {name: new(node) for name, node in graph.outputs.items()}
    return named.get(None, named)  # type: ignore[no-any-return]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """See `Model.rewrite`."""
    changes: dict[Layer, Layer] = {}
    for layer in dict.fromkeys(call.layer for call in graph.calls):
        new = rule(graph.names[layer.owner], layer)
        if new is not None and new is not layer:
            is_layer = isinstance(new, Layer | type) or hasattr(new, "graph")
            changes[layer] = _Wiring(new) if callable(new) and not is_layer else as_layer(new)
    blocks: dict[str, Composite] = {}

    def step(call: Call, inputs: tuple[Node, ...]) -> Any:
        if call.layer not in changes and inputs == call.inputs:
            return call.outputs
        # New layers join the block of the one that they replace.
        *parts, _ = graph.name(call).split("/")
        path = [
            blocks.setdefault("/".join(parts[: depth + 1]), Composite(name=part))
            for depth, part in enumerate(parts)
        ]
        try:
            with building.inside(tuple(path)):
                if call.layer in changes:
                    return changes[call.layer](*inputs)
                return building.connect(call.layer, inputs)
        except AxonalError as error:
            raise type(error)(f"at layer {graph.name(call)!r}: {error}") from None

    result = Graph(rebuild(graph, {}, step), graph.names, graph.retired)
    applied = {call.layer for call in result.calls}
    for layer in applied:
        if layer.owner in changes and layer.owner not in applied:
            raise ConfigError(
                f"{layer.title} is tied to {graph.names[layer.owner]!r}, which was replaced, and "
                "would go on with the old weights.\nReplace both with model.rewrite."
            )
    return result


def replace(graph: Graph, layers: Mapping[str, Replacement]) -> Graph:
    """See `Model.replace`."""
    if not isinstance(layers, Mapping):
        raise ConfigError(f"replace takes a dict, {{name: layer}}, not {type(layers).__name__}.")
    names = dict.fromkeys(graph.names.values())
    for name, new in layers.items():
        if inner := [other for other in names if other.startswith(f"{name}/")]:
            raise ConfigError(f"{name!r} is a block. Replace its layers: {listing(inner)}.")
        if name not in names:
            raise ConfigError(unknown("layer", name, names))
        if new is None:
            raise ConfigError(f"to remove {name!r}, replace it with `lambda x: x`.")
    return rewrite(graph, lambda name, layer: layers.get(name) if layer.owner is layer else None)


def up_to(graph: Graph, name: str, use: int | None) -> Graph:
    """See `Model.up_to`."""
    chosen = graph.select([name])
    calls = [call for call in graph.calls if graph.name(call) in chosen]
    calls = [call for call in calls if call.layer.owner is call.layer] or calls
    uses = [call for call in calls if call.layer is calls[-1].layer]
    if (use is None and len(uses) > 1) or (use or 0) not in range(-len(uses), len(uses)):
        raise ConfigError(
            f"{name!r} is applied {len(uses)} time(s). Choose one with use=, from 0 to "
            f"{len(uses) - 1}."
        )
    nodes = uses[use or 0].outputs
    outputs = nodes[0] if len(nodes) == 1 else {f"{name}.{i}": n for i, n in enumerate(nodes)}
    return Graph(outputs, graph.names, graph.retired)


def surviving_pins(precision: Precision, graph: Graph) -> Precision:
    """The policy without the patterns that no longer match any layer."""
    return with_layers(precision, lambda patterns: filter(graph.matching, patterns))
