"""What the tests of kernels share: random options and values, and a pass with its gradients."""

import jax
import numpy as np
import pytest

from axonal import nn
from axonal.nn.execution import compiler
from axonal.nn.execution.lowering import lower
from axonal.nn.model import boundary_of


def seeds(quick, all_told):
    slow = (pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all_told))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def pick(rng, *options):
    return options[rng.integers(len(options))]


def sizes(rng, rank, low, high):
    return tuple(int(n) for n in rng.integers(low, high, rank))


def sequence(name, width, masked, axis="time"):
    mask = nn.Input(f"{name}_mask", (None, axis), bool) if masked else None
    return nn.Input(name, (None, axis, width), mask=mask)


def window(rng, rank):
    return {
        "kernel_size": sizes(rng, rank, 1, 4),
        "stride": sizes(rng, rank, 1, pick(rng, 2, 2, 4)),
        "dilation": sizes(rng, rank, 1, 3),
        "padding": pick(rng, "valid", "same", "causal", 2),
        "use_bias": pick(rng, True, False),
    }


def outputs_and_gradients(model, plan, mode, weights, inputs, frozen=()):
    def total(params, floats):
        result = compiler.run(
            model.graph,
            model.precision,
            weights.replace(params=params),
            inputs | floats,
            key=jax.random.key(0) if mode == "training" else None,
            lowering=lower(model.graph, plan, "cpu", mode),
            frozen=frozen,
        )
        outputs = jax.tree.leaves(result.outputs(model.graph, model.precision))
        value = sum(
            (y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)).sum() for y in outputs
        )
        return value, (outputs, result.state)

    floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
    return jax.grad(total, (0, 1), has_aux=True)(weights.params, floats)


def gappy_inputs(model, rows, rng, lengths=None):
    """Inputs whose masks have gaps anywhere, and a first row with nothing real."""
    ranges = {"segments": (0, 3)} if "segments" in model.graph.inputs else {}
    inputs = boundary_of(model).by_name(
        model.sample_inputs(rows, int(rng.integers(1000)), sizes=lengths or {}, ranges=ranges)
    )
    for name in inputs:
        if name.endswith("_mask"):
            inputs[name] = rng.random(inputs[name].shape) < 0.7
            inputs[name][0] = False
    return inputs


def noisy_weights(model, rng, noise=0.3):
    weights = model.init(int(rng.integers(1000)))
    noisy = jax.tree.map(lambda p: np.array(p) + rng.normal(0, noise, p.shape), weights.params)
    moved = jax.tree.map(lambda s: np.array(s) + rng.uniform(0, 2, s.shape), weights.state)
    return nn.Weights(noisy, moved)
