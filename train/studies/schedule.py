"""Training a study's members up to an epoch: which go together, and on which thread.

All Python runs in the caller's thread. The others only wait for the device, so a CPU's cores train
some members while the next ones are made ready.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import jax

from axonal.core.errors import DivergenceError
from axonal.core.hardware import memory
from axonal.train.events.event import Event
from axonal.train.loop.resident_data import ResidentData
from axonal.train.state import for_program
from axonal.train.studies.epochs import EpochOutputs
from axonal.train.studies.fold_runner import FoldRunner
from axonal.train.studies.groups import Entry, TrialGroup, width_for
from axonal.train.studies.trial import Trial
from axonal.train.trainer import program_of, runner_of


class Schedule:
    """Trains members. `advanced` is called with each member after every call that trained it."""

    def __init__(self, advanced: Callable[[Trial], None]) -> None:
        self._advanced = advanced
        self._placed: dict[Hashable, ResidentData] = {}
        self._warned: set[str] = set()

    def train(self, trials: Sequence[Trial], until: int) -> None:
        """Go on until each has completed so many epochs, has stopped early or has diverged."""
        programs: dict[Hashable, list[Trial]] = {}
        for trial in trials:
            if trial.epochs_ahead(until) > 0:
                program = program_of(trial.trainer)
                programs.setdefault(program.key(trains=True) or id(program), []).append(trial)
        for alike in programs.values():
            program = program_of(alike[0].trainer)
            if not program.key(trains=True):
                alike[0].remake()
            runner_of(alike[0].trainer).refresh(alike[0].training.augmentations)
            with program.precision.scope():
                self._of_one_program(sorted(alike, key=lambda t: (t.fold, t.seed)), until)

    def _of_one_program(self, trials: Sequence[Trial], until: int) -> None:
        placement = program_of(trials[0].trainer).placement
        placed = self._placed.setdefault(placement.key, ResidentData(placement))
        runners: dict[int, FoldRunner] = {}
        loops: dict[Hashable, list[Entry]] = {}
        alone = []
        for trial in trials:
            runner = runners[trial.fold] = runners.get(trial.fold) or FoldRunner(trial, placed)
            if runner.is_fused:
                # Under `vmap`, the members of a group read the same arrays.
                arrays = map(id, jax.tree.leaves(runner.arrays)) if placement.runs_ahead else ()
                loops.setdefault((runner.form, *arrays), []).append((trial, runner))
            else:
                alone.append(trial)
        threads = 1 if placement.runs_ahead else _cores()
        advice = "Use a smaller batch_size, or see what fit says of one member."
        with memory.explaining(placement.devices[0], lambda: advice):
            groups = (group for entries in loops.values() for group in _groups(entries, until))
            failed = self._in_parallel(groups, threads)
        # `fit` goes through a call that failed again, and finds the step and the layer.
        for trial in [*failed, *alone]:
            self._by_fit(trial, until)

    def _in_parallel(self, groups: Iterator[TrialGroup], threads: int) -> list[Trial]:
        running: dict[Future[EpochOutputs], TrialGroup] = {}
        failed: list[Trial] = []
        pool = ThreadPoolExecutor(threads, "axonal-search")
        try:
            while True:
                while len(running) <= threads and (group := next(groups, None)):
                    running[pool.submit(group.call())] = group
                if not running:
                    return failed
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    group = running.pop(future)
                    advanced, unhealthy = group.receive(future.result(), self._warned)
                    failed += unhealthy
                    if group.goes_on:
                        running[pool.submit(group.call())] = group
                    for trial in advanced:
                        self._advanced(trial)
        finally:
            pool.shutdown(cancel_futures=True)

    def _by_fit(self, trial: Trial, until: int) -> None:
        def record(event: Event) -> None:
            trial.record(dict(event.logs), lambda: event.weights)
            if trial.epochs_ahead(trial.options.epochs) <= 0:
                event.stop_run()
            self._advanced(trial)

        trainer, state = trial.trainer, trial.state or for_program(trial.first_state())
        trial.state = None  # Until the run is over, no state goes with the history.
        try:
            run = trainer.fit(
                trial.training,
                until,
                validation=trial.validation,
                handlers=[record],
                seed=trial.seed,
                state=state,
                progress=False,
            )
            trial.pause(program_of(trainer).placement.snapshot(run.state))
        except DivergenceError as error:
            trial.fail(error)
        self._advanced(trial)


def _groups(entries: list[Entry], until: int) -> Iterator[TrialGroup]:
    width, pace = width_for(entries), [1]
    for first in range(0, len(entries), width):
        yield TrialGroup(entries[first : first + width], width, until, pace)


def _cores() -> int:
    usable = getattr(os, "sched_getaffinity", None)
    return len(usable(0)) if usable else os.cpu_count() or 1
