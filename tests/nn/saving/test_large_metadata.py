"""Metadata and encodings of any size are saved."""

import numpy as np
import pytest

from axonal import CheckpointError, data, nn
from axonal.nn.saving import limits

MODEL = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1))


def test_a_million_long_ids_are_saved(tmp_path):
    ids = [f"{i:033}" for i in range(10**6)]
    nn.save(tmp_path / "m", MODEL, MODEL.init(), {"ids": ids})
    assert nn.read_metadata(tmp_path / "m") == {"ids": ids}


def test_notes_may_be_longer_than_a_header_and_are_verified(tmp_path, monkeypatch):
    encoding = data.from_table({"id": [f"id{i}" for i in range(500)]}, "id").encoding
    weights, path = MODEL.init().with_encoding(encoding), tmp_path / "m"
    monkeypatch.setitem(limits.LIMITS, "bytes of header", 2000)
    nn.save(path, MODEL, weights, "note")
    assert nn.read_metadata(path) == "note"
    for loaded in (nn.load(path)[1], nn.load_weights(path)):
        assert loaded.encoding == encoding
        np.testing.assert_array_equal(*(w.params["dense_0"]["kernel"] for w in (loaded, weights)))
    path.write_bytes(path.read_bytes().replace(b"id499", b"id000"))
    with pytest.raises(CheckpointError, match="metadata was altered"):
        nn.load(path)
