"""The device loop of a study: many epochs, each with its validation, in one call.

It is made of the loops that `fit` runs. With a `width`, it trains that many members under `vmap`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.data import Batch
from axonal.nn import Weights
from axonal.nn.execution import marks
from axonal.nn.execution.xla import slow_in_loops
from axonal.train import totals as sums
from axonal.train.loop.device_loop import LoopBody, Runner
from axonal.train.loop.feed import Chunk
from axonal.train.state import TrainState
from axonal.train.step.lifting import OptimizerConstants
from axonal.train.step.program import Program
from axonal.train.totals import Statistics, Totals

_MOST_EPOCHS, _RECORD_BYTES = 64, 16 << 20


class BatchIndices(NamedTuple):
    """Batches of one shape, as in a `Chunk`. Each epoch runs the next `steps` of them."""

    ids: Any  # (batches, batch size)
    rows: Any  # (batches,), or None if no batch is padded
    steps: Any  # ()


class EpochInputs(NamedTuple):
    """What one member brings to a call. All but the data's arrays differ within a group."""

    numbers: OptimizerConstants
    state: TrainState
    training: Sequence[BatchIndices]
    validation: Sequence[BatchIndices]
    epochs: Any


class EpochRecord(NamedTuple):
    """What an epoch leaves. The loop stacks these along a first axis."""

    training: Totals
    validation: Totals
    samples: list[Statistics]
    weights: Weights | None


class EpochOutputs(NamedTuple):
    """What a call gives a member. If it was not `healthy`, the rest is void."""

    state: TrainState
    records: EpochRecord
    healthy: Any


@dataclasses.dataclass(frozen=True)
class EpochLoop:
    """The loop for one program and one form of data, traced but not yet compiled.

    Attributes:
        empty: An epoch's record before its first step.
    """

    runner: Runner[Program]
    training: Sequence[LoopBody]
    validation: Sequence[LoopBody]
    empty: EpochRecord

    @classmethod
    def of(
        cls,
        runner: Runner[Program],
        state: TrainState,
        chunks: tuple[Sequence[Chunk], Sequence[Chunk]],
        keeps_weights: bool,
    ) -> "EpochLoop":
        """`chunks` has one for each part of the training and of the validation data."""
        training = [runner.training.body(state, chunk) for chunk in chunks[0]]
        validation = [runner.evaluation.body(state.weights, chunk) for chunk in chunks[1]]
        full = runner.program.precision.full
        measured = [
            sums.zeros(body.statistics, full, len(chunk.ids))
            for body, chunk in zip(validation, chunks[1], strict=True)
        ]
        samples = [totals.pop("samples", {}) for totals in measured]
        weights = state.weights if keeps_weights else None
        trained = sums.zeros(training[0].statistics, full, rows=chunks[0][0].ids.size)
        empty = EpochRecord(trained, measured[0], samples, weights)
        return cls(runner, training, validation, jax.eval_shape(lambda record: record, empty))

    @property
    def room(self) -> int:
        """The most epochs in a call."""
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.empty))
        return int(np.clip(_RECORD_BYTES // size, 1, _MOST_EPOCHS))

    @property
    def step_values(self) -> float:
        """The number of values that a step makes; infinite for one that must not be in a loop."""
        jaxpr = self.training[0].jaxpr
        on_cpu = self.runner.program.placement.platform == "cpu"
        return np.inf if on_cpu and slow_in_loops(jaxpr) else marks.values_made(jaxpr)

    def compile(
        self, arrays: tuple[Batch, Batch], inputs: EpochInputs, width: int
    ) -> jax.stages.Compiled:
        """The loop for this member's inputs or, with a `width`, for so many of them stacked."""

        def stacked(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((width,) * (width > 1) + x.shape, x.dtype)

        loop = jax.vmap(self._epochs, (None, 0)) if width > 1 else self._epochs
        traced = jax.jit(loop).trace(arrays, jax.tree.map(stacked, inputs))
        return self.runner.program.placement.compile(traced, self.training[0].jaxpr)

    def _epochs(self, arrays: tuple[Batch, Batch], inputs: EpochInputs) -> EpochOutputs:
        def epoch(carry: tuple[Array, EpochOutputs]) -> tuple[Array, EpochOutputs]:
            number, outputs = carry
            state, record, healthy = self._epoch(
                arrays, inputs._replace(state=outputs.state), number
            )
            records = jax.tree.map(
                lambda records, new: records.at[number].set(new), outputs.records, record
            )
            return number + 1, EpochOutputs(state, records, healthy)

        records = jax.tree.map(lambda x: jnp.zeros((self.room, *x.shape), x.dtype), self.empty)
        first = jnp.int32(0), EpochOutputs(inputs.state, records, jnp.array(True))
        return jax.lax.while_loop(lambda c: (c[0] < inputs.epochs) & c[1].healthy, epoch, first)[1]

    def _epoch(
        self, arrays: tuple[Batch, Batch], inputs: EpochInputs, number: Array
    ) -> tuple[TrainState, EpochRecord, Array]:
        runner, state, healthy = self.runner, inputs.state, jnp.int32(1)
        empty = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype), self.empty._replace(weights=None)
        )
        trained, measured, samples = empty.training, empty.validation, []
        for body, (ids, rows, steps) in zip(self.training, inputs.training, strict=True):
            status = jnp.stack([number * steps, (number + 1) * steps, healthy])
            new_state, trained, (_, _, healthy) = runner.training.loop(
                body.step,
                None,
                inputs.numbers,
                state,
                None,
                trained,
                (arrays[0], ids, rows),
                status,
            )
            state = new_state or state
        if state.accumulator:
            state = runner.program.with_numbers(inputs.numbers).flush(state)
            healthy &= runner.program.is_sound(state).astype(jnp.int32)
        for body, (ids, rows, steps), room in zip(
            self.validation, inputs.validation, empty.samples, strict=True
        ):
            totals = measured | ({"samples": room} if room else {})
            status = jnp.stack([jnp.int32(0), steps, healthy])
            _, measured, (_, _, healthy) = runner.evaluation.loop(
                body.step, None, (), state.weights, None, totals, (arrays[1], ids, rows), status
            )
            samples.append(measured.pop("samples", {}))
        weights = self.empty.weights and state.weights
        return state, EpochRecord(trained, measured, samples, weights), healthy > 0
