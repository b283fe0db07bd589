"""Tune MiniLM on a table with the columns `text` and `label`, and save it as one file.

python examples/text_classifier.py TABLE classifier.safetensors
"""

import sys

import optax

from axonal import data, nn, train

table, destination = sys.argv[1:]
classes = len(data.read_table(table, columns=["label"])["label"].unique())
model, weights = nn.pretrained("sentence-transformers/all-MiniLM-L6-v2", classes=classes)
texts = data.from_texts(table, "text", "label", encoding=weights.encoding, max_length=128)
training, held_out = texts.shuffle(seed=0).split(0.8, stratify=True)
trainer = train.Trainer(model, "cross_entropy", optax.adamw(1e-4), metrics=["accuracy"])
run = trainer.fit(training.batch(16), epochs=3, weights=weights, validation=held_out.batch(32))
run.predictor().save(destination)
