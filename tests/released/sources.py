"""Runs on each kind of data that 19dfc43 has checkpointed. They use public names and never change.

Run as a script with a folder, this writes the first epoch's checkpoints there.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import optax
from PIL import Image

from axonal import data, nn, train

X = np.arange(16.0).reshape(8, 2) / 16


def on_disk(y, scratch):
    np.save(scratch / "x.npy", X)
    return data.from_arrays(np.load(scratch / "x.npy", mmap_mode="r"), y), nn.Input("x", (None, 2))


def windows(y, scratch):
    return data.windows(y, 2), nn.Input("x", (None, 2))


def sequences(y, scratch):
    mask = nn.Input("mask", (None, "time"), "bool")
    steps = nn.Input("tokens", (None, "time", 1), mask=mask)
    return data.from_sequences(list(X[..., None]), y), steps >> nn.GlobalMaxPool()


def images(y, scratch):
    # BMP files have the same size whichever version of Pillow writes them.
    paths = [str(scratch / f"{number}.bmp") for number in range(8)]
    for number, path in enumerate(paths):
        Image.new("RGB", (1, 1), (number, 0, 1)).save(path)
    table = data.from_images({"path": paths, "y": y}, 1, column="path", target="y")
    return table, nn.Input("image", (None, 1, 1, 3)) >> nn.Flatten()


SOURCES = {source.__name__: source for source in (on_disk, windows, sequences, images)}


def fit(name, checkpoints, scratch, epochs, *, sign=1, quantile=0.25):
    def pinball(prediction, target):
        error = target - prediction
        return (quantile - (error < 0)) * error

    dataset, node = SOURCES[name](sign * np.arange(8) / 8, scratch)
    trainer = train.Trainer(nn.Model(node >> nn.Dense(1)), pinball, optax.sgd(0.01))
    return trainer.fit(dataset.batch(4), epochs, resume=checkpoints, progress=False)


if __name__ == "__main__":
    # One file of arrays, as in a job of several processes, in place of Orbax's ten.
    own_file = mock.patch("axonal.train.checkpoints.arrays.needs_own_file", return_value=True)
    for name in SOURCES:
        with own_file, tempfile.TemporaryDirectory() as scratch:
            fit(name, Path(sys.argv[1], name), Path(scratch), 1)
