"""Files of each format's version 2 open whole. Run as a script, this wrote them, once."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pytest

from axonal import data, nn, train

FILES = Path(__file__).parent / "version_2"
ROWS = "day;shop;price\n30.01.24;b;1.000\n31.01.24;b;2,5\n01.02.24;b;3\n02.02.24;b;k.A.\n"


def fit(checkpoints, epochs):
    """From zero, each epoch takes the weight a tenth of the way to 2."""
    dense = nn.Dense(1, use_bias=False, kernel_init=np.zeros((1, 1)))
    trainer = train.Trainer(nn.Model(nn.Input("x", (None, 1)) >> dense), "mse", optax.sgd(0.05))
    rows = data.from_table({"a": [1.0], "b": [2.0]}, ["a"], "b").batch(1)
    return trainer.fit(rows, epochs, resume=checkpoints, progress=False)


def test_the_encoding_reads_new_rows(tmp_path):
    encoding = json.loads((FILES / "encoding.json").read_text())
    assert encoding["version"] == 2
    (path := tmp_path / "t.csv").write_text("price;day;shop\n7;01.04.24;b\n2.000;04.03.24;b\n")
    (batch,) = data.windows(path, encoding=encoding).batch(1)
    assert (batch.x.tolist(), batch.y.tolist()) == ([[2000]], [7])


def test_the_model_file_has_its_weights_notes_and_encoding():
    path = FILES / "model.safetensors"
    assert b'"axonal.version":"2"' in path.read_bytes()
    model, weights = nn.load(path)
    assert model.predict(weights, [[3.0]]).item() == 6
    assert nn.read_metadata(path) == "note " * 300
    stored = json.loads((FILES / "encoding.json").read_text())
    added = {"version": 4, "images": None, "mapped": False, "text": None, "published": None}
    assert weights.encoding == stored | added


def test_the_checkpoint_resumes(tmp_path):
    (manifest,) = FILES.glob("checkpoints/*/checkpoint.json")
    assert json.loads(manifest.read_text())["version"] == 2
    folder = shutil.copytree(FILES / "checkpoints", tmp_path / "checkpoints")
    weights = train.checkpoint_weights(folder)
    assert weights.params["dense_0"]["kernel"].item() == pytest.approx(0.2)
    assert weights.encoding["features"] == ["a"]
    assert fit(folder, 2).history["loss"] == pytest.approx([4, 1.8**2])


if __name__ == "__main__":
    FILES.mkdir()
    (rows := FILES / "rows.csv").write_text(ROWS)
    options = {"time": "day", "group": "shop", "missing": "drop", "missing_values": ["k.A."]}
    encoding = data.windows(rows, 1, features="price", **options).encoding
    rows.unlink()
    (FILES / "encoding.json").write_text(json.dumps(encoding) + "\n")
    dense = nn.Dense(1, use_bias=False, kernel_init=np.full((1, 1), 2.0))
    model = nn.Model(nn.Input("x", (None, 1)) >> dense)
    with mock.patch.dict("axonal.nn.saving.limits.LIMITS", {"bytes of header": 1500}):
        weights = model.init().with_encoding(encoding)
        nn.save(FILES / "model.safetensors", model, weights, "note " * 300)
    with mock.patch("axonal.train.checkpoints.arrays.needs_own_file", return_value=True):
        fit(FILES / "checkpoints", 1)
