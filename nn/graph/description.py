"""A graph as facts, which identify it in checkpoints and in the cache of compiled programs."""

from collections import Counter

from axonal.identity.facts import Fact, Facts, describe
from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node


def describe_graph(graph: Graph) -> Facts:
    """A fact for each input, for each call of a layer, and for the outputs."""
    labels: dict[Node, str] = {node: name for name, node in graph.inputs.items()}
    call_labels = []
    uses = Counter[str]()
    for call in graph.calls:
        name = graph.name(call)
        uses[name] += 1
        label = name if uses[name] == 1 else f"{name} (use {uses[name]})"
        call_labels.append(label)
        for position, node in enumerate(call.outputs):
            # A layer may have an input's name, so the two are written differently.
            labels[node] = f"{label}[{position}]" if position or name in graph.inputs else label

    def source(node: Node) -> str:
        masks = (f" masked on {axis} by {labels.get(mask)}" for axis, mask in node.masks.items())
        return labels[node] + "".join(masks)

    facts: Facts = {}
    for name, node in graph.inputs.items():
        options = {key: str(getattr(node, key)) for key in ("shape", "dtype", "default")}
        options |= {f"mask on {axis}": labels[mask] for axis, mask in node.masks.items()}
        facts[f"input {name}"] = Fact("Input", options)
    for label, call in zip(call_labels, graph.calls, strict=True):
        facts[f"layer {label}"] = describe(call.layer, ", ".join(map(source, call.inputs)))
    facts["outputs"] = Fact(repr({name: source(node) for name, node in graph.outputs.items()}))
    return facts
