"""Deciding whether a call of `fit` may go on from a directory's checkpoints, and from which."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from axonal.codecs import compare
from axonal.codecs.encoding import schema_of
from axonal.core.errors import CheckpointError, listing, warn
from axonal.data.dataset import pipeline
from axonal.identity import facts as saved_facts
from axonal.identity.differences import Difference, differences, table, weakly_compared
from axonal.identity.facts import Facts, describe
from axonal.train import first_weights
from axonal.train.checkpoints import reading, released
from axonal.train.checkpoints.reading import Verified
from axonal.train.checkpoints.store import Manifest
from axonal.train.events.handler import Handler
from axonal.train.experiment import Experiment, describe_data
from axonal.train.handlers.steering import AverageWeights, EarlyStopping, ReduceOnPlateau, StepLimit
from axonal.train.loop.feed import Feed
from axonal.train.loop.stream_log import StreamLog
from axonal.train.progress import Progress
from axonal.train.provenance import BatchOrder, Provenance
from axonal.train.state import TrainState, provenance_of
from axonal.train.step.program import Program

_DATA, _VALIDATION, _FIRST_STEP = "data", "validation data", "first step"
_STEERING = AverageWeights, EarlyStopping, ReduceOnPlateau, StepLimit


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """What a call of `fit` may change in an unfinished run: its length, rate and handlers."""

    epochs: int
    step_limit: int | None
    facts: Facts

    @classmethod
    def of(cls, epochs: int, rate: Facts, handlers: Mapping[str, Handler]) -> "FitOptions":
        steering = {name: h for name, h in handlers.items() if isinstance(h, _STEERING)}
        limits = [handler.steps for handler in steering.values() if isinstance(handler, StepLimit)]
        facts = {f"handler {name}": describe(handler) for name, handler in steering.items()}
        return cls(epochs, min(limits, default=None), rate | facts)

    def is_finished_at(self, checkpoint: Manifest) -> bool:
        """Whether a call with these options has nothing to train after this checkpoint."""
        at_limit = self.step_limit and checkpoint["step"] >= self.step_limit
        stopped = checkpoint["finished"] or (at_limit and not checkpoint["in_epoch"])
        return bool(stopped or checkpoint["epoch"] >= self.epochs)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"facts": saved_facts.to_json(self.facts)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "FitOptions":
        return cls(saved["epochs"], saved["step_limit"], saved_facts.from_json(saved["facts"]))


class RunIdentity:
    """All that tells the run of one call of `fit` from others. Its checkpoints hold it."""

    def __init__(
        self,
        program: Program,
        first: TrainState,
        feeds: tuple[Feed, Feed | None],
        epochs: int,
        handlers: Mapping[str, Handler],
        *,
        is_drawn: bool,
    ) -> None:
        """`is_drawn` says that the first weights came from the seed. Collective."""
        self._program = program
        training, validation = feeds
        self._datasets = training.dataset, validation.dataset if validation else None
        start = {"seed": describe(first.seed), _FIRST_STEP: describe(int(first.step))}
        experiment = Experiment.of(program, first, *self._datasets, is_drawn=is_drawn)
        self._experiment = experiment.with_facts(start | describe_data(*self._datasets))
        # The options of earlier calls of `fit` that have finished, and last those of this call.
        self._options = [FitOptions.of(epochs, experiment.rate, handlers)]
        logs = {_DATA: training.log, _VALIDATION: validation.log if validation else None}
        self._logs: dict[str, StreamLog] = {name: log for name, log in logs.items() if log}

    def to_json(self, progress: Progress) -> dict[str, Any]:
        """The manifest's keys for a checkpoint at this point of the run."""
        log = self._logs.get(_DATA)
        return {
            "experiment": self._experiment.to_json(),
            "calls": [options.to_json() for options in self._options],
            "streams": {name: log.to_json() for name, log in self._logs.items()},
            "order": log.order_at(progress.epoch, progress.batch) if log else None,
        }

    def choose(self, newest: Verified, first: TrainState) -> Verified | None:
        """The checkpoint to go on from, or None to begin the same run again. Collective.

        Nothing on the disk changes.

        Raises:
            CheckpointError: If the checkpoints are those of another experiment.
        """
        manifest = newest.manifest
        fix = "Read it with encoding=train.checkpoint_weights(directory).encoding."
        trained = schema_of(Provenance.from_json(manifest).encoding)
        compare.check(trained, schema_of(self._datasets[0].encoding), "this data", fix)
        # The facts come first, since a change in them explains many changed leaves.
        leaves = reading.differing_leaves(manifest, first)
        if "experiment" not in manifest:
            rows = released.differences(manifest, self._program, *self._datasets) + leaves
            self._refuse(newest, rows or self._differing_start(newest, first))
            return newest
        saved = Experiment.from_json(manifest["experiment"])
        rows = self._differing_experiment(saved, manifest["run"], first)
        if leaves and not rows:  # A schedule has a state of its own, which a constant rate lacks.
            rows = differences(saved.rate, self._experiment.rate)
        self._refuse(newest, rows + leaves)
        self._check_options(newest)
        if self._check_streams(newest):
            return newest
        return self._epoch_start(newest, first)

    def _differing_experiment(
        self, saved: Experiment, run_id: str, first: TrainState
    ) -> list[Difference]:
        if (provenance := provenance_of(first)) and provenance.run_id == run_id:
            # `state=` is from this very run, and so says nothing of how that began.
            current = self._experiment.with_facts({_FIRST_STEP: saved.facts[_FIRST_STEP]})
            self._experiment = dataclasses.replace(saved, facts=current.facts, rate=current.rate)
        rows = self._experiment.differences(saved)
        if not rows and (names := weakly_compared(saved.facts, self._experiment.facts)):
            warn(
                f"The checkpoint is from other versions of Python and the libraries, so your code "
                f"in {listing(names)} was compared only by the values that it uses.\n"
                "If you have changed what it computes, choose another directory."
            )
        return rows

    def _differing_start(
        self, released_checkpoint: Verified, first: TrainState
    ) -> list[Difference]:
        """What an older checkpoint's arrays show of its start: the seed and the frozen weights."""
        names = {f"params.{layer}.{name}" for layer, name in self._program.frozen.params}
        frozen = first_weights.Sketches()
        rows = []
        for name, array in released_checkpoint.leaves({"key", *(f"weights.{n}" for n in names)}):
            if name != "key":
                frozen[name.removeprefix("weights.")] = first_weights.sketch(array)
            elif (seed := first.replace(key=array).seed) != first.seed:
                rows.append(Difference("seed", str(seed), str(first.seed)))
        return rows + first_weights.differences(frozen, self._experiment.weights)

    def _check_options(self, newest: Verified) -> None:
        """Refuse to hand back a finished run, unless it was trained with these options."""
        manifest, current = newest.manifest, self._options[-1]
        saved = list(map(FitOptions.from_json, manifest["calls"]))
        if not current.is_finished_at(manifest):
            self._options = [*(old for old in saved if old.is_finished_at(manifest)), current]
            return
        self._options = saved
        # A script may train in several calls, each with more epochs. It makes them all again.
        same_length = (old for old in saved if old.epochs == current.epochs)
        if any(not differences(old.facts, current.facts) for old in same_length):
            return
        rows = differences(saved[-1].facts, current.facts)
        if (begun := manifest["epoch"] + manifest["in_epoch"]) > current.epochs:
            rows.append(Difference("epochs", str(begun), str(current.epochs)))
        self._refuse(newest, rows, "a finished run with other settings")

    def _check_streams(self, newest: Verified) -> bool:
        """Refuse streams with other rows. Return whether the epoch can go on where it stopped."""
        manifest, hosts = newest.manifest, self._program.placement.hosts
        self._check_rows(newest, _VALIDATION)
        epoch, batch = manifest["epoch"], manifest["batch"]
        training, log = self._datasets[0], self._logs.get(_DATA)
        is_over = manifest["stop_epoch"] or self._options[-1].is_finished_at(manifest)
        if not (log and manifest["order"]) or is_over or batch == training.steps:
            self._check_rows(newest, _DATA)
            return True
        order = BatchOrder(*manifest["order"])
        # In the first pass, the same batches so far are all the data that the run has seen.
        is_first_pass = manifest["streams"][_DATA].get("epoch") == epoch
        if is_first_pass and hosts.all(log.skip(epoch, batch) == order):
            return True
        self._check_rows(newest, _DATA)
        return pipeline(training).source.is_iid or hosts.all(order.matches(log.skip(epoch, batch)))

    def _check_rows(self, newest: Verified, name: str) -> None:
        if log := self._logs.get(name):
            saved = newest.manifest["streams"][name]
            difference = log.difference(saved)
            if not self._program.placement.hosts.all(difference is None):
                self._refuse(newest, [Difference(name, "as it was", difference or "other rows")])
            log.restore(saved)

    def _epoch_start(self, newest: Verified, first: TrainState) -> Verified | None:
        """Where to go back to, since the batches that are left of the epoch are not known."""
        manifest, directory = newest.manifest, newest.folder.parent
        problem = "gives its batches in another order than when the checkpoint was written"
        earlier = reading.newest(directory, between_epochs=True)
        is_first_epoch = (manifest["epoch"], 0) == (int(first.epoch), int(first.batch))
        # A stream of unknown length may be endless, and its one epoch all the work so far.
        if not (earlier or (is_first_epoch and self._datasets[0].steps)):
            raise CheckpointError(
                f"the data {problem}, so the run in {directory} cannot go on within epoch "
                f"{manifest['epoch'] + 1}: some rows would be trained twice, and others never.\n"
                "If its batches are independent random draws, say so with "
                "data.from_generator(function, iid=True).\n"
                f"Otherwise seed its order. {self._starting_anew(directory)}"
            )
        streams = earlier.manifest.get("streams", {}) if earlier else {}
        for name, log in self._logs.items():
            log.restore(streams.get(name, {}))
        step = earlier.manifest["step"] if earlier else int(first.step)
        warn(
            f"The data {problem}. So that no row is trained twice or left out, the run goes back "
            f"from step {manifest['step']} to step {step}, where an epoch began."
        )
        return earlier

    def _refuse(
        self, newest: Verified, rows: Sequence[Difference], what: str = "another run"
    ) -> None:
        directory = newest.folder.parent
        if rows:
            raise CheckpointError(
                f"{directory} holds {what}, so this one cannot resume from it\n\n"
                f"{table(rows, 'checkpoint', 'this run')}\n\n"
                f"Undo the change to resume. {self._starting_anew(directory)}"
            )

    def _starting_anew(self, directory: Path) -> str:
        call = f"train.checkpoint_weights({str(directory)!r}"
        option = f"state={call}, like=state)" if self._program.is_custom else f"weights={call})"
        return (
            "For a new run, choose another directory.\n"
            f"To start it from these weights, pass {option}."
        )
