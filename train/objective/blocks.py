"""A loss over very many classes, for a block of positions at a time.

All logits at once would be the largest array of a language model's step. Here the last layer runs
inside the loop, and each block's gradients are found while its logits are at hand.
"""

import dataclasses
import math
from collections.abc import Callable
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
from axonal.nn.kernels.losses import BLOCKWISE_LOSS
from axonal.nn.kernels.native import stored_product
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layer import Layer
from axonal.nn.microbatches import microbatch_size, over_microbatches
from axonal.nn.node import Call
from axonal.train.losses.classification import CrossEntropy, Focal, KLDivergence
from axonal.train.metrics.decisions import Accuracy, TopKAccuracy
from axonal.train.metrics.errors import LossMetric, Perplexity
from axonal.train.objective.heads import Head, HeadValues, LossTerm
from axonal.train.objective.scored_batch import Supervision
from axonal.train.totals import Statistics

FEWEST_CLASSES = 2048
# The logits of a block. Each block adds to the whole kernel's gradient, so it should not be small.
BLOCK_VALUES = {"cpu": 1 << 24, "gpu": 1 << 26, "tpu": 1 << 26}

# Their values at one position depend on no other. A subclass's might.
_SCORES = CrossEntropy, Focal, KLDivergence, Accuracy, TopKAccuracy, Perplexity
_LAYERS = nn.Dense, nn.TiedProjection

Scored = tuple[LossTerm, Statistics]
_Params = dict[str, Array]


def _as_matrix(site: Site[Layer]) -> Array:
    (x,) = site.inputs
    y: Array = site.layer.forward(site.scope, x.reshape(-1, x.shape[-1]))
    return y.reshape(*x.shape[:-1], -1)


_KERNEL = Kernel(BLOCKWISE_LOSS.name, Chain(_LAYERS), _as_matrix)
_STORED_KERNEL = dataclasses.replace(stored_product.KERNEL, name=BLOCKWISE_LOSS.name)


def _last_layer(call: Call, lowering: Lowering) -> Group:
    """How a block's logits are made: if possible, with no float32 copy of a narrower matrix."""
    group = Group((call,), _KERNEL)
    is_native = lowering.platform == "cpu" and not lowering.mesh and _STORED_KERNEL.present()
    return Group((call,), _STORED_KERNEL, otherwise=(group,)) if is_native else group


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
    supervision: Supervision,
    training: bool,
) -> Scored | None:
    """A head's term and its metrics' statistics, or None if its logits are to be read whole."""
    graph, precision, weights = model
    call = last_call(head)
    if call is None or BLOCKWISE_LOSS not in lowering.losses.get(head.node, ()):
        return None
    name = graph.name(call)
    shape = result.values[head.node].shape
    budget = BLOCK_VALUES[lowering.platform]
    if math.prod(shape) <= 2 * budget or supervision.y.shape == shape:
        return None
    axis = int(len(shape) > 2)  # Not the rows, if possible, since devices divide those.
    size = microbatch_size(shape[axis], int(shape[axis] * budget // math.prod(shape)))
    (node,) = call.inputs
    group = _last_layer(call, lowering)
    masks = {mask: result.values[mask] for mask in node.masks.values()}
    widened = result.widened

    def block(params: _Params, x: Array, mask: Array | None, *targets: Any) -> Scored:
        layer_weights = nn.Weights({name: params}, weights.state)
        given = {**masks, node: x}
        (logits,) = compiler.run_group(graph, precision, layer_weights, group, given, widened)
        logits = logits.astype(precision.full)
        values = HeadValues(logits, logits, mask)
        part = Supervision(*targets)
        return head.term(values, part, training), head.statistics(values, part)

    inputs = result.values[node], result.mask(head.node), *supervision
    # In float16 a gradient needs the loss scale, so the backward pass makes the logits again.
    recomputes = precision.compute == jnp.float16
    blocks = _Blocks(jax.checkpoint(block) if recomputes else block, axis, size)
    score_blocks = _plain if recomputes else _with_gradients
    scored: Scored = score_blocks(blocks, weights.params.get(name, {}), inputs)
    return scored


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Calls `function(params, features, ...)` for runs of `size` positions on an axis."""

    function: Callable[..., Scored]
    axis: int
    size: int

    def over(self, per_block: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """`over_microbatches` along the axis, for `per_block(*arrays) -> (summand, output)`."""
        axis, length = self.axis, inputs[0].shape[self.axis]
        sliced = {
            i: x.swapaxes(0, axis)
            for i, x in enumerate(inputs)
            if x is not None and x.shape[axis : axis + 1] == (length,)
        }

        def run(part: dict[int, Array]) -> Any:
            arrays = (part[i].swapaxes(0, axis) if i in part else x for i, x in enumerate(inputs))
            summand, output = per_block(*arrays)
            return summand, jax.tree.map(lambda x: x.swapaxes(0, axis), output)

        total, output = over_microbatches(run, sliced, self.size)
        return total, jax.tree.map(lambda x: x.swapaxes(0, axis), output)


def _plain(blocks: _Blocks, params: _Params, inputs: tuple[Any, ...]) -> Any:
    return blocks.over(lambda *arrays: (blocks.function(params, *arrays), None), inputs)[0]


def _forward(blocks: _Blocks, params: _Params, inputs: tuple[Any, ...]) -> tuple[Scored, Any]:
    def total(params: _Params, *arrays: Any) -> tuple[Array, Scored]:
        scored = blocks.function(params, *arrays)
        return scored[0].total, scored

    def per_block(*arrays: Any) -> Any:
        grads, scored = jax.grad(total, (0, 1), has_aux=True)(params, *arrays)
        params_grad, features_grad = grads
        return (scored, params_grad), features_grad

    (scored, params_grad), features_grad = blocks.over(per_block, inputs)
    return scored, (params_grad, features_grad)


def _backward(blocks: _Blocks, saved: Any, grads: Scored) -> tuple[Any, ...]:
    factor = grads[0].total
    params_grad, features_grad = jax.tree.map(lambda x: jnp.asarray(x * factor, x.dtype), saved)
    return params_grad, (features_grad, None, None, None, None)


_with_gradients = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_with_gradients.defvjp(_forward, _backward)
