"""Members that train in the same calls: one on a CPU, and on an accelerator as many as fit."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from axonal.core.hardware import memory
from axonal.core.hardware.mesh import is_key
from axonal.train.loop.compiled_loop import CALL_SECONDS
from axonal.train.studies.epochs import EpochOutputs
from axonal.train.studies.fold_runner import FoldRunner
from axonal.train.studies.trial import Trial

Entry = tuple[Trial, FoldRunner]

# A group's arguments cross to the device and back in each call, which must stay a small part of it.
_MOST_MEMBERS, _MOST_CARRIED_BYTES, _MOST_OF_DEVICE = 256, 256 << 20, 1 / 2


def width_for(entries: Sequence[Entry]) -> int:
    """How many members to train under one `vmap`. All of these share a loop."""
    trial, runner = entries[0]
    placement = runner.program.placement
    # With `deterministic`, a member's bits must not depend on which others are left to train.
    if not placement.runs_ahead or placement.deterministic or len(entries) == 1:
        return 1
    runner.begin(trial)
    inputs = runner.inputs(trial, 1)
    input_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(inputs))
    most = min(_MOST_MEMBERS, _MOST_CARRIED_BYTES // input_bytes)
    if room := memory.capacity(placement.devices[0]):
        data_bytes = sum({id(x): x.nbytes for x in jax.tree.leaves(runner.arrays)}.values())
        # The arguments, the results and a copy; and at most every value that a step makes.
        step_bytes = runner.loop.step_values * runner.program.precision.full.itemsize
        member_bytes = 3 * input_bytes + step_bytes
        most = min(most, int((_MOST_OF_DEVICE * room - data_bytes) // member_bytes))
    groups = -(-len(entries) // max(most, 1))
    return -(-len(entries) // groups)


class TrialGroup:
    """Trains its members up to an epoch, a call at a time."""

    def __init__(self, entries: Sequence[Entry], width: int, until: int, pace: list[int]) -> None:
        """`pace[0]` is the number of epochs in a call. The groups of a loop share and update it."""
        self._entries, self._width, self._until, self._pace = list(entries), width, until, pace
        self._epochs: list[int] = []

    @property
    def goes_on(self) -> bool:
        """Whether a member has epochs left."""
        return any(trial.epochs_ahead(self._until) > 0 for trial, _ in self._entries)

    def call(self) -> Callable[[], EpochOutputs]:
        """The next call, for any thread to make."""
        entries = [entry for entry in self._entries if entry[0].epochs_ahead(self._until) > 0]
        self._entries, self._epochs = entries, []
        all_inputs = []
        for trial, runner in entries:
            runner.begin(trial)
            self._epochs.append(min(trial.epochs_ahead(self._until), runner.room, self._pace[0]))
            all_inputs.append(runner.inputs(trial, self._epochs[-1]))
        runner, inputs = entries[0][1], all_inputs[0]
        compiled, arrays = runner.compiled(inputs, self._width), runner.arrays
        if self._width > 1:
            idle = [inputs._replace(epochs=np.int32(0))] * (self._width - len(all_inputs))
            inputs = jax.tree.map(_stacked, *all_inputs, *idle)

        def run() -> EpochOutputs:
            began = time.perf_counter()
            with runner.program.precision.scope():  # 64-bit mode is per thread.
                outputs: EpochOutputs = jax.tree.map(_on_host, compiled(arrays, inputs))
            seconds = (time.perf_counter() - began) / max(self._epochs)
            self._pace[0] = max(1, int(CALL_SECONDS / seconds))
            return outputs

        return run

    def receive(self, result: EpochOutputs, warned: set[str]) -> tuple[list[Trial], list[Trial]]:
        """Record a call. Gives the members that it advanced, and those that it failed."""
        advanced, failed = [], []
        for index, ((trial, runner), epochs) in enumerate(
            zip(self._entries, self._epochs, strict=True)
        ):
            outputs = _item(result, index) if self._width > 1 else result
            if not outputs.healthy:
                failed.append(trial)
                continue
            for epoch, logs in enumerate(runner.logs(outputs, epochs, warned)):
                trial.record(logs, lambda: _item(outputs.records.weights, epoch))  # noqa: B023
            trial.pause(outputs.state)
            advanced.append(trial)
        self._entries = [entry for entry in self._entries if entry[0] not in failed]
        return advanced, failed


def _item(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index] if is_key(x) else np.array(x[index]), tree)


def _stacked(*leaves: Any) -> Any:
    return jnp.stack(leaves) if is_key(leaves[0]) else np.stack(leaves)


def _on_host(leaf: Any) -> Any:
    return leaf if is_key(leaf) else np.asarray(leaf)
