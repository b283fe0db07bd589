"""The way back to the last good state after a step that was not finite.

The device loop updates its state in place, and guarding every update would slow every step. So a
copy is kept on the host now and then, and the calls since are replayed when something goes wrong.
"""

import time

import numpy as np

from axonal.errors import DivergenceError
from axonal.train.loop.device_loop import CompiledLoop, Runner
from axonal.train.loop.feed import Chunk
from axonal.train.state import TrainState
from axonal.train.step.program import Program

# Copies take at most a hundredth of the time, unless too much streamed data would have to be kept.
_PATIENCE, _KEPT_BYTES = 100, 16 << 20


class Rewind:
    """A copy of an earlier state, and the calls that have been made since."""

    def __init__(self, runner: Runner[Program]) -> None:
        self._program, self._loops = runner.program, runner.training
        self._copy: TrainState | None = None
        self._calls: list[tuple[CompiledLoop, Chunk, int, int]] = []
        self._due = 0.0

    def forget(self) -> None:
        """Note that the state has changed in a way that a replay would miss."""
        self._copy = None

    def before(
        self, state: TrainState, loop: CompiledLoop, chunk: Chunk, start: int, stop: int
    ) -> None:
        """Note a call that is about to consume `state`."""
        kept = sum({id(call[1]): call[1].own_bytes for call in self._calls}.values())
        stale = self._copy is None or kept > _KEPT_BYTES or time.perf_counter() > self._due
        if self._program.placement.hosts.all(stale):
            began = time.perf_counter()
            self._copy, self._calls = self._program.placement.to_host(state), []
            self._due = began + (time.perf_counter() - began) * _PATIENCE
        self._calls.append((loop, chunk, start, stop))

    def diverged(self, epoch: int, batch: int) -> DivergenceError:
        """The error for the last call, which began at this batch of this epoch and failed."""
        assert self._copy
        placement = self._program.placement
        state = placement.copy_state(self._copy)
        for loop, chunk, start, stop in self._calls[:-1]:
            state = loop(state, None, chunk, start, stop).state
        loop, chunk, start, stop = self._calls[-1]
        # Bisect for the first bad step: `state` is good at `good`, and one before `stop` is not.
        good = start
        while stop - good > 1:
            middle = (good + stop) // 2
            outcome = loop(placement.copy_state(state), None, chunk, good, middle)
            if outcome.healthy:
                state, good = outcome.state, middle
            else:
                stop = outcome.stop
        batch += good - start
        state, seen = placement.release((state, self._loops.batch(state, chunk, good)))
        layer, cause = self._program.diagnose(state, *seen)
        step = int(state.step)
        return DivergenceError(
            f"training diverged at step {step} (epoch {epoch + 1}, batch {batch}): {cause}\n"
            "The last good state is this error's .state.",
            step=step,
            layer=layer,
            state=placement.release(at_position(state, self._program, epoch, batch)),
        )


def at_position(state: TrainState, program: Program, epoch: int, batch: int) -> TrainState:
    """A state that says where in the data it stands."""
    placed = program.placement.place((np.int32(epoch), np.int32(batch)))
    return state.replace(epoch=placed[0], batch=placed[1])
