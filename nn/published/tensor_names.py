"""A model's weights under the names, and in the layouts, that its family publishes."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.shape import as_tuple
from axonal.nn.published.family import Blueprint
from axonal.nn.weights import Weights

_TORCH_NAMES = {
    ".kernel": ".weight",
    ".scale": ".weight",
    ".embedding": ".weight",
    ".mean": ".running_mean",
    ".var": ".running_var",
}
# The modules that `transformers` keeps beside a model's body, and so outside its prefix.
_HEAD_MODULES = re.compile(r"((pre_)?classifier|score|lm_head|cls|vocab_\w+)\.")


class Tensor(NamedTuple):
    """A published tensor.

    Attributes:
        variables: The layer and the name of each that it holds, joined on their last axis.
        is_transposed: Whether it has PyTorch's layout, with the outputs first.
    """

    variables: list[tuple[str, str]]
    is_transposed: bool

    def array(self, weights: Weights) -> HostArray:
        """Its value. PyTorch's buffers are among the state."""
        parts = [
            np.asarray({**weights.state.get(layer, {}), **weights.params.get(layer, {})}[name])
            for layer, name in self.variables
        ]
        joined = np.concatenate(parts, -1) if parts[1:] else parts[0]
        if self.is_transposed:
            joined = joined.transpose(-1, -2, *range(joined.ndim - 2))
        return np.ascontiguousarray(joined)


class _Rule(NamedTuple):
    """An entry of `Names`, backwards. `part` is the place in a fused tensor."""

    layer: re.Pattern[str]
    tensor: str
    part: int


def by_published_name(
    blueprint: Blueprint, variables: Iterable[tuple[str, str]]
) -> dict[str, Tensor]:
    """The tensors that hold some variables, each of which is a layer's name and its own."""
    rules = list(_rules(blueprint))
    parts: dict[str, dict[int, tuple[str, str]]] = {}
    is_transposed = {}
    for layer, variable in variables:
        dotted = f"{layer.replace('/', '.')}.{variable}"
        matches = ((match, rule) for rule in rules if (match := rule.layer.match(dotted)))
        match, rule = max(matches, key=lambda pair: pair[0].end())
        rest = dotted[match.end() :]
        inner, dot, last = rest.rpartition(".")
        name = match.expand(rule.tensor) + inner + _TORCH_NAMES.get(dot + last, dot + last)
        is_bare = blueprint.task == "states" or _HEAD_MODULES.match(name)
        name = name if is_bare else blueprint.prefix + name
        parts.setdefault(name, {})[rule.part] = layer, variable
        is_transposed[name] = rest.endswith(".kernel")
    return {
        name: Tensor([held[part] for part in sorted(held)], is_transposed[name])
        for name, held in parts.items()
    }


def variables_of(graph: Graph) -> list[tuple[str, str]]:
    """Each of a graph's variables, with its layer."""
    tables = graph.params, graph.state
    return [(layer, name) for table in tables for layer, names in table.items() for name in names]


def _rules(blueprint: Blueprint) -> Iterator[_Rule]:
    for pattern, layers in blueprint.names.items():
        groups = itertools.count(1)
        literal = re.split(r"\(\\d\+?\)", pattern)
        tensor = "".join(rf"{text}\g<{next(groups)}>" for text in literal[:-1]) + literal[-1]
        for part, layer in enumerate(as_tuple(layers)):
            numbered = re.sub(r"\\\d", r"(\\d+)", layer)
            yield _Rule(re.compile(rf"{numbered}(?=\.|$)"), tensor, part)
