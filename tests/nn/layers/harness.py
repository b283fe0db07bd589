"""Runs one layer on NumPy arrays, for the tests that compare it with a reference."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from axonal import nn

# These programs run a few times on a few values, so optimising them would only cost time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def is_float(value):
    return jnp.issubdtype(value.dtype, jnp.floating)


def floats(inputs):
    return {name: value for name, value in inputs.items() if is_float(value)}


def disturbed(weights):
    """Weights with no zero or one that could hide a mistake, and with statistics marked fitted."""
    rng = np.random.default_rng(0)

    def disturb(leaf):
        leaf = np.asarray(leaf)
        if is_float(leaf):
            return (leaf + rng.uniform(0.05, 0.3, leaf.shape)).astype(leaf.dtype)
        return np.ones_like(leaf) if leaf.dtype == bool else leaf

    return jax.tree.map(disturb, weights)


class Outcome(NamedTuple):
    """A training pass. The gradients are those of `sum(y * cotangent)`; names omit the layer."""

    y: Any
    cotangent: Any
    params: dict
    by_params: dict
    by_inputs: list


def run(layer, *arrays, mask=None, precision="float64"):
    """Apply a layer with disturbed weights. A mask is over axis 1 of the first array."""
    inputs = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    nodes = [
        nn.Input(name, (None, *x.shape[1:]), None if is_float(x) else x.dtype)
        for name, x in inputs.items()
    ]
    if mask is not None:
        inputs["mask"], real = np.asarray(mask, bool), nn.Input("mask", (None, "time"), bool)
        nodes[0] = nn.Input("x0", (None, "time", *nodes[0].shape[2:]), mask=real)
    model = nn.Model(layer(*nodes), precision)
    weights = disturbed(model.init())

    def forward(params, varied):
        return model.forward(weights.replace(params=params), inputs | varied, jax.random.key(0))[0]

    def differentiate(params, varied):
        y, backward = jax.vjp(forward, params, varied)
        cotangent = np.random.default_rng(3).uniform(0.5, 1.5, y.shape).astype(y.dtype)
        return y, cotangent, *backward(cotangent)

    def by_name(tree):
        prefix = len(tree) > 1
        return {
            f"{layer.rpartition('/')[2]}." * prefix + name: value
            for layer, values in tree.items()
            for name, value in values.items()
        }

    with model.precision.scope():
        result = jax.device_get(jit(differentiate)(weights.params, floats(inputs)))
    y, cotangent, by_params, by_inputs = result
    return Outcome(y, cotangent, by_name(weights.params), by_name(by_params), [*by_inputs.values()])


def column(*values):
    """One example with one channel: `(1, len(values), 1)`."""
    return np.array(values, float).reshape(1, -1, 1)
