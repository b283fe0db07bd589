"""The device loop: many steps in one call, with batches gathered and metrics summed in place."""

import dataclasses
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.data import Batch
from axonal.nn.execution.xla import compiler_options, slow_in_loops
from axonal.train import totals as sums
from axonal.train.loop.feed import Chunk
from axonal.train.state import AUGMENTATION, AnyWeights, TrainState
from axonal.train.step import dtype_proof
from axonal.train.step.augmentation import augment
from axonal.train.step.program import Program
from axonal.train.totals import Statistics, Totals

CALL_SECONDS = 0.5
"""How long a call should last: short enough for Ctrl-C and the bar, long enough to cost nothing."""

P = TypeVar("P", bound=Program, covariant=True)
Carried: TypeAlias = TrainState | AnyWeights
"""What a loop works on: the state in training, and the weights in evaluation."""
_Data = tuple[Batch, Array, Array | None]
"""A chunk's `arrays`, `ids` and `rows`."""
_Stepped = tuple[TrainState | None, Statistics, Array]
"""The next state in training, the batch's statistics, and whether the step was healthy."""
_Step = Callable[[Carried, _Data, Array], _Stepped]
_Carry = tuple[Array, Array, TrainState | None, Totals]
"""The next batch, whether all steps were healthy, the state in training, and the totals."""


class Outcome(NamedTuple):
    """The result of a call. If a step was not healthy, `stop` follows it and the rest is void."""

    state: Carried
    totals: Totals
    stop: int
    healthy: bool


@dataclasses.dataclass
class CompiledLoop:
    """The loop for chunks of one form.

    The number of steps is an argument, so one compiled program serves every call, and where the
    calls begin and end cannot change the result. Where a device loop would slow the step down,
    the function does one step, and is called again.
    """

    function: Callable[..., Any]
    empty_totals: Callable[[], Totals]
    loops: bool = True
    steps_per_call: int = 1

    def steps_in(self, seconds: float) -> int:
        """About how many steps take this long."""
        return max(1, int(self.steps_per_call * seconds / CALL_SECONDS))

    def __call__(
        self, state: Carried, totals: Totals | None, chunk: Chunk, start: int, stop: int
    ) -> Outcome:
        """Run the chunk's batches from `start` to `stop`. In training, this consumes the state."""
        began = time.perf_counter()
        totals = totals or self.empty_totals()
        status = np.array([start, stop, True], np.int32)
        for _ in range(1 if self.loops else stop - start):
            before = status
            new, totals, status = self.function(
                state, totals, chunk.arrays, chunk.ids, chunk.rows, status
            )
            state = state if new is None else new
            # Read the previous step's status, not this one's, so that the device stays busy.
            if not np.asarray(before)[2]:
                break
        stop, _, healthy = np.asarray(status).tolist()
        pace = (time.perf_counter() - began) / max(stop - start, 1)
        # The fixed cost of a call makes a short call's steps look slow. So the next call gets
        # fewer steps only if this one really took too long.
        steps = max(1, int(CALL_SECONDS / pace))
        if steps > self.steps_per_call or pace * (stop - start) > CALL_SECONDS:
            self.steps_per_call = steps
        return Outcome(state, totals, stop, bool(healthy))


