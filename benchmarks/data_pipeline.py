"""The data pipeline's cost, as ratios within one run.

    python benchmarks/data_pipeline.py [--quick]

It prints how streaming scales with ten times the data, how fast an MLP trains from disk against
from memory, and how fast batches are made against PyTorch's DataLoader. `--quick` only checks
that everything runs: its ratios mean nothing.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from axonal import data

WIDTH = 16


def seconds(fn, *args, **kwargs):
    start = time.perf_counter()
    fn(*args, **kwargs)
    return time.perf_counter() - start


def show(label, ratio, target, met, detail):
    print(
        f"{label:<34}{ratio:6.2f}  {target:<8}{'met' if met else 'MISSED':<8}{detail}", flush=True
    )


def drain(batches):
    for _ in batches:
        pass


def as_table(x, y):
    return pa.table({**{f"x{i}": column for i, column in enumerate(x.T)}, "y": y})


def write(path, rows, copies):
    """A file of `copies` times the same random rows."""
    x = np.random.default_rng(0).random((rows, WIDTH), np.float32)
    if path.suffix == ".npy":
        np.lib.format.open_memmap(path, "w+", x.dtype, (copies * rows, WIDTH)).reshape(
            copies, rows, WIDTH
        )[:] = x
        return
    table = as_table(x, x[:, 0])
    writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer(path, table.schema) as file:
        for _ in range(copies):
            file.write_table(table)


def stream(path):
    """Open a file and read one shuffled epoch. Gives the seconds and the peak memory."""

    def epoch(path):
        if path.suffix == ".npy":
            dataset = data.from_arrays(data.read_array(path, stream=True))
        else:
            dataset = data.from_table(path, [f"x{i}" for i in range(WIDTH)], "y", stream=True)
        # Small enough that even the smaller file overflows it.
        drain(dataset.shuffle(0, buffer_bytes=4 << 20).batch(128))

    epoch(path.with_stem("warm"))
    taken = seconds(epoch, path)
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_new_process(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(fn, *args).result()


def scaling(folder, quick):
    for suffix, rows in (("npy", 1_000_000), ("parquet", 300_000), ("csv", 100_000)):
        results = []
        write(folder / f"warm.{suffix}", 100, 1)
        for copies in (1, 10):
            path = folder / f"rows.{suffix}"
            write(path, 300 if quick else rows, copies)
            results.append(in_new_process(stream, path))
            size = path.stat().st_size
            path.unlink()
        (small, _), (large, _) = results
        slower, bigger = np.divide(results[1], results[0])
        detail = f"{small:.2f} s, {large:.2f} s for {size / 1e6:.0f} MB"
        show(f"10x {suffix}: time", slower, "<= 11", slower <= 11, detail)
        show(f"10x {suffix}: peak memory", bigger, "< 1.2", bigger < 1.2, "of the whole process")


def training(folder, quick):
    from axonal import nn, train

    rows, random = 256 if quick else 51_200, np.random.default_rng(0)
    x, y = random.random((rows, 784), np.float32), random.integers(0, 10, rows, np.int32)
    np.save(folder / "x.npy", x)
    table = as_table(x, y)
    pyarrow.parquet.write_table(table, folder / "x.parquet", use_dictionary=False)
    start = time.perf_counter()
    parquet = data.from_table(folder / "x.parquet", table.column_names[:-1], "y", stream=True)
    opening = time.perf_counter() - start
    datasets = {
        "memory": data.from_arrays(x, y),
        "memory map": data.from_arrays(data.read_array(folder / "x.npy", stream=True), y),
        "Parquet": parquet,
    }
    graph = nn.Input("x", (None, 784)) >> nn.Dense(256) >> nn.ReLU() >> nn.Dense(128) >> nn.ReLU()
    trainer = train.Trainer(nn.Model(graph >> nn.Dense(10)), "cross_entropy")
    best = dict.fromkeys(datasets, np.inf)
    for _ in range(1 if quick else 4):  # The first round compiles.
        for name, dataset in datasets.items():
            taken = seconds(trainer.fit, dataset.shuffle(0).batch(128), epochs=2, progress=False)
            best[name] = min(best[name], taken / 2)
    for name, note in (("memory map", ""), ("Parquet", f", after {opening:.2f} s to open it")):
        ratio = best["memory"] / best[name]
        detail = f"{best[name]:.2f} s an epoch{note}"
        show(f"mlp speed, {name} / memory", ratio, ">= 0.8", ratio >= 0.8, detail)


def batching(quick):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    rows = 256 if quick else 30_000
    for name, shape, size in (("forecast", (30, 3), 32), ("mlp", (784,), 128)):
        x, y = np.random.default_rng(0).random((rows, *shape), np.float32), np.arange(rows)
        loader = DataLoader(TensorDataset(*map(torch.from_numpy, (x, y))), size, shuffle=True)
        dataset = data.from_arrays(x, y).shuffle(0).batch(size)
        theirs, ours = (min(seconds(drain, each) for _ in range(3)) for each in (loader, dataset))
        detail = f"{1e6 * ours / len(dataset):.0f} us a batch"
        show(f"batching / DataLoader, {name}", theirs / ours, ">= 5", theirs >= 5 * ours, detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny data, to check that it runs")
    parser.add_argument("--only", choices=["scaling", "training", "batching"])
    args = parser.parse_args()
    in_new_process(int)  # Start the fork server while small: children inherit its peak memory.
    with tempfile.TemporaryDirectory() as folder:
        if args.only in (None, "scaling"):
            scaling(Path(folder), args.quick)
        if args.only in (None, "training"):
            training(Path(folder), args.quick)
    if args.only in (None, "batching"):
        batching(args.quick)


if __name__ == "__main__":
    main()
