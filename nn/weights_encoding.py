"""How the encoding of `Weights` rides in their pytree, and what stays of it in another graph."""

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Mapping

from axonal.codecs import compare
from axonal.codecs.encoding import Encoding, schema_of
from axonal.nn.graph.graph import Graph
from axonal.nn.node import Node


class StaticEncoding:
    """An encoding as the static part of a pytree.

    JAX compares static parts with `==` for two purposes. `jit` must tell encodings apart, or a
    cached program would return the encoding of an earlier call. `tree.map` must not, so that
    trained weights combine with fresh ones. Only the caller shows which purpose it is.
    """

    def __init__(self, encoding: Encoding | None) -> None:
        self.encoding = encoding

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticEncoding):
            return False
        if self.encoding is other.encoding:
            return True
        caller = getattr(inspect.currentframe(), "f_back", None)
        # `tree_map` drops an error, and compares again in `_prefix_error` to explain it.
        if caller and caller.f_code.co_qualname.startswith(("tree_map", "_prefix_error")):
            compare.refuse_other_ids(schema_of(self.encoding), schema_of(other.encoding))
            # This object was made for that one call, and its result is built from it.
            self.encoding = self.encoding or other.encoding
            return True
        return self.encoding == other.encoding

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "an encoding, which with_encoding(None) drops" if self.encoding else "no encoding"


def after_reuse(encoding: Encoding | None, graph: Graph, fresh: Collection[str]) -> Encoding | None:
    """An encoding less the inputs and the target whose nearest weights have been drawn afresh."""
    if (schema := schema_of(encoding)) is None or not fresh:
        return encoding
    has_weights = {*graph.params, *graph.state}
    # For each node: the inputs that reach it past no weights, and the last layers that have some.
    inputs: dict[Node, set[str]] = {node: {name} for name, node in graph.inputs.items()}
    layers: dict[Node, set[str]] = {node: set() for node in graph.inputs.values()}
    forgotten: set[str] = set()
    for call in graph.calls:
        name, reaching = graph.name(call), _union(inputs, call.inputs)
        forgotten |= reaching if name in fresh else set()
        for node in call.outputs:
            inputs[node] = set() if name in has_weights else reaching
            layers[node] = {name} if name in has_weights else _union(layers, call.inputs)
    features = schema.features
    if isinstance(features, Mapping):
        features = {name: part for name, part in features.items() if name not in forgotten} or None
    elif forgotten and not schema.images:  # Images are best resized as before, whatever reads them.
        features = None
    keeps_head = _union(layers, graph.outputs.values()).isdisjoint(fresh)
    target = schema.target if keeps_head else None
    if schema.text and not keeps_head:
        schema = dataclasses.replace(schema, text=dataclasses.replace(schema.text, task="states"))
    is_known = features or target or ((schema.text or schema.published) and not forgotten)
    return Encoding(schema.narrowed(features, target)) if is_known else None


def _union(by_node: Mapping[Node, set[str]], nodes: Iterable[Node]) -> set[str]:
    return set().union(*(by_node[node] for node in nodes))
