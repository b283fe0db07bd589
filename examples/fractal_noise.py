"""Eight octaves of gradient noise as a graph, run op by op, compiled and in plain NumPy.

The graph has no weights. It hashes each lattice corner through a table of uint16 indices, and the
three ways of running it must give the same picture.
"""

import argparse
import functools
import itertools
import timeit
from pathlib import Path

import jax.numpy as jnp
import matplotlib.image
import numpy as np

from axonal import nn

SIZE, OCTAVES, PERIOD = 100, 8, 256
TOLERANCE = 1e-5

rng = np.random.default_rng(0)
# Twice over, so that a hash plus a lattice coordinate is still a valid index.
PERMUTATION = np.tile(rng.permutation(PERIOD), 2).astype(np.uint16)
ANGLES = rng.uniform(0, 2 * np.pi, PERIOD)
GRADIENTS = np.stack([np.cos(ANGLES), np.sin(ANGLES)], -1)
FREQUENCIES = 2.0 ** np.arange(OCTAVES)
CORNERS = list(itertools.product((0, 1), repeat=2))


def fade(t):
    """A smooth step from 0 to 1. It works on nodes and on arrays alike."""
    return t * t * t * (t * (t * 6 - 15) + 10)


def build_model():
    """Points `(batch, rows, columns, 2)` to heights. All octaves share one axis."""

    def pointwise(fn):
        return nn.Lambda(fn, mixes_rows=False, mixed_axes=())

    points = nn.Input("points", (None, SIZE, SIZE, 2)) >> nn.Reshape((SIZE, SIZE, 1, 2))
    scaled = points * nn.Constant(FREQUENCIES.reshape(1, 1, 1, -1, 1))
    cell = scaled >> pointwise(jnp.floor)
    inside = scaled - cell
    blend = fade(inside)
    permutation, gradients = nn.Constant(PERMUTATION), nn.Constant(GRADIENTS)

    terms = []
    for corner in CORNERS:
        step = nn.Constant(np.reshape(corner, (1, 1, 1, 1, 2)))
        lattice = (cell + step) >> pointwise(lambda v: (v % PERIOD).astype(jnp.uint16))
        hashed = nn.Gather()(permutation, lattice >> nn.Select(0))
        hashed = nn.Gather()(permutation, hashed + (lattice >> nn.Select(1)))
        slope = (nn.Gather()(gradients, hashed) * (inside - step)) >> nn.Sum()
        weight = (step * blend + (1 - step) * (1 - blend)) >> nn.Product()
        terms.append(weight * slope)
    octaves = nn.Add()(*terms) / nn.Constant(FREQUENCIES.reshape(1, 1, 1, -1))
    return nn.Model(octaves >> nn.Sum())


def numpy_noise(points):
    """The same noise in float64, an octave at a time."""
    total = 0
    for frequency, corner in itertools.product(FREQUENCIES, CORNERS):
        cell, inside = np.divmod(points * frequency, 1)
        x, y = np.moveaxis((cell + corner).astype(int) % PERIOD, -1, 0)
        gradient = GRADIENTS[PERMUTATION[PERMUTATION[x] + y]]
        weight = np.where(corner, fade(inside), 1 - fade(inside)).prod(-1)
        total = total + weight * (gradient * (inside - corner)).sum(-1) / frequency
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="time one run of each, not twenty")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()

    axis = np.linspace(0, 3, SIZE)
    points = np.stack(np.meshgrid(axis, axis), -1)[None]
    model = build_model()
    predict = functools.partial(model.predict, model.init(), points)
    ways = {
        "NumPy": functools.partial(numpy_noise, points),
        "eager": functools.partial(predict, mode="eager"),
        "compiled": predict,
    }
    # These first runs also compile, which the times leave out.
    images = {name: run()[0] for name, run in ways.items()}
    errors = {name: np.abs(image - images["NumPy"]).max() for name, image in images.items()}
    print(f"{'':10}{'time':>11}  largest difference from NumPy")
    for name, run in ways.items():
        seconds = np.median(timeit.repeat(run, number=1, repeat=1 if args.quick else 20))
        print(f"{name:10}{1e3 * seconds:8.1f} ms  {errors[name]:.1e}")
    if not all(error < TOLERANCE for error in errors.values()):
        raise SystemExit(f"The results differ by more than {TOLERANCE}.")

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "fractal_noise.png"
    matplotlib.image.imsave(path, images["compiled"].repeat(4, 0).repeat(4, 1), cmap="terrain")
    print(f"All three agree within {TOLERANCE}. Saved {path}.")


if __name__ == "__main__":
    main()
