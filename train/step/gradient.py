"""The gradient of the loss on one batch, whole or in tiles."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal.data import Batch
from axonal.nn import Weights
from axonal.nn.execution.plan import Plan, bind
from axonal.nn.kernels.cpu.barriers import over_blocks
from axonal.nn.weights import Tree
from axonal.train.objective.heads import Term
from axonal.train.objective.objective import Objective, Pass


def combine(terms: Mapping[str, Term], factors: Mapping[str, Any]) -> Array:
    """The loss that is minimised: each term's mean over its real positions, times its factor."""
    parts = (factors[k] * terms[k].total / jnp.maximum(terms[k].count, 1) for k in factors)
    return jnp.asarray(sum(parts))


class Gradient:
    """The loss on one batch, as a function of the parameters that are trained."""

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        frozen: Collection[str],
        weights: Weights,
        batch: Batch,
        real: Array | None,
        key: Array,
    ) -> None:
        self._objective, self._plan, self._weights = objective, plan, weights
        self._batch, self._real = batch, real
        self._options: dict[str, Any] = {
            "key": key,
            "frozen": frozen,
            "kernels": bind(plan, objective.graph),
        }

    def run(self, params: Tree, part: Any = None, **options: Any) -> Pass:
        """A training pass over the batch, or over a tile given as `(batch, real, rows)`."""
        batch, real, rows = part or (self._batch, self._real, None)
        weights = Weights(self._weights.params | params, self._weights.state)
        return self._objective.run(weights, batch, real, rows=rows, **self._options | options)

    def __call__(self, params: Tree, factors: Mapping[str, Any]) -> tuple[Tree, Pass]:
        """The gradient of `combine(terms, factors)`, and the pass that gave it."""
        rows = len(jax.tree.leaves(self._batch.x)[0])
        tile = self._plan.tile or rows
        if tile >= rows:
            return self._differentiate(params, factors, None, None)

        # Every tile divides by the whole batch's counts. They depend on masks and labels alone,
        # so the compiler drops the rest of this pass.
        whole = self.run(params).terms

        def one(part: Any) -> tuple[Any, Any]:
            grads, done = self._differentiate(params, factors, part, whole)
            return (grads, done.terms), done.readings

        parts = self._batch, self._real, jnp.arange(rows, dtype=jnp.int32)
        (grads, terms), readings = over_blocks(one, parts, tile)
        return grads, Pass(terms, readings, self._weights.state)

    def _differentiate(
        self, params: Tree, factors: Mapping[str, Any], part: Any, whole: dict[str, Term] | None
    ) -> tuple[Tree, Pass]:
        def loss(params: Tree) -> tuple[Array, Pass]:
            done = self.run(params, part)
            terms = {
                k: t._replace(count=(whole or done.terms)[k].count) for k, t in done.terms.items()
            }
            return combine(terms, factors), done

        if self._plan.remat:
            # Products cost the most to redo, so only what lies between them is recomputed.
            loss = jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable)
        result: tuple[Tree, Pass] = jax.grad(loss, has_aux=True)(params)
        return result
