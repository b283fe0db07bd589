"""Fitting the layers that hold statistics of the data, which are called scalers here."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from axonal.codecs.schema import Schema
from axonal.core.errors import ConfigError, DataError, PrecisionError, ShapeError, listing
from axonal.core.extras import from_torch
from axonal.nn import host_arrays
from axonal.nn.execution import compiler, unrounded
from axonal.nn.execution.boundary import Boundary
from axonal.nn.execution.column_statistics import ColumnQuantiles, Gather, IdCounts, fill_state
from axonal.nn.execution.group_moments import GroupMoments, WinsorizedMoments, varies
from axonal.nn.graph.graph import Graph, walk
from axonal.nn.host_arrays import HostArray
from axonal.nn.layers.ensemble import Recode
from axonal.nn.layers.scaling import (
    UNFITTED,
    Fitted,
    Scaling,
    Standardize,
    Unstandardize,
    float32_blurs,
)
from axonal.nn.layers.tabular import NumberEmbedding, PoolCategories
from axonal.nn.node import Call, Input, Node
from axonal.nn.precision import Precision
from axonal.nn.scope import spread_masks
from axonal.nn.weights import Weights, on_device

_Observed = tuple[HostArray, HostArray, HostArray, int]
"""`(rows, positions, features)` values and flags, each row's group, and the number of groups."""


def scalers(graph: Graph) -> list[Call]:
    """The calls of layers that hold statistics of the data."""
    return [call for call in graph.calls if isinstance(call.layer, Fitted)]


def unfitted(graph: Graph, weights: Weights) -> list[Call]:
    """The scalers that have no statistics yet."""
    return [call for call in scalers(graph) if not weights.state[graph.name(call)]["fitted"]]


def incomplete(graph: Graph, weights: Weights) -> list[Call]:
    """The scalers that lack the statistics of any group."""
    lacking = unfitted(graph, weights)
    lacking += [c for c in grouped(graph) if not np.all(weights.state[graph.name(c)]["std"])]
    return list(dict.fromkeys(lacking))


def grouped(graph: Graph) -> list[Call]:
    """The scalers that have statistics for each group. Their second input holds the groups."""
    return [call for call in graph.calls if isinstance(call.layer, Scaling) and call.layer.groups]


def require_fitted(graph: Graph, weights: Weights) -> None:
    """Raise if a scaler has no statistics yet."""
    if pending := unfitted(graph, weights):
        raise ConfigError(f"layer {graph.name(pending[0])!r}: {UNFITTED}")


def check_groups(graph: Graph, schema: Schema | None, unseen: Callable[[str], list[str]]) -> None:
    """Refuse the groups of a dataset that have no statistics of their own."""
    for name, column in group_columns(graph, schema).items():
        if groups := unseen(column):
            raise DataError(
                f"{name!r} has no statistics for the {column!r} "
                f"{listing(f'{group!r:.30}' for group in groups)}, which the training rows lack.\n"
                'Train on these groups too, or leave them out. With unseen="keep" where the rows '
                "are read, they take the statistics of all groups together."
            )


def group_columns(graph: Graph, schema: Schema | None) -> dict[str, str]:
    """The column of text that gives each scaler its groups, where one does."""
    if schema is None or schema.mapped:
        return {}
    return {
        graph.name(call): column
        for call in grouped(graph)
        for column in schema.inputs.get(graph.source(_before_recoding(call.inputs[1])), ())
        if column in schema.categories
    }


def _before_recoding(node: Node) -> Node:
    """The ids that an ensemble gave one of its members."""
    return node.call.inputs[0] if node.call and isinstance(node.call.layer, Recode) else node


