"""The tuner: it times candidate plans on this machine, and keeps the best that is right."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from axonal import data
from axonal.core.errors import AxonalError, ConfigError, brief
from axonal.core.options import is_number
from axonal.core.report import Report, Table
from axonal.data import Batch
from axonal.nn import Plan
from axonal.nn.execution import fit_scalers
from axonal.nn.execution.lowering import lower
from axonal.nn.execution.tolerances import difference, rounding, tolerance
from axonal.nn.execution.xla import Compiled
from axonal.nn.layers.recurrent import Recurrent
from axonal.nn.microbatches import microbatch_size
from axonal.train.loop.feed import Feed
from axonal.train.objective.batch_check import by_row
from axonal.train.reports import sample_batches
from axonal.train.state import TrainState
from axonal.train.step.gradient import combine
from axonal.train.trainer import Trainer, program_of, runner_of

# A candidate must win by more than timings vary, or tuning twice would give two answers.
_MARGIN = 0.97
_CALLS, _CALL_SECONDS, _STEPS = 3, 0.1, 4096
# Rounding can tip a few values over a ReLU's or a pool's edge, which changes their gradients whole.
_GRADIENT_GAP = 2e-3


@dataclasses.dataclass(frozen=True)
class _PlanTrial:
    label: str
    plan: Plan
    seconds: float = math.inf
    problem: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class _Trials(Report):
    trials: Sequence[_PlanTrial]
    best: _PlanTrial
    title: str

    def table(self) -> Table:
        reference = self.trials[0].seconds
        rows = [
            (t.label, "", "", t.problem)
            if t.problem
            else (
                t.label,
                f"{t.seconds * 1e6:,.0f}",
                f"{reference / t.seconds:.2f}x",
                "best" * (t is self.best),
            )
            for t in self.trials
        ]
        return Table(self.title, ("Candidate", "us per step", "Speed", "Result"), rows)


def tune(
    trainer: Trainer,
    batch_size: int,
    *,
    seconds: float = 60.0,
    candidates: Sequence[Plan] | None = None,
    sizes: Mapping[str, int] = {},
    ranges: Mapping[str, sample_batches.Range] = {},
    target_range: sample_batches.Range | Mapping[str, sample_batches.Range] | None = None,
) -> Plan:
    """Time plans on valid sample data, print a table, and return the fastest for `Trainer(plan=)`.

    A plan whose loss or gradients differ from the reference's is rejected, and one that fails is
    listed with its reason.

    Args:
        trainer: What to tune.
        batch_size: The batch size that training will use.
        seconds: No candidate is started after this long. The first two always run.
        candidates: The plans to try. By default, the default plan and then changes to the best so
            far: tile sizes, each kind of kernel, unrolling and rematerialisation.
        sizes: Sizes of named axes, as for `Trainer.sample_batch`; so are the last two.
        ranges: `(low, high)` by input name, for what the graph cannot tell.
        target_range: `(low, high)` for targets, for what the loss cannot tell.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"tune takes a train.Trainer, not {type(trainer).__name__}.")
    if not (is_number(seconds) or seconds == math.inf):
        raise ConfigError(f"seconds must be 0 or more, but is {seconds!r}.")
    deadline, trainer = time.monotonic() + seconds, dataclasses.replace(trainer, plan=None)
    batch = trainer.sample_batch(batch_size, sizes=sizes, ranges=ranges, target_range=target_range)
    model, weights = trainer.model, trainer.model.init()
    weights = fit_scalers.adapt(
        model.graph, model.precision, weights, lambda: [batch], fit_scalers.scalers(model.graph)
    )
    bench = _Bench(trainer, trainer.init(weights=weights), batch)
    if candidates is None:
        proposals = _search(bench)
    else:
        proposals = ((f"candidate {number}", plan) for number, plan in enumerate(candidates))
    with model.precision.scope():
        bench.start()
        for label, plan in proposals:
            if any(plan == trial.plan for trial in bench.trials):
                continue
            if len(bench.trials) > 1 and time.monotonic() > deadline:
                bench.trials.append(_PlanTrial(label, plan, problem="not tried: out of time"))
            else:
                bench.attempt(label, plan)
    title = f"Plans for batches of {batch_size} on {program_of(trainer).placement.name}"
    print(_Trials(bench.trials, bench.best, title))
    return bench.best.plan


