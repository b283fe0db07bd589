"""`pretrained` on folders that are written here, with no peer and no network."""

import json
import subprocess
import sys

import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

from axonal import Predictor, data, nn, train
from axonal.core.errors import CheckpointError, ConfigError, DataError

LLAMA = {"model_type": "llama", "hidden_size": 4, "num_attention_heads": 2, "vocab_size": 5}
LLAMA |= {"num_hidden_layers": 0, "tie_word_embeddings": True, "rms_norm_eps": 1e-9}
TABLE = np.random.default_rng(0).standard_normal((5, 4), np.float32)
TENSORS = {"model.embed_tokens.weight": TABLE, "model.norm.weight": np.full(4, 2, np.float32)}
VIT = {"model_type": "vit", "hidden_size": 3, "num_hidden_layers": 0, "image_size": 2}
VIT |= {"patch_size": 1}
VIT_TENSORS = {
    "embeddings.patch_embeddings.projection.weight": np.eye(3).reshape(3, 3, 1, 1),
    "embeddings.patch_embeddings.projection.bias": np.zeros(3),
    "embeddings.cls_token": np.zeros((1, 1, 3)),
    "embeddings.position_embeddings": np.zeros((1, 5, 3)),
    "layernorm.weight": np.ones(3),
    "layernorm.bias": np.zeros(3),
}


