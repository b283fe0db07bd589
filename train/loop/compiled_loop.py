"""A compiled device loop as the host uses it: sending steps, and receiving how they went."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from axonal.train import fixed_weights
from axonal.train.loop.feed import Chunk
from axonal.train.selection import Frozen
from axonal.train.state import AnyWeights, TrainState
from axonal.train.step.lifting import OptimizerConstants
from axonal.train.totals import Totals

CALL_SECONDS = 0.5
"""How long a call should last: short enough for Ctrl-C and the bar, long enough to cost nothing."""

BLOCK_STEPS = 32

Carried: TypeAlias = TrainState | AnyWeights
"""What a loop works on: the state in training, and the weights in evaluation."""


class PendingCall(NamedTuple):
    """A call that the device may still be working on. `status` is as in `DeviceLoops.loop`."""

    state: Carried
    totals: Totals
    status: Array
    start: int
    began: float


class CallResult(NamedTuple):
    """The result of a call. If a step was not healthy, `stop` follows it and the rest is void."""

    state: Carried
    totals: Totals
    stop: int
    healthy: bool


@dataclasses.dataclass
class CompiledLoop:
    """The loop for chunks of one form.

    Attributes:
        function: Runs all of a call's steps if it `loops`, and otherwise one.
        block: Runs `BLOCK_STEPS` of them.
        checks_each_step: Whether the host looks for a failure between single steps.
        frozen: What the functions take apart from the state, and do not consume.
        numbers: The optimizer's constants. As arguments, they let other programs share the code.
    """

    function: Callable[..., Any]
    empty_totals: Callable[[], Totals]
    loops: bool = True
    block: Callable[..., Any] | None = None
    checks_each_step: bool = False
    frozen: Frozen = dataclasses.field(default_factory=Frozen)
    numbers: OptimizerConstants = ()
    steps_per_call: int = 1

    @functools.cached_property
    def parts(self) -> set[str]:
        """The keys of its totals."""
        return set(self.empty_totals())

    def steps_in(self, seconds: float) -> int:
        """About how many steps take this long."""
        return max(1, int(self.steps_per_call * seconds / CALL_SECONDS))

    def __call__(
        self, state: Carried, totals: Totals | None, chunk: Chunk, start: int, stop: int
    ) -> CallResult:
        """Run the chunk's batches from `start` to `stop`. In training, this consumes the state."""
        return self.receive(self.send(state, totals, chunk, start, stop))

    def send(
        self, state: Carried, totals: Totals | None, chunk: Chunk, start: int, stop: int
    ) -> PendingCall:
        """Begin a call, without waiting for it."""
        began = time.perf_counter()
        if not (totals and totals.keys() >= self.parts):
            totals = self.empty_totals() | (totals or {})  # A checkpoint may hold only the sums.
        status: Any = np.array([start, stop, True], np.int32)
        functions = [self.function] * (1 if self.loops else stop - start)
        if self.block:
            blocks, rest = divmod(stop - start, BLOCK_STEPS)
            functions = [self.block] * blocks + [self.function] * rest
        state, fixed = fixed_weights.split(self.frozen, state)
        for function in functions:
            previous_status = status
            new_state, totals, status = function(
                self.numbers, state, fixed, totals, chunk.data, status
            )
            state = state if new_state is None else new_state
            # Read the previous step's status, not this one's, so that the device stays busy.
            if self.checks_each_step and not np.asarray(previous_status)[2]:
                break
        return PendingCall(fixed_weights.joined(state, fixed), totals, status, start, began)

    def receive(self, pending: PendingCall) -> CallResult:
        """Wait for a call, and choose the length of the next ones by its time."""
        stop, _, healthy = np.asarray(pending.status).tolist()
        seconds = time.perf_counter() - pending.began
        # The fixed cost of a call makes a short call's steps look slow. So the next call gets
        # fewer steps only if this one really took too long.
        steps = max(1, int(CALL_SECONDS / seconds * max(stop - pending.start, 1)))
        if steps > self.steps_per_call or seconds > CALL_SECONDS:
            self.steps_per_call = steps
        return CallResult(pending.state, pending.totals, stop, bool(healthy))
