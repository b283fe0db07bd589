"""An encoding of version 3 keeps reading images as it did."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from axonal import data


def test_the_encoding_resizes_cuts_and_labels_new_images(tmp_path):
    encoding = json.loads(Path(__file__).with_name("encoding_3.json").read_text())
    assert encoding["version"] == 3
    (tmp_path / "cat").mkdir()
    pixels = np.arange(15, dtype=np.uint8).reshape(3, 5)
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(tmp_path / "cat" / "a.png")
    (batch,) = data.from_images(tmp_path, encoding=encoding).batch(1)
    assert (batch.x[0, ..., 2].tolist(), batch.y.tolist()) == ([[2, 3], [7, 8]], [1])