def adapt(
    graph: Graph,
    precision: Precision,
    weights: Weights,
    batches: Callable[[], Iterable[Iterable[object]]],
    calls: list[Call],
    gather: Gather = lambda sums: [sums],
    *,
    schema: Schema | None = None,
    renews: bool = True,
) -> Weights:
    """Fit these scalers, with one pass over `batches()` for each that feeds another.

    Args:
        gather: If hosts share the data, turns this host's sums into a list of every host's.
        schema: The data's, which says what missing values were filled with.
        renews: Whether the statistics that a group has already are replaced.
    """
    boundary, pending = Boundary(graph, precision), list(calls)
    while pending:
        ready = [call for call in pending if not set(walk(_needs(call))[1]) & set(pending)]
        seen = {call: _collector(graph, call, schema) for call in ready}
        sources = {call: _rounded_sources(graph, precision, call) for call in ready}
        given = {node: GroupMoments() for nodes in sources.values() for node in nodes}
        needed = [node for call in ready for node in _needs(call)]
        needed += [mask for node in given for mask in node.masks.values()]
        read = _reader(graph, precision, weights, needed)
        centred = unrounded.input_names(graph, weights)
        row = 0
        for batch in batches():
            x, y, weight = (*batch, None, None)[:3]
            locate = host_arrays.locate_from(row)
            checked = boundary.on_host(x, lambda name, locate=locate: locate)  # type: ignore[misc]
            node_values = read(unrounded.restore(checked, boundary.by_name(x), centred))
            # Statistics come from the values as given, before the policy has rounded them.
            node_values |= {
                graph.inputs[n]: np.asarray(from_torch(v))
                for n, v in boundary.by_name(x).items()
                if graph.inputs[n].dtype is None
            }
            for call, collector in seen.items():
                if isinstance(collector, GroupMoments):
                    collector.add(*_observe(graph, call, node_values, y, weight, locate))
                else:
                    collector.add(*(node_values[node] for node in call.inputs))
            for node, sums in given.items():
                sums.add(*_by_last_axis(node, node_values))
            row += len(next(iter(node_values.values())))
        state = dict(weights.state)
        for call, collector in seen.items():
            name = graph.name(call)
            if not isinstance(collector, GroupMoments):
                state[name] = collector.finish(name, state[name], gather)
                continue
            pooled = collector.of_all_hosts(gather)
            state[name] = pooled.finish(name, state[name], renews)
            for node in sources[call]:
                _refuse_rounded_source(name, pooled, node, given[node].of_all_hosts(gather))
            if isinstance(call.layer, Unstandardize):
                _refuse_rounded_outputs(name, state[name])
        weights = on_device(weights.replace(state=state), precision)
        pending = [call for call in pending if call not in ready]
    return weights


def _collector(
    graph: Graph, call: Call, schema: Schema | None
) -> GroupMoments | ColumnQuantiles | IdCounts:
    if isinstance(call.layer, NumberEmbedding):
        return ColumnQuantiles(call.layer, _fills(graph, call, schema))
    if isinstance(call.layer, Unstandardize) and call.layer.robust:
        return WinsorizedMoments()
    return IdCounts(call.layer) if isinstance(call.layer, PoolCategories) else GroupMoments()


def _fills(graph: Graph, call: Call, schema: Schema | None) -> HostArray:
    """For each column that a `NumberEmbedding` reads, what its gaps were filled with, or NaN."""
    node, fills = call.inputs[0], list[float]()
    if schema and not schema.mapped:
        inputs = schema.inputs
        source = graph.source(node)
        columns = inputs.get(None, ()) if source and None in inputs else inputs.get(source, ())
        fills = [value for column in columns for value in schema.codec(column).gap_values]
    return np.array(fills if len(fills) == node.shape[1] else [np.nan] * int(node.shape[1] or 0))


def with_fills(graph: Graph, weights: Weights, schema: Schema | None) -> Weights:
    """Fitted weights that flag the gaps of data which is filled as another schema says."""
    state: dict[str, Any] = dict(weights.state)
    for call in graph.calls:
        if isinstance(call.layer, NumberEmbedding):
            old = state[graph.name(call)]
            new = fill_state(_fills(graph, call, schema), np.asarray(old["offset"]))
            state[graph.name(call)] = {**old, **{k: v.astype(old[k].dtype) for k, v in new.items()}}
    return weights.replace(state=state)


def _rounded_sources(graph: Graph, precision: Precision, call: Call) -> list[Input]:
    """The inputs that are rounded to float32 in other layers, on their way to a `Standardize`."""
    if not isinstance(call.layer, Standardize) or precision.full != np.float32:
        return []
    inputs, calls = walk(call.inputs[:1])
    centred = {c.inputs[0] for c in (*calls, call) if isinstance(c.layer, Standardize)}
    return [node for node in inputs if node.dtype is None and node not in centred]


def _by_last_axis(node: Input, node_values: Mapping[Node, HostArray]) -> _Observed:
    """An input as `_observe` gives a batch, in one group."""
    x = node_values[node].astype(np.float64)
    real = np.isfinite(x) & _unmasked(node, node_values)
    shape = len(x), -1, x.shape[-1] if x.ndim > 1 else 1
    return np.where(real, x, 0).reshape(shape), real.reshape(shape), np.zeros(len(x), int), 1


def _unmasked(node: Node, node_values: Mapping[Node, HostArray]) -> HostArray:
    mask = spread_masks(node, {axis: node_values[mask] for axis, mask in node.masks.items()})
    return np.array(True) if mask is None else mask


