"""Augmentations of a whole batch in `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

from axonal import AxonalError, DataError, data, nn, train

# Each image shows its own label, in the channel of that number.
LABELS = np.arange(7) % 3
IMAGES = np.tile(np.eye(3, dtype=np.float32)[LABELS, None, None], (1, 4, 4, 1))
POOLED = nn.Input("x", (None, 4, 4, 3)) >> nn.GlobalAveragePool()


def trainer(loss="cross_entropy", units=3, **options):
    return train.Trainer(nn.Model(POOLED >> nn.Dense(units)), loss, **options)


def test_a_short_batch_reaches_an_augmentation_without_padding():
    def total(key, batch):
        return batch._replace(y=jnp.full_like(batch.y, batch.y.sum()))

    model = nn.Model(POOLED >> nn.Dense(1, kernel_init="zeros"))
    rows = data.from_arrays(IMAGES, np.arange(7.0)).batch(4).augment(total, batched=True)
    run = train.Trainer(model, "mae", optax.sgd(0)).fit(rows, progress=False)
    assert run.history["loss"] == pytest.approx([(4 * 6 + 3 * 15) / 7])


@pytest.mark.slow
def test_the_loss_gets_labels_that_are_mixed_as_the_images_are():
    def gap(prediction, target):
        return jnp.abs(prediction - target).sum(-1)

    rows = data.from_arrays(IMAGES, LABELS).shuffle().batch(4)
    rows = rows.augment(data.mixup(2)).augment(data.mixup(1))
    model = nn.Model(POOLED >> nn.Dense(3, kernel_init=np.eye(3)))
    watched = train.Trainer(model, "cross_entropy", optax.sgd(0), metrics=["accuracy", gap])
    history = watched.fit(rows, progress=False).history
    assert history["accuracy"] == [1]
    assert history["gap"][0] < 1e-6
    assert history["loss"][0] > np.log(np.e + 2) - 1 + 0.1


@pytest.mark.slow
def test_a_run_on_augmented_files_resumes_bit_for_bit(tmp_path):
    for number, label in enumerate(LABELS):
        (folder := tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (6, 7, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    images = data.from_images(tmp_path / "images", 4).shuffle(1).batch(3)
    for each in data.mixup(), data.cutmix():
        images = images.augment(each)
    own = trainer(metrics=["accuracy"])
    unbroken = own.fit(images, 2, progress=False)
    pause = train.on("step", lambda event: event.stop_run(resumable=True), every_steps=4)
    for steps in 4, 6:
        run = own.fit(images, 2, handlers=[pause], resume=tmp_path / "run", progress=False)
        assert int(run.state.step) == steps
    jax.tree.map(np.testing.assert_array_equal, run.weights, unbroken.weights)
    assert run.history == unbroken.history
    assert train.checkpoint_weights(tmp_path / "run").encoding["images"]["size"] == [4, 4]


@pytest.mark.slow
def test_yes_or_no_labels_are_blended_as_they_are():
    rows = data.from_arrays(IMAGES[:4], LABELS[:4] % 2).batch(4).augment(data.cutmix())
    run = trainer("binary_cross_entropy", 1, metrics=["accuracy"]).fit(rows, progress=False)
    assert np.isfinite(run.history["loss"]).all()


def test_what_cannot_be_mixed_is_refused():
    def fit(own, labels, fn=None):
        rows = data.from_arrays(IMAGES, labels).batch(4)
        own.fit(rows.augment(fn or data.mixup(), batched=True), progress=False)

    with pytest.raises(DataError, match="has 3 at row 6"):
        fit(trainer(), LABELS + (np.arange(7) == 6) * 3)
    with pytest.raises(DataError, match=r"has -1 at row 0(?s:.*)mixup takes labels 0 to 2"):
        fit(trainer(train.CrossEntropy(ignore=-1)), LABELS - 1)
    with pytest.raises(AxonalError, match="margin loss"):
        fit(trainer("hinge", 1), LABELS % 2)
    with pytest.raises(AxonalError, match="_replace"):
        fit(trainer(), LABELS, lambda key, batch: (batch.x, batch.y))
    with pytest.raises(AxonalError, match="must keep the batch's"):
        fit(trainer(), LABELS, lambda key, batch: batch._replace(x=batch.x.repeat(2, 0)))
