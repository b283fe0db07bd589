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


def read_logs(program: Program, statistics: Statistics) -> Logs:
    """The logs so far: floats, or nested lists for a metric such as the confusion matrix."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = program.logs(statistics)
    return {name: np.asarray(value, np.float64).tolist() for name, value in logs.items()}


def final_logs(program: Program, statistics: Statistics, warned: set[str]) -> Logs:
    """A whole pass's logs. One that may be far off is NaN, with a warning if not in `warned`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        doubts = program.doubts(statistics)
    for name in doubts.keys() - warned:
        warned.add(name)
        warn(f"{name!r} {doubts[name]}")
    logs = read_logs(program, statistics)
    return logs | {name: np.full(np.shape(logs[name]), np.nan).tolist() for name in doubts}


def evaluate(
    runner: Runner[Program],
    weights: AnyWeights,
    feed: Feed,
    *,
    eager: bool = False,
    warned: set[str] | None = None,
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
                first, slot = start, start % room
                stop = min(chunk.stop, start + steps, start - slot + room)
                _, totals, start, healthy = loop(weights, totals, chunk, start, stop)
                if not healthy:
                    # Op by op, the condition that failed raises its own error.
                    batch = loops.batch(weights, chunk, start - 1)
                    program.measure(*program.placement.release((weights, *batch)))
                    raise DataError(f"batch {start - 1} is not valid for this model.")
                collected.add(totals.get("samples", {}), slot, slot + stop - first)
            totals.pop("samples", None)
    statistics = collected.joined(sums.read(totals))
    return final_logs(program, statistics, set() if warned is None else warned)
