"""Patterns: the arrangements of layers that one kernel can compute.

Layers match by their exact class, since a user's subclass may compute something else.
"""

from typing import Protocol

from axonal.nn.graph.graph import Graph
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Node

Kinds = type[Layer] | tuple[type[Layer], ...]


class Pattern(Protocol):
    """Finds calls that can run together, where the first of their results is needed."""

    def match(self, call: Call, graph: Graph) -> tuple[Call, ...]:
        """The calls that match at this one, or none."""


class Chain:
    """Layers that each feed the next one's first input, and nothing else.

    A chain of one matches every call of that layer.
    """

    def __init__(self, *kinds: Kinds) -> None:
        self._kinds = kinds

    def match(self, call: Call, graph: Graph) -> tuple[Call, ...]:
        chain = [call]
        for kinds in reversed(self._kinds[1:]):
            if not (_is(chain[0], kinds) and chain[0].inputs):
                return ()
            if not (source := _only_for(chain[0].inputs[0], graph)):
                return ()
            chain.insert(0, source)
        return tuple(chain) if _is(chain[0], self._kinds[0]) else ()


class OptionalChain:
    """A layer, then any of some others in their order, each of which alone reads the one before.

    The link may be any of a layer's inputs.
    """

    def __init__(self, first: Kinds, *followers: Kinds) -> None:
        self._first, self._followers = first, followers

    def match(self, call: Call, graph: Graph) -> tuple[Call, ...]:
        if _is(call, self._first):
            return (call,)
        for place, kinds in enumerate(self._followers):
            if _is(call, kinds):
                before = OptionalChain(self._first, *self._followers[:place])
                sources = filter(None, (_only_for(node, graph) for node in call.inputs))
                longest = max((before.match(c, graph) for c in sources), key=len, default=())
                return longest and (*longest, call)
        return ()


def _only_for(node: Node, graph: Graph) -> Call | None:
    """The call that gives this node and no other, if only one reader needs it."""
    call = node.call
    return call if call and len(call.outputs) == 1 and graph.readers[node] == 1 else None


def _is(call: Call, kinds: Kinds) -> bool:
    return type(call.layer) in (kinds if isinstance(kinds, tuple) else (kinds,))
