"""Where a loss is computed by a native kernel in place of its definition."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from axonal.nn.execution import marks
from axonal.nn.execution.lowering import Lowering
from axonal.nn.graph.graph import Graph
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.cross_entropy import cross_entropy
from axonal.nn.node import Node
from axonal.train.losses.classification import CrossEntropy
from axonal.train.objective.scored_batch import View


def choose(output: Node, graph: Graph, lowering: Lowering) -> Callable[[View], Array]:
    """What gives this output's loss. It may be a kernel if the output's own layer may."""
    if lowering.platform != "cpu" or lowering.mesh or output.call is None:
        return View.values
    fast = graph.name(output.call) in graph.select(lowering.plan.fast)
    return _values if fast and library.available() else View.values


def _values(view: View) -> Array:
    loss, logits, labels = view.score, view.prediction, view.target
    covered = type(loss) is CrossEntropy and not loss.label_smoothing
    if not (covered and labels.ndim < logits.ndim and logits.dtype == jnp.float32):
        return view.values()
    with marks.marked(marks.Mark((), "native_cross_entropy")):
        return cross_entropy(logits, labels)
