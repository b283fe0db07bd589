"""Each family's outputs and gradients against those of transformers and PyTorch."""

import json
from collections import OrderedDict

import jax
import numpy as np
import pytest
import safetensors.numpy
from tiny_peers import (
    DINO,
    DISTILBERT,
    FLAN,
    GPT2,
    GROUPED,
    LLAMA3,
    RESNET,
    ROBERTA,
    SLIDING,
    T5,
    TEXT,
    VIT,
    images,
    randomised,
    text,
)

from axonal import data, nn
from axonal.core.errors import CheckpointError

pytestmark = pytest.mark.slow

TINY = [
    ("GPT2LMHeadModel", GPT2),
    ("GPT2ForSequenceClassification", GPT2 | {"n_inner": 9, "activation_function": "relu"}),
    (
        "LlamaForCausalLM",
        TEXT | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": LLAMA3},
    ),
    ("LlamaModel", TEXT | {"attention_bias": True, "mlp_bias": True}),
    ("BertModel", TEXT),
    ("BertForMaskedLM", TEXT),
    ("BertForSequenceClassification", TEXT | {"num_labels": 3}),
    ("BertForTokenClassification", TEXT),
    ("RobertaForMaskedLM", ROBERTA),
    ("RobertaForSequenceClassification", ROBERTA),
    ("XLMRobertaForTokenClassification", ROBERTA | {"pad_token_id": 2}),
    ("DistilBertForMaskedLM", DISTILBERT),
    ("DistilBertForSequenceClassification", DISTILBERT | {"sinusoidal_pos_embds": True}),
    ("DistilBertForTokenClassification", DISTILBERT),
    ("MPNetForMaskedLM", ROBERTA),
    ("MPNetForSequenceClassification", ROBERTA),
    ("MistralForCausalLM", GROUPED | {"sliding_window": 3}),
    ("MistralModel", GROUPED | {"sliding_window": None}),
    ("Qwen2ForCausalLM", GROUPED | SLIDING | {"tie_word_embeddings": True}),
    ("Qwen3ForCausalLM", GROUPED | {"head_dim": 6}),
    ("T5ForConditionalGeneration", T5),
    ("T5ForConditionalGeneration", FLAN),
    ("T5EncoderModel", T5),
    ("Dinov2ForImageClassification", DINO),
    ("Dinov2Model", DINO | {"use_swiglu_ffn": True}),
    ("ViTForImageClassification", VIT),
    ("ViTModel", VIT | {"num_channels": 1}),
    ("ResNetForImageClassification", RESNET | {"downsample_in_bottleneck": True}),
    ("ResNetModel", RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}),
]


def assert_alike(peer, model, weights, batch, reload, tolerance=2e-4):
    """`reload` gives our weights for a peer's, and so puts its gradients in our layout."""
    import torch

    inputs, output, real = batch
    expected = output.detach().numpy()
    gap = np.abs(model.predict(weights, inputs) - expected) * real
    assert gap.max() < tolerance * np.abs(expected).max()

    direction = np.float32(np.random.default_rng(1).standard_normal(expected.shape) * real)
    (output * torch.tensor(direction)).sum().backward()
    for parameter in peer.parameters():
        parameter.data = parameter.data * 0 if parameter.grad is None else parameter.grad
    theirs = reload().params

    def projected(params, inputs):
        return (model.apply(weights.replace(params=params), inputs) * direction).sum()

    ours = jax.jit(jax.grad(projected))(weights.params, inputs)
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(theirs))
    for layer, arrays in theirs.items():
        for name, grad in arrays.items():
            bound = 10 * tolerance * (np.abs(grad).max() + 1e-3 * largest)
            assert np.abs(ours[layer][name] - grad).max() <= bound, (layer, name)


def through_transformers(peer, folder):
    peer.save_pretrained(folder, max_shard_size="4KB" if peer.num_parameters() < 1e5 else "200MB")
    return nn.pretrained(folder)


