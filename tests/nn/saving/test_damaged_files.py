"""Whatever is in a file, loading gives a model or a short `CheckpointError`."""

import copy
import hashlib
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from axonal import CheckpointError, nn
from axonal.nn.saving import container, decode

GOOD = Path(__file__).with_name("version_1.safetensors")
BYTES = GOOD.read_bytes()
TENSORS = safetensors.numpy.load_file(GOOD)
with safetensors.safe_open(GOOD, "np") as file:
    DOCUMENT = json.loads(file.metadata()["axonal.document"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def forge(path, document, version="1"):
    """Write a file whose checksum is right, whatever its document says."""
    text = document if isinstance(document, str) else json.dumps(document)
    checksum = hashlib.sha256(text.encode()).hexdigest()
    header = {"axonal.version": version, "axonal.document": text, "axonal.checksum": checksum}
    safetensors.numpy.save_file(TENSORS, path, header)


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        nn.load(path)
    message = str(caught.value)
    assert str(path) in message
    assert len(message.splitlines()) < 25
    return message


def test_every_truncation_is_called_one(path):
    for size in [*range(12), *range(12, len(BYTES), 7), len(BYTES) - 1]:
        path.write_bytes(BYTES[:size])
        assert "truncated" in refusal(path)


def test_no_changed_byte_goes_unnoticed(path):
    rng = random.Random(0)
    for position in [*range(40), *range(40, len(BYTES), 3)]:
        changed = bytearray(BYTES)
        changed[position] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        refusal(path)


def test_altered_foreign_and_newer_files_say_which(path):
    for altered in (BYTES.replace(b"Tanh", b"ReLU"), BYTES.replace(b"F32", b"I32"), BYTES + b"0"):
        path.write_bytes(altered)
        assert "altered" in refusal(path)
    path.write_bytes(b"PK\x03\x04" + bytes(100))
    assert "foreign file" in refusal(path)
    safetensors.numpy.save_file({"weight": np.zeros(2)}, path)
    assert "nn.import_weights" in refusal(path)
    forge(path, DOCUMENT, version=str(container.VERSION + 1))
    assert f"version {container.VERSION + 1}, newer" in refusal(path)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_forged_document_loads_or_is_refused(path):
    values = [None, True, -1, 0, 2, 10**30, 0.5, "", "time", "axonal.Block", [], [0, 0], {}]
    values += [{"layer": 0}, {"registered": "axonal.Dense"}, {"tensor": "options/0"}]
    rng, loaded = random.Random(0), 0
    for _ in range(150):
        document = copy.deepcopy(DOCUMENT)
        holder, key = rng.choice(list(places(document)))
        holder[key] = rng.choice(values)
        if rng.random() < 0.2:
            del holder[key]
        forge(path, document)
        try:
            model, weights = nn.load(path)
        except CheckpointError:
            continue
        model.check(weights)
        assert "Parameters" in str(model.summary())
        loaded += 1
    assert 0 < loaded < 75


def one_layer(kind, shape=(None, 8, 4), earlier=(), **options):
    source = {"input": "x", "shape": shape, "dtype": None, "masks": [], "default": None}
    return {
        "layers": [*earlier, {"class": kind, "options": options}],
        "steps": [source, {"layer": len(earlier), "inputs": [[0, 0]]}],
        "outputs": [[None, [1, 0]]],
        "names": [],
        "retired": [],
    }


def tower(width, height):
    """Blocks that each hold the one before, `width` times."""
    blocks = [
        {"class": "axonal.Block", "options": {"layers": [{"layer": number}] * width}}
        for number in range(height)
    ]
    return one_layer("axonal.ReLU", earlier=[{"class": "axonal.ReLU", "options": {}}, *blocks])


RELU = one_layer("axonal.ReLU")
BEYOND = {
    "layers": RELU | {"steps": RELU["steps"] + RELU["steps"][1:] * 50_000},
    "connections": RELU | {"outputs": [["y", [1, 0]]] * 200_001},
    "nesting": one_layer("axonal.Reshape", shape=(None, 2), name=json.loads("[" * 40 + "]" * 40)),
    "levels": tower(1, 40),
    "entries": tower(10, 20),
    "size": one_layer("axonal.LSTM", units=2**31),
    "whole-number": one_layer("axonal.ReLU", shape=(None, 2**31)),
    "letters": RELU | {"retired": ["a/" * 10**6]},
    "axes": one_layer("axonal.ReLU", shape=(None, *[1] * 20)),
}


@pytest.mark.parametrize("limit", BEYOND)
def test_a_graph_beyond_a_limit_is_refused_before_any_layer_is_traced(path, monkeypatch, limit):
    monkeypatch.setattr(decode, "connect", lambda *_: pytest.fail("a layer was traced"))
    forge(path, DOCUMENT | {"graph": BEYOND[limit]})
    message = refusal(path).removeprefix(f"cannot load {path}")
    assert limit in message
    assert "the limit is" in message


@pytest.mark.parametrize(
    "graph",
    [
        one_layer("axonal.Split", (None, 2**24), parts=2**24),
        one_layer("axonal.BlurPool", (None, 2**20, 1), window=2**20),
        one_layer("axonal.Pad", padding=2**20, mode="reflect"),
        one_layer("axonal.AdaptiveMaxPool", size=2**24 - 1),
        one_layer("axonal.Resize", scale=1e8),
    ],
    ids=lambda graph: graph["layers"][0]["class"],
)
def test_options_that_would_be_slow_to_build_are_refused(path, graph):
    forge(path, DOCUMENT | {"graph": graph})
    assert any(word in refusal(path) for word in ("at most", "limit is"))


def test_a_huge_or_bottomless_header_is_refused(path):
    path.write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert "bytes of header" in refusal(path)
    forge(path, "[" * 100_000)
    assert "nesting" in refusal(path)


def test_a_file_cannot_import_a_module_or_write_to_the_terminal(path, monkeypatch):
    (path.parent / "planted.py").write_text("class Layer: ...")
    monkeypatch.syspath_prepend(path.parent)
    for graph in (
        one_layer("planted.Layer"),
        one_layer("axonal.Lambda", fn={"registered": "planted.Layer"}),
    ):
        forge(path, DOCUMENT | {"graph": graph})
        assert "unknown class or function 'planted.Layer'" in refusal(path)
    assert "planted" not in sys.modules
    forge(path, DOCUMENT | {"graph": RELU | {"names": [[0, "\x1b[2J"]]}, "precision": {"\x1b": 0}})
    assert "\x1b" not in refusal(path)


def test_built_in_layers_have_distinct_names():
    kinds, pending = set(), [nn.Layer]
    while pending:
        kinds.add(kind := pending.pop())
        pending += kind.__subclasses__()
    ours = [
        k.__name__ for k in kinds if k.__module__.startswith("axonal") and hasattr(k, "forward")
    ]
    assert len(ours) == len(set(ours))