def _search(bench: "_Bench") -> Iterator[tuple[str, Plan]]:
    """The default plan, then one change at a time to whichever plan is then the best."""
    program, rows = program_of(bench.trainer), len(jax.tree.leaves(bench.batch)[0])
    graph = program.model.graph

    def changed(**changes: Any) -> Plan:
        return dataclasses.replace(bench.best.plan, **changes)

    yield "default", program.lowering(bench.batch).plan
    if program.pads("training"):
        yield "no tiles", changed(tile=None)
        for tile in (microbatch_size(rows, rows >> halvings) for halvings in range(1, 6)):
            if tile < rows:
                yield f"tiles of {tile}", changed(tile=tile)
    # A plan names layers, not kernels, so each kind of layer is switched on or off.
    kinds: dict[str, set[str]] = {}
    for group in lower(graph, Plan(fast="*"), program.placement.platform, "training").groups:
        for call in group.calls if group.kernel else ():
            kinds.setdefault(type(call.layer).__name__, set()).add(graph.name(call))
    for kind, names in kinds.items():
        fast = graph.select(bench.best.plan.fast) & set().union(*kinds.values())
        yield f"{'plain' if names <= fast else 'fast'} {kind}", changed(fast=sorted(fast ^ names))
    if any(isinstance(call.layer, Recurrent) for call in graph.calls):
        yield from ((f"unroll {steps}", changed(unroll=steps)) for steps in (2, 4, 8))
    yield "rematerialise", changed(remat=True)


class _Bench:
    """Checks and times plans on one state and one batch."""

    def __init__(self, trainer: Trainer, state: TrainState, batch: Batch) -> None:
        self.trainer, self._state, self.batch = trainer, state, batch
        self.trials: list[_PlanTrial] = []

    def start(self) -> None:
        """Measure the reference. If that fails, the fault is not a plan's, so it raises."""
        reference = dataclasses.replace(self.trainer, plan=Plan())
        self._expected = self._results(reference)
        self.best = _PlanTrial("reference", Plan(), self._time(reference))
        self.trials.append(self.best)

    def attempt(self, label: str, plan: Plan) -> None:
        """Add a plan's trial, whatever comes of it."""
        try:
            trainer = dataclasses.replace(self.trainer, plan=plan)
            problem = self._disagreement(self._results(trainer))
            trial = _PlanTrial(label, plan, math.inf if problem else self._time(trainer), problem)
        except Exception as error:
            reason = str(error) if isinstance(error, AxonalError) else brief(error)
            trial = _PlanTrial(label, plan, problem=f"failed: {reason}")
        self.trials.append(trial)
        if trial.seconds < self.best.seconds * _MARGIN:
            self.best = trial

    def _results(self, trainer: Trainer) -> Sequence[object]:
        """The loss, the layers' new state and the gradients, on the host."""
        program = program_of(trainer)
        step, factors = program.definition, program.objective.factors

        def results(state: TrainState, batch: Batch) -> object:
            params = step.update.point(state, program.precision.full)
            grads, done = step.gradient(state, batch, None)(params, factors)
            return (combine(done.terms, factors), done.state), grads

        compiled = Compiled(results, program.placement.platform)
        actual: Sequence[object] = jax.device_get(
            compiled(self._state, program.check(self.batch, by_row()))
        )
        return actual

    def _disagreement(self, actual: Sequence[object]) -> str:
        dtype = rounding(self.trainer.model.precision, program_of(self.trainer).placement.platform)
        gradients = tolerance(dtype, gradients=True)
        limits = tolerance(dtype), max(gradients, _GRADIENT_GAP * (dtype.itemsize < 8))
        parts = zip(("loss", "gradient"), actual, self._expected, limits, strict=True)
        for name, tested, reference, limit in parts:
            if (gap := difference(tested, reference)) > limit:
                return f"rejected: its {name} differs by {gap:.1e}"
        return ""

    def _time(self, trainer: Trainer) -> float:
        """Seconds per step in the loop that `fit` runs."""
        program = program_of(trainer)
        dataset = data.from_arrays(*self.batch).batch(len(jax.tree.leaves(self.batch)[0]))
        with Feed(dataset, program, trains=True).epoch(0, 0) as chunks:
            chunk = next(chunks)
        ids, rows = program.placement.place(
            jax.tree.map(lambda x: np.repeat(np.asarray(x)[:1], _STEPS, 0), (chunk.ids, chunk.rows))
        )
        chunk = chunk.holding(chunk.arrays, ids, rows)
        loop, steps, paces = runner_of(trainer).training.compiled(self._state, chunk), 1, []
        for _ in range(_CALLS + 2):
            state, began = program.placement.copy_state(self._state), time.perf_counter()
            done = loop(state, None, chunk, 0, steps).stop
            paces.append((time.perf_counter() - began) / done)
            steps = program.placement.hosts.least(min(_STEPS, math.ceil(_CALL_SECONDS / paces[-1])))
        return statistics.median(paces[-_CALLS:])
