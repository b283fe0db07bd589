"""The training step op by op, in a way that lets a layer see its values."""

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from axonal.data import Batch
from axonal.train.state import TrainState
from axonal.train.step.step import Step, StepResult


class EagerStep:
    """A step in which each layer's Python runs once, on real arrays.

    Under `jax.grad` a layer gets tracers even when nothing is compiled, and `print` shows no
    values. So the training pass runs by itself first, with the step's weights and random key, and
    the step then runs op by op from its trace, which calls no layer.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._traced = step, jax.jit(step.__call__)

    def __call__(self, state: TrainState, batch: Batch, real: Array | None) -> StepResult:
        step = self._step
        with jax.disable_jit(False):
            traced = self._traced.trace(state, batch, real)
        params = step.update.point(state, step.update.precision.full)
        step.gradient(state, batch, real, reference=True).run(params)
        results = jaxpr_as_fun(traced.jaxpr)(*jax.tree.leaves((state, batch, real)))
        new, statistics, healthy = jax.tree.unflatten(jax.tree.structure(traced.out_info), results)
        return new, statistics, healthy