class DeviceLoops:
    """A program's training or evaluation loop, compiled once for each form of chunk."""

    def __init__(self, program: Program, *, trains: bool) -> None:
        self._program, self._trains = program, trains
        self._compiled: dict[Hashable, CompiledLoop] = {}

    def compiled(self, state: Carried, chunk: Chunk, *, eager: bool = False) -> CompiledLoop:
        """The loop for this chunk, validated and compiled if it is the first of its form."""
        data = chunk.arrays, chunk.ids, chunk.rows
        leaves, structure = jax.tree.flatten((state, data))
        form = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        key = form, chunk.gather, chunk.augmentations, eager
        if key not in self._compiled:
            self._compiled[key] = self._build(state, chunk, eager)
        return self._compiled[key]

    def batch(self, state: Carried, chunk: Chunk, index: Array | int) -> tuple[Batch, Array | None]:
        """The batch that a step sees, and which of its rows are real."""
        split = self._program.placement.split
        batch = chunk.gather(chunk.arrays, split(chunk.ids[index]))
        size = len(jax.tree.leaves(batch)[0])
        real = None if chunk.rows is None else jnp.arange(size, dtype=jnp.int32) < chunk.rows[index]
        batch, real = split((batch, real))
        if chunk.augmentations:
            key = state.step_key(AUGMENTATION)
            batch = augment(key, self._program.widen(batch), chunk.augmentations)
        return batch, real

    def _step(self, state: Carried, batch: Batch, real: Array | None) -> _Stepped:
        if self._trains:
            return self._program.step(state, batch, real)
        return None, *self._program.measure(state, batch, real)

    def _build(self, state: Carried, chunk: Chunk, eager: bool) -> CompiledLoop:
        # Jitted, so that the step is traced once for both the check below and the loop.
        step = jax.jit(self._step, inline=True)
        data = chunk.arrays, chunk.ids, chunk.rows
        # The compiled loop is kept, and must not keep this chunk's data alive.
        gather, augmentations = chunk.gather, chunk.augmentations

        def once(state: Carried, data: _Data, index: Array) -> _Stepped:
            filled = Chunk(data[0], gather, data[1], data[2], 0, 0, augmentations, 0)
            done: _Stepped = step(state, *self.batch(state, filled, index))
            return done

        traced = jax.jit(once).trace(state, data, np.int32(0))
        after, statistics, _ = traced.out_info
        if self._trains:
            dtype_proof.check_fixed_point(state, after)
        placement = self._program.placement
        zeros = sums.zeros(statistics, self._program.precision.full, len(chunk.ids))
        if eager:
            loop = jax.disable_jit()(partial(self._loop, once, True))
            return CompiledLoop(loop, partial(placement.place, zeros))
        platform, jaxpr = placement.platform, traced.jaxpr.jaxpr
        loops = not (platform == "cpu" and slow_in_loops(jaxpr))
        jitted = jax.jit(partial(self._loop, once, loops), donate_argnums=(0,) * self._trains)
        lowered = jitted.lower(state, placement.place(zeros), *data, np.zeros(3, np.int32))
        compiled = lowered.compile(compiler_options(jaxpr, platform))
        return CompiledLoop(compiled, partial(placement.place, zeros), loops)

    def _loop(
        self,
        once: _Step,
        loops: bool,
        state: Carried,
        totals: Totals,
        arrays: Batch,
        ids: Array,
        rows: Array | None,
        status: Array,
    ) -> tuple[TrainState | None, Totals, Array]:
        """`status` is the first batch to run, the one to stop at, and whether all is healthy."""
        data, (start, stop, sound) = (arrays, ids, rows), status
        placement = self._program.placement

        def body(carry: _Carry) -> _Carry:
            index, _, current, totals = carry
            new, statistics, healthy = once(current if self._trains else state, data, index)
            return index + 1, healthy, placement.keep(new), sums.add(totals, statistics, index)

        first = start, jnp.array(True), state if self._trains else None, totals
        if loops:
            last = jax.lax.while_loop(lambda carry: (carry[0] < stop) & carry[1], body, first)
        index, healthy, new, totals = last if loops else body(first)
        if new is not None:
            # A bad gradient shows in the next step's loss, so only the last step's can be missed.
            healthy &= self._program.is_sound(new)
        # With a call per step, a step may start before an earlier failure is seen. Ignore it.
        status = jnp.stack([jnp.where(sound > 0, index, start), stop, sound * healthy])
        return placement.keep(new), *placement.whole((totals, status))


class Runner(Generic[P]):
    """A program with the loops that have been compiled for it, which outlast a call of `fit`."""

    def __init__(self, program: P) -> None:
        self.program = program
        self.training = DeviceLoops(program, trains=True)
        self.evaluation = DeviceLoops(program, trains=False)
