"""Models in int8 open whole. Run as a script, this wrote the files, once for each version.

Up to version 2 of the model file, a wrapper held each quantized layer. Now it has an option.
"""

import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train

FILES = Path(__file__).parent / "int8"
IDS = np.arange(12).reshape(3, 4) % 5


def quantized():
    table = nn.Embedding(5, 32, name="words")
    x = nn.Input("ids", (None, 4), "int32") >> table >> nn.Conv(4, 2, name="conv") >> nn.Flatten()
    model = nn.Model(x >> nn.Dense(32, name="fc") >> nn.TiedProjection(table))
    return nn.quantize(model, model.init())


def train_biases(model, weights, epochs, folder=None):
    trainer = train.Trainer(model, "cross_entropy", optax.sgd(0.5))
    batches = data.from_arrays(IDS, np.arange(3)).batch(3)
    return trainer.fit(batches, epochs, weights=weights, resume=folder, progress=False)


@pytest.mark.parametrize("version", [1, 3])
def test_the_file_gives_the_answers_that_it_gave(version):
    path = FILES / f"model_{version}.safetensors"
    assert f'"axonal.version":"{version}"'.encode() in path.read_bytes()
    model, weights = nn.load(path)
    assert weights.state["words"]["embedding"].dtype == np.int8
    expected = nn.read_metadata(path)
    np.testing.assert_allclose(model.predict(weights, IDS), expected, atol=1e-7)
    np.testing.assert_allclose(
        quantized()[0].predict(nn.load_weights(path), IDS), expected, atol=1e-7
    )


def test_a_checkpoint_of_wrapped_layers_resumes(tmp_path):
    folder = shutil.copytree(FILES / "checkpoints", tmp_path / "checkpoints")
    resumed, unbroken = (train_biases(*quantized(), 2, each) for each in (folder, None))
    for ours, theirs in zip(
        *(jax.tree.leaves(r.weights) for r in (resumed, unbroken)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-7)


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    model, weights = quantized()
    answers = model.predict(weights, IDS)
    nn.save(FILES / f"model_{sys.argv[1]}.safetensors", model, weights, answers)
    if sys.argv[1] == "1":
        train_biases(model, weights, 1, FILES / "checkpoints")
