"""A limit in steps, and validation on averaged weights."""

import jax
import numpy as np
import pytest

from axonal import train
from axonal.core.errors import ConfigError


@pytest.mark.parametrize(("steps", "epochs"), [(3, 1), (7, 2), (10, 2)])
def test_a_step_limit_closes_the_epoch_in_which_it_falls(
    fit, trainer, examples, bits, pause, steps, epochs
):
    run = fit(9, train.StepLimit(steps))
    assert (run.state.step, len(run.history["loss"])) == (steps, epochs)
    assert bits(run.weights) == bits(fit(9, pause(steps)).weights)
    assert run.history["val_loss"][-1] == trainer.evaluate(run.weights, examples.batch(4))["loss"]
    assert fit(9, train.StepLimit(steps), state=run.state).state.step == steps
    assert fit(9, train.StepLimit(12), state=run.state).state.step == 12


def test_the_average_is_validated_and_early_stopping_keeps_the_best_one(fit, trainer, examples):
    seen = []
    # The highest loss counts as the best, so that an average before the last is kept.
    stopper = train.EarlyStopping("average_val_loss", mode="max")
    average = train.AverageWeights(validate=True)
    run = fit(3, stopper, average, lambda event: seen.append(event.weights))
    means = [jax.tree.map(lambda *w: np.mean(w, 0), *seen[:n]) for n in (1, 2, 3)]
    losses = [trainer.evaluate(mean, examples.batch(4))["loss"] for mean in means]
    assert run.history["average_val_loss"] == pytest.approx(losses, 1e-5)
    assert run.history["val_loss"] == fit(3).history["val_loss"]
    assert trainer.evaluate(run.weights, examples.batch(4))["loss"] == pytest.approx(max(losses))
    best = fit(3, train.EarlyStopping("average_val_loss"), average).weights
    assert trainer.evaluate(best, examples.batch(4))["loss"] == pytest.approx(min(losses), 1e-5)
    with pytest.raises(ConfigError, match="validation="):
        fit(1, average, validation=None)
