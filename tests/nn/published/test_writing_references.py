"""transformers and PEFT open what `save_pretrained` writes, and we open PEFT's adapters."""

import numpy as np
import pytest
from tiny_peers import (
    DINO,
    DISTILBERT,
    FLAN,
    GPT2,
    GROUPED,
    RESNET,
    ROBERTA,
    TEXT,
    VIT,
    images,
    randomised,
    text,
)

from axonal import nn

pytestmark = pytest.mark.slow

NEW_HEADS = [
    ("BertForMaskedLM", TEXT, None, "SequenceClassification"),  # It has no pooler.
    ("BertModel", TEXT, None, "SequenceClassification"),
    ("BertForSequenceClassification", TEXT, "tagging", "TokenClassification"),
    ("XLMRobertaForMaskedLM", ROBERTA, None, "SequenceClassification"),
    ("DistilBertForSequenceClassification", DISTILBERT, "tagging", "TokenClassification"),
    ("GPT2LMHeadModel", GPT2 | {"pad_token_id": None}, None, "SequenceClassification"),
    ("Qwen2ForCausalLM", GROUPED, None, "SequenceClassification"),
    ("ViTModel", VIT, None, "ImageClassification"),
    ("ResNetModel", RESNET, None, "ImageClassification"),
]


def assert_answers_alike(peer, model, weights):
    if "ids" in model.graph.inputs:
        inputs, output, real = text(peer, model)
    else:
        inputs, output, real = images(peer, (12, 12, 3))
    gap = np.abs(model.predict(weights, inputs) - output.detach().numpy()) * real
    assert gap.max() < 2e-4 * output.abs().max().item()


def saved_base(kind, settings, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    peer = getattr(transformers, kind)
    peer = randomised(peer(peer.config_class(**settings)))
    peer.save_pretrained(folder)
    return peer


@pytest.mark.parametrize(("kind", "settings", "task", "head"), NEW_HEADS)
def test_transformers_opens_a_model_with_a_new_head(kind, settings, task, head, tmp_path):
    import transformers

    saved_base(kind, settings, tmp_path)
    model, weights = nn.pretrained(tmp_path, classes=3, task=task)
    nn.save(tmp_path / "file", model, weights)
    nn.save_pretrained(tmp_path / "back", *nn.load(tmp_path / "file"))
    opener = getattr(transformers, f"AutoModelFor{head}")
    peer, report = opener.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []
    assert peer.config.architectures == [type(peer).__name__]
    if kind.startswith("GPT2"):
        assert peer.config.pad_token_id == 1
        peer.config.pad_token_id = 0  # With which `text` pads.
    assert_answers_alike(peer, model, weights)


def with_random(weights, suffix):
    """Weights in which the layers whose names end so have other values."""
    rng = np.random.default_rng(0)
    params = {
        layer: {name: np.float32(rng.normal(0, 0.3, x.shape)) for name, x in arrays.items()}
        for layer, arrays in weights.params.items()
        if layer.endswith(suffix)
    }
    return weights.replace(params=weights.params | params)


@pytest.mark.parametrize(
    ("kind", "settings", "classes", "opener"),
    [
        ("GPT2LMHeadModel", GPT2, None, "CausalLM"),  # Its query, key and value are one module.
        ("LlamaForCausalLM", GROUPED, None, "CausalLM"),
        ("LlamaForCausalLM", GROUPED, 3, "SequenceClassification"),
        ("T5ForConditionalGeneration", FLAN, None, "Seq2SeqLM"),
        ("RobertaForMaskedLM", ROBERTA, 3, "SequenceClassification"),
        ("DistilBertForMaskedLM", DISTILBERT, 3, "SequenceClassification"),
        ("BertForMaskedLM", TEXT, 3, "SequenceClassification"),
        ("ViTModel", VIT, 3, "ImageClassification"),
        ("Dinov2Model", DINO | {"use_swiglu_ffn": True}, 3, "ImageClassification"),
    ],
)
def test_peft_opens_our_adapters_and_so_do_we(kind, settings, classes, opener, tmp_path):
    import peft
    import transformers

    saved_base(kind, settings, base := tmp_path / "base")
    model, weights = nn.add_lora(*nn.pretrained(base, classes=classes), "*/query", 2, alpha=5)
    model, weights = nn.add_lora(model, weights, ["*/value", "*/mlp_out"], 3, alpha=4)
    weights = with_random(weights, ("lora/up", "h0/attention_norm"))
    nn.save_pretrained(tmp_path / "adapter", model, weights)
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    opener = getattr(transformers, f"AutoModelFor{opener}")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "adapter" / "tuned_config.json")
    peer = opener.from_pretrained(base, config=config)
    peer = peft.PeftModel.from_pretrained(peer, tmp_path / "adapter").eval()
    assert_answers_alike(peer, model, weights)
    assert_answers_alike(peer, *nn.pretrained(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("kind", "settings", "opener", "options"),
    [
        ("GPT2LMHeadModel", GPT2, "CausalLM", {"task_type": "CAUSAL_LM", "use_rslora": True}),
        (
            "Qwen2ForCausalLM",
            GROUPED,
            "CausalLM",
            {"target_modules": "all-linear", "alpha_pattern": {"k_proj": 20}, "bias": "lora_only"},
        ),
        ("DistilBertForMaskedLM", DISTILBERT, "SequenceClassification", {"task_type": "SEQ_CLS"}),
        ("BertModel", TEXT, "TokenClassification", {"task_type": "TOKEN_CLS"}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_we_open_the_adapters_of_peft(kind, settings, opener, options, tmp_path):
    import peft
    import transformers

    saved_base(kind, settings, base := tmp_path / "base")
    peer = getattr(transformers, f"AutoModelFor{opener}").from_pretrained(base, num_labels=3)
    modules = {"target_modules": ["q_lin"]} if "Distil" in kind else {}
    peer = peft.get_peft_model(peer, peft.LoraConfig(r=3, lora_alpha=7, **options, **modules))
    for parameter in (p for p in peer.parameters() if p.requires_grad):
        parameter.data.normal_(0, 0.3)
    peer.eval().save_pretrained(tmp_path / "adapter")
    assert_answers_alike(peer, *nn.pretrained(tmp_path / "adapter"))
