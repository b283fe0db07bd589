"""Classify Fashion-MNIST with a convolutional network.

    python examples/fashion_mnist.py [FOLDER] [--out FOLDER] [--quick]

FOLDER holds the data set's four gzipped IDX files. A run that was stopped continues from its last
checkpoint; delete the checkpoints to start afresh. A validation split chooses the epoch, and the
test set is used once, at the end.
"""

import argparse
from pathlib import Path

import optax

from axonal import data, nn, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--out", type=Path, default=Path("out"), help="for the model and checkpoints")
parser.add_argument("--quick", action="store_true", help="two epochs on 320 images")
args = parser.parse_args()
if not args.folder.is_dir():
    parser.error(f"no folder {args.folder}. Name one, or `apt install dataset-fashion-mnist`.")
name = "fashion-mnist-quick" if args.quick else "fashion-mnist"
epochs, batch_size, limit = (2, 16, 320) if args.quick else (8, 128, None)


def read(part: str) -> data.Dataset:
    images = data.read_array(args.folder / f"{part}-images-idx3-ubyte.gz")
    labels = data.read_array(args.folder / f"{part}-labels-idx1-ubyte.gz")
    return data.from_arrays(images[:limit, ..., None], labels[:limit])


def convolve(filters: int) -> nn.Layer:
    return nn.Conv(filters, 3, padding="same", use_bias=False) >> nn.BatchNorm() >> nn.ReLU()


training, validation = read("train").shuffle(seed=0).split(0.95, stratify=True)
training = training.augment(data.random_flip()).augment(data.random_crop(padding=1))
training = training.batch(batch_size, remainder="drop")

x = nn.Input("image", (None, 28, 28, 1)) >> nn.Standardize()
x = x >> convolve(32) >> nn.MaxPool(2) >> convolve(64) >> nn.MaxPool(2) >> convolve(64)
model = nn.Model(
    x >> nn.Flatten() >> nn.Dropout(0.25) >> nn.Dense(128) >> nn.ReLU() >> nn.Dense(10)
)
print(model.summary(batch_size))

schedule = optax.cosine_onecycle_schedule(epochs * len(training), peak_value=3e-3)
optimizer = optax.adamw(schedule, weight_decay=0.05)
trainer = train.Trainer(model, "cross_entropy", optimizer, metrics=["accuracy"])
run = trainer.fit(
    training,
    epochs,
    validation=validation.batch(250),
    handlers=[train.EarlyStopping("val_accuracy", patience=epochs, restore_best=True)],
    resume=args.out / f"{name}-checkpoints",
)
nn.save(args.out / f"{name}.safetensors", model, run.weights)

test = read("t10k")
accuracy = trainer.evaluate(run.weights, test.batch(250))["accuracy"]
print(f"Accuracy on {len(test):,} test images: {accuracy:.2%}")

small, int8 = quantized = nn.quantize(model, run.weights)
print(quantized)
scorer = train.Trainer(small, "cross_entropy", metrics=["accuracy"])
accuracy = scorer.evaluate(int8, test.batch(250))["accuracy"]
print(f"Accuracy in int8: {accuracy:.2%}")
