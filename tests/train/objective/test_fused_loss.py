"""Where the native cross-entropy runs, and that a step by it is the step by the definition."""

import jax
import numpy as np
import optax
import pytest

from axonal import nn, train

MASK = nn.Input("mask", (None, "time"), bool)


def kernels(trainer):
    return {mark.kernel for mark in trainer.summary(4).kernels}


@pytest.mark.parametrize("shape", [(), ("time",)])
def test_masked_ignored_and_weighted_positions_count_as_in_the_definition(shape):
    model = nn.Model(nn.Input("x", (None, *shape, 3), mask=MASK if shape else None) >> nn.Dense(21))
    rng, rows = np.random.default_rng(0), (6, *[5] * len(shape))
    x = {"x": rng.normal(size=(*rows, 3))} | ({"mask": rng.random(rows) < 0.7} if shape else {})
    y = np.where(rng.random(rows) < 0.3, -100, rng.integers(21, size=rows))

    def step(plan):
        trainer = train.Trainer(model, train.CrossEntropy(ignore=-100), optax.sgd(1), plan=plan)
        batch = x, y, np.arange(6.0)
        assert ("native_cross_entropy" in trainer.trace(batch_size=6)) == (plan is None)
        state, logs = trainer.step(trainer.init(), batch)
        return state.weights.params, logs["loss"]

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6), step(None), step(nn.Plan())
    )


def test_smoothing_and_a_subclass_keep_their_definitions():
    class Doubled(train.CrossEntropy):
        def __call__(self, prediction, target):
            return 2 * super().__call__(prediction, target)

    model = nn.Model(nn.Input("x", (None, 3)) >> nn.Dense(4))
    assert "native_cross_entropy" in kernels(train.Trainer(model, "cross_entropy"))
    for loss in Doubled(), train.CrossEntropy(label_smoothing=0.1):
        assert "native_cross_entropy" not in kernels(train.Trainer(model, loss))
