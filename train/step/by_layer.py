"""An optimizer for each group of layers, chosen by pattern."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax
from flax import struct

from axonal.core.errors import ConfigError, listing
from axonal.nn.graph.graph import Graph
from axonal.nn.weights import Tree
from axonal.train import selection
from axonal.train.step import optimizers


class _Groups(struct.PyTreeNode):
    """The state of each group that has parameters, and the patterns of all, in their order."""

    groups: Any
    patterns: tuple[str, ...] = struct.field(pytree_node=False)


def by_layer(
    groups: Mapping[str, str | optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """An optimizer that gives each parameter to that of the first pattern which matches it.

    Patterns are those of `Trainer(frozen=...)`, and `"*"` takes the rest. The result can be
    chained, as after `optax.clip_by_global_norm`.

    ```python
    optimizer = train.by_layer(
        {"head": optax.adamw(1e-3), "*/bias": optax.adam(1e-5), "*": optax.adamw(1e-5)}
    )
    ```
    """
    if not (isinstance(groups, Mapping) and groups and all(isinstance(p, str) for p in groups)):
        raise ConfigError(
            "by_layer takes a dict from patterns to optimizers, as in "
            "{'head': optax.adam(1e-3), '*': optax.adam(1e-5)}."
        )
    patterns = tuple(groups)
    by_pattern = {pattern: optimizers.transformation(groups[pattern]) for pattern in patterns}

    def partition(params: Tree) -> Any:
        def label(path: Any, _: object) -> str:
            full_name = jax.tree_util.keystr(path, simple=True, separator="/")
            layer, _, name = full_name.rpartition("/")
            if (pattern := _first(patterns, layer, name)) is None:
                raise ConfigError(
                    f"by_layer has no optimizer for {full_name!r}, only for {listing(patterns)}.\n"
                    "End its dict with '*' for the rest, or freeze that parameter."
                )
            return pattern

        labels = jax.tree.map_with_path(label, params)
        # A group that is all frozen has no state, so its counts start when it begins to train.
        used = set(jax.tree.leaves(labels))
        return optax.partition({p: by_pattern[p] for p in patterns if p in used}, labels)

    def init(params: Tree) -> _Groups:
        return _Groups(partition(params).init(params), patterns)

    def update(
        grads: Tree, state: _Groups, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, _Groups]:
        updates, new = partition(grads).update(grads, state.groups, params, **extra)
        return updates, state.replace(groups=new)

    return optax.GradientTransformationExtraArgs(init, update)


def check_patterns(opt_state: object, graph: Graph) -> None:
    """Refuse a pattern that takes no parameter. The optimizer cannot, as it sees no frozen ones."""
    all_params = selection.parameters(graph.params)
    for part in optimizers.parts(opt_state, _Groups):
        used = {_first(part.patterns, *parameter) for parameter in all_params}
        for pattern in part.patterns:
            if pattern in used:
                continue
            if not selection.select(graph, pattern)[1]:
                raise ConfigError(f"in by_layer, {pattern!r} matches no layer with parameters.")
            raise ConfigError(
                f"in by_layer, earlier patterns take all that {pattern!r} matches.\n"
                "The first match wins, so put the narrower pattern first."
            )
        check_patterns(part.groups, graph)


def _first(patterns: Sequence[str], layer: str, name: str) -> str | None:
    return next((p for p in patterns if selection.covers(p, layer, name)), None)
