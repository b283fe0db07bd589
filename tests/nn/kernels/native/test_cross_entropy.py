"""The native cross-entropy against NumPy in float64."""

import jax
import numpy as np
import pytest
from kernel_cases import pick, sizes

from axonal.nn.kernels.native.cross_entropy import cross_entropy


@pytest.mark.parametrize("seed", range(6))
def test_it_matches_numpy_with_huge_excluded_and_nan_logits(seed, instruction_sets):
    rng = np.random.default_rng(seed)
    shape, classes = sizes(rng, pick(rng, 1, 2), 3, 90), (1, 3, 8, 16, 17, 301)[seed]
    logits = np.float32(rng.normal(pick(rng, 0, 1e4), pick(rng, 1, 60), (*shape, classes)))
    labels, weights = rng.integers(classes, size=shape), np.float32(rng.normal(size=shape))
    hot = np.eye(classes)[labels]
    logits[(rng.random(logits.shape) < 0.2) & (hot == 0)] = -np.inf
    logits[1, ..., rng.integers(classes)] = np.nan
    shifted = np.float64(logits) - logits.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    for _ in instruction_sets:
        losses, backward = jax.vjp(lambda x: cross_entropy(x, labels), logits)
        expected = -np.take_along_axis(logs, labels[..., None], -1)[..., 0]
        np.testing.assert_allclose(losses, expected, 1e-6, 1e-6)
        expected = (np.exp(logs) - hot) * weights[..., None]
        np.testing.assert_allclose(backward(weights)[0], expected, 0, 2e-6)


def test_it_maps_and_has_a_second_derivative():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 1, 5)))
    hessian = jax.hessian(lambda x: cross_entropy(x, np.array([3])).sum())
    for row, found in zip(np.float64(logits[:, 0]), jax.vmap(hessian)(logits), strict=True):
        p = np.exp(row) / np.exp(row).sum()
        np.testing.assert_allclose(found[0, :, 0], np.diag(p) - np.outer(p, p), 0, 1e-6)
