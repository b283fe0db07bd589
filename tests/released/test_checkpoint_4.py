"""Checkpoints of version 4 and members of version 2 resume. Run as a script, this wrote them, once.

That was on Python 3.11 and JAX 0.10.2, so other versions test what an upgrade leaves to compare.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

from axonal import CheckpointError, data, nn, train

FILES = Path(__file__).parent / "checkpoint_4"
pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint is from other versions of Python")


def line(loss):
    """With a target of 5, each epoch takes the bias a tenth of the way from zero to 2."""
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1, kernel_init=3.0, name="line"))
    return train.Trainer(model, loss, optax.sgd(0.05), trainable="*/bias")


def fit_arrays(checkpoints, epochs, target=5.0):
    rows = data.from_arrays([[1.0]], [target]).batch(1)
    return line("mse").fit(rows, epochs, resume=checkpoints, progress=False)


def fit_own_code(checkpoints, epochs, target=5.0, power=2):
    batches = [(np.ones((1, 1)), np.full(1, target))]
    trainer = line(lambda prediction, y: (prediction - y) ** power)
    return trainer.fit(batches, epochs, resume=checkpoints, progress=False)


def search(directory):
    pair = data.from_arrays([[1.0], [1.0]], [5.0, 5.0]).split(0.5)
    return train.search(lambda: line("mse"), {}, pair, epochs=2, resume=directory, progress=False)


FITS = {"arrays": fit_arrays, "own_code": fit_own_code}


@pytest.mark.parametrize(
    ("name", "change", "row"),
    [
        ("arrays", {"target": 6.0}, "data"),
        ("own_code", {"target": 6.0}, "data"),
        ("own_code", {"power": 4}, "loss"),
    ],
)
def test_a_checkpoint_resumes_its_own_experiment_alone(name, change, row, tmp_path):
    (manifest,) = FILES.glob(f"{name}/*/checkpoint.json")
    assert json.loads(manifest.read_text())["version"] == 4
    folder = shutil.copytree(FILES / name, tmp_path / "checkpoints")
    with pytest.raises(CheckpointError, match=rf"\n  {row}  "):
        FITS[name](folder, 2, **change)
    assert FITS[name](folder, 2).history["loss"] == pytest.approx([4, 1.8**2])


def test_the_member_is_resumed(tmp_path):
    folder = shutil.copytree(FILES / "study", tmp_path / "study")
    (member,) = search(folder).members  # It would warn of another study's member.
    assert member.run.history["loss"] == pytest.approx([4, 1.8**2])
    assert len(list(folder.iterdir())) == 1


if __name__ == "__main__":
    for name, fit in FITS.items():
        fit(FILES / name, 1)
    search(FILES / "study")
