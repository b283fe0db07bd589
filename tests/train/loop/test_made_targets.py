"""An augmentation that makes the target runs in evaluation too, and no other does."""

import jax
import numpy as np
import optax
import pytest

from axonal import data, nn, train

X = np.zeros((400, 2), np.float32)
ZERO = nn.Model(nn.Input("x", (None, 2)) >> nn.Dense(2, kernel_init="zeros"))
TRAINER = train.Trainer(ZERO, "mse", optax.sgd(0.0))


def add_noise(key, x, y):
    noise = 3 * jax.random.normal(key, x.shape)
    return x + noise, noise


@pytest.mark.parametrize("placeholder", [None, X])
def test_validation_scores_the_same_noise_in_each_epoch_and_at_any_batch_size(placeholder):
    rows = data.from_arrays(X, placeholder)
    noisy = rows.augment(add_noise)
    run = TRAINER.fit(noisy.batch(100), 2, validation=rows.batch(100), progress=False)
    first, second = run.history["val_loss"]
    assert first == second == pytest.approx(9, rel=0.15)
    assert TRAINER.evaluate(run.weights, noisy.batch(30))["loss"] == pytest.approx(first)


def test_one_that_only_changes_the_target_stays_out_of_evaluation():
    shaken = data.from_arrays(X, X + 1).augment(lambda key, x, y: (x, y + 100))
    assert TRAINER.evaluate(ZERO.init(), shaken.batch(100))["loss"] == 1


def test_masking_a_copy_of_the_target_runs_in_evaluation_after_what_prepares_it():
    copies = data.from_arrays(X + 1, X + 1).augment(lambda key, x, y: (2 * x, 2 * y))
    masked = copies.augment(lambda key, x, y: (0 * x, y))
    assert TRAINER.evaluate(ZERO.init(), copies.batch(100))["loss"] == 1
    assert TRAINER.evaluate(ZERO.init(), masked.batch(100))["loss"] == 4


@pytest.mark.slow
def test_a_run_with_made_targets_resumes(tmp_path):
    noisy = data.from_arrays(X).augment(add_noise).batch(100)
    options = {"validation": noisy, "progress": False}
    TRAINER.fit(noisy, 1, resume=tmp_path, **options)
    resumed = TRAINER.fit(noisy, 2, resume=tmp_path, **options)
    assert resumed.history == TRAINER.fit(noisy, 2, **options).history
