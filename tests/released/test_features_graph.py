"""The changelog's layers resume a run on the released `axonal.features`.

Run as a script under that release, this wrote the checkpoint and the unbroken run's losses, once.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train

FILES = Path(__file__).parent / "19dfc43" / "features"
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
HOMES = {
    "area": [40.0, 55, 90, 120],
    "city": ["Oslo", "Bern"] * 2,
    "listed": np.arange("2024-01-01", "2024-01-05", dtype="datetime64[D]"),
    "rooms": [1, 2, 4, 4],
    "price": [1.0, 2, 2.5, 4],
}


def fit(features, epochs, checkpoints=None, **reading):
    table = data.from_table(HOMES, target="price", **reading)
    trainer = train.Trainer(nn.Model(features(table) >> nn.Dense(1)), "mse", optax.adam(0.1))
    return trainer.fit(table.batch(2), epochs, resume=checkpoints, progress=False)


def test_the_run_goes_on_as_if_unbroken(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", CHANGELOG.read_text("utf-8"), re.S)
    exec(code, names := {})
    folder = shutil.copytree(FILES / "checkpoints", tmp_path / "checkpoints")
    with pytest.raises(axonal.CheckpointError):
        fit(axonal.features, 3, folder, exclude="listed")
    run = fit(names["earlier_features"], 3, folder, exclude="listed")
    unbroken = json.loads((FILES / "losses.json").read_text())
    assert run.history["loss"] == pytest.approx(unbroken, rel=1e-5)


if __name__ == "__main__":
    fit(axonal.features, 1, FILES / "checkpoints")
    (FILES / "losses.json").write_text(json.dumps(fit(axonal.features, 3).history["loss"]) + "\n")
