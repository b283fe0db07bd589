"""Train a small transformer to continue a text, one character at a time.

    python examples/char_transformer.py [FILE] [--out FOLDER] [--quick]

FILE is UTF-8 text; by default, the help topics that ship with Python. Its last tenth is held out,
and the loss there is compared with that of a bigram model.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import optax

from axonal import data, nn, train

CONTEXT, WIDTH, DEPTH = 64, 64, 2

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", nargs="?", type=Path, help="a text file")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the model goes")
parser.add_argument("--quick", action="store_true", help="train for one epoch")
args = parser.parse_args()
epochs = 1 if args.quick else 10

if args.file:
    text = args.file.read_text(encoding="utf-8")
else:
    # Topics quote one another, and a repeated paragraph would leak into the held-out text.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
alphabet, ids = np.unique(list(text), return_inverse=True)
cut = len(ids) * 9 // 10
training, held_out = data.windows(ids, CONTEXT, stride=CONTEXT, per_step=True).split(at=cut)
training = training.shuffle(seed=0).batch(16)

x = nn.Input("characters", (None, "time"), "int32") >> nn.Embedding(len(alphabet), WIDTH)
for _ in range(DEPTH):
    x >>= nn.TransformerBlock(heads=4, hidden=4 * WIDTH, causal=True, rotary=True)
model = nn.Model(x >> nn.LayerNorm() >> nn.Dense(len(alphabet)))

steps = epochs * len(training)
schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps)
trainer = train.Trainer(model, "cross_entropy", optax.adamw(schedule, weight_decay=0.05))
run = trainer.fit(training, epochs, validation=held_out.batch(64))
nn.save(args.out / "characters.safetensors", model, run.weights, {"alphabet": "".join(alphabet)})

counts = np.full((len(alphabet),) * 2, 0.1)  # Smoothed, so that an unseen pair has a finite loss.
np.add.at(counts, (ids[: cut - 1], ids[1:cut]), 1)
pairs = next(iter(held_out.batch(len(held_out))))
bigram = -np.log(counts / counts.sum(1, keepdims=True))[pairs.x, pairs.y].mean()
print(f"Held-out loss in nats: {run.history['val_loss'][-1]:.3f}; a bigram model: {bigram:.3f}")

# The model has seen only CONTEXT positions, so each prompt and its continuation stay within them.
prompts = pairs.x[:6, :16]
written = nn.generate(model, run.weights, prompts, CONTEXT - 16, temperature=0.7, seed=0)
for prompt, rest in zip(prompts, written, strict=True):
    print(repr(f"{''.join(alphabet[prompt])}|{''.join(alphabet[rest])}"))
