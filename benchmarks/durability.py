"""What it costs to keep a run safe, and whether long or many runs leak memory.

    python benchmarks/durability.py [--quick] [--only checkpoints|epochs|models]

It prints the share of a run's time that a checkpoint every 10 seconds takes, and how resident
memory grows over 1,000 epochs and over 400 models. Each part runs in a process of its own.
`--quick` only checks that everything runs: its figures mean nothing.
"""

import argparse
import gc
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from axonal import data, nn, train

PERIOD = 10


def show(label, value, limit, detail):
    verdict = "met" if value < limit else "MISSED"
    print(f"{label:<34}{value:7.1%}  < {limit:<5.0%}{verdict:<8}{detail}", flush=True)


def resident_megabytes():
    gc.collect()
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def workload(width, rows):
    x = np.random.default_rng(0).normal(size=(rows, 64)).astype(np.float32)
    graph = nn.Input("x", (None, 64)) >> nn.Dense(width) >> nn.ReLU() >> nn.Dense(width)
    trainer = train.Trainer(nn.Model(graph >> nn.ReLU() >> nn.Dense(1)), "mse", metrics=["mae"])
    return trainer, data.from_arrays(x, x[:, 0]).shuffle(0).batch(64)


def checkpoints(quick):
    """Time the same steps with and without checkpoints, in turns.

    Saves are closer together than the period, so that their cost stands out from the noise. Each
    run waits for its last write, which counts the background work against it in full.
    """
    trainer, dataset = workload(32 if quick else 512, 256 if quick else 8192)
    saves, rounds, span = (1, 1, 0.05) if quick else (4, 3, 1.0)

    def seconds(epochs, every_epochs=None):
        with tempfile.TemporaryDirectory() as directory:
            steps = every_epochs and every_epochs * dataset.steps
            handlers = [train.Checkpoint(directory, steps)] if steps else []
            began = time.perf_counter()
            trainer.fit(dataset, epochs, handlers=handlers, progress=False)
            return time.perf_counter() - began

    seconds(1, 1)  # Compiles, and imports Orbax.
    gap = max(1, round(span / seconds(1)))
    extra = [seconds(gap * saves, gap) - seconds(gap * saves) for _ in range(rounds)]
    cost = float(np.median(extra)) / saves
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.init())) / 2**20
    detail = f"{cost * 1000:.0f} ms for each save of {size:.1f} MB"
    show(f"a checkpoint every {PERIOD} s", cost / PERIOD, 0.03, detail)


def show_growth(label, sizes):
    # The first fifth fills the caches of JAX and of the allocator.
    early, late = sizes[len(sizes) // 5], sizes[-1]
    show(label, late / early - 1, 0.05, f"{early:.0f} MB after a fifth, {late:.0f} MB at the end")


def epochs(quick):
    trainer, dataset = workload(64, 512)
    count, sizes = 20 if quick else 1000, []
    with tempfile.TemporaryDirectory() as directory:
        period = count // 20 * dataset.steps
        handlers = [
            train.on("step", lambda event: sizes.append(resident_megabytes()), every_steps=period),
            train.EarlyStopping(patience=count),
            train.CSVLog(f"{directory}/log.csv"),
            train.Checkpoint(f"{directory}/run", every_steps=period * (10 if quick else 1)),
        ]
        trainer.fit(dataset, count, validation=dataset, handlers=handlers, progress=False)
    show_growth(f"memory over {count:,} epochs", sizes)


def models(quick):
    # The first fifth of them fills the store of shared programs.
    count, sizes = 2 if quick else 400, []
    dataset = data.from_arrays(np.ones((8, 512)), np.ones((8, 512))).batch(4)
    for number in range(count):
        # One layer compiles quickly, and a megabyte of weights would show if it were kept.
        # Each has its own name, and so its own program.
        model = nn.Model(nn.Input("x", (None, 512)) >> nn.Dense(512, name=f"dense{number}"))
        train.Trainer(model, "mse", "sgd").fit(dataset, progress=False)
        del model
        sizes.append(resident_megabytes())
    show_growth(f"memory over {count} models", sizes)


def main():
    parts = {part.__name__: part for part in (checkpoints, epochs, models)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--only", choices=parts, help="run one part")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(parts[name], options.quick).result()


if __name__ == "__main__":
    main()
