"""The plan: choices that change how fast a graph runs, and not what it computes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from axonal.nn.graph import Graph
from axonal.nn.node import Call


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a graph is run. `Plan()` is the reference: the layers' plain definitions.

    Attributes:
        tile: Cut each training batch into tiles of this many rows and sum their gradients.
    """

    tile: int | None = None

    def bind(self, graph: Graph) -> Mapping[Call, Callable[..., Any]]:
        """The functions that stand in for the `forward` of some of a graph's calls."""
        return {}


def default_plan(graph: Graph, shapes: Mapping[str, tuple[int, ...]], platform: str) -> Plan:
    """The plan for inputs of these shapes: a fixed rule, so that runs reproduce."""
    return Plan()
