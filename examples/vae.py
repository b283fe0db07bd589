"""Train a variational autoencoder on Fashion-MNIST, and draw new clothes from it.

    python examples/vae.py [FOLDER] [--out FOLDER] [--quick]

FOLDER holds the data set's gzipped IDX files.
"""

import argparse
from pathlib import Path

import matplotlib.image
import numpy as np
import optax

from axonal import data, nn, train

PIXELS, LATENT = 28 * 28, 16

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
parser.add_argument("--quick", action="store_true", help="train for one epoch, not ten")
args = parser.parse_args()
if not args.folder.is_dir():
    parser.error(f"no folder {args.folder}. Name one, or `apt install dataset-fashion-mnist`.")

images = data.read_array(args.folder / "train-images-idx3-ubyte.gz")
images = images.reshape(-1, PIXELS) / np.float32(255)
training, validation = data.from_arrays(images, images).shuffle(seed=0).split(0.9)

hidden = nn.Input("image", (None, PIXELS)) >> nn.Dense(256) >> nn.ReLU()
mean, log_variance = hidden >> nn.Dense(LATENT), hidden >> nn.Dense(LATENT)
# The loss is a mean over pixels, so this weight makes it the negative ELBO per pixel.
code = nn.GaussianSample(kl_weight=1 / PIXELS)(mean, log_variance)
decode = nn.Block(nn.Dense(256), nn.ReLU(), nn.Dense(PIXELS), nn.Sigmoid(), name="decoder")
model = nn.Model(code >> decode)

trainer = train.Trainer(model, "binary_cross_entropy", optax.adam(2e-3), metrics=["mae"])
run = trainer.fit(training.batch(128), 1 if args.quick else 10, validation=validation.batch(1000))
flat = np.abs(images - images.mean(0)).mean()
print(f"Held-out error per pixel: {run.history['val_mae'][-1]:.3f}; the mean image: {flat:.3f}")

decoder = nn.Model(nn.Input("code", (None, LATENT)) >> decode)
codes = np.random.default_rng(0).normal(size=(6 * 12, LATENT))
samples = decoder.predict(decoder.init(reuse=run.weights), codes)
args.out.mkdir(parents=True, exist_ok=True)
sheet = samples.reshape(6, 12, 28, 28).swapaxes(1, 2).reshape(6 * 28, 12 * 28)
matplotlib.image.imsave(args.out / "vae.png", sheet.repeat(2, 0).repeat(2, 1), cmap="gray_r")
print(f"Saved {len(samples)} samples in {args.out / 'vae.png'}")
