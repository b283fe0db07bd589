"""Choosing layers and single parameters by pattern, and so which of them stay frozen."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from axonal.core.errors import ConfigError, unknown
from axonal.nn.graph.graph import Graph
from axonal.nn.storage import storage_of
from axonal.nn.transforms.quantization import ADAPTERS
from axonal.nn.weights import Tree

Parameter = tuple[str, str]
"""A layer's name, and that of one of its parameters."""


@dataclasses.dataclass(frozen=True)
class Frozen:
    """What training leaves as it is.

    Attributes:
        layers: Those whose state, such as batch statistics, is neither updated nor replaced.
        params: The parameters that get no gradient, whatever their layer.
    """

    layers: frozenset[str] = frozenset()
    params: frozenset[Parameter] = frozenset()

    @classmethod
    def of(
        cls, graph: Graph, frozen: str | Sequence[str], trainable: str | Sequence[str] | None
    ) -> "Frozen":
        """All that `frozen` matches, and all that `trainable` does not."""
        layers, params = select(graph, frozen)
        all_params = frozenset(parameters(graph.params))
        if trainable is not None:
            free_layers, free_params = select(graph, trainable)
            _refuse_quantized(graph, trainable)
            layers |= {*graph.params, *graph.state} - free_layers
            params |= all_params - free_params
        if (layers or params) and params == all_params:
            raise ConfigError("every layer with parameters is frozen, so nothing would train.")
        return cls(layers, params)

    def others(self, params: Tree) -> Tree:
        """The parameters that train. A layer with none is left out."""
        trained = {
            layer: {name: x for name, x in layer_params.items() if (layer, name) not in self.params}
            for layer, layer_params in params.items()
        }
        return {layer: layer_params for layer, layer_params in trained.items() if layer_params}

    def names(self, graph: Graph) -> list[str]:
        """The layers that are frozen whole, then the rest, for a description of the trainer."""
        trained = {layer for layer, _ in set(parameters(graph.params)) - self.params}
        whole = self.layers - trained
        single = [f"{layer}/{name}" for layer, name in self.params if layer not in whole]
        states = [f"{layer} (state)" for layer in self.layers & trained if layer in graph.state]
        return sorted(whole) + sorted(single + states)


def parameters(tree: Mapping[str, Iterable[str]]) -> list[Parameter]:
    """Each parameter of a tree such as `weights.params`."""
    return [(layer, name) for layer, names in tree.items() for name in names]


def merged(params: Tree, new: Tree) -> Tree:
    """All parameters, with some of them replaced."""
    return {layer: {**layer_params, **new.get(layer, {})} for layer, layer_params in params.items()}


def covers(pattern: str, layer: str, name: str) -> bool:
    """Whether a pattern matches a parameter, its layer, or a block that holds that."""
    in_block = f"{layer}/".startswith(f"{pattern}/") or fnmatchcase(layer, f"{pattern}/*")
    return in_block or fnmatchcase(layer, pattern) or _names_parameter(pattern, layer, name)


def _names_parameter(pattern: str, layer: str, name: str) -> bool:
    """Whether a pattern's last part matches a parameter's name, and the rest its layer's."""
    layers, _, last = pattern.rpartition("/")
    return (layer == layers or fnmatchcase(layer, layers)) and fnmatchcase(name, last)


def select(
    graph: Graph, patterns: str | Sequence[str]
) -> tuple[frozenset[str], frozenset[Parameter]]:
    """The layers that patterns match, and their parameters along with those matched singly."""
    all_params = parameters(graph.params)
    layers, params = set[str](), set[Parameter]()
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    for pattern in [patterns] if is_one else patterns:
        if not isinstance(pattern, str):
            raise ConfigError(f"layers are chosen by name, as in '*/bias', but got {pattern!r}.")
        single = {p for p in all_params if _names_parameter(pattern, *p)}
        if not single and not graph.matching(pattern):
            _hint_at_parameters(pattern, all_params)
        layers |= graph.matching(pattern) if single else graph.select([pattern])
        params |= single
    return frozenset(layers), frozenset(params | {p for p in all_params if p[0] in layers})


def _refuse_quantized(graph: Graph, trainable: str | Sequence[str]) -> None:
    """Raise if a layer or a block is named to train, but its weights are int8 with no adapter."""
    int8 = {name for layer, name in graph.names.items() if storage_of(layer) == "int8"}
    for name in [trainable] if isinstance(trainable, str) else trainable:
        layers = {layer for layer in graph.matching(name) if f"{layer}/".startswith(f"{name}/")}
        if layers & int8 and not layers & graph.matching(ADAPTERS):
            raise ConfigError(
                f"trainable names {name!r}, but its weights are int8, and those do not train.\n"
                "Leave it out of nn.quantize with layers=, or give it an adapter with nn.add_lora."
            )


def _hint_at_parameters(pattern: str, all_params: Sequence[Parameter]) -> None:
    """Raise if a pattern that matches nothing was more likely meant for a parameter."""
    if any(name == pattern for _, name in all_params):
        raise ConfigError(f"{pattern!r} is a parameter, not a layer. Write '*/{pattern}'.")
    if pattern.startswith("*/"):
        parts = {part for layer, name in all_params for part in (*layer.split("/")[1:], name)}
        raise ConfigError(unknown("layer or parameter", pattern, sorted(f"*/{p}" for p in parts)))