@pytest.fixture
def write(tmp_path):
    def write(config=LLAMA, tensors=TENSORS, processor=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        save_file(tensors, tmp_path / "model.safetensors")
        if processor:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
        return tmp_path

    return write


def test_an_image_model_is_saved_only_with_the_resizing_that_it_was_trained_on(write, tmp_path):
    from PIL import Image

    model, weights = nn.pretrained(write(VIT, VIT_TENSORS, {"size": 2}), classes=2)
    Image.new("RGB", (3, 3)).save(file := tmp_path / "a.png")
    alike, other = (
        data.from_images([file], resample=r, encoding=weights.encoding) for r in (None, "nearest")
    )
    nn.save_pretrained(tmp_path / "alike", model, weights.with_encoding(alike.encoding))
    assert nn.pretrained(tmp_path / "alike")[1].encoding["images"] == weights.encoding["images"]
    with pytest.raises(ConfigError, match="trained on another resizing"):
        nn.save_pretrained(tmp_path / "other", model, weights.with_encoding(other.encoding))


def test_a_folder_gives_ordinary_layers_that_save_and_load(write):
    folder = write(tensors=TENSORS | {"lm_head.weight": TABLE})
    nn.save(folder / "ours", *nn.pretrained(str(folder)))
    model, weights = nn.load(folder / "ours")
    normed = 2 * TABLE[[3, 1]] / np.sqrt(np.mean(TABLE[[3, 1]] ** 2, 1, keepdims=True))
    np.testing.assert_allclose(model.predict(weights, [[3, 1]])[0], normed @ TABLE.T, atol=1e-5)


@pytest.mark.slow
def test_a_folder_needs_no_peer_and_no_hub(write):
    hidden = "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'huggingface_hub']))"
    script = f"import sys; {hidden}; from axonal import nn; nn.pretrained(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, write()], check=True)


def test_a_new_head_reads_the_last_real_position_and_stays_in_float32(write):
    folder = write(LLAMA | {"tie_word_embeddings": False}, TENSORS | {"lm_head.weight": TABLE})
    model, weights = nn.pretrained(folder, "bfloat16", classes=3)
    kinds = {
        name: [(a.shape, a.dtype.name) for a in w.values()] for name, w in weights.params.items()
    }
    assert kinds["head"] == [((4, 3), "float32")]
    assert kinds["embedding"] == [((5, 4), "bfloat16")]
    found = model.predict(weights, {"ids": [[1, 2, 0], [1, 1, 2]], "mask": [[1, 1, 0], [1, 1, 1]]})
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bart"}, "model_type='bart'.*\nSupported: 'bert', 'dinov2'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling in .* has rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"sliding_window": 128}, "sliding_window=128"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"hidden_act": "mish", "num_hidden_layers": 1}, "hidden_act='mish'"),
        ({"hidden_size": "4"}, "hidden_size='4'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights=False"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"architecture": "resnet50d"}, "architecture='resnet50d'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(write, change, message):
    with pytest.raises(ConfigError, match=message):
        nn.pretrained(write(LLAMA | change))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (TENSORS | {"model.layers.0.mlp.up_proj.weight": TABLE}, "no layer takes 'model.layers.0"),
        (TENSORS | {"lm_head.weight": 2 * TABLE}, "no layer takes 'lm_head.weight'"),
        ({"model.embed_tokens.weight": TABLE}, "no tensor: norm.scale"),
        (TENSORS | {"model.norm.weight": np.ones(3)}, r"norm.scale +\(4,\)"),
    ],
)
def test_weights_that_do_not_fit_their_configuration_are_refused(write, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        nn.pretrained(write(tensors=tensors))


def test_a_new_head_is_not_quantized_and_one_that_is_cannot_be_named_to_train(write):
    model, weights = nn.pretrained(write(), classes=3)
    assert list(nn.quantize(model, weights).layers) == ["embedding"]
    small, _ = nn.quantize(model, weights, "head")
    with pytest.raises(ConfigError, match="'head', but its weights are int8"):
        train.Trainer(small, "cross_entropy", trainable=["norm", "head"])


def test_training_without_the_published_weights_is_refused(write):
    model, _ = nn.pretrained(write(), classes=2)
    trainer = train.Trainer(model, "cross_entropy")
    rows = data.from_arrays(np.ones((4, 3), int), np.arange(4) % 2)
    with pytest.raises(ConfigError, match="from random ones"):
        trainer.fit(rows.batch(2))
    with pytest.raises(ConfigError, match="from random ones"):
        train.search(lambda: trainer, {}, rows.folds(2), epochs=1)
    assert trainer.init(weights=model.init()).step == 0


def test_an_optional_input_follows_the_axes_of_an_outer_model():
    ids, types = nn.Input("ids", (None, "time")), nn.Input("types", (None, "time"), default=5)
    inner = nn.Model(ids + types)
    a, b = nn.Input("a", (None, "queries")), nn.Input("b", (None, 3))
    outer = nn.Model({"a": inner(a), "b": inner(b), "again": inner(inner(a))})
    found = outer.predict(outer.init(), {"a": [[1, 2]], "b": [[1, 2, 3]], "types_3": [[0, 0, 1]]})
    assert [y.tolist() for y in map(found.get, ("a", "b", "again"))] == [
        [[6, 7]],
        [[1, 2, 4]],
        [[11, 12]],
    ]


def test_a_pickle_a_file_and_a_missing_folder_are_refused(write):
    folder = write()
    with pytest.raises(CheckpointError, match="Pass the folder"):
        nn.pretrained(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="no such folder"):
        nn.pretrained(str(folder / "absent"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="is a pickle"):
        nn.pretrained(folder)


def test_an_image_model_normalises_pixels_itself_and_refuses_scaled_ones(write):
    processor = {"size": 2, "image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.25, 1]}
    model, weights = nn.pretrained(write(VIT, VIT_TENSORS, processor))
    image = np.full((1, 2, 2, 3), 102, np.uint8)
    found = model.activations(weights, image, "patches")["patches"]
    np.testing.assert_allclose(found[0, 0, 0], [0.4, 0, -0.2], atol=1e-6)
    assert model.predict(weights, 0 * image).shape == (1, 5, 3)
    with pytest.raises(DataError, match="pixels from 0 to 255"):
        model.predict(weights, image / 255)
    with pytest.raises(ConfigError, match="do_center_crop=True"):
        nn.pretrained(write(VIT, VIT_TENSORS, processor | {"do_center_crop": True}))


@pytest.mark.parametrize(
    "change",
    [
        {"unsloth_fixed": True, "is_encoder_decoder": False},
        {"partial_rotary_factor": 1.0, "rope_parameters": {"partial_rotary_factor": 1}},
    ],
)
def test_settings_that_change_nothing_are_accepted(write, change):
    _, weights = nn.pretrained(write(LLAMA | change))
    np.testing.assert_array_equal(weights.params["embedding"]["embedding"], TABLE)


@pytest.mark.parametrize("classes", [None, 2])
def test_a_tied_table_may_be_stored_as_the_head_alone(write, classes):
    tensors = {"lm_head.weight": TABLE, "model.norm.weight": np.ones(4)}
    _, weights = nn.pretrained(write(tensors=tensors), classes=classes)
    np.testing.assert_array_equal(weights.params["embedding"]["embedding"], TABLE)
    with pytest.raises(CheckpointError, match="no tensor: embedding"):
        nn.pretrained(write(LLAMA | {"tie_word_embeddings": False}, tensors), classes=classes)


def test_the_base_is_not_loaded_in_place_of_its_adapter(write):
    (write() / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(CheckpointError, match="has no adapter_model"):
        nn.pretrained(write())


def write_index(folder, shard):
    index = {"weight_map": dict.fromkeys(TENSORS, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_shards_beside_a_single_file_are_ambiguous_but_an_index_alone_is_not(write):
    folder = write()
    for shard in "model.safetensors", "shard.safetensors":
        write_index(folder, shard)
        _, weights = nn.pretrained(folder)
        np.testing.assert_array_equal(weights.params["embedding"]["embedding"], TABLE)
    save_file(TENSORS, folder / "shard.safetensors")
    with pytest.raises(CheckpointError, match="two sets of weights"):
        nn.pretrained(folder)


def test_shards_in_the_hubs_cache_load_offline(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps(LLAMA))
    save_file(TENSORS, snapshot / "shard.safetensors")
    write_index(snapshot, "shard.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _, weights = nn.pretrained("owner/name")
    np.testing.assert_array_equal(weights.params["embedding"]["embedding"], TABLE)


def vit_classifier(write, biases, **settings):
    """Its logits are the biases, whatever the image."""
    config = VIT | {"architectures": ["ViTForImageClassification"], "num_labels": len(biases)}
    head = {"classifier.weight": np.zeros((len(biases), 3)), "classifier.bias": np.log(biases)}
    return Predictor.pretrained(write(config | settings, VIT_TENSORS | head, {"size": 2}))


PETS = {"id2label": {"0": "cat", "1": "dog"}}


@pytest.mark.parametrize(
    ("odds", "settings", "expected"),
    [
        ([3, 1], PETS, {"label": "cat", "label_cat": 0.75, "label_dog": 0.25}),
        (
            [3, 1 / 4],
            PETS | {"problem_type": "multi_label_classification"},
            {"cat": True, "cat_true": 0.75, "dog": False, "dog_true": 0.2},
        ),
        ([3, 1], PETS | {"problem_type": "regression"}, {"cat": np.log(3), "dog": 0}),
        ([1 / 4], {}, {"LABEL_0": False, "LABEL_0_true": 0.2}),
        ([3], {"problem_type": "regression", "id2label": {"0": "age"}}, {"age": np.log(3)}),
        ([3, 1], {"label_names": {"1": "dog", "0": "cat"}}, {"label": "cat", "label_dog": 0.25}),
    ],
)
def test_a_published_head_answers_its_kind_of_problem(write, tmp_path, odds, settings, expected):
    vit_classifier(write, odds, **settings).save(tmp_path / "predictor")
    predictor = Predictor.load(tmp_path / "predictor")
    (answer,) = predictor.predict(np.zeros((1, 2, 2, 3), np.uint8)).to_pylist()
    assert {name: answer[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("mean", [0.2, [0.2]])
def test_a_model_of_one_channel_reads_grey_images(write, mean):
    tensors = VIT_TENSORS | {"embeddings.patch_embeddings.projection.weight": np.ones((3, 1, 1, 1))}
    folder = write(VIT | {"num_channels": 1}, tensors, {"size": 2, "image_mean": mean})
    model, weights = nn.pretrained(folder)
    found = model.activations(weights, np.full((1, 2, 2, 1), 102, np.uint8), "patches")["patches"]
    np.testing.assert_allclose(found, 0.4, atol=1e-6)
    assert weights.encoding["images"]["channels"] == 1


def test_generating_stops_at_the_published_end_also_after_tuning(write, tmp_path):
    model, weights = nn.pretrained(write(LLAMA | {"eos_token_id": 4}))
    (free,) = nn.generate(model, weights, [[3]], 5, stop=())
    assert len(free) == 5
    ends = {"eos_token_id": [int(free[0]), 4]}
    (tmp_path / "generation_config.json").write_text(json.dumps(ends))
    model, weights = nn.pretrained(tmp_path)
    rows = data.from_arrays(np.ones((2, 3), int), np.ones((2, 3), int)).batch(2)
    trainer = train.Trainer(model, "cross_entropy", optax.sgd(0.0))
    nn.save(tmp_path / "tuned", model, trainer.fit(rows, weights=weights, progress=False).weights)
    assert nn.generate(*nn.load(tmp_path / "tuned"), [[3]], 5)[0].tolist() == [free[0]]


@pytest.mark.parametrize("setting", ["pad_token_id", "eos_token_id"])
def test_a_classifier_reads_past_no_padding_id_even_without_a_mask(write, setting):
    model, weights = nn.pretrained(write(LLAMA | {setting: 4}), classes=2)
    padded, plain, other = model.predict(weights, [[1, 2, 4], [3, 1, 2], [1, 2, 3]])
    np.testing.assert_array_equal(padded, plain)
    assert (padded != other).all()
