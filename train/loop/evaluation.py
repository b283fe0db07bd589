"""Evaluation over a whole dataset, and logs as plain numbers."""

import numpy as np

from axonal.core.errors import DataError, warn
from axonal.core.hardware import memory
from axonal.train import totals as sums
from axonal.train.loop.device_loop import Runner
from axonal.train.loop.feed import Feed
from axonal.train.state import AnyWeights
from axonal.train.step.program import Program
from axonal.train.totals import Logs, Statistics, Totals


def read_logs(program: Program, totals: Totals) -> Logs:
    """The logs so far: floats, or nested lists for a metric such as the confusion matrix."""
    return _logs(program, sums.read(totals))


def final_logs(program: Program, statistics: Statistics, told: set[str]) -> Logs:
    """The logs of a whole pass. Those that may be far off get a warning, unless already `told`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        doubts = program.doubts(statistics)
    for name in doubts.keys() - told:
        told.add(name)
        warn(f"{name!r} {doubts[name]}")
    return _logs(program, statistics)


def _logs(program: Program, statistics: Statistics) -> Logs:
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = program.logs(statistics)
    return {name: np.asarray(value, np.float64).tolist() for name, value in logs.items()}


def evaluate(
    runner: Runner[Program],
    weights: AnyWeights,
    feed: Feed,
    *,
    eager: bool = False,
    told: set[str] | None = None,
) -> Logs:
    """The loss and metrics of weights that are on the devices, inside the policy's scope."""
    program, loops = runner.program, runner.evaluation
    totals: Totals = {}
    collected = sums.Collected()
    advice = "Evaluate in smaller batches, which give the same result."
    with (
        memory.explaining(program.placement.devices[0], lambda: advice),
        feed.epoch(0, 0) as chunks,
    ):
        for chunk in chunks:
            loop, start = loops.compiled(weights, chunk, eager=eager), chunk.start
            # Each form of chunk has its own room for samples.
            totals = loop.empty_totals() | totals
            room = sums.room(totals) or chunk.stop
            while start < chunk.stop:
                steps = program.placement.hosts.least(loop.steps_per_call)
                first, place = start, start % room
                stop = min(chunk.stop, start + steps, start - place + room)
                _, totals, start, healthy = loop(weights, totals, chunk, start, stop)
                if not healthy:
                    # Op by op, the condition that failed raises its own error.
                    batch = loops.batch(weights, chunk, start - 1)
                    program.measure(*program.placement.release((weights, *batch)))
                    raise DataError(f"batch {start - 1} is not valid for this model.")
                collected.add(totals.get("samples", {}), place, place + stop - first)
            totals.pop("samples", None)
    statistics = collected.joined(sums.read(totals))
    return final_logs(program, statistics, set() if told is None else told)
