"""A loss over very many classes, for a block of positions at a time.

All logits at once would be the largest array of a language model's step. Here the last layer runs
inside the loop, and each block's gradients are found while its logits are at hand.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal import nn
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import Group, Lowering
from axonal.nn.execution.result import Result
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layer import Layer
from axonal.nn.microbatches import microbatch_size, over_microbatches
from axonal.nn.node import Call
from axonal.train.losses.classification import CrossEntropy, Focal, KLDivergence
from axonal.train.metrics.decisions import Accuracy, TopKAccuracy
from axonal.train.metrics.errors import LossMetric, Perplexity
from axonal.train.objective.heads import Head, Reading, Term
from axonal.train.totals import Statistics

FEWEST_CLASSES = 2048
# The logits of a block. Each block adds to the whole kernel's gradient, so it should not be small.
BLOCK_VALUES = {"cpu": 1 << 24, "gpu": 1 << 26, "tpu": 1 << 26}

# Their values at one position depend on no other. A subclass's might.
_SCORES = CrossEntropy, Focal, KLDivergence, Accuracy, TopKAccuracy, Perplexity
_LAYERS = nn.Dense, nn.TiedProjection

Scored = tuple[Term, Statistics]
_Params = dict[str, Array]


def _as_matrix(site: Site[Layer]) -> Array:
    (x,) = site.inputs
    y: Array = site.layer.forward(site.scope, x.reshape(-1, x.shape[-1]))
    return y.reshape(*x.shape[:-1], -1)


_KERNEL = Kernel("blockwise_loss", Chain(_LAYERS), _as_matrix)


def last_call(head: Head) -> Call | None:
    """The call that gives a head's logits, if they can be scored in blocks."""
    call, classes = head.node.call, head.node.shape[-1]
    scores = (score.loss if isinstance(score, LossMetric) else score for score in head.scores)
    if not (head.loss and all(type(score) in _SCORES for score in scores)):
        return None
    many = isinstance(classes, int) and classes >= FEWEST_CLASSES
    return call if many and call and type(call.layer) in _LAYERS else None


def score(
    head: Head,
    model: tuple[Graph, nn.Precision, nn.Weights],
    lowering: Lowering,
    result: Result,
    batch: tuple[Array, Array | None, Array | None],
    training: bool,
) -> Scored | None:
    """A head's term and its metrics' statistics, or None if its logits are to be read whole.

    Args:
        batch: The labels, the weights, and which rows are real.
    """
    (graph, precision, weights), call = model, last_call(head)
    if call is None or (name := graph.name(call)) not in graph.select(lowering.plan.fast):
        return None
    shape, budget = result.values[head.node].shape, BLOCK_VALUES.get(lowering.platform, math.inf)
    if math.prod(shape) <= 2 * budget or batch[0].shape == shape:
        return None
    axis = int(len(shape) > 2)  # Not the rows, if possible, since devices divide those.
    size = microbatch_size(shape[axis], int(shape[axis] * budget // math.prod(shape)))
    (node,), group = call.inputs, Group((call,), _KERNEL)
    masks = {mask: result.values[mask] for mask in node.masks.values()}

    def block(params: _Params, x: Array, mask: Array | None, y: Array, *counted: Any) -> Scored:
        weight, real = counted
        own = nn.Weights({name: params})
        (logits,) = compiler.run_group(graph, precision, own, group, {**masks, node: x})
        reading = Reading(logits := logits.astype(precision.full), logits, mask, ())
        term = head.term(reading, y, weight, real, training)
        return term, head.statistics(reading, y, weight, real)

    given = result.values[node], result.mask(head.node), *batch
    # In float16 a gradient needs the loss scale, so the backward pass makes the logits again.
    waits = precision.compute == jnp.float16
    blocks = _Blocks(jax.checkpoint(block) if waits else block, axis, size)
    scored: Scored = (_plain if waits else _summed)(blocks, weights.params[name], given)
    return scored


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Calls `function(params, features, ...)` for runs of `size` positions on an axis."""

    function: Any
    axis: int
    size: int

    def over(self, one: Any, given: tuple[Any, ...]) -> Any:
        """The sum of what `one(*arrays)` gives first, and what it gives second, joined."""
        axis, length = self.axis, given[0].shape[self.axis]
        cut = {
            i: x.swapaxes(0, axis)
            for i, x in enumerate(given)
            if x is not None and x.shape[axis : axis + 1] == (length,)
        }

        def run(part: dict[int, Array]) -> Any:
            arrays = (part[i].swapaxes(0, axis) if i in part else x for i, x in enumerate(given))
            summand, output = one(*arrays)
            return summand, jax.tree.map(lambda x: x.swapaxes(0, axis), output)

        total, output = over_microbatches(run, cut, self.size)
        return total, jax.tree.map(lambda x: x.swapaxes(0, axis), output)


def _plain(blocks: _Blocks, params: _Params, given: tuple[Any, ...]) -> Any:
    return blocks.over(lambda *arrays: (blocks.function(params, *arrays), None), given)[0]


def _forward(blocks: _Blocks, params: _Params, given: tuple[Any, ...]) -> tuple[Scored, Any]:
    def total(params: _Params, *arrays: Any) -> tuple[Array, Scored]:
        scored = blocks.function(params, *arrays)
        return scored[0].total, scored

    def one(*arrays: Any) -> Any:
        (by_params, by_features), scored = jax.grad(total, (0, 1), has_aux=True)(params, *arrays)
        return (scored, by_params), by_features

    (scored, by_params), by_features = blocks.over(one, given)
    return scored, (by_params, by_features)


def _backward(blocks: _Blocks, saved: Any, grads: Scored) -> tuple[Any, ...]:
    factor = grads[0].total
    by_params, by_features = jax.tree.map(lambda x: jnp.asarray(x * factor, x.dtype), saved)
    return by_params, (by_features, None, None, None, None)


_summed = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_summed.defvjp(_forward, _backward)
