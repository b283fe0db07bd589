"""Short ways to run a few nodes, for tests of what layers compute."""

import numpy as np
from harness import disturbed

from axonal import nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def masked(name, shape, dtype=None, axis="time"):
    """An input whose named axis has a mask. The mask's input has the name of that axis."""
    return nn.Input(name, shape, dtype, mask=nn.Input(axis, (None, axis), bool))


def build(outputs, precision="float64"):
    """A model, of a tuple of outputs too, and weights with no zero to hide a mistake."""
    several = isinstance(outputs, tuple)
    model = nn.Model({str(i): y for i, y in enumerate(outputs)} if several else outputs, precision)
    return model, disturbed(model.init())


def run(outputs, inputs, precision="float64"):
    """Predict with `build`'s weights. Several outputs come back as a list."""
    model, weights = build(outputs, precision)
    result = model.predict(weights, inputs)
    return [result[name] for name in model.graph.outputs] if isinstance(result, dict) else result


def assert_equal(found, expected, tolerance=1e-12):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)
