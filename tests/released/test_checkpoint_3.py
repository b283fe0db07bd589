"""A checkpoint of version 3 resumes. Run as a script, this wrote it, once."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

from axonal import CheckpointError, data, nn, train

FILES = Path(__file__).parent / "checkpoint_3"


def fit(checkpoints, epochs, kernel, seed=0):
    """With a kernel of 3, each epoch takes the bias a tenth of the way from zero to 2."""
    model = nn.Model(nn.Input("x", (None, 1)) >> nn.Dense(1, name="line"))
    line = {"kernel": np.full((1, 1), kernel, np.float32), "bias": np.zeros(1, np.float32)}
    trainer = train.Trainer(model, "mse", optax.sgd(0.05), trainable="*/bias")
    rows = data.from_arrays([[1.0]], [5.0]).batch(1)
    weights = nn.Weights({"line": line})
    return trainer.fit(rows, epochs, seed=seed, weights=weights, resume=checkpoints, progress=False)


def test_the_checkpoint_resumes_with_its_own_frozen_weight_and_seed_alone(tmp_path):
    (manifest,) = FILES.glob("*/checkpoint.json")
    assert json.loads(manifest.read_text())["version"] == 3
    folder = shutil.copytree(FILES, tmp_path / "checkpoints")
    assert train.checkpoint_weights(folder).params["line"]["kernel"].item() == 3
    with pytest.raises(CheckpointError, match=r"params.line.kernel +norm 3 +norm 0"):
        fit(folder, 2, kernel=0)
    with pytest.raises(CheckpointError, match=r"seed +0 +7"):
        fit(folder, 2, kernel=3, seed=7)
    assert fit(folder, 2, kernel=3).history["loss"] == pytest.approx([4, 1.8**2])


def test_one_that_was_written_under_a_name_with_brackets_resumes(tmp_path):
    # Orbax took the name for a pattern, and left out the index of the arrays.
    folder = shutil.copytree(FILES.parent / "19dfc43" / "brackets", tmp_path / "hidden=[64, 32]")
    assert not list(folder.glob("*/arrays/manifest.ocdbt"))
    assert fit(folder, 2, kernel=3).history["loss"] == pytest.approx([4, 1.8**2])


if __name__ == "__main__":
    fit(FILES, 1, kernel=3)
