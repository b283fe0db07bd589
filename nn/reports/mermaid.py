"""A graph as a Mermaid flowchart."""

import re

from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node


def to_mermaid(graph: Graph) -> str:
    """See `Model.to_mermaid`."""
    lines = ["flowchart TD"]
    ids: dict[Node, str] = {}

    def label(*parts: str) -> str:
        # Anything that Mermaid or HTML could read as syntax is written as a character code.
        safe = (re.sub(r"[^\w (),./+-]", lambda match: f"#{ord(match[0])};", p) for p in parts)
        return '"' + "<br/>".join(safe) + '"'

    def edge(node: Node, target: str) -> str:
        shape = str(node.shape).replace("'", "")
        return f"  {ids[node]} -->|{label(shape)}| {target}"

    for number, (name, source) in enumerate(graph.inputs.items()):
        ids[source] = f"in{number}"
        lines.append(f"  in{number}([{label(name)}])")
    for number, call in enumerate(graph.calls):
        ids |= dict.fromkeys(call.outputs, f"n{number}")
        lines.append(f"  n{number}[{label(graph.name(call), type(call.layer).__name__)}]")
        lines += [edge(node, f"n{number}") for node in call.inputs]
    for source in graph.inputs.values():
        lines += [f"  {ids[mask]} -.->|mask| {ids[source]}" for mask in source.masks.values()]
    for number, (output, node) in enumerate(graph.outputs.items()):
        lines += [f"  out{number}([{label(output or 'output')}])", edge(node, f"out{number}")]
    return "\n".join(lines)
