"""`save_pretrained`, and opening what it wrote. `test_writing_references.py` has the peers."""

import json
import shutil

import numpy as np
import pytest
import tiny_text
from tiny_text import BERT, GPT2, LLAMA

from axonal import data, nn
from axonal.core.errors import CheckpointError, ConfigError

IDS = [[2, 7, 9, 3]]


def shifted(weights, *layers):
    changed = {n: {k: x + 0.1 for k, x in weights.params[n].items()} for n in layers}
    return weights.replace(params=weights.params | changed)


def assert_opens_alike(folder, model, weights, **tolerance):
    nn.save_pretrained(folder, model, weights)
    opened, its_weights = nn.pretrained(folder)
    expected = model.predict(weights, IDS)
    np.testing.assert_allclose(
        opened.predict(its_weights, IDS), expected, **{"atol": 1e-5} | tolerance
    )
    return its_weights


@pytest.fixture
def adapted(tmp_path):
    base = nn.pretrained(tiny_text.write(tmp_path / "base", BERT), classes=2)
    model, weights = nn.add_lora(*base, "*/query", rank=2, alpha=7)
    rows = {"text": ["good", "bad"], "mood": ["up", "down"]}
    encoding = data.from_texts(rows, target="mood", encoding=weights.encoding).encoding
    return model, shifted(weights, "h0/attention/query/lora/up").with_encoding(encoding)


def test_an_adapter_keeps_its_alpha_its_head_and_its_labels(adapted, tmp_path):
    weights = assert_opens_alike(tmp_path / "adapter", *adapted)
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["task_type"]) == (2, 7, "SEQ_CLS")
    assert weights.encoding.decode([0, 1]).tolist() == ["down", "up"]
    assert_opens_alike(tmp_path / "merged", *nn.merge_lora(*adapted))


def test_an_adapter_never_drops_a_layer_that_was_trained(adapted, tmp_path):
    model, weights = adapted
    assert_opens_alike(tmp_path / "a", model, shifted(weights, "pooler", "h0/mlp_norm"))
    for layer in "embedding", "h0/attention/query":
        with pytest.raises(ConfigError, match=f"layer '{layer}' is not that of .*\n.*merge_lora"):
            nn.save_pretrained(tmp_path / "b", model, shifted(weights, layer))
    assert not (tmp_path / "b").exists()
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(CheckpointError, match="an adapter needs its base model"):
        nn.save_pretrained(tmp_path / "b", model, weights)


@pytest.mark.parametrize("config", [LLAMA, GPT2])
def test_bfloat16_and_int8_are_no_change_of_the_base(config, tmp_path):
    base = tiny_text.write(tmp_path / "base", config)
    half, small = nn.pretrained(base, "bfloat16"), nn.quantize(*nn.pretrained(base))
    assert_opens_alike(tmp_path / "whole", *small)
    for name, pair in ("half", half), ("small", small):
        assert_opens_alike(tmp_path / name, *nn.add_lora(*pair, "*/value"), atol=0.2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.replace({"h0/mlp_activation": nn.ReLU()}), r"layer 'h0/relu_0' was added"),
        (
            lambda m: m.replace({"pooler_activation": lambda x: x}),
            "'pooler_activation' was removed",
        ),
        (lambda m: m.up_to("pooler"), "layer 'pooler_activation' was removed"),
        (lambda m: m.replace({"head": nn.Dense(2, use_bias=False)}), "layer 'dense_0' was added"),
    ],
)
def test_a_graph_that_left_its_family_is_refused_by_the_layers_name(change, message, tmp_path):
    model, weights = nn.pretrained(tiny_text.write(tmp_path, BERT), classes=2)
    changed = change(model)
    with pytest.raises(ConfigError, match=message):
        nn.save_pretrained(tmp_path / "out", changed, changed.init(reuse=weights))


def test_a_save_does_not_lie_beside_one_of_the_other_kind(adapted, tmp_path):
    with pytest.raises(ConfigError, match="holds a whole model"):
        nn.save_pretrained(tmp_path / "base", *adapted)
    nn.save_pretrained(tmp_path / "adapter", *adapted)
    with pytest.raises(ConfigError, match="holds an adapter"):
        nn.save_pretrained(tmp_path / "adapter", *nn.merge_lora(*adapted))
    own = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(1))
    with pytest.raises(ConfigError, match=r"do not come from nn\.pretrained"):
        nn.save_pretrained(tmp_path / "own", own, own.init())


@pytest.mark.parametrize(
    "setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}]
)
def test_an_adapter_of_another_kind_is_refused_by_name(adapted, tmp_path, setting):
    nn.save_pretrained(tmp_path / "adapter", *adapted)
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    with pytest.raises(ConfigError, match=next(iter(setting))):
        nn.pretrained(tmp_path / "adapter")
