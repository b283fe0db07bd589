"""A causal graph as one compiled step: a chunk of ids in, and the scores for the next id out."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.execution import compiler
from axonal.nn.execution.boundary import Boundary
from axonal.nn.execution.graph_pass import Taps
from axonal.nn.execution.lowering import lower
from axonal.nn.execution.xla import compiler_options
from axonal.nn.generation.caches import Cache, TokenChunk, step_of
from axonal.nn.generation.causality import CausalGraph
from axonal.nn.graph.graph import Graph
from axonal.nn.graph.shape_inference import concrete
from axonal.nn.host_arrays import HostArray
from axonal.nn.kernels.kernel import Arrays, Kernel, Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layer import Layer
from axonal.nn.layers.attention import Attention
from axonal.nn.node import Call, Node
from axonal.nn.plan import Plan
from axonal.nn.precision import Precision
from axonal.nn.weights import Weights, abstract

# Prompts go in by chunks of this length, so their own lengths compile nothing.
CHUNK = 64

_Caches = list[Cache]


class Decoder:
    """A graph's step, compiled for each number of rows, length of chunk and size of cache."""

    def __init__(self, graph: Graph, precision: Precision, platform: str) -> None:
        self.causal = CausalGraph.of(graph)
        self._precision = precision
        self.boundary = Boundary(self.causal.graph, precision)
        self._platform = platform
        # Weights go in as a flat list, which costs less in each of the many calls.
        self._specs, self._structure = jax.tree.flatten(abstract(self.causal.graph, precision))
        self.attends = any(isinstance(call.layer, Attention) for call in self.causal.cached)
        self._empty = functools.cache(self._cache_specs)
        self._program = functools.cache(self._compile)

    def start(self, weights: Weights, rows: int, length: int) -> "DecodeState":
        """Empty caches for so many sequences, of up to this length."""
        capacity = max(CHUNK, 1 << (length - 1).bit_length()) * self.attends
        caches = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), self._empty(rows, capacity))
        program = functools.partial(self._program, capacity, rows)
        return DecodeState(program, jax.tree.leaves(weights), caches, np.zeros(rows, np.int32))

    def _arguments(self, caches: object, rows: int, length: int) -> tuple[object, ...]:
        ids = jax.ShapeDtypeStruct((rows, length), np.int32)
        return self._specs, caches, ids, jax.ShapeDtypeStruct((2, rows), np.int32)

    def _cache_specs(self, rows: int, capacity: int) -> _Caches:
        arguments = self._arguments([()] * len(self.causal.cached), rows, 1)
        caches: _Caches = jax.eval_shape(functools.partial(self._step, capacity), *arguments)[1]
        return caches

    def _compile(self, capacity: int, rows: int, length: int) -> "_Program":
        step = jax.jit(functools.partial(self._step, capacity), inline=True)
        jaxpr = step.trace(*self._arguments(self._empty(rows, capacity), rows, length)).jaxpr.jaxpr
        options = compiler_options(jaxpr, self._platform)
        return jax.jit(step, donate_argnums=1, compiler_options=options)

    def _step(
        self, capacity: int, arrays: list[Array], caches: _Caches, ids: Array, extents: Array
    ) -> tuple[Array, _Caches]:
        """The next id's scores, `(batch, vocabulary)`, and the new caches.

        `ids` is `(batch, length)`. `extents`, `(2, batch)`, has the chunk's `starts` and `counts`.
        """
        causal = self.causal
        is_native = self._platform == "cpu" and library.available()
        chunk = TokenChunk(extents[0], extents[1], capacity, is_native)
        by_call = dict(zip(causal.cached, caches, strict=True))

        def from_cache(call: Call, site: Site[Layer]) -> Arrays:
            step = step_of(call.layer)
            assert step
            outputs, by_call[call] = step(site, by_call[call], chunk)
            return outputs

        def last(node: Node, x: Array) -> Array:
            if causal.time not in node.shape or x.shape[axis := node.axis(causal.time)] == 1:
                return x
            at = jnp.expand_dims(jnp.maximum(chunk.counts - 1, 0), range(1, x.ndim))
            return jnp.take_along_axis(x, at, axis)

        steps = {
            call: Kernel("cached", Chain(Layer), functools.partial(from_cache, call))
            for call in by_call
        }
        result = compiler.run(
            causal.graph,
            self._precision,
            jax.tree.unflatten(self._structure, arrays),
            self._inputs(ids),
            lowering=lower(
                causal.graph, Plan(fast="*"), self._platform, "inference", required=steps
            ),
            taps=Taps(inputs=lambda c, i, x: last(c.inputs[i], x) if c in causal.tail else x),
        )
        (output,) = causal.graph.outputs.values()
        (scores,) = jax.tree.leaves(result.outputs(causal.graph, self._precision))
        scores = last(output, scores).reshape(len(ids), -1).astype(self._precision.full)
        return scores, list(by_call.values())

    def _inputs(self, ids: Array) -> dict[str, Array]:
        """The ids, masks of one position that fit a chunk and its tail alike, and the defaults."""
        causal = self.causal
        inputs = {}
        sizes = collections.defaultdict(lambda: 1, {None: len(ids), causal.time: ids.shape[1]})
        for name, node in causal.graph.inputs.items():
            if node in causal.graph.masks:
                inputs[name] = jnp.ones((len(ids), 1), bool)
            elif node is not causal.ids:
                dtype = self.boundary.dtypes[name]
                inputs[name] = jnp.full(concrete(node.shape, sizes), node.default or 0, dtype)
        return inputs | {causal.ids.name: ids}


_Program = Callable[[list[Array], _Caches, HostArray, HostArray], tuple[Array, _Caches]]


@dataclasses.dataclass
class DecodeState:
    """The caches and lengths of a batch of sequences that are being generated."""

    _program: Callable[[int], _Program]
    _weights: list[Array]
    _caches: _Caches
    _lengths: HostArray

    def prefill(self, prompts: list[HostArray]) -> HostArray:
        """Take in a prompt for each row, and give the scores for the id after it."""
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        total = -(-lengths.max() // CHUNK) * CHUNK
        ids = np.stack([np.pad(prompt, (0, total - len(prompt)), "edge") for prompt in prompts])
        scores = None
        for start in range(0, total, CHUNK):
            counts = np.clip(lengths - start, 0, CHUNK)
            starts = np.full_like(counts, start)
            latest = self._advance(ids[:, start : start + CHUNK], starts, counts)
            scores = latest if scores is None else np.where(counts[:, None] > 0, latest, scores)
        assert scores is not None
        self._lengths = lengths
        return scores

    def append(self, ids: HostArray) -> HostArray:
        """Take in one more id for each row, and give the scores for the next."""
        starts, self._lengths = self._lengths, self._lengths + 1
        return self._advance(ids[:, None], starts, np.ones_like(starts))

    def _advance(self, ids: HostArray, starts: HostArray, counts: HostArray) -> HostArray:
        program = self._program(ids.shape[1])
        extents = np.stack([starts, counts])
        scores, self._caches = program(self._weights, self._caches, ids.astype(np.int32), extents)
        return np.asarray(scores)