def timm_resnet(widths, depths, classes, inner=None, groups=1):
    """timm's ResNet in PyTorch, under its names. timm itself needs a matching torchvision."""
    import torch
    from torch.nn import BatchNorm2d, Conv2d, Sequential, functional

    class Unit(torch.nn.Module):
        def __init__(self, before, width, stride):
            super().__init__()
            self.steps = [(before, width, 3, stride, 1), (width, width, 3, 1, 1)]
            if inner:
                middle = width // inner
                self.steps = [(before, middle, 1, 1, 1), (middle, middle, 3, stride, groups)]
                self.steps += [(middle, width, 1, 1, 1)]
            for n, (a, b, size, step, parts) in enumerate(self.steps, 1):
                self.add_module(f"conv{n}", Conv2d(a, b, size, step, size // 2, 1, parts, False))
                self.add_module(f"bn{n}", BatchNorm2d(b))
            changes = [Conv2d(before, width, 1, stride, bias=False), BatchNorm2d(width)]
            self.downsample = Sequential(*changes * (stride > 1 or before != width))

        def forward(self, x):
            y = self.bn1(self.conv1(x))
            for n in range(2, len(self.steps) + 1):
                y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(functional.relu(y)))
            return functional.relu(y + self.downsample(x))

    parts = {"conv1": Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": BatchNorm2d(64)}
    parts |= {"act": torch.nn.ReLU(), "maxpool": torch.nn.MaxPool2d(3, 2, 1)}
    for n, (before, width, depth) in enumerate(zip((64, *widths), widths, depths, strict=False), 1):
        rest = (Unit(width, width, 1) for _ in range(depth - 1))
        parts[f"layer{n}"] = Sequential(Unit(before, width, 1 + (n > 1)), *rest)
    parts |= {"pool": torch.nn.AdaptiveAvgPool2d(1), "flat": torch.nn.Flatten()}
    return Sequential(OrderedDict(parts, fc=torch.nn.Linear(widths[-1], classes))).eval()


def as_timm(peer, architecture, folder):
    settings = {"architecture": architecture, "num_classes": peer.fc.out_features}
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = {name: np.array(x.numpy(), order="C") for name, x in peer.state_dict().items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return nn.pretrained(folder)


def downloaded(name):
    try:
        return nn.pretrained(name)
    except CheckpointError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(("kind", "settings"), TINY, ids=[kind for kind, _ in TINY])
def test_a_tiny_random_model_matches_transformers(kind, settings, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    peer = getattr(transformers, kind)
    peer = randomised(peer(peer.config_class(**settings)))
    model, weights = through_transformers(peer, tmp_path / "weights")
    assert len(list(tmp_path.glob("weights/*.safetensors"))) > 1
    if "ids" in model.graph.inputs:
        batch = text(peer, model)
    else:
        size = (21, 8) if kind.startswith("Dinov2") else (12, 12)  # More rows, and fewer columns.
        batch = images(peer, (*size, peer.config.num_channels))
    if peer.can_generate():
        assert_generates_alike(peer, model, weights, [[5, 9, 2, 7, 7], [3]])
    nn.save_pretrained(tmp_path / "back", model, weights)
    returned, report = type(peer).from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not report["unexpected_keys"]
    for name, tensor in returned.state_dict().items():
        is_unused = name.startswith("pooler") or "mask_token" in name
        assert is_unused or torch.equal(tensor, peer.state_dict()[name]), name
    assert_alike(peer, model, weights, batch, lambda: through_transformers(peer, tmp_path)[1])


def test_llama3_scaling_without_its_first_context_matches_transformers(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = TEXT | {"rope_parameters": LLAMA3, "max_position_embeddings": 32}
    peer = randomised(transformers.LlamaModel(transformers.LlamaConfig(**settings)))
    peer.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]["original_max_position_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, weights = nn.pretrained(tmp_path)
    inputs, output, real = text(transformers.LlamaModel.from_pretrained(tmp_path), model)
    assert np.abs((model.predict(weights, inputs) - output.detach().numpy()) * real).max() < 1e-4


def test_a_grouped_bottleneck_matches_pytorch(tmp_path):
    import torch

    torch.manual_seed(0)
    peer = randomised(timm_resnet((256, 512, 1024, 2048), (3, 4, 6, 3), 3, inner=2, groups=32))
    model, weights = as_timm(peer, "resnext50_32x4d", tmp_path)
    nn.save_pretrained(tmp_path / "back", model, weights)
    returned = safetensors.numpy.load_file(tmp_path / "back" / "model.safetensors")
    for name, tensor in peer.state_dict().items():
        assert "num_batches" in name or np.array_equal(returned[name], tensor)
    x, output, _ = images(peer, (33, 40, 3))
    np.testing.assert_allclose(model.predict(weights, x), output.detach(), rtol=2e-4, atol=1e-4)


def test_the_published_resnet_matches_pytorch(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model, weights = downloaded(name := "timm/resnet18.a1_in1k")
    peer = timm_resnet((64, 128, 256, 512), (2, 2, 2, 2), 1000)
    peer.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    batch = images(peer, (96, 64, 3), (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
    assert_alike(peer, model, weights, batch, lambda: as_timm(peer, "resnet18", tmp_path)[1])


def assert_generates_alike(peer, model, weights, prompts, stop=(), **options):
    import torch

    written = nn.generate(model, weights, prompts, 12, stop=stop, logprobs=True, **options)
    names = {"beams": "num_beams", "no_repeat_ngram": "no_repeat_ngram_size"}
    options = {names.get(name, name): value for name, value in options.items()}
    options |= {"max_new_tokens": 12, "do_sample": False, "eos_token_id": list(stop) or None}
    for prompt, (own, logprobs) in zip(prompts, written, strict=True):
        ids = torch.tensor([prompt])
        theirs = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        has_encoder = peer.config.is_encoder_decoder
        assert own.tolist() == theirs[0, 1 if has_encoder else len(prompt) :].tolist()
        logits = (peer(ids, decoder_input_ids=theirs) if has_encoder else peer(theirs)).logits
        expected = logits[0, -len(own) - 1 : -1].log_softmax(-1)[range(len(own)), own]
        np.testing.assert_allclose(logprobs, expected.detach(), atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "settings"), [("LlamaForCausalLM", GROUPED), ("T5ForConditionalGeneration", FLAN)]
)
def test_beams_and_penalties_choose_as_in_transformers(kind, settings, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    peer = getattr(transformers, kind)
    peer = randomised(peer(peer.config_class(**settings)))
    model, weights = through_transformers(peer, tmp_path)
    prompts = [[5, 9, 2, 7, 7], [3], [11, 4, 20], [8, 8]]
    for options in (
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram": 2},
        {"beams": 3},
        {"beams": 3, "stop": (4, 7, 19)},
        {"beams": 4, "stop": (6, 13), "length_penalty": 0.3, "repetition_penalty": 1.3},
        {"beams": 4, "stop": (6, 13, 21), "length_penalty": 2.0, "no_repeat_ngram": 1},
    ):
        assert_generates_alike(peer, model, weights, prompts, **options)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_language_model_matches_transformers(name, tmp_path):
    import torch
    import transformers

    model, weights = downloaded(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The capital of France is", "Once"])["input_ids"]
    assert_generates_alike(peer, model, weights, prompts)
    batch = text(peer, model)
    assert_alike(peer, model, weights, batch, lambda: through_transformers(peer, tmp_path)[1])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification"),
        ("FacebookAI/roberta-base", "ForMaskedLM"),
        ("sentence-transformers/all-mpnet-base-v2", ""),  # It names a head that its file lacks.
    ],
)
def test_a_published_encoder_matches_transformers(name, kind):
    import torch
    import transformers

    model, weights = downloaded(name)
    peer = getattr(transformers, f"AutoModel{kind}").from_pretrained(name).eval()
    # Not one sentence many times: on that, RoBERTa in float32 is off by 0.3 in PyTorch too.
    texts = ["Café 😀", "", f"The squares are {[n * n for n in range(60)]}."]
    given = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True)
    ids, mask = np.array(given["input_ids"]), np.array(given["attention_mask"], bool)
    expected = peer(torch.tensor(ids), torch.tensor(mask))[0].detach().numpy()
    gap = np.abs(model.predict(weights, ids) - expected)
    assert (gap[mask] if gap.ndim == 3 else gap).max() < 2e-4 * np.abs(expected).max()


def test_the_published_dinov2_matches_transformers_from_an_image_file(tmp_path):
    import transformers
    from PIL import Image

    model, weights = downloaded(name := "facebook/dinov2-small")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype="uint8"))
    (tmp_path / "noise").mkdir()
    (image := image.resize((451, 300))).save(tmp_path / "noise" / "image.png")
    pixels = transformers.BitImageProcessorPil.from_pretrained(name)(image, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**pixels)[0].detach().numpy()
    (batch,) = data.from_images(tmp_path, encoding=weights.encoding).batch(1)
    assert np.abs(model.predict(weights, batch.x) - expected).max() < 2e-4 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("MPNetForMaskedLM", ROBERTA), ("Qwen3ForCausalLM", GROUPED | SLIDING), ("Dinov2Model", DINO)],
)
def test_a_family_takes_a_new_head_and_then_saves_and_exports(kind, settings, tmp_path):
    import onnxruntime
    import transformers

    peer = getattr(transformers, kind)
    randomised(peer(peer.config_class(**settings))).save_pretrained(tmp_path)
    model, weights = nn.pretrained(tmp_path, classes=3)
    rng = np.random.default_rng(0)
    inputs = {"image": rng.normal(size=(2, 21, 8, 3)).astype("float32")}
    if "ids" in model.graph.inputs:
        inputs = {"ids": rng.integers(3, 30, (2, 9), "int32"), "mask": np.arange(9) < np.c_[[9, 2]]}
    expected = model.predict(weights, inputs)
    assert expected.shape == (2, 3)
    nn.save(tmp_path / "ours", model, weights)
    loaded, loaded_weights = nn.load(tmp_path / "ours")
    np.testing.assert_array_equal(loaded.predict(loaded_weights, inputs), expected)
    nn.export(tmp_path / "ours.onnx", model, weights)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "ours.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertModel"])
def test_bert_masks_its_padding_id_where_no_mask_is_given(name, tmp_path):
    import transformers

    peer = randomised(getattr(transformers, name)(transformers.BertConfig(**TEXT)))
    model, weights = through_transformers(peer, tmp_path)
    inputs, expected, real = text(peer, model)
    del inputs["mask"]
    gap = np.abs(model.predict(weights, inputs) - expected.detach().numpy()) * real
    assert gap.max() < 1e-4
