"""Valid random inputs, for tuning, benchmarks and checks."""

import contextlib
from collections.abc import Mapping

import numpy as np

from axonal.core.errors import ConfigError, ShapeError, listing, unknown
from axonal.core.options import whole
from axonal.nn.execution import compiler
from axonal.nn.execution.boundary import Boundary
from axonal.nn.execution.index_bounds import Bound, consumed_masks
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.node import Input
from axonal.nn.precision import Precision
from axonal.nn.weights import check_seed

DEFAULT_LENGTHS = (16, 8, 4, 2, 64, 256, 1024)
"""A named axis for which no size is given gets the first of these that the graph accepts."""


def input_shapes(
    graph: Graph, precision: Precision, batch_size: int, sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    """The concrete shape of each input."""
    nodes = graph.inputs
    axes = {axis for node in nodes.values() for axis in node.shape if isinstance(axis, str)}
    for axis, size in [*sizes.items(), (None, batch_size)]:
        if axis is not None and axis not in axes:
            raise ConfigError(unknown("axis", axis, sorted(axes)))
        whole(axis or "batch_size", size)

    def shapes(length: int) -> dict[str, tuple[int, ...]]:
        known: dict[str | None, int] = {axis: sizes.get(axis, length) for axis in axes}
        known[None] = batch_size
        return {name: concrete(node.shape, known) for name, node in nodes.items()}

    for length in DEFAULT_LENGTHS if axes - sizes.keys() else ():
        with contextlib.suppress(ShapeError):
            compiler.trace(graph, precision, shapes(length))
            return shapes(length)
    return shapes(DEFAULT_LENGTHS[0])


def sample_inputs(
    graph: Graph,
    precision: Precision,
    batch_size: int,
    seed: int,
    sizes: Mapping[str, int],
    ranges: Mapping[str, tuple[float, float]],
) -> dict[str, HostArray]:
    """See `Model.sample_inputs`."""
    nodes = graph.inputs
    for name in ranges:
        if name not in nodes:
            raise ConfigError(unknown("input", name, nodes))
    shapes = input_shapes(graph, precision, batch_size, sizes)
    boundary = Boundary(graph, precision)
    bounds = boundary.bounds(tuple((name, shape[1:]) for name, shape in shapes.items()))
    masks = {mask for node in nodes.values() for mask in node.masks.values()}
    # A sequence that is indexed gets no padding, since a sampled index may point anywhere in it.
    unpadded = {mask for call in graph.calls for mask in consumed_masks(call)}
    rng = np.random.default_rng(check_seed(seed))
    limits = {
        name: _limits(node, shapes[name][1:], bounds, ranges.get(name))
        for name, node in nodes.items()
        if node.dtype is not None and node.dtype != np.bool_
    }
    ids = _ids(rng, batch_size, limits, bounds) if limits else {}
    samples = {}
    sample: HostArray
    for name, node in nodes.items():
        shape, given = shapes[name], ranges.get(name)
        if node in unpadded:
            sample = np.ones(shape, bool)
        elif node in masks:
            sample = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (batch_size, 1))
        elif node.dtype is None:
            sample = rng.uniform(*given, shape) if given else rng.standard_normal(shape)
        elif node.dtype == np.bool_:
            sample = rng.random(shape) < 0.5
        else:
            sample = ids[name].reshape(shape)
        samples[name] = sample.astype(boundary.dtypes[name])
    return samples


def _limits(
    node: Input, shape: tuple[int, ...], bounds: list[Bound], given: tuple[float, float] | None
) -> HostArray:
    """The least value of each element of an example, and one more than the most: `(2, size)`."""
    low, high = np.zeros(shape, np.int64), np.full(shape, np.inf)
    if given:
        low[...], high[...] = given
    for bound in (bound for bound in bounds if bound.input == node.name):
        low = np.where(bound.elements, np.maximum(low, bound.low), low)
        high = np.where(bound.elements, np.minimum(high, bound.high), high)
    if np.isinf(high).any() or (low >= high).any():
        raise ConfigError(
            f"cannot tell which values the integer input {node.name!r} may hold.\n"
            f"Pass ranges={{{node.name!r}: (low, high)}}, where high is excluded."
        )
    high = np.minimum(high, np.iinfo(str(node.dtype)).max + 1).astype(np.int64)
    return np.stack([low.ravel(), high.ravel()])


def _ids(
    rng: np.random.Generator, rows: int, limits: Mapping[str, HostArray], bounds: list[Bound]
) -> dict[str, HostArray]:
    """All integer inputs, flat. They are drawn side by side, as a scatter may join several."""
    low, high = np.hstack(list(limits.values()))
    owners = np.repeat(list(limits), [each.shape[1] for each in limits.values()])
    sample = rng.integers(low, high, (rows, len(low)))
    unique: dict[int, HostArray] = {}
    for bound in (bound for bound in bounds if bound.unique):
        elements = unique.setdefault(bound.use, np.zeros(len(low), bool))
        elements[owners == bound.input] = bound.elements.ravel()
    # Sets that overlap are drawn as one, so that a later draw cannot undo an earlier one.
    groups: list[HostArray] = []
    for elements in unique.values():
        touching = [group for group in groups if (group & elements).any()]
        groups = [group for group in groups if not (group & elements).any()]
        groups.append(np.logical_or.reduce([elements, *touching]))
    for group in groups:
        choices = np.arange(max(0, low[group].max()), high[group].min())
        if len(choices) < group.sum():
            names = listing(map(repr, np.unique(owners[group]).tolist()))
            raise ConfigError(
                f"input {names} needs {group.sum()} different indices in each example, but "
                f"only {len(choices)} are valid."
            )
        for row in sample:
            row[group] = rng.choice(choices, group.sum(), replace=False)
    return {name: sample[:, owners == name] for name in limits}
