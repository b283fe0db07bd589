"""The share of a run that goes into hashing its data, which a run with checkpoints does in full.

    python benchmarks/hashing.py [--quick]

Hashing is timed alone, since it is far below the noise between two runs. It is compared with ten
warm epochs of a small model without checkpoints, so a larger model has a smaller share.
`--quick` only checks that everything runs: its figures mean nothing.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import with_axonal
from PIL import Image

from axonal import data, nn, train
from axonal.data.dataset import pipeline
from axonal.train.loop.stream_log import StreamLog

EPOCHS, BATCH = 10, 128


def seconds(work):
    """The best of five, after which files are in the system's cache, as they are in training."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def read_epochs(batches):
    for epoch in range(EPOCHS):
        for _ in batches(epoch, 0):
            pass


def hashing_seconds(dataset):
    if not pipeline(dataset).is_loader:
        return seconds(pipeline(dataset).source.checksum)
    # A run hashes the rows of a generator's first epoch, and the order of each.
    logged = seconds(lambda: read_epochs(StreamLog(dataset, for_checkpoints=True).batches))
    return logged - seconds(lambda: read_epochs(dataset.batches))


def show(label, model, dataset):
    hashing = hashing_seconds(dataset)
    trainer = train.Trainer(model, "cross_entropy")
    training = seconds(lambda: trainer.fit(dataset, EPOCHS, progress=False))
    print(f"{label:<22}{hashing / training:7.2%}   {hashing:.3f} s of {training:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    rows = BATCH * (1 if parser.parse_args().quick else 400)
    random = np.random.default_rng(0)
    x, y = random.random((rows, 784), np.float32), random.integers(10, size=rows)
    mlp = nn.Model(with_axonal.mlp(nn.Input("x", (None, 784))))
    cnn = nn.Model(with_axonal.cnn(nn.Input("image", (None, 32, 32, 3))))

    def batches():
        for first in range(0, rows, BATCH):
            yield x[first : first + BATCH], y[first : first + BATCH]

    with tempfile.TemporaryDirectory() as directory:
        np.save(array := Path(directory, "x.npy"), x)
        for number in range(max(BATCH, rows // 10)):
            (path := Path(directory, "images", f"{y[number]}")).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path / f"{number}.jpg")
        on_disk = data.from_arrays(np.load(array, mmap_mode="r"), y)
        images = data.from_images(Path(directory, "images"), 32)
        show("mlp, in memory", mlp, data.from_arrays(x, y).shuffle(0).batch(BATCH))
        show("mlp, a memory map", mlp, on_disk.shuffle(0).batch(BATCH))
        show("mlp, a generator", mlp, data.from_generator(batches))
        show("cnn, JPEG thumbnails", cnn, images.shuffle(0).batch(BATCH))


if __name__ == "__main__":
    main()
