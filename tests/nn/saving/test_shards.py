"""`import_weights` from shards, and with fused tensors."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from axonal import nn
from axonal.core.errors import CheckpointError, ConfigError, ShapeError

MODEL = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(3, name="a") >> nn.Dense(1, False, name="b"))
TENSORS = {
    "a.weight": np.arange(6.0).reshape(3, 2),
    "a.bias": np.ones(3),
    "b.weight": np.ones((1, 3)),
}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    files = {name: f"model-{n}-of-3.safetensors" for n, name in enumerate(TENSORS, 1)}
    for name, file in files.items():
        save_file({name: TENSORS[name]}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    return tmp_path


@pytest.mark.parametrize("entry", ["", INDEX])
def test_shards_are_read_from_their_folder_or_their_index(folder, entry):
    weights, report = nn.import_weights(folder / entry, MODEL)
    assert MODEL.predict(weights, [[1, 10]]).tolist() == [[6 + 90 + 3]]
    assert not report.unused


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard, index: shard.unlink(), "1 of its 3 shards are missing: 'model-2-of-3"),
        (lambda shard, index: save_file({"c": np.ones(1)}, shard), "no shard has 'a.bias'"),
        (lambda shard, index: save_file(TENSORS, shard), "has the tensor 'a.weight' too"),
        (lambda shard, index: shard.write_bytes(shard.read_bytes()[:-3]), "2-of-3.*truncated"),
        (lambda shard, index: index.unlink(), "need their index"),
        (lambda shard, index: index.write_text("{"), "JSONDecodeError"),
        (lambda shard, index: index.write_text('{"weight_map": {"a": "../x"}}'), "no file beside"),
    ],
)
def test_a_damaged_folder_is_named(folder, damage, message):
    damage(folder / "model-2-of-3.safetensors", folder / INDEX)
    with pytest.raises(CheckpointError, match=message):
        nn.import_weights(folder, MODEL)


def test_a_fused_tensor_is_split_by_the_widths_of_its_variables():
    model = nn.Model(nn.Input("x", (None, 3, 4)) >> nn.MultiHeadAttention(2, kv_heads=1, name="m"))
    fused = {"m.qkv.weight": np.arange(32.0).reshape(8, 4), "m.qkv.bias": np.arange(8.0)}

    def imported(*names):
        return nn.import_weights(fused, model, rename={"qkv": names}, weights=model.init())

    weights, report = imported("key", "query", "value")
    assert weights.params["m/query"]["bias"].tolist() == [2, 3, 4, 5]
    np.testing.assert_array_equal(weights.params["m/value"]["kernel"], fused["m.qkv.weight"][6:].T)
    assert "split" in report.matched["m/key.kernel"].changes
    with pytest.raises(ShapeError, match=r"m/key.kernel +\(4, 2\)"):
        imported("query", "key")
    with pytest.raises(ConfigError, match=r"to be split, but 'm.vale.weight' is no variable"):
        imported("query", "key", "vale")
