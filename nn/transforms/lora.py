"""Low-rank adapters: adding them beside dense layers, and merging them into those."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from axonal.core.errors import ConfigError, listing
from axonal.core.options import number, whole
from axonal.nn import weights as _weights
from axonal.nn.graph import building, surgery
from axonal.nn.graph.graph import Graph
from axonal.nn.host_arrays import HostArray
from axonal.nn.layer import Layer
from axonal.nn.layers.arithmetic import Add, Arithmetic
from axonal.nn.layers.linear import Dense
from axonal.nn.model import Model, check_pair
from axonal.nn.node import Call, Node
from axonal.nn.precision import Precision
from axonal.nn.transforms.quantization import ADAPTERS, dequantized
from axonal.nn.weights import Weights

_PARTS = "down", "scale", "up", "add"
_MOST_LOST = 0.05


def add_lora(
    model: Model,
    weights: Weights,
    layers: str | Iterable[str],
    rank: int = 8,
    alpha: float | None = None,
) -> tuple[Model, Weights]:
    """Add `x @ down @ up * alpha / rank` to some dense layers, and give `(model, weights)`.

    `up` starts at zero, so the outputs are at first unchanged. An adapter is named after its layer,
    as `h0/attention/query/lora/down`, and `Trainer(trainable="*/lora")` trains the adapters alone.
    Beside parameters in half precision, theirs are kept in float32.

    Args:
        model: The model to adapt.
        weights: Its weights, which the result shares.
        layers: Names or glob patterns, such as `["*/query", "*/value"]`. A block stands for its
            dense layers.
        rank: The width between `down` and `up`.
        alpha: By default the rank, which makes the factor 1.

    Examples:
        >>> model = nn.Model(nn.Input("x", (None, 64)) >> nn.Dense(64, name="query"))
        >>> weights, x = model.init(), np.ones((1, 64))
        >>> adapted, start = nn.add_lora(model, weights, "query", rank=4)
        >>> np.allclose(adapted.predict(start, x), model.predict(weights, x), atol=1e-6)
        True
    """
    check_pair("add_lora", model, weights)
    graph, rank = model.graph, whole("rank", rank)
    alpha = rank if alpha is None else number("alpha", alpha, 0)
    adapters: dict[Layer, tuple[Layer, ...]] = {
        base: (
            Dense(rank, use_bias=False, kernel_init="lecun_uniform"),
            Arithmetic("*", alpha / rank),
            Dense(base.units, use_bias=False, kernel_init="zeros"),
            Add(),
        )
        for base in _chosen(graph, [layers] if isinstance(layers, str) else list(layers))
    }

    def step(call: Call, inputs: tuple[Node, ...]) -> Any:
        y = building.connect(call.layer, inputs)
        if call.layer not in adapters:
            return y
        down, scale, up, add = adapters[call.layer]
        return add(y, up(scale(down(*inputs))))

    names = {
        layer: f"{graph.names[base]}/lora/{part}"
        for base, parts in adapters.items()
        for part, layer in zip(_PARTS, parts, strict=True)
    }
    policy = model.precision
    if policy.params.itemsize == 2 and ADAPTERS not in policy.widened:
        policy = policy.widen(ADAPTERS)
    outputs = surgery.rebuild(graph, {}, step)
    adapted = Model(Graph(outputs, graph.names | names, graph.retired), policy)
    return adapted, _weights.completed(adapted.graph, policy, weights)


def merge_lora(model: Model, weights: Weights) -> tuple[Model, Weights]:
    """Add each adapter to its layer's kernel and remove it, and give `(model, weights)`.

    An int8 layer that has an adapter becomes a float one. A layer whose change half precision
    would round away is kept, and computed, in float32.
    """
    check_pair("merge_lora", model, weights)
    adapters = factors(model.graph)
    if not adapters:
        raise ConfigError("this model has no adapters. merge_lora takes what add_lora gave.")
    gone = {name for base in adapters for name in model.graph.select([f"{base}/lora"])}
    # Rounding the sum to int8 would lose much of a small change.
    model, weights = dequantized(model, weights, {*adapters, *gone})
    plain = without_adapters(model.graph)
    policy = surgery.surviving_pins(model.precision, plain)
    params: dict[str, Any] = {
        name: parts for name, parts in weights.params.items() if name not in gone
    }
    for base, scale in adapters.items():
        down, up = (_wide(weights.params[f"{base}/lora/{end}"]["kernel"]) for end in ("down", "up"))
        kernel = params[base]["kernel"]
        change = scale * down @ up
        total = _wide(kernel) + change
        if _is_lost(change, total, policy):
            policy = policy.pin(base).widen(base)
            params[base] = {
                key: np.asarray(x).astype(policy.full) for key, x in params[base].items()
            }
        dtype = params[base]["kernel"].dtype
        params[base] = params[base] | {"kernel": _weights.converted(base, total, dtype)}
    merged = _weights.on_device(weights.replace(params=params), policy)
    return Model(plain, policy), merged


def without_adapters(graph: Graph) -> Graph:
    """The graph as it was before `add_lora`."""
    gone = graph.select(f"{base}/lora" for base in factors(graph))

    def step(call: Call, inputs: tuple[Node, ...]) -> Any:
        return inputs[0] if graph.name(call) in gone else building.connect(call.layer, inputs)

    # The names are not retired, so that the merged model can take adapters again.
    names = {layer: name for layer, name in graph.names.items() if name not in gone}
    return Graph(surgery.rebuild(graph, {}, step), names, graph.retired)


def _is_lost(change: HostArray, total: HostArray, policy: Precision) -> bool:
    """Whether half precision would round away a good part of the change to a kernel."""
    half = [dtype for dtype in (policy.params, policy.compute) if dtype.itemsize == 2]
    errors = (np.linalg.norm(_wide(total.astype(dtype)) - total) for dtype in half)
    return bool(change.any() and max(errors, default=0) > _MOST_LOST * np.linalg.norm(change))


def _wide(array: Array | HostArray) -> Any:
    return np.asarray(array).astype(np.float64)


def _chosen(graph: Graph, patterns: list[str]) -> list[Dense]:
    """The dense layers that the patterns match, each of which must match one."""
    dense = {
        name: layer
        for layer, name in graph.names.items()
        if type(layer) is Dense and "/lora/" not in name
    }
    for pattern in patterns or [""]:
        if not (pattern and graph.select([pattern]) & dense.keys()):
            raise ConfigError(
                f"adapters go on dense layers, and layers={pattern or []!r} names none.\n"
                f"This model has {listing(dense) or 'none'}."
            )
    names = graph.select(patterns) & dense.keys()
    if again := sorted(names & factors(graph).keys()):
        raise ConfigError(
            f"there are adapters on {listing(again, 4)} already. Merge them with nn.merge_lora."
        )
    return [layer for name, layer in dense.items() if name in names]


def factors(graph: Graph) -> dict[str, float]:
    """The factor of each adapter, by the name of its layer."""
    by_layer = {}
    for call in graph.calls:
        base, _, part = graph.name(call).rpartition("/lora/")
        if not (base and part == "add"):
            continue
        match [each.layer for each in _branch(call)]:
            case [Dense(), Dense(), Arithmetic(symbol="*") as scale, Dense()]:
                by_layer[base] = scale.scalar
            case _:
                raise ConfigError(
                    f"layer {base!r} or its adapter was changed after add_lora, so the two no "
                    "longer make one product.\nMerge first, and then change the model."
                )
    return by_layer


def _branch(add: Call) -> list[Call]:
    """The layer on one side of a sum, then those on the other side back to that layer's input."""
    (base, node), calls = add.inputs, []
    while base.call and node.call and node.call.inputs and base.call.inputs != (node,):
        calls.append(node.call)
        node = node.call.inputs[0]
    return [base.call, *calls] if base.call else []
