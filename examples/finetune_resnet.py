"""Fine-tune a published ResNet-18 on a folder of class folders, and export it to ONNX.

python examples/finetune_resnet.py FOLDER [--out FOLDER] [--quick]
"""

import argparse
from pathlib import Path

import optax

from axonal import data, nn, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="has a folder of images for each class")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the tuned model goes")
parser.add_argument("--quick", action="store_true", help="tune on images of 64 by 64 pixels")
args = parser.parse_args()

classes = data.from_images(args.folder, 224, quiet=True).encoding.size("label")
model, weights = nn.pretrained("timm/resnet18.a1_in1k", classes=classes)
images = data.from_images(args.folder, 64 if args.quick else None, encoding=weights.encoding)
training, held_out = images.shuffle(seed=0).split(0.75, stratify=True)
training = training.augment(data.random_resized_crop(scale=(0.5, 1))).augment(data.random_flip())

trainer = train.Trainer(model, "cross_entropy", optax.adamw(5e-4), metrics=["accuracy"])
run = trainer.fit(training.batch(32), epochs=8, weights=weights)
accuracy = trainer.evaluate(run.weights, held_out.batch(32))["accuracy"]
print(f"Accuracy on {held_out.examples} held-out images: {accuracy:.1%}")

run.predictor().save(args.out / "resnet.safetensors")
run.predictor().export(args.out / "resnet.onnx")
