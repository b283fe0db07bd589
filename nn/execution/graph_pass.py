"""One pass over a graph: each group of calls by its kernel or its `forward`, under the policy."""

import contextlib
import copy
import dataclasses
import functools
from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from axonal.core.errors import ConfigError
from axonal.core.hardware.mesh import Mesh
from axonal.nn.execution import kernel_selftest
from axonal.nn.execution.lowering import Group, Lowering
from axonal.nn.execution.marks import Mark, marked
from axonal.nn.execution.result import Result
from axonal.nn.execution.segments import Segment
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import explain
from axonal.nn.kernels.kernel import Arrays, Kernel, Site
from axonal.nn.layer import Layer
from axonal.nn.node import Call, Node
from axonal.nn.precision import DType, Precision, is_float
from axonal.nn.scope import Scope
from axonal.nn.storage import storage_of
from axonal.nn.weights import Weights


@dataclasses.dataclass(frozen=True)
class Taps:
    """Functions that see the values of a pass, and return the values to go on with.

    Attributes:
        outputs: Gets each node's value as its layer gives it.
        inputs: Gets a call, the position of one of its inputs, and that input as the call takes it.
    """

    outputs: Callable[[Node, Array], Array] = lambda node, value: value
    inputs: Callable[[Call, int, Array], Array] = lambda call, position, value: value


