"""The way back to the last good state after a step that was not finite.

The device loop updates its state in place, and guarding every update would slow every step. So a
copy is kept on the host now and then, and the calls since are replayed when something goes wrong.
"""

import collections
import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import jax
import numpy as np

from axonal.core.errors import DivergenceError
from axonal.core.hardware import memory
from axonal.data.dataset import pipeline
from axonal.train import fixed_weights
from axonal.train.loop.compiled_loop import CompiledLoop
from axonal.train.loop.device_loop import Runner
from axonal.train.loop.feed import Chunk, Feed
from axonal.train.state import TrainState
from axonal.train.step.program import Program

_PATIENCE = 120  # Wait this many times as long as a copy took before making the next.
_KEPT_BYTES = 16 << 20  # Chunks beyond this are let go, and a replay reads their data again.
_NOT_REPEATED = (
    "a replay stayed finite, so the layer is not known.\nLower the learning rate, or clip the "
    "gradients. A replay is exact with deterministic=True, on data that comes in the same order."
)


class DeviceCall(NamedTuple):
    """A chunk's batches from `start` to `stop`, and the place in the run at which they begin."""

    loop: CompiledLoop
    chunk: Chunk
    start: int
    stop: int
    step: int
    epoch: int
    batch: int


class _StepSpan(NamedTuple):
    """Some steps of one epoch, whose data was not kept."""

    step: int
    batch: int
    steps: int


class Rewind:
    """A copy of an earlier state, and the calls that have been made since."""

    def __init__(self, runner: Runner[Program], feed: Feed) -> None:
        self._program, self._loops, self._feed = runner.program, runner.training, feed
        self._placement = runner.program.placement
        frozen = self._program.frozen
        self._snapshot = functools.partial(fixed_weights.copied, frozen, self._placement.snapshot)
        self._restore = functools.partial(fixed_weights.copied, frozen, self._placement.restore)
        self._due = 0.0
        self._copy: TrainState | None
        self._start(None)

    def is_due(self) -> bool:
        """Whether it is time for a new copy. Collective."""
        return self._placement.hosts.all(time.perf_counter() >= self._due)

    def renew(self, state: TrainState) -> TrainState:
        """Start from a new copy of a healthy state, and give that copy."""
        self._start(None)
        began = time.perf_counter()
        self._copy = copy = self._snapshot(state)
        self._due = began + (time.perf_counter() - began) * _PATIENCE
        return copy

    def restart(self, state: TrainState) -> None:
        """Start from a handler's state. A small one stays on the device, in place of a copy."""
        room = memory.capacity(self._placement.devices[0]) or 0
        if sum(leaf.nbytes for leaf in jax.tree.leaves(state)) > room // 20:
            self.renew(state)
        else:
            self._start(state)

    def _start(self, state: TrainState | None) -> None:
        self._copy = state
        self._kept_bytes = 0
        self._spans: dict[int, _StepSpan] = {}
        self._calls: collections.deque[DeviceCall] = collections.deque()

    def note(self, call: DeviceCall) -> None:
        """Note a call. The last two, whose health may still be unknown, always keep their data."""
        calls = self._calls
        self._kept_bytes += 0 if calls and calls[-1].chunk is call.chunk else call.chunk.own_bytes
        calls.append(call)
        while self._kept_bytes > _KEPT_BYTES and len(calls) > 2:
            old = calls.popleft()
            self._kept_bytes -= 0 if calls[0].chunk is old.chunk else old.chunk.own_bytes
            span = self._spans.get(old.epoch, _StepSpan(old.step, old.batch, 0))
            self._spans[old.epoch] = span._replace(steps=span.steps + old.stop - old.start)

    def diverged(self, failed: DeviceCall) -> DivergenceError:
        """The error for a call that was not healthy."""
        placement = self._placement
        state, call, missing_steps = self._before(failed)
        loop, chunk, good, stop = call.loop, call.chunk, call.start, call.stop
        # Bisect for the first bad step: `state` is good at `good`, and one before `stop` is not.
        while stop - good > 1:
            middle = (good + stop) // 2
            after, _, end, healthy = loop(self._restore(state), None, chunk, good, middle)
            if healthy:
                state, good = self._snapshot(after), middle
            else:
                stop = end
            del after  # The device may have room for one state only.
        repeats = not loop(self._restore(state), None, chunk, good, good + 1).healthy
        state = self._restore(state)
        step, batch = (first + good - call.start for first in (call.step, call.batch))
        where = f"step {step} (epoch {call.epoch + 1}, batch {batch})"
        if not repeats:
            layer, cause = None, _NOT_REPEATED
            where = f"{where} or up to {good - call.start} before" if good > call.start else where
        else:
            local, seen = placement.release((state, self._loops.batch(state, chunk, good)))
            layer, cause = self._program.diagnose(local, *seen)
        return DivergenceError(
            f"training diverged at {where}: {cause}",
            caveat=self._caveat(missing_steps),
            step=step,
            layer=layer,
            state=placement.release(at_position(state, self._program, call.epoch, batch)),
        )

    def _caveat(self, missing_steps: int) -> str:
        if missing_steps:
            return f"\nIt lacks {missing_steps:,} steps, whose batches the data did not give again."
        if self._spans and pipeline(self._feed.dataset).host_code:
            steps = sum(span.steps for span in self._spans.values())
            return f"\nIt was replayed on {steps:,} batches that were read again, and may differ."
        return ""

    def _before(self, failed: DeviceCall) -> tuple[TrainState, DeviceCall, int]:
        """Replay up to the failed call, or up to an earlier one if that fails in the replay.

        Gives a snapshot from before that call, the call, and how many steps could not be replayed.
        """
        while True:
            assert self._copy
            state = self._restore(self._copy)
            missing_steps = 0
            with contextlib.closing(self._replayed(state)) as calls:
                for call in calls:
                    state = state if call.batch else self._program.end_epoch(state)
                    missing_steps += call.step - int(np.array(state.step))
                    state = state.replace(step=self._placement.place(np.int32(call.step)))
                    if call.step >= failed.step:
                        return self._snapshot(state), call, missing_steps
                    state, _, _, healthy = call.loop(state, None, call.chunk, call.start, call.stop)
                    if not healthy:
                        failed = call
                        break

    def _replayed(self, like: TrainState) -> Generator[DeviceCall, None, None]:
        for epoch, span in self._spans.items():
            # A source that cannot give its batches again must not hide the divergence.
            with contextlib.suppress(Exception), self._feed.epoch(epoch, span.batch) as chunks:
                yield from self._of_span(like, chunks, epoch, span)
        yield from self._calls

    def _of_span(
        self, like: TrainState, chunks: Iterator[Chunk], epoch: int, span: _StepSpan
    ) -> Iterator[DeviceCall]:
        done = 0
        while done < span.steps and (chunk := next(chunks, None)):
            stop = min(chunk.stop, chunk.start + span.steps - done)
            position = span.step + done, epoch, span.batch + done
            yield DeviceCall(self._loops.compiled(like, chunk), chunk, chunk.start, stop, *position)
            done += stop - chunk.start


def at_position(state: TrainState, program: Program, epoch: int, batch: int) -> TrainState:
    """A state that says where in the data it stands."""
    placed = program.placement.place((np.int32(epoch), np.int32(batch)))
    return state.replace(epoch=placed[0], batch=placed[1])
