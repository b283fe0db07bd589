"""Build MiniLM as a graph, load its published weights, and tune it with low-rank adapters.

    python examples/minilm_lora.py [MODEL] [--out FOLDER] [--quick]

MODEL is a BERT model's name on the Hugging Face hub, or a folder. The task is to tell which package
of Python's standard library a docstring comes from. The classifier compares a sentence with a fixed
description of each package, so it has no new head, and the adapters are all that can learn.
PyTorch is needed only to compare the hidden states with those of `transformers`.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
import optax
import transformers

from axonal import data, nn, train

PACKAGES = {
    "asyncio": "asynchronous tasks, event loops and transports",
    "email": "parsing email messages and their headers",
    "importlib": "finding and importing modules",
    "logging": "log records, loggers and handlers",
    "unittest": "test cases, assertions and mocks",
}
# Replacements, made in order, that turn the published names into those of the graph below.
RENAME = {
    "embeddings.word_embeddings": "words",
    "embeddings.token_type_embeddings": "types",
    "embeddings.position_embeddings": "positions",
    "embeddings.LayerNorm": "embedding_norm",
    "encoder.layer.": "block_",
    "attention.self": "attention",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "mlp_in",
    "output.dense": "mlp_out",
    "output.LayerNorm": "mlp_norm",
}


def bert(config: transformers.BertConfig) -> nn.Node:
    """The last hidden states, `(batch, time, width)`."""
    width, epsilon = config.hidden_size, config.layer_norm_eps
    mask = nn.Input("attention_mask", (None, "time"), bool)
    words = nn.Input("input_ids", (None, "time"), "int32", mask=mask)
    types = nn.Input("token_type_ids", (None, "time"), "int32")
    x = nn.Embedding(config.vocab_size, width, name="words")(words)
    x += nn.Embedding(config.type_vocab_size, width, name="types")(types)
    x >>= nn.LearnedPositions(config.max_position_embeddings, name="positions")
    x >>= nn.LayerNorm(epsilon=epsilon, name="embedding_norm")
    heads, hidden = config.num_attention_heads, config.intermediate_size
    for i in range(config.num_hidden_layers):
        x >>= nn.TransformerBlock(
            heads, hidden, norm_first=False, epsilon=epsilon, name=f"block_{i}"
        )
    return x


class Adapter(nn.Composite):
    """A dense layer plus a low-rank term that starts at zero."""

    base: nn.Dense
    rank: int = 8

    def build(self, x: nn.Node) -> nn.Node:
        down = nn.Dense(self.rank, use_bias=False, name="down")
        up = nn.Dense(self.base.units, use_bias=False, kernel_init="zeros", name="up")
        return self.base(x) + (x >> down >> up)


def docstrings(package: str) -> list[str]:
    """The distinct first lines, of five words or more, of a package's functions and classes."""
    lines = set()
    for file in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                lines.add((ast.get_docstring(node) or "").partition("\n")[0])
    return sorted(line for line in lines if len(line.split()) >= 5)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the tuned model goes")
parser.add_argument("--quick", action="store_true", help="tune on a few sentences")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
reference = transformers.AutoModel.from_pretrained(args.model)


def tokenize(texts: list[str], kind: str = "np") -> dict:
    return dict(tokenizer(texts, padding=True, truncation=True, max_length=20, return_tensors=kind))


hidden = bert(reference.config)
encoder = nn.Model(hidden)
published = transformers.utils.cached_file(args.model, "model.safetensors")
weights, report = nn.import_weights(published, encoder, rename=RENAME)
print(f"Loaded {len(report.matched)} tensors; not needed: {', '.join(report.unused)}")

examples = [(text, label) for label, name in enumerate(PACKAGES) for text in docstrings(name)]
texts, labels = map(list, zip(*examples[:: 12 if args.quick else 1], strict=True))

batch = tokenize(texts[:32])
theirs = reference(**tokenize(texts[:32], "pt")).last_hidden_state.detach().numpy()
real = batch["attention_mask"] == 1
gap = np.abs(encoder.predict(weights, batch) - theirs)[real].max()
print(f"Largest difference from transformers, with {1 - real.mean():.0%} padding: {gap:.1e}")

# Both sides have a mean square of 1, so the scores are 20 times the cosine similarities.
sentence = hidden >> nn.Mean("time") >> nn.RMSNorm(use_scale=False)
packages = nn.Model(sentence).predict(weights, tokenize(list(PACKAGES.values())))
similarity = nn.Dense(len(PACKAGES), use_bias=False, kernel_init=20 * packages.T / len(packages.T))
classifier = nn.Model(sentence >> similarity)
original = classifier.init(reuse=weights)

model = classifier.rewrite(
    lambda name, layer: Adapter(layer) if name.endswith(("/query", "/value")) else None
)
start = model.init(reuse=original)
trainer = train.Trainer(
    model, "cross_entropy", optax.adam(2e-3), metrics=["accuracy"], frozen=list(original.params)
)
sentences = data.from_arrays(tokenize(texts), np.array(labels))
training, held_out = sentences.shuffle(seed=0).split(0.8, stratify=True)
run = trainer.fit(training.batch(16), epochs=1 if args.quick else 3, weights=start)

before, after = (trainer.evaluate(w, held_out.batch(32))["accuracy"] for w in (start, run.weights))
print(f"Accuracy on {len(held_out)} held-out docstrings: {before:.1%} before, {after:.1%} after")
changed = {
    layer
    for layer, arrays in run.weights.params.items()
    if any(not np.array_equal(arrays[name], start.params[layer][name]) for name in arrays)
}
adapters = start.params.keys() - original.params.keys()
print(
    f"Changed: {len(changed & adapters)} of {len(adapters)} adapter layers, "
    f"{len(changed - adapters)} of {len(original.params)} others"
)
nn.save(args.out / "minilm-lora.safetensors", model, run.weights)
