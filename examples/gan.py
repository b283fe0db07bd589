"""Train a generative adversarial network on Fashion-MNIST, with a step of its own.

    python examples/gan.py [FOLDER] [--out FOLDER] [--quick]

FOLDER holds the data set's gzipped IDX files. Two models and two optimizers make up the state,
and `CustomTrainer` runs the step in the same fused loop as any other.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import optax

from axonal import data, nn, train

PIXELS, LATENT = 28 * 28, 32

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
parser.add_argument("--quick", action="store_true", help="train for three epochs, not ten")
args = parser.parse_args()
if not args.folder.is_dir():
    parser.error(f"no folder {args.folder}. Name one, or `apt install dataset-fashion-mnist`.")

images = data.read_array(args.folder / "train-images-idx3-ubyte.gz")
images = images.reshape(-1, PIXELS) / np.float32(255)

x = nn.Input("code", (None, LATENT))
for units in (128, 256):
    x = x >> nn.Dense(units) >> nn.BatchNorm() >> nn.ReLU()
generator = nn.Model(x >> nn.Dense(PIXELS) >> nn.Sigmoid())
x = nn.Input("image", (None, PIXELS)) * 2 - 1
for units in (192, 128):
    x = x >> nn.Dense(units) >> nn.LeakyReLU(0.2)
critic = nn.Model(x >> nn.Dense(1))
optimizer = optax.adam(5e-4, b1=0.5)


def improve(loss, weights, opt_state):
    """One update of one player. `loss` gives its value, and the weights after the forward pass."""
    gradient = jax.value_and_grad(lambda params: loss(weights.replace(params=params)), has_aux=True)
    (value, weights), gradients = gradient(weights.params)
    updates, opt_state = optimizer.update(gradients, opt_state)
    return (weights.replace(params=optax.apply_updates(weights.params, updates)), opt_state), value


def step(state, batch, key):
    code_key, layer_key = jax.random.split(key)
    codes = jax.random.normal(code_key, (len(batch.x), LATENT))

    def surprise(weights, images, real):
        return optax.sigmoid_binary_cross_entropy(critic.apply(weights, images), real).mean()

    def critic_loss(weights):
        fakes, _ = generator.forward(state["generator"][0], codes, layer_key)
        return surprise(weights, batch.x, 0.9) + surprise(weights, fakes, 0.0), weights

    def generator_loss(weights):
        fakes, weights = generator.forward(weights, codes, layer_key)
        return surprise(state["critic"][0], fakes, 1.0), weights

    new, logs = {}, {}
    for name, loss in (("critic", critic_loss), ("generator", generator_loss)):
        new[name], logs[f"{name}_loss"] = improve(loss, *state[name])
    return new, logs


first = {"generator": generator.init(seed=0), "critic": critic.init(seed=1)}
run = train.CustomTrainer(step).fit(
    data.from_arrays(images).shuffle(seed=0).batch(100),
    epochs=3 if args.quick else 10,
    state={name: (weights, optimizer.init(weights.params)) for name, weights in first.items()},
)

codes = np.random.default_rng(0).normal(size=(6 * 12, LATENT))
samples = generator.predict(run.weights["generator"][0], codes)
# A generator that has collapsed to a few pictures has a small spread.
print(f"Spread per pixel: {samples.std(0).mean():.3f}; real images: {images.std(0).mean():.3f}")
args.out.mkdir(parents=True, exist_ok=True)
sheet = samples.reshape(6, 12, 28, 28).swapaxes(1, 2).reshape(6 * 28, 12 * 28)
matplotlib.image.imsave(args.out / "gan.png", sheet.repeat(2, 0).repeat(2, 1), cmap="gray_r")
print(f"Saved {len(samples)} samples in {args.out / 'gan.png'}")