def _refuse_rounded_source(name: str, seen: GroupMoments, node: Input, given: GroupMoments) -> None:
    """Raise if an input's spread was lost, and a scaler sees such a feature."""
    (mean, variance), (seen_mean, seen_variance) = given.pooled(), seen.pooled()
    std = np.sqrt(variance)
    is_lost = float32_blurs(mean, std) & varies(mean, std) & (given.rounded > 0)
    seen_std = np.sqrt(seen_variance) + np.finfo(np.float64).tiny  # Rounding may have left none.
    if is_lost.any() and float32_blurs(seen_mean, seen_std).any():
        at = host_arrays.first(is_lost)
        raise PrecisionError(
            f"input {node.name!r} is about {mean[at]:.6g} and varies by only {std[at]:.3g}, which "
            f"float32 rounds away before {name!r} sees it.\n"
            "Put nn.Standardize directly after that input, or subtract an offset from it."
        )


def _refuse_rounded_outputs(name: str, state: Mapping[str, Any]) -> None:
    offset, std = np.atleast_1d(state["offset"], state["std"])
    if (is_lost := (np.abs(offset) * np.finfo(offset.dtype).eps > std / 4) & (std != 0)).any():
        at = host_arrays.first(is_lost)
        raise PrecisionError(
            f"the target of {name!r} is about {offset[at]:.6g} and varies by only {std[at]:.3g}, "
            f"which predictions in {offset.dtype} cannot tell apart.\n"
            "Subtract an offset from the target, or use precision='float64'."
        )


def _needs(call: Call) -> list[Node]:
    measured = call.inputs[1:] if isinstance(call.layer, Unstandardize) else call.inputs
    return [*measured, *call.inputs[0].masks.values()]


def _reader(
    graph: Graph, precision: Precision, weights: Weights, nodes: list[Node]
) -> Callable[[dict[str, HostArray]], dict[Node, HostArray]]:
    """A function from a batch to the values of its inputs and of `nodes`."""

    @jax.jit
    def compute(weights: Weights, inputs: compiler.Inputs, /) -> list[jax.Array]:
        result = compiler.run(
            graph, precision, weights, inputs, lowering=compiler.plain(graph, nodes)
        )
        return [result.values[node] for node in nodes]

    def read(inputs: dict[str, HostArray]) -> dict[Node, HostArray]:
        node_values: dict[Node, HostArray] = {graph.inputs[name]: x for name, x in inputs.items()}
        if not all(isinstance(node, Input) and node in node_values for node in nodes):
            with precision.scope():
                node_values.update(
                    zip(nodes, map(np.asarray, compute(weights, inputs)), strict=True)
                )
        return node_values

    return read


def _observe(
    graph: Graph,
    call: Call,
    node_values: Mapping[Node, HostArray],
    y: object,
    weight: object,
    locate: host_arrays.Locate,
) -> _Observed:
    """One batch, as a scaler's statistics see it."""
    layer, node = call.layer, call.inputs[0]
    assert isinstance(layer, Scaling)
    if isinstance(layer, Unstandardize):
        x, real = _target(graph, call, y, weight)
        host_arrays.refuse(
            real & ~np.isfinite(x), x, "the target", locate, "values must be finite."
        )
    else:
        x, real = node_values[node], np.array(True)
    real = np.broadcast_to(real & _unmasked(node, node_values), x.shape)
    x = np.where(real, x.astype(np.float64), 0)
    if layer.axis is not None and x.ndim > 1:
        x, real = (np.moveaxis(array, node.axis(layer.axis), -1) for array in (x, real))
    else:
        x, real = x[..., None], real[..., None]
    shape = len(x), -1, x.shape[-1]
    groups = node_values[call.inputs[1]].ravel() if layer.groups else np.zeros(len(x), int)
    return x.reshape(shape), real.reshape(shape), groups, layer.groups or 1


def _target(graph: Graph, call: Call, y: object, weight: object) -> tuple[HostArray, HostArray]:
    """The target of an `Unstandardize`, in its shape, and where that target counts."""
    name, node = graph.name(call), call.outputs[0]
    outputs = [output for output, other in graph.outputs.items() if other is node]
    if not outputs:
        raise ConfigError(f"{name!r} is fitted to a target, so it must be an output's last layer.")
    y, weight = (v.get(outputs[0]) if isinstance(v, Mapping) else v for v in (y, weight))
    if y is None:
        raise DataError(f"{name!r} is fitted to a target, but the dataset has none for it.")
    target = host_arrays.as_numbers(y, "the target")
    given = target.shape
    target = target[..., None] if target.ndim < len(node.shape) else target
    target = target[..., 0] if target.shape[len(node.shape) :] == (1,) else target
    sizes = list(zip(node.shape, target.shape, strict=False))
    if getattr(call.layer, "axis", -1) is None and target.shape[-1] == 1:
        sizes.pop()  # One scale serves several predictions of one target, such as quantiles.
    if target.ndim != len(node.shape) or any(isinstance(a, int) and a != b for a, b in sizes):
        raise ShapeError(f"{name!r} gives shape {node.shape}, but the target has {given}.")
    real = np.array(True) if weight is None else np.asarray(weight) != 0
    return target, real.reshape(real.shape + (1,) * (target.ndim - real.ndim))
