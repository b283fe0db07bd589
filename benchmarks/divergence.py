"""What the check for divergence costs: `fit` on the forecast model, with it and without.

python benchmarks/divergence.py [--steps N] [--quick]
"""

import argparse
import dataclasses
import time
from contextlib import ExitStack
from unittest import mock

import jax.numpy as jnp
import numpy as np
from workloads import WORKLOADS

from axonal import data, nn, train
from axonal.nn.execution import sharing
from axonal.train.loop.rewind import Rewind
from axonal.train.step.supervised import Supervised

LIMIT, WORKLOAD = 0.05, WORKLOADS["forecast-short"]


def unchecked():
    """Patches that take out the test of the loss, that of the state, and the copies for replay."""
    step, patches = Supervised.step, ExitStack()
    for owner, name, replacement in (
        (Supervised, "step", lambda *arguments: (*step(*arguments)[:2], jnp.array(True))),
        (Supervised, "is_sound", lambda *_: True),
        (Rewind, "is_due", lambda *_: False),
        (Rewind, "note", lambda *_: None),
    ):
        patches.enter_context(mock.patch.object(owner, name, replacement))
    return patches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--steps", type=int, default=WORKLOAD.steps, help="the steps in an epoch")
    options = parser.parse_args()
    rounds, epochs = (1, 2) if options.quick else (21, max(1, 4000 // options.steps))
    x, y = dataclasses.replace(WORKLOAD, steps=options.steps).data()
    dataset = data.from_arrays(x, y).shuffle(0).batch(WORKLOAD.batch)
    graph = nn.Input("x", (None, 30, 3)) >> nn.Flatten() >> nn.Dense(128) >> nn.ReLU()
    model = nn.Model(graph >> nn.Dense(1))
    trainers = {setting: train.Trainer(model, "mse") for setting in (ExitStack, unchecked)}

    def seconds(setting):
        sharing.forget()  # The patches would not keep the two trainers' programs apart.
        with setting():
            began = time.perf_counter()
            trainers[setting].fit(dataset, epochs, progress=False)
            return time.perf_counter() - began

    # The first round compiles.
    ratios = [seconds(ExitStack) / seconds(unchecked) for _ in range(rounds + 1)][1:]
    low, cost, high = np.percentile(ratios, [25, 50, 75]) - 1
    verdict = "met" if cost < LIMIT else "MISSED"
    print(
        f"The check costs {cost:.1%} (quartiles {low:.1%} to {high:.1%}); < {LIMIT:.0%} {verdict}"
    )


if __name__ == "__main__":
    main()
