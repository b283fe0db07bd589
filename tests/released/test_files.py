"""Files that a release wrote open whole, and give what they gave then. See `write.py`."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import programs
import pytest

from axonal import data, nn, train

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/every_layer.npz"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.mark.parametrize("name", programs.RUNS)
def test_a_checkpoint_resumes_to_the_result_of_the_unbroken_run(
    release, name, tmp_path, monkeypatch
):
    # The upgrade step for early stopping beside an average.
    monkeypatch.setattr(train, "EarlyStopping", partial(train.EarlyStopping, restore_best=False))
    folder, starts = shutil.copytree(release / name, tmp_path / name), []
    run = programs.fit(name, folder, train.on("run_start", lambda e: starts.append(e.step)))
    found, expected = programs.outcome(run), json.loads((folder / "outcome.json").read_text())
    assert starts == [programs.PAUSED_AT]
    assert list(found) == list(expected)
    # Other processors and versions of XLA round otherwise.
    tolerance = 5e-3 if name == "mixed_float16" else 2e-5
    for key, values in expected.items():
        # Batch norm cancels this bias, so Adam moves it by rounding noise alone.
        if not (name == "mixed_float16" and key.endswith(("['dense_0']['bias']", "['mean']"))):
            np.testing.assert_allclose(found[key], values, tolerance, tolerance, err_msg=key)
    if name == "with_handlers":
        with (folder / "log.csv").open() as file:
            assert [row["counted"] for row in csv.DictReader(file)] == ["1.0", "2.0", "3.0"]
        assert len((folder / "log.jsonl").read_text().splitlines()) == 3


def test_the_best_weights_of_a_checkpoint_load(release):
    weights = train.checkpoint_weights(release / "with_handlers" / "checkpoints", "best")
    outcome = json.loads((release / "with_handlers" / "outcome.json").read_text())
    (batch,) = programs.examples(3).batch(20)
    errors = programs.dense_model("float32").predict(weights, batch.x)[:, 0] - batch.y
    assert np.mean(errors**2) == pytest.approx(outcome["val_loss"][0], rel=1e-5)


def test_a_model_of_every_layer_predicts_as_it_did(release):
    programs.register()
    model, weights = nn.load(release / "every_layer.safetensors")
    stored = dict(np.load(release / "every_layer.npz"))
    found = model.predict(weights, {name: stored.pop(name) for name in model.graph.inputs})
    assert set(found) == set(stored)
    for name, expected in stored.items():
        np.testing.assert_allclose(found[name], expected, 1e-5, 1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore:Filled", "ignore:Left out")
def test_an_encoding_reads_new_rows_as_it_did(release, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("size,shop,stock,price\nsmall,south,,2\nmedium,west,3,1\n")
    encoding = json.loads((release / "table_encoding.json").read_text())
    (batch,) = data.from_table(path, target="size", encoding=encoding, missing="fill").batch(2)
    np.testing.assert_array_equal(batch.x["numbers"], [[2, 8], [1, 3]])
    assert (batch.x["shop"].tolist(), batch.y.tolist()) == ([3, 0], [2, 1])
    assert data.Encoding(encoding).decode(batch.y).tolist() == ["small", "medium"]

    path.write_text(programs.ROWS)
    encoding = json.loads((release / "windows_encoding.json").read_text())
    (batch,) = data.windows(path, encoding=encoding, **programs.WINDOWS).batch(2)
    assert (batch.x[..., 0].tolist(), batch.y.tolist()) == ([[2.5, 3], [4, 4.5]], [3.5, 5])
