"""What it costs to get answers from a trained model, as ratios within one run.

    python benchmarks/deployment.py [--quick] [--only row|files|onnx]

It prints a predictor's time for one raw row against `model.predict`, how `axonal predict` scales
with ten times the rows, and the exported resnet against PyTorch's export in ONNX Runtime. `--quick`
only checks that everything runs: its ratios mean nothing.
"""

import argparse
import contextlib
import io
import resource
import tempfile
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import with_axonal
from data_pipeline import in_new_process, seconds, show
from workloads import WORKLOADS

import axonal
from axonal import cli, data, nn, train


def customers(rows):
    """Ten columns of numbers, two of text, and a label."""
    random = np.random.default_rng(0)
    numbers = {f"x{i}": random.normal(size=rows).round(3) for i in range(10)}
    sizes = {"city": 50, "plan": 4, "label": 3}
    text = {n: random.choice([f"{n} {i}" for i in range(k)], rows) for n, k in sizes.items()}
    return pa.table(numbers | text)


def trained():
    table = data.from_table(customers(1000), target="label")
    model = nn.Model(axonal.features(table) >> nn.Dense(64) >> nn.ReLU() >> nn.Dense(3))
    return train.Trainer(model, "cross_entropy").fit(table.batch(100), progress=False).predictor()


def medians(rounds, *calls):
    """Each call's median time, taking turns."""
    return np.median([[seconds(call) for call in calls] for _ in range(rounds)], 0)


def row(folder, quick):
    predictor, record = trained(), customers(1).to_pylist()[0]
    (batch,) = data.from_table([record], encoding=predictor.encoding).batch(1)
    raw, plain = medians(
        3 if quick else 2000,
        lambda: predictor.predict(record),
        lambda: predictor.model.predict(predictor.weights, batch.x),
    )
    show("a raw row / model.predict", raw / plain, "< 5", raw < 5 * plain, f"{1e6 * raw:.0f} us")


def command(model, warm, path):
    """The seconds of `axonal predict` once its libraries are loaded, and the peak memory."""
    with contextlib.redirect_stdout(io.StringIO()):
        for rows in (warm, path):
            arguments = ["predict", model, rows, "-o", rows.with_stem("answers")]
            taken = seconds(cli.main, list(map(str, arguments)))
    assert path.with_stem("answers").stat().st_size
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def files(folder, quick):
    trained().save(model := folder / "model.safetensors")
    table = customers(100 if quick else 400_000)
    writers = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}
    for suffix, write in writers.items():
        write(table[:100], warm := folder / f"warm.{suffix}")
        results = []
        for copies in (1, 10):
            write(pa.concat_tables([table] * copies), path := folder / f"rows.{suffix}")
            results.append(in_new_process(command, model, warm, path))
        slower, bigger = np.divide(results[1], results[0])
        detail = f"{10 * len(table) / results[1][0]:,.0f} rows a second"
        show(f"10x {suffix}: time", slower, "<= 11", slower <= 11, detail)
        show(f"10x {suffix}: peak memory", bigger, "< 1.2", bigger < 1.2, "of the whole process")


def onnx(folder, quick):
    import onnxruntime
    import torch
    import with_torch

    workload = WORKLOADS["resnet"]
    model, images = with_axonal.build(workload), workload.data()[0]
    # With a new model's zeros and ones, either runtime could leave out the biases.
    weights = model.forward(model.init(), images[:64], jax.random.key(0))[1]
    nn.export(folder / "axonal.onnx", model, weights)
    peer, first = with_torch.build(workload), np.ascontiguousarray(np.moveaxis(images, -1, 1))
    peer(example := torch.from_numpy(first[:64]))
    shapes = ({0: torch.export.Dim("batch")},)
    path = folder / "torch.onnx"
    torch.onnx.export(
        peer.eval(), example, path, verbose=False, input_names=["x"], dynamic_shapes=shapes
    )
    options = onnxruntime.SessionOptions()
    # The idle session's threads would otherwise keep a core busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    ours, theirs = (
        onnxruntime.InferenceSession(folder / f"{n}.onnx", options) for n in ("axonal", "torch")
    )
    for rows in (1, 64, 256):
        own, other = medians(
            1 if quick else max(50, 1000 // rows),
            lambda rows=rows: ours.run(None, {"x": images[:rows]}),
            lambda rows=rows: theirs.run(None, {"x": first[:rows]}),
        )
        label, ratio = f"resnet / PyTorch's, {rows} rows", own / other
        show(label, ratio, "<= 1.2", ratio <= 1.2, f"{1e3 * own:.2f} ms")


def main():
    parts = {part.__name__: part for part in (row, files, onnx)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny data, to check that it runs")
    parser.add_argument("--only", choices=parts, help="run one part")
    args = parser.parse_args()
    in_new_process(int)  # Start the fork server while small: children inherit its peak memory.
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](Path(folder), args.quick)


if __name__ == "__main__":
    main()
