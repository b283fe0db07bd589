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
from axonal.train.loop.device_loop import Body, Runner
from axonal.train.loop.feed import Chunk
from axonal.train.state import TrainState
from axonal.train.step.lifting import Numbers
from axonal.train.step.program import Program
from axonal.train.totals import Statistics, Totals

_MOST_EPOCHS, _RECORD_BYTES = 64, 16 << 20


class Part(NamedTuple):
    """Batches of one shape, as in a `Chunk`. Each epoch runs the next `steps` of them."""

    ids: Any
    rows: Any
    steps: Any


class Work(NamedTuple):
    """What one member brings to a call. All but the data's arrays differ within a group."""

    numbers: Numbers
    state: TrainState
    training: Sequence[Part]
    validation: Sequence[Part]
    epochs: Any


class Record(NamedTuple):
    """What an epoch leaves. The loop stacks these along a first axis."""

    training: Totals
    validation: Totals
    samples: list[Statistics]
    weights: Weights | None


class Done(NamedTuple):
    """What a call gives a member. If it was not `healthy`, the rest is void."""

    state: TrainState
    records: Record
    healthy: Any


@dataclasses.dataclass(frozen=True)
class EpochLoop:
    """The loop for one program and one form of data, traced but not yet compiled.

    Attributes:
        empty: An epoch's record before its first step.
    """

    runner: Runner[Program]
    training: Sequence[Body]
    validation: Sequence[Body]
    empty: Record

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
        weights = (
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.weights)
            if keeps_weights
            else None
        )
        empty = Record(sums.zeros(training[0].statistics, full), measured[0], samples, weights)
        return cls(runner, training, validation, jax.eval_shape(lambda: empty))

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

    def compile(self, arrays: tuple[Batch, Batch], work: Work, width: int) -> jax.stages.Compiled:
        """The loop for this member's work or, with a `width`, for so many of them stacked."""

        def stacked(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((width,) * (width > 1) + x.shape, x.dtype)

        loop = jax.vmap(self._epochs, (None, 0)) if width > 1 else self._epochs
        traced = jax.jit(loop).trace(arrays, jax.tree.map(stacked, work))
        return self.runner.program.placement.compile(traced, self.training[0].jaxpr)

    def _epochs(self, arrays: tuple[Batch, Batch], work: Work) -> Done:
        def epoch(carry: tuple[Array, Done]) -> tuple[Array, Done]:
            number, done = carry
            state, record, healthy = self._epoch(arrays, work._replace(state=done.state), number)
            records = jax.tree.map(lambda all, new: all.at[number].set(new), done.records, record)
            return number + 1, Done(state, records, healthy)

        records = jax.tree.map(lambda x: jnp.zeros((self.room, *x.shape), x.dtype), self.empty)
        first = jnp.int32(0), Done(work.state, records, jnp.array(True))
        return jax.lax.while_loop(lambda c: (c[0] < work.epochs) & c[1].healthy, epoch, first)[1]

    def _epoch(
        self, arrays: tuple[Batch, Batch], work: Work, number: Array
    ) -> tuple[TrainState, Record, Array]:
        runner, state, healthy = self.runner, work.state, jnp.int32(1)
        empty = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype), self.empty._replace(weights=None)
        )
        trained, measured, samples = empty.training, empty.validation, []
        for body, (ids, rows, steps) in zip(self.training, work.training, strict=True):
            status = jnp.stack([number * steps, (number + 1) * steps, healthy])
            new, trained, (_, _, healthy) = runner.training.loop(
                body.once, None, work.numbers, state, trained, (arrays[0], ids, rows), status
            )
            state = new or state
        if state.accumulator:
            state = runner.program.with_numbers(work.numbers).flush(state)
            healthy &= runner.program.is_sound(state).astype(jnp.int32)
        for body, (ids, rows, steps), room in zip(
            self.validation, work.validation, empty.samples, strict=True
        ):
            totals = measured | ({"samples": room} if room else {})
            status = jnp.stack([jnp.int32(0), steps, healthy])
            _, measured, (_, _, healthy) = runner.evaluation.loop(
                body.once, None, (), state.weights, totals, (arrays[1], ids, rows), status
            )
            samples.append(measured.pop("samples", {}))
        weights = self.empty.weights and state.weights
        return state, Record(trained, measured, samples, weights), healthy > 0
