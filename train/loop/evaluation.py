"""Evaluation over a whole dataset, and logs as plain numbers."""

from typing import Any

import numpy as np

from axonal.errors import DataError
from axonal.train import totals as sums
from axonal.train.loop.feed import Feed
from axonal.train.step.program import Program
from axonal.train.totals import Totals


def read_logs(program: Program, totals: Totals) -> dict[str, Any]:
    """The logs so far: floats, or nested lists for a metric such as the confusion matrix."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = program.logs(sums.read(totals))
    return {name: np.asarray(value, np.float64).tolist() for name, value in logs.items()}


def evaluate(program: Program, weights: Any, feed: Feed, *, eager: bool = False) -> dict[str, Any]:
    """The loss and metrics of weights that are on the devices, inside the policy's scope."""
    totals = None
    with feed.epoch(0, 0) as chunks:
        for chunk in chunks:
            kernel, start = program.evaluation.kernel(weights, chunk, eager=eager), chunk.start
            while start < chunk.stop:
                steps = program.placement.agree(kernel.steps_per_call)
                stop = min(chunk.stop, start + steps)
                _, totals, start, healthy = kernel(weights, totals, chunk, start, stop)
                if not healthy:
                    # Op by op, the condition that failed raises its own error.
                    batch = program.evaluation.batch(weights, chunk, start - 1)
                    program.measure(*program.placement.release((weights, *batch)))
                    raise DataError(f"batch {start - 1} is not valid for this model.")
    assert totals
    return read_logs(program, totals)
