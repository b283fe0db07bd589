"""Three ways in which precision drifts, each with the message that shows it and its fix."""

import argparse

import jax.numpy as jnp
import numpy as np
import optax

from axonal import PrecisionError, data, nn, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train for fewer epochs")
epochs = 30 if parser.parse_args().quick else 100

x = np.random.default_rng(0).standard_normal((256, 4))
dataset = data.from_arrays(x, x @ [0.1, -0.2, 0.3, 0.7]).batch(32)
features = nn.Input("x", (None, 4))

print("1. An optimizer that would round a float64 model's gradients to float32\n")
model = nn.Model(features >> nn.Dense(1), precision="float64")
try:
    train.Trainer(model, "mse", optax.MultiSteps(optax.sgd(0.2), 2)).fit(dataset)
except PrecisionError as error:
    print(f"PrecisionError: {error}\n")

with model.precision.scope():
    optimizer = optax.MultiSteps(optax.sgd(0.2), 2, accumulator_dtype=jnp.float64)
run = train.Trainer(model, "mse", optimizer).fit(dataset, epochs, progress=False)
print(f"Loss after the fix: {run.history['loss'][-1]:.1e}")

print("\n2. A layer that computes in float32, though its output says float64\n")


def leaky(x):
    return jnp.tanh(x.astype(jnp.float32)).astype(x.dtype)


for squash in (leaky, jnp.tanh):
    graph = features >> nn.Dense(8) >> nn.Lambda(squash, name="squash") >> nn.Dense(1)
    print(train.Trainer(nn.Model(graph, "float64"), "mse").audit(), end="\n\n")

print("3. Prices that are too large for float16, and a pin for the layer that sees them\n")
model = nn.Model(features >> nn.Dense(8) >> nn.LayerNorm() >> nn.Dense(1))
half = nn.Precision.of("mixed_float16")
print(nn.compare_precision(model, model.init(), 5e4 * x, [half, half.pin("dense_0")]))
