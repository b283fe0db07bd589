"""Tune SmolLM2 with LoRA on a file of chats, save the adapter for PEFT, and stream an answer.

python examples/chat_lora.py CHATS.jsonl FOLDER "A question"

Each line of the file is like {"messages": [{"role": "user", "content": "..."}, ...]}.
"""

import sys

import optax

from axonal import data, nn, train

file, folder, question = sys.argv[1:]
model, weights = nn.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
model, weights = nn.add_lora(model, weights, ["*/query", "*/value"], rank=8, alpha=16)
chats = data.from_chats(file, encoding=weights.encoding, max_length=512)
trainer = train.Trainer(model, "cross_entropy", optax.adamw(2e-3), trainable="*/lora")
run = trainer.fit(chats.shuffle(seed=0).batch(4), epochs=3, weights=weights)
nn.save_pretrained(folder, model, run.weights)
for piece in run.predictor().stream([{"role": "user", "content": question}], steps=60):
    print(piece, end="", flush=True)
print()
