"""A predictor's file of version 1, in int8, opens whole. Run as a script, this wrote it, once."""

from pathlib import Path

import numpy as np
import optax
import pytest

import axonal
from axonal import data, nn, train

FILE = Path(__file__).parent / "predictor_1.safetensors"


def test_the_file_forecasts(tmp_path):
    (path := tmp_path / "t.csv").write_text("day;shop;n\n01.03.24;b;2,5\n")
    (row,) = axonal.Predictor.load(FILE).forecast(path).to_pylist()
    assert (row["shop"], row["day"].isoformat()) == ("b", "2024-03-04T00:00:00")
    assert [row["n_q10"], row["n"], row["n_q90"]] == pytest.approx([2.5, 5, 7.5])


if __name__ == "__main__":
    rows = {"day": ["30.01.24", "31.01.24"], "shop": ["b", "b"], "n": [1.0, 2.0]}
    windows = data.windows(rows, 1, features="n", time="day", group="shop", frequency="B")
    dense = nn.Dense(3, kernel_init=np.array([[1.0, 2, 3]]))
    model = nn.Model(nn.Input("x", (None, 1)) >> dense)
    trainer = train.Trainer(model, train.Quantile([0.1, 0.5, 0.9]), optax.sgd(0.0))
    whole = trainer.fit(windows.batch(1)).predictor()
    axonal.Predictor(*nn.quantize(model, whole.weights), whole.outputs).save(FILE)
