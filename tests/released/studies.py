"""Searches whose members 19dfc43 has written. They use public names only, and never change.

Run as a script with a folder, this writes the members there.
"""

import json
import sys
from pathlib import Path

import numpy as np
import optax

from axonal import data, nn, train

X = np.random.default_rng(0).normal(size=(48, 3))
Y = (X @ [1.0, -2.0, 0.5] > 0).astype(np.int32) + (X[:, 0] > 1)
RULES = {
    "plain": ({"width": [3, 4]}, {"epochs": 3}),
    "patience": ({"width": [3]}, {"epochs": 40, "patience": 1, "monitor": "val_f1"}),
    "halving": ({"width": [2, 3, 4]}, {"epochs": 4, "halving": 2}),
}


def search(name, directory, *, rate=0.1, average="micro", y=Y, **options):
    def make(width):
        hidden = nn.Input("x", (None, 3)) >> nn.Dense(width) >> nn.Tanh()
        metrics = [train.F1(average=average)]
        model = nn.Model(hidden >> nn.Dense(3))
        return train.Trainer(model, "cross_entropy", optax.sgd(rate), metrics)

    grid, rules = RULES[name]
    pair = data.from_arrays(X, y).split(0.5)
    options = rules | options | {"batch_size": 8, "resume": directory, "progress": False}
    return train.search(make, grid, pair, **options)


if __name__ == "__main__":
    for name in RULES:
        folder = Path(sys.argv[1], name)
        histories = [dict(member.run.history) for member in search(name, folder).members]
        (folder / "histories.json").write_text(json.dumps(histories) + "\n")
