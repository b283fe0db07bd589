"""Put a published MiniLM inside a graph of your own, and tune it with low-rank adapters.

    python examples/minilm_lora.py [MODEL] [--out FOLDER] [--quick]

MODEL is a BERT model's name on the Hugging Face hub. The task is to tell which package
of Python's standard library a docstring comes from. The classifier compares a sentence with a fixed
description of each package, so it has no new head, and the adapters are all that can learn.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
import optax
from tokenizers import Tokenizer

from axonal import data, nn, train

PACKAGES = {
    "asyncio": "asynchronous tasks, event loops and transports",
    "email": "parsing email messages and their headers",
    "importlib": "finding and importing modules",
    "logging": "log records, loggers and handlers",
    "unittest": "test cases, assertions and mocks",
}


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

tokenizer = Tokenizer.from_pretrained(args.model)
tokenizer.enable_truncation(20)
tokenizer.enable_padding(length=20)


def tokenize(texts: list[str]) -> dict:
    rows = tokenizer.encode_batch(texts)
    return {
        "ids": np.array([r.ids for r in rows]),
        "mask": np.array([r.attention_mask for r in rows]),
    }


encoder, weights = nn.pretrained(args.model)
examples = [(text, label) for label, name in enumerate(PACKAGES) for text in docstrings(name)]
texts, labels = map(list, zip(*examples[:: 12 if args.quick else 1], strict=True))

# Both sides have a mean square of 1, so the scores are 20 times the cosine similarities.
mask = nn.Input("mask", (None, "time"), bool)
hidden = nn.Input("ids", (None, "time"), "int32", mask=mask) >> encoder.as_layer("bert")
sentence, weights = hidden >> nn.Mean("time") >> nn.RMSNorm(use_scale=False), weights.under("bert")
packages = nn.Model(sentence).predict(weights, tokenize(list(PACKAGES.values())))
similarity = nn.Dense(len(PACKAGES), use_bias=False, kernel_init=20 * packages.T / len(packages.T))
classifier = nn.Model(sentence >> similarity)

model, start = nn.add_lora(classifier, classifier.init(reuse=weights), ["*/query", "*/value"])
trainer = train.Trainer(model, "cross_entropy", optax.adam(2e-3), ["accuracy"], trainable="*/lora")
sentences = data.from_arrays(tokenize(texts), np.array(labels))
training, held_out = sentences.shuffle(seed=0).split(0.8, stratify=True)
run = trainer.fit(training.batch(16), epochs=1 if args.quick else 3, weights=start)

before, after = (trainer.evaluate(w, held_out.batch(32))["accuracy"] for w in (start, run.weights))
print(f"Accuracy on {len(held_out)} held-out docstrings: {before:.1%} before, {after:.1%} after")
nn.save(args.out / "minilm-lora.safetensors", model, run.weights)
