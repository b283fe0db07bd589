"""Folders of tiny text models with random weights, written without any peer."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from axonal import nn
from axonal.codecs.published import Published
from axonal.nn.published import assembly
from axonal.nn.published.tensor_names import by_published_name, variables_of

WORDS = [
    "good",
    "bad",
    "film",
    "plot",
    "anna",
    "oslo",
    "in",
    "lives",
    "new",
    "york",
    "u",
    "s",
    "the",
    "is",
]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", ".", ",", "[", "]", "sep"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16}
BERT = SIZES | {"model_type": "bert", "vocab_size": len(PIECES), "max_position_embeddings": 12}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
OPEN, CLOSE = 256, 257
BYTES = {"vocab_size": 258, "eos_token_id": CLOSE}
LLAMA = SIZES | BYTES | {"model_type": "llama", "max_position_embeddings": 96}
GPT2 = BYTES | {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 96}
T5 = BYTES | {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
T5 |= {"num_heads": 2, "decoder_start_token_id": OPEN, "pad_token_id": OPEN, "dropout_rate": 0.0}
TEMPLATE = (
    "{% for m in messages %}<|{{ '' }}open|>{{ m.role[0] }}:{{ m.content | trim }}<|close|>;"
    "{% endfor %}{% if add_generation_prompt %}<|open|>a:{% endif %}"
)


def write(folder, config, **files):
    """A model, with further JSON files by their stems. BERT reads words, and the others bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    blueprint, _ = assembly.blueprint_of(Published("", None, config))
    model, rng = nn.Model(blueprint.output), np.random.default_rng(0)
    weights = model.init()
    tensors = by_published_name(blueprint, variables_of(model.graph))
    arrays = {name: tensor.array(weights) for name, tensor in tensors.items()}
    arrays = {n: x + np.float32(rng.normal(0, 0.2, x.shape)) for n, x in arrays.items()}
    if config["model_type"] == "bert" and "bert.pooler.dense.bias" not in arrays:
        pooler = np.eye(16, dtype=np.float32)
        arrays |= {"pooler.dense.weight": pooler, "pooler.dense.bias": 0 * pooler[0]}
    save_file(arrays, folder / "model.safetensors")
    if config["model_type"] == "bert":
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    else:
        _bytes_tokenizer().save(str(folder / "tokenizer.json"))
        files = {"tokenizer_config": {"chat_template": TEMPLATE}} | files
    for stem, value in {"config": config, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(value))
    return folder


def _bytes_tokenizer():
    """Each byte's id is its value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|open|>", "<|close|>"])
    return tokenizer


def ids_of(text):
    """The ids of words for BERT, each of which is a whole piece."""
    return [PIECES.index(piece) for piece in text.split()]


def spelt(ids):
    """Ids of bytes as text, with the special tokens as brackets."""
    return bytes({OPEN: 91, CLOSE: 93}.get(int(id), int(id)) for id in ids).decode()
