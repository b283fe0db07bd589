"""The program of a `Trainer`: a model, an objective and an optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from axonal.data import Batch
from axonal.errors import ConfigError
from axonal.nn import Weights
from axonal.nn.execution.plan import Plan, bind, default_plan
from axonal.nn.precision import cast_floats, is_traced
from axonal.train.devices.placement import Placement
from axonal.train.objective.batch_check import BatchCheck, Where
from axonal.train.objective.objective import Objective
from axonal.train.state import TrainState, start
from axonal.train.step import divergence, dtype_proof
from axonal.train.step.eager import EagerStep
from axonal.train.step.program import Program
from axonal.train.step.step import SKIPPED, Step
from axonal.train.step.update import Update, first_scale
from axonal.train.totals import Statistics


class Supervised(Program):
    """Trains a model's weights to minimise an objective."""

    def __init__(
        self,
        objective: Objective,
        update: Update,
        accumulate: int,
        plan: Plan | None,
        placement: Placement,
    ) -> None:
        self.objective, self.model, self.placement = objective, objective.model, placement
        self.precision, self.pads = self.model.precision, not objective.mixes_rows
        self.measure_names = objective.log_names
        self.log_names = objective.log_names + [SKIPPED] * bool(first_scale(self.precision))
        self.definition = Step(objective, update, accumulate, self.plan)
        self.batch_check = BatchCheck(objective)
        self._plan = plan
        self._eager = EagerStep(self.definition)
        self._flush = jax.jit(self._guarded_flush, donate_argnums=0)
        self._first = jax.jit(
            lambda w: placement.keep((update.init(w), self.definition.empty_accumulator(w)))
        )
        self._validate = functools.lru_cache(8)(self._validate_form)
        self._default_plan = functools.lru_cache(64)(self._choose_plan)
        if not isinstance(plan, Plan | None):
            raise ConfigError(f"plan is an nn.Plan, as from train.tune, not {plan!r}.")
        if plan:
            objective.graph.select(plan.fast)
            if plan.tile and not self.pads:
                raise ConfigError("this plan has tiles, but a layer, loss or metric mixes rows.")

    def plan(self, batch: Batch) -> Plan:
        """The given plan, or the default one for this batch's shapes."""
        inputs = self.model.boundary.by_name(batch.x)
        return self._plan or self._default_plan(tuple((n, x.shape) for n, x in inputs.items()))

    def _choose_plan(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Plan:
        # Blocks and tiles would undo the division of a batch among devices.
        if len(self.placement.devices) > 1:
            return Plan()
        self.model.boundary.check_shapes(shapes)
        plan = default_plan(self.objective.graph, dict(shapes), self.placement.platform)
        return plan if self.pads else dataclasses.replace(plan, tile=None)

    def abstract_state(self) -> TrainState:
        """The shapes and dtypes of this program's state."""
        weights, full = self.model.weight_specs, self.precision.full
        with self.precision.scope():
            opt_state = dtype_proof.first_opt_state(self.definition.update, weights)
            sums = jax.eval_shape(self.definition.empty_accumulator, weights)
        scale = first_scale(self.precision)
        state = start(weights, opt_state, 0, full, loss_scale=scale, accumulator=sums)
        specs: TrainState = dtype_proof.abstract(state)
        return specs

    def init(self, weights: Weights, seed: int) -> TrainState:
        """A validated first state."""
        self.model.check(weights)
        self.validate(self.abstract_state())
        with self.precision.scope():
            weights = self.placement.place_state(weights)
            opt_state, sums = self._first(weights)
            scale, full = first_scale(self.precision), self.precision.full
            state = start(weights, opt_state, seed, full, loss_scale=scale, accumulator=sums)
            return self.placement.place_state(state)

    def validate(self, state: TrainState) -> None:
        if not isinstance(state, TrainState):
            hint = " Pass weights as weights=." if isinstance(state, Weights) else ""
            raise ConfigError(f"expected a TrainState, but got {type(state).__name__}.{hint}")
        self.model.check(state.weights)
        with self.precision.scope():
            specs, structure = jax.tree.flatten(dtype_proof.abstract(state))
            self._validate(structure, tuple(specs))

    def _validate_form(self, structure: Any, specs: tuple[Any, ...]) -> None:
        state = structure.unflatten(specs)
        dtype_proof.check_optimizer(self.definition.update, state)
        fix = "Make the state with trainer.init, and keep each leaf's dtype when you replace it."
        problem = "the state does not fit this trainer"
        dtype_proof.check_same(self.abstract_state(), state, problem, ("trainer", "found"), fix)
        dtype_proof.check_update(self.definition, state)

    def check(self, batch: Batch, where: Where) -> Batch:
        return self.batch_check(batch, where)

    def widen(self, batch: Batch) -> Batch:
        boundary = self.model.boundary
        x = {n: v.astype(boundary.dtypes[n]) for n, v in boundary.by_name(batch.x).items()}
        y = cast_floats(batch.y, self.precision.full)
        return Batch(x if isinstance(batch.x, Mapping) else next(iter(x.values())), y, batch.weight)

    def step(
        self, state: TrainState, batch: Batch, real: Array | None
    ) -> tuple[TrainState, Statistics, Array]:
        if not is_traced(state):
            return self._eager(state, batch, real)
        return self.definition(state, batch, real)

    def measure(self, weights: Any, batch: Batch, real: Array | None) -> tuple[Statistics, Array]:
        kernels = bind(self.plan(batch), self.objective.graph)
        done = self.objective.run(weights, batch, real, kernels=kernels)
        valid = jnp.array(True) if done.failed is None else ~done.failed
        return self.objective.statistics(done, batch, real), valid

    def logs(self, totals: Statistics) -> dict[str, Any]:
        skipped = {SKIPPED: totals[SKIPPED]["count"] * 1} if SKIPPED in totals else {}
        return self.objective.logs(totals) | skipped

    def diagnose(self, state: TrainState, batch: Batch, real: Any) -> tuple[str | None, str]:
        return divergence.diagnose(self.definition, state, batch, real)

    def end_epoch(self, state: TrainState) -> TrainState:
        # A short last group is applied, as a short last batch is.
        if not state.accumulator:
            return state
        state, sound = self._flush(state)
        if not sound:
            raise divergence.bad_last_update(state)
        return state

    def _guarded_flush(self, state: TrainState) -> tuple[TrainState, Array]:
        sound = self.is_sound(new := self.definition.flush(state))
        kept = jax.tree.map(lambda ours, old: jnp.where(sound, ours, old), new, state)
        return self.placement.keep(kept), self.placement.whole(sound)

    def describe(self) -> dict[str, Any]:
        graph = self.model.graph
        layers: dict[str, str] = {}
        for call in graph.calls:
            text = f"{call.layer!r} of {', '.join(map(graph.source, call.inputs))}"
            key = f"layer {graph.name(call)}"
            layers[key] = f"{layers[key]}; {text}" if key in layers else text
        return {
            **{f"input {name}": str(node.shape) for name, node in graph.inputs.items()},
            **layers,
            "precision": repr(self.precision),
            **({"plan": repr(self._plan)} if self._plan else {}),
            "accumulate": self.definition.accumulate,
            "frozen": sorted(self.definition.update.frozen),
            "logs": list(self.log_names),
        }
