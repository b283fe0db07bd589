"""One fold's arrays on the device, and each trial's batch order."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import TypeVar, cast

import jax
import numpy as np

from axonal.codecs.encoding import schema_of
from axonal.data import Batch
from axonal.data.dataset import pipeline
from axonal.nn import Weights
from axonal.nn.execution import fit_scalers, sharing
from axonal.nn.host_arrays import HostArray
from axonal.train import totals as sums
from axonal.train.loop.device_loop import form_of
from axonal.train.loop.evaluation import final_logs
from axonal.train.loop.feed import Chunk, Feed
from axonal.train.loop.resident_data import ResidentData
from axonal.train.preflight.stage import checked_feed, validation_feed
from axonal.train.state import TrainState, for_program
from axonal.train.studies.epochs import BatchIndices, EpochInputs, EpochLoop, EpochOutputs
from axonal.train.studies.trial import Trial
from axonal.train.totals import Logs, Statistics
from axonal.train.trainer import program_of, runner_of

T = TypeVar("T")

# A longer epoch does not fit one call, and gains nothing from it. The key is `runs_ahead`.
_MOST_IDS = {False: 1 << 16, True: 1 << 20}
_MOST_VALUES = {False: 1 << 30, True: 1 << 35}


class FoldRunner:
    """Serves the members whose trainers share a program, on one fold."""

    def __init__(self, trial: Trial, placed: ResidentData) -> None:
        self._runner = runner_of(trial.trainer)
        self.program = program = self._runner.program
        self._keeps_weights = trial.options.patience is not None
        self._training = checked_feed(program, trial.training, placed, trains=True)
        self._validation = validation_feed(program, trial.validation, trial.training, placed)
        # Consecutive trials often share a seed, so its first weights and its order are kept.
        self._last_weights: tuple[int | None, Weights | None] = None, None
        self._last_order: tuple[Hashable, list[BatchIndices]] = None, []
        if fit_scalers.scalers(program.model.graph):
            weights = (trial.state or self._first_state(trial)).weights
            self._training.read_for(weights)
            self._validation.read_for(weights)

    @cached_property
    def is_fused(self) -> bool:
        """Whether its epochs run in the study's own loop. Otherwise a member goes through `fit`."""
        placement, feeds = self.program.placement, (self._training, self._validation)
        if placement.mesh or placement.hosts.count > 1 or not all(feed.arrays for feed in feeds):
            return False
        ids, _ = _one_epoch(self._training)[0]
        if ids.size > _MOST_IDS[placement.runs_ahead]:
            return False
        return len(ids) * self.loop.step_values <= _MOST_VALUES[placement.runs_ahead]

    @property
    def arrays(self) -> tuple[Batch, Batch]:
        """The training and the validation data on the device."""
        return self._chunks[0][0].arrays, self._chunks[1][0].arrays

    @cached_property
    def form(self) -> Hashable:
        """Equal for runners of one program that the same compiled loop serves."""
        chunks = [chunk for part in self._chunks for chunk in part]
        reading = tuple((chunk.gather, chunk.augmentations) for chunk in chunks)
        data = [[chunk.data for chunk in part] for part in self._chunks]
        return form_of(data), reading, self._keeps_weights

    @cached_property
    def key(self) -> sharing.Key | None:
        """Equal for runners of any program and study that the same compiled loop serves."""
        loops = self._runner.training, self._runner.evaluation
        keys = [loop.key(chunks[0]) for loop, chunks in zip(loops, self._chunks, strict=True)]
        return sharing.joined(keys, EpochLoop, self.form)

    @cached_property
    def loop(self) -> EpochLoop:
        """The traced loop."""
        state = self.program.abstract_state
        return self._shared(
            EpochLoop, lambda: EpochLoop.of(self._runner, state, self._chunks, self._keeps_weights)
        )

    def compiled(self, inputs: EpochInputs, width: int) -> jax.stages.Compiled:
        """The loop for a group of so many members."""
        return self._shared(width, lambda: self.loop.compile(self.arrays, inputs, width))

    def _shared(self, what: Hashable, make: Callable[[], T]) -> T:
        loops = self._runner.study_loops
        if (self.form, what) not in loops:
            loops[self.form, what] = sharing.shared(sharing.joined([self.key], what), make)
        return cast(T, loops[self.form, what])

    @property
    def room(self) -> int:
        """The most epochs in a call."""
        chunk = self._chunks[0][0]
        return min(self.loop.room, len(chunk.ids) // chunk.stop)

    def begin(self, trial: Trial) -> None:
        """Give a member its first state, as `fit` would."""
        if trial.state is None:
            trial.state = self._first_state(trial)

    def _first_state(self, trial: Trial) -> TrainState:
        seed, weights = self._last_weights
        is_same = seed == trial.seed and trial.first_weights is None
        state = trial.trainer.init(trial.seed, weights) if is_same else trial.first_state()
        schema = schema_of(trial.data.training.encoding)
        state = self.program.with_scalers(for_program(state), self._training.host_batches, schema)
        state = self.program.placement.snapshot(state)
        self._last_weights = trial.seed, state.weights if trial.first_weights is None else None
        return state

    def inputs(self, trial: Trial, epochs: int) -> EpochInputs:
        """A member's next epochs."""
        assert trial.state
        span = trial.seed, trial.epoch, epochs
        if self._last_order[0] != span:
            self._last_order = span, self._orders(trial, max(epochs, 1))
        validation = [BatchIndices(c.ids, c.rows, np.int32(c.stop)) for c in self._chunks[1]]
        numbers = program_of(trial.trainer).numbers
        return EpochInputs(numbers, trial.state, self._last_order[1], validation, np.int32(epochs))

    def logs(self, outputs: EpochOutputs, epochs: int, warned: set[str]) -> Iterator[Logs]:
        """The logs of each epoch of a call."""
        records = outputs.records
        both = (sums.read_each(totals, epochs) for totals in (records.training, records.validation))
        for epoch, (trained, measured) in enumerate(zip(*both, strict=True)):
            scores = final_logs(self.program, self._with_samples(measured, outputs, epoch), warned)
            validation = {f"val_{name}": value for name, value in scores.items()}
            yield final_logs(self.program, trained, warned) | validation

    def _with_samples(self, measured: Statistics, outputs: EpochOutputs, epoch: int) -> Statistics:
        collected = sums.Collected()
        for samples, chunk in zip(outputs.records.samples, self._chunks[1], strict=True):
            if samples:
                collected.add(jax.tree.map(lambda x: x[epoch], samples), 0, chunk.stop)
        return collected.joined(measured)

    def _orders(self, trial: Trial, epochs: int) -> list[BatchIndices]:
        resident = pipeline(trial.training).resident()
        assert resident
        epoch_numbers = range(trial.epoch, trial.epoch + epochs)
        batched = [self._training.batched(resident.order(epoch)) for epoch in epoch_numbers]
        parts = []
        for chunk, by_epoch in zip(self._chunks[0], zip(*batched, strict=True), strict=True):
            ids, rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *by_epoch)
            whole = self._training.chunk(ids, rows, len(chunk.ids))
            parts.append(BatchIndices(whole.ids, whole.rows, np.int32(chunk.stop)))
        return parts

    @cached_property
    def _chunks(self) -> tuple[list[Chunk], list[Chunk]]:
        """One epoch of each dataset, on the host, in arrays with the room that a call has."""
        training, validation = _one_epoch(self._training), _one_epoch(self._validation)
        room = max(1, _MOST_IDS[self.program.placement.runs_ahead] // training[0][0].shape[1])
        return (
            [self._training.chunk(ids, rows, room) for ids, rows in training],
            [
                self._validation.chunk(ids, rows, 1 << max(len(ids) - 1, 15).bit_length())
                for ids, rows in validation
            ],
        )


def _one_epoch(feed: Feed) -> list[tuple[HostArray, HostArray | None]]:
    assert feed.resident
    return feed.batched(feed.resident.order(0))
