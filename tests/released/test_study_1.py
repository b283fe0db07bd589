"""An ensemble's file and a study's member open whole. Run as a script, this wrote them, once."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train

ENSEMBLE = Path(__file__).parent / "predictor_2.safetensors"
MEMBER = Path(__file__).parent / "member_1.safetensors"


def search(rate, folds, directory):
    table = data.from_table({"town": ["a", "b"], "n": [1.0, 2.0]}, "town", "n")
    ids = nn.Input("town", (None,), "int32")
    model = nn.Model(ids >> nn.Embedding(3, 1, np.array([[10.0], [20], [30]]), name="table"))
    trainer, pairs = train.Trainer(model, "mse", optax.sgd(rate)), table.folds(2, seed=None)
    return train.search(lambda: trainer, {}, pairs[:folds], epochs=1, resume=directory)


def test_the_ensemble_answers():
    # Each member knows one town, as its id 1, and has 0 for any other.
    found = axonal.Predictor.load(ENSEMBLE).predict({"town": ["a", "c"]}, unseen="keep").to_pydict()
    assert found == {"n": [15, 10], "n_spread": [pytest.approx(50**0.5), 0]}


@pytest.mark.slow
def test_the_ensemble_opens_in_a_process_that_never_trained():
    code = "import sys; from axonal import nn; nn.load(sys.argv[1])"
    subprocess.run([sys.executable, "-P", "-c", code, ENSEMBLE], check=True)


def test_the_member_is_resumed(tmp_path):
    (tmp_path / f"member-{'0' * 24}.safetensors").write_bytes(MEMBER.read_bytes())
    (member,) = search(0.0, 1, tmp_path).members  # It would warn of another study's member.
    assert dict(member.run.history) == {"loss": [18**2], "val_loss": [9**2]}
    assert np.ravel(member.run.weights.params["table"]["embedding"]).tolist() == [10, 20, 30]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        search(0.0, 1, directory)
        MEMBER.write_bytes(next(Path(directory).iterdir()).read_bytes())
        search(0.0, 2, directory).predictor(spread=True).save(ENSEMBLE)
