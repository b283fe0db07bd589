"""Augmentations that make the task, as for diffusion, and so must run in evaluation too."""

import functools
from collections.abc import Callable
from contextlib import closing

import jax
import numpy as np
from jax.extend.core import Literal

from axonal.data import Batch, Dataset
from axonal.data.augment.augmentation import Spatial
from axonal.data.augment.mixing import Mix
from axonal.data.batch import count
from axonal.data.source import Batches
from axonal.train.objective.batch_check import by_row, narrowed
from axonal.train.step.augmentation import Augmentations, with_fixed_key
from axonal.train.step.program import Program


def makers(dataset: Dataset, inherited: Augmentations, program: Program) -> Augmentations:
    """Those of a dataset's augmentations, or else of the inherited ones, that evaluation needs.

    One is needed if it makes the target, or parts an input from a target that was its copy, as
    masking does. So are the user's own functions before it, which may prepare its input.
    """
    functions = [f for f in dataset.augmentations or inherited if not isinstance(f, Mix)]
    if not functions:
        return ()
    with closing(dataset.batches()) as batches:
        batch = narrowed(next(batches), program.precision.full, by_row())
    needed: Augmentations = ()
    own: Augmentations = ()
    for function in functions:
        is_copy, is_own = _copies_an_input(batch), not isinstance(function, Spatial)
        if not (is_copy or is_own):
            continue
        apply = functools.partial(with_fixed_key, program, (function,))
        is_maker = is_own and _makes_target(apply, batch)
        batch = jax.device_get(jax.jit(apply)(batch)) if is_copy else jax.eval_shape(apply, batch)
        is_maker |= is_copy and not _copies_an_input(batch)
        own += (function,) * (is_own or is_maker)
        needed = own if is_maker else needed
    return needed


def _copies_an_input(batch: Batch) -> bool:
    inputs, targets = (jax.tree.leaves(part) for part in (batch.x, batch.y))
    arrays = (y for y in targets if isinstance(y, np.ndarray) and y.ndim > 1)
    return any(x.shape == y.shape and np.allclose(x, y, 1e-6, 0) for y in arrays for x in inputs)


def _makes_target(apply: Callable[[Batch], Batch], batch: Batch) -> bool:
    """Whether some part of the new target owes nothing to the old one."""
    trace = jax.make_jaxpr(lambda y, x, weight: apply(Batch(x, y, weight)).y)
    jaxpr = trace(batch.y, batch.x, batch.weight).jaxpr
    from_target = set(jaxpr.invars[: len(jax.tree.leaves(batch.y))])
    for equation in jaxpr.eqns:
        if any(not isinstance(v, Literal) and v in from_target for v in equation.invars):
            from_target.update(equation.outvars)
    return any(isinstance(v, Literal) or v not in from_target for v in jaxpr.outvars)


def applying(functions: Augmentations, program: Program) -> Callable[[Batches], Batches]:
    """Makes the targets of a pass's batches. Each row gets the same random bits in every pass."""
    made = jax.jit(functools.partial(with_fixed_key, program, functions))

    def apply(batches: Batches) -> Batches:
        row = 0
        with closing(batches):
            for batch in batches:
                with program.precision.scope():  # This runs in the background.
                    ready = made(narrowed(batch, program.precision.full, by_row(row)), row)
                yield jax.tree.map(np.asarray, ready)
                row += count(batch)

    return apply
