"""Tune a published language model on a text file with low-rank adapters, and let it write.

python examples/language_lora.py [FILE] [--model NAME] [--out FOLDER] [--quick]
"""

import argparse
import sysconfig
from pathlib import Path

import numpy as np
import optax
from tokenizers import Tokenizer

from axonal import data, nn, train

licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", nargs="?", type=Path, default=licence, help="UTF-8 text")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or a Llama")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the tuned model goes")
parser.add_argument("--quick", action="store_true", help="tune on the first lines alone")
args = parser.parse_args()

tokenizer = Tokenizer.from_pretrained(args.model)
ids = np.array(tokenizer.encode(args.file.read_text("utf-8")).ids)[: 1400 if args.quick else None]
training, held_out = data.windows(ids, 64, stride=64, per_step=True).split(at=len(ids) * 9 // 10)

model, weights = nn.add_lora(*nn.pretrained(args.model), ["*/query", "*/value"], rank=8, alpha=16)
trainer = train.Trainer(model, "cross_entropy", optax.adamw(2e-3), trainable="*/lora")
run = trainer.fit(training.shuffle(seed=0).batch(4), 1 if args.quick else 3, weights=weights)
before, after = (trainer.evaluate(w, held_out.batch(4))["loss"] for w in (weights, run.weights))
print(f"Held-out loss in nats: {before:.3f} before, {after:.3f} after")

model, weights = nn.merge_lora(model, run.weights)
nn.save(args.out / "language.safetensors", model, weights)
prompt = ids[len(ids) * 9 // 10 :][:16]
(written,) = nn.generate(model, weights, [prompt], 60, temperature=0.7, top_p=0.95, seed=0)
print(f"\n{tokenizer.decode(prompt)}|{tokenizer.decode(written)}")