@dataclasses.dataclass
class GraphPass:
    """Runs groups of calls, and collects what they give in `result`."""

    graph: Graph
    precision: Precision
    weights: Weights
    result: Result
    key: Array | None
    rows: Callable[[], Array]
    frozen: Collection[str]
    taps: Taps
    lowering: Lowering
    inference: Collection[str] = ()
    remainders: Mapping[Node, Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._pinned = self.graph.select(self.precision.pinned)
        # Each use of a shared layer is numbered in the graph's order, which seeds its random bits.
        counts: Counter[str] = Counter()
        self._use: dict[Call, int] = {}
        for call in self.graph.calls:
            self._use[call] = counts[name := self.graph.name(call)]
            counts[name] += 1

    def run(self, group: Group) -> None:
        kernel, names = group.kernel, tuple(map(self.graph.name, group.calls))
        sites, mesh = self._sites(group), self.lowering.mesh
        first = sites[group.calls[0]]
        exact = any(c.layer.computes_in == "full" for c in sites) or self._pinned & set(names)
        products = functools.partial(self.precision.products, None if exact else first.scope.dtype)
        with marked(Mark(names[:1])), _explaining(names[0], first):
            usable = kernel is None or kernel.accepts(*sites.values())
        if usable and kernel and kernel.tried:
            with products():
                usable = kernel_selftest.passes(
                    kernel, group.calls[0], first, self.lowering.platform
                )
        if not usable:
            for part in group.otherwise:
                self.run(part)
            return
        with (
            marked(Mark(names, kernel.name if kernel else None)),
            _explaining(names[0], first, kernel),
            products(),
        ):
            if kernel is None:
                outputs = first.layer.forward(first.scope, *first.inputs)
            elif kernel.by_device and mesh and first.scope.batched():
                outputs = self._by_device(group, kernel, mesh)
            else:
                outputs = kernel.run(*sites.values())
        outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
        for node, value in zip(group.outputs, outputs, strict=True):
            if kernel and kernel.widens and node.call:
                self.result.widened[node] = sites[node.call].scope.dtype
            self.result.values[node] = self.taps.outputs(node, value)
        for call, site in sites.items():
            self._collect(call, site.scope)

    def run_again_for_gradients(self, segment: Segment) -> None:
        result, inner = self.result, self._with({})

        def run() -> object:
            for group in segment.groups:
                inner.run(group)
            rerun = inner.result
            state = {
                name: new for name, new in rerun.state.items() if new is not result.state[name]
            }
            kept = [rerun.values[node] for node in segment.kept]
            return kept, state, rerun.losses, [fault.failed for fault in rerun.faults]

        kept, state, result.losses, flags = jax.checkpoint(run)()
        result.values.update(zip(segment.kept, kept, strict=True))
        result.state |= state
        faults = zip(inner.result.faults, flags, strict=True)
        result.faults += [fault._replace(failed=flag, valid=~flag) for fault, flag in faults]

    def _by_device(self, group: Group, kernel: Kernel, mesh: Mesh) -> Arrays:
        read = (n for call in group.calls for x in call.inputs for n in (x, *x.masks.values()))
        nodes = [n for n in dict.fromkeys(read) if n in self.result.values and None in n.shape]

        def run(*shards: Array) -> Arrays:
            return kernel.run(
                *self._with(dict(zip(nodes, shards, strict=True)))._sites(group).values()
            )

        return mesh.by_rows(run, *(self.result.values[node] for node in nodes))

    def _with(self, values: Mapping[Node, Array]) -> "GraphPass":
        """This pass within a transformation, whose traced values must not reach our result."""
        inner, outer = copy.copy(self), self.result
        inner.result = Result({**outer.values, **values}, dict(outer.state), dict(outer.losses))
        inner.result.widened = outer.widened
        return inner

    def _sites(self, group: Group) -> dict[Call, Site[Layer]]:
        sites: dict[Call, Site[Layer]] = {}
        for call in group.calls:
            sites[call] = self._site(call, sites, bool(group.kernel and group.kernel.widens))
        return sites

    def _site(self, call: Call, earlier: Mapping[Call, Site[Layer]], widens: bool) -> Site[Layer]:
        """A call's scope and its inputs, less those that earlier calls of its group give."""
        name, values = self.graph.name(call), self.result.values
        given = {i: values[node] for i, node in enumerate(call.inputs) if node.call not in earlier}
        dtypes = [self.result.widened.get(call.inputs[i], x.dtype) for i, x in given.items()]
        sources = [node.call for node in call.inputs]
        dtypes += [site.scope.dtype for source, site in earlier.items() if source in sources]
        dtype = layer_dtype(call, self.precision, name in self._pinned, dtypes)
        with marked(Mark((name,))):
            inputs = tuple(
                self.taps.inputs(call, i, self._input(call.inputs[i], dtype, widens)) for i in given
            )
        storage = storage_of(call.layer)
        has_statistics = call.facts.state and storage == "float"  # Packed weights are state too.
        held = name in self.inference or (name in self.frozen and has_statistics)
        scope = Scope(
            self.key is not None and not held,
            dtype,
            self.precision.full,
            name,
            call.inputs,
            inputs,
            {axis: values[mask] for node in call.inputs for axis, mask in node.masks.items()},
            lambda: _require_key(self.key),
            self.rows,
            self.weights.params.get(name, {}),
            self.result.state.get(name, {}),
            self._use[call],
            storage,
            self.remainders.get(call.inputs[0]) if call.inputs else None,
            unroll=self.lowering.plan.unroll,
        )
        return Site(call.layer, scope, inputs)

    def _input(self, node: Node, dtype: DType, widens: bool) -> Array:
        """A node's value for a layer that computes in this dtype."""
        value = self.result.values[node]
        if not is_float(value.dtype):
            return value
        if widens and dtype == jnp.bfloat16:
            return (value if node in self.result.widened else value.astype(dtype)).astype("float32")
        return value.astype(dtype)

    def _collect(self, call: Call, scope: Scope) -> None:
        name, result = self.graph.name(call), self.result
        if scope.training and scope.updates:
            result.state[name] = result.state[name] | scope.updates
        for loss in scope.losses:
            result.losses[name] = result.losses[name] + loss if name in result.losses else loss
        result.faults += scope.faults
        result.facts[call] = scope.facts


def layer_dtype(call: Call, precision: Precision, pinned: bool, given: Sequence[DType]) -> DType:
    """The floating dtype in which a call computes, for inputs of the given dtypes."""
    if pinned or call.layer.computes_in == "full":
        return precision.full
    if call.layer.computes_in == "compute":
        return precision.compute
    floats = [dtype for dtype in given if is_float(dtype)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=precision.full)


@contextlib.contextmanager
def _explaining(name: str, site: Site[Layer], kernel: Kernel | None = None) -> Iterator[None]:
    """Turn an error inside a layer into one that names the layer and its inputs' shapes."""
    try:
        yield
    except BdbQuit:  # Leaving the debugger is no fault of the layer.
        raise
    except Exception as error:
        shapes = ", ".join(str(value.shape) for value in site.inputs)
        by = f" by {kernel.name}, which plan=nn.Plan() avoids" if kernel and kernel.tried else ""
        failure = explain(error, f"layer {name!r} cannot take {shapes}{by}")
        failure.layer = name
        raise failure from error


def _require_key(key: Array | None) -> Array:
    if key is None:
        raise ConfigError("random values are drawn in training only; check scope.training first.")
    return key
