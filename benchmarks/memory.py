"""The memory of large models, and the time that copies of their state take.

    python benchmarks/memory.py [--quick] [--only attention|remat|loss|resume|rewind]

The first three parts give the compiler's figure for a step's working memory. `resume` gives the
growth of the process. `--quick` only checks that everything runs: its figures mean nothing.
"""

import argparse
import resource
import tempfile
import time
from unittest import mock

import numpy as np
from data_pipeline import in_new_process, show

from axonal import data, nn, train
from axonal.train.devices.placement import Placement

MIB = 2**20


def blocks(count, width=256):
    x = nn.Input("x", (None, "time", width))
    for _ in range(count):
        x = x >> nn.TransformerBlock(heads=4, hidden=4 * width, causal=True)
    return nn.Model(x)


def working(model, loss, rows, tokens, **plan):
    trainer = train.Trainer(model, loss, plan=nn.Plan(**plan) if plan else None)
    return trainer.summary(rows, sizes={"time": tokens}).working_bytes / MIB


def attention(quick):
    model = blocks(1 if quick else 4)
    short, long = (working(model, "mse", 1, tokens) for tokens in (4096, 8192))
    show("4,096 tokens, MiB", short, "<= 800", short <= 800, "")
    show("twice the tokens", long / short, "<= 2.1", long <= 2.1 * short, f"{long:.0f} MiB")


def remat(quick):
    model = blocks(2 if quick else 12)
    for rows in (1, 8):
        plain, saving = (working(model, "mse", rows, 512, fast="*", remat=r) for r in (False, True))
        ratio = saving / plain
        show(f"remat, {rows} x 512 tokens", ratio, "<= 0.4", ratio <= 0.4, f"of {plain:.0f} MiB")


def loss(quick):
    model = nn.Model(nn.Input("x", (None, "time", 256)) >> nn.Dense(50_000))
    whole, cut = (working(model, "cross_entropy", 8, 1024, fast=fast) for fast in ((), "*"))
    show("50,000 classes, in blocks", cut / whole, "< 1", cut < whole, f"of {whole:.0f} MiB")


def wide(width, layers):
    x = nn.Input("x", (None, width))
    for _ in range(layers):
        x = x >> nn.Dense(width)
    return train.Trainer(nn.Model(x), "mse")


def resumed(directory, epochs, width):
    """How much the peak of the process grows, in multiples of the parameters."""
    for size, folder in ((8, f"{directory}/warm"), (width, f"{directory}/run")):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        trainer, x = wide(size, 12), np.random.default_rng(0).normal(size=(8, size))
        trainer.fit(data.from_arrays(x, x).batch(4), epochs, resume=folder, progress=False)
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return grown / trainer.model.summary().param_bytes


def resume(quick):
    with tempfile.TemporaryDirectory() as directory:
        for label, epochs in (("starting", 3), ("resuming", 6)):
            peak = in_new_process(resumed, directory, epochs, 64 if quick else 2048)
            show(f"peak / parameters, {label}", peak, "<= 10", peak <= 10, "with Adam")


def rewind(quick):
    """A stream of batches of 32 MiB, each of which is a call of its own."""
    width, spent, snapshot = 1024, [], Placement.snapshot
    x = np.zeros((8 if quick else 4096, width), np.float32)
    stream = data.from_generator(lambda: ((x, x) for _ in range(2 if quick else 200)))

    def timed(placement, state):
        began = time.perf_counter()
        copy = snapshot(placement, state)
        spent.append(time.perf_counter() - began)
        return copy

    with mock.patch.object(Placement, "snapshot", timed):
        began = time.perf_counter()
        wide(width, 1).fit(stream, progress=False)
        share = 100 * sum(spent) / (time.perf_counter() - began)
    show("copies for a replay, % of the time", share, "< 1", share < 1, f"{len(spent)} copies")


def main():
    parts = {part.__name__: part for part in (attention, remat, loss, resume, rewind)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--only", choices=parts, help="run one part")
    options = parser.parse_args()
    in_new_process(int)  # Start the fork server while small: children inherit its peak memory.
    for name in [options.only] if options.only else parts:
        parts[name](options.quick)


if __name__ == "__main__":
    main()
