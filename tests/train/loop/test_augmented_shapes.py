"""Shapes are checked as the step sees them, after augmentation."""

import jax
import numpy as np
import optax
import pytest

from axonal import DataError, ShapeError, data, nn, train

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 10, 10, 1), np.uint8)
LABELS = np.arange(6) % 2


def cropped(images=IMAGES, labels=LABELS, **options):
    return data.from_arrays(images, labels).batch(4).augment(data.random_crop(8, **options))


def classifier(size):
    graph = nn.Input("x", (None, size, size, 1)) >> nn.Standardize() >> nn.Flatten() >> nn.Dense(2)
    return train.Trainer(nn.Model(graph), "cross_entropy")


@pytest.mark.parametrize("stream", [False, True])
def test_a_crop_trains_a_model_of_the_cropped_size(stream):
    dataset = cropped().map(lambda batch: batch) if stream else cropped()
    run = classifier(8).fit(dataset, 2, progress=False)
    assert np.isfinite(run.history["loss"]).all()
    assert run.weights.state["standardize_0"]["mean"] == pytest.approx(IMAGES.mean(), rel=0.05)


def test_a_mask_is_cropped_with_its_image():
    model = nn.Model(nn.Input("x", (None, 8, 8, 1)) >> nn.Dense(2))
    dataset = cropped(labels=IMAGES[..., 0] % 2, target=True)
    assert int(train.Trainer(model, "cross_entropy").fit(dataset, progress=False).state.step) == 2


def test_mistakes_are_still_found_before_the_first_step():
    with pytest.raises(ShapeError, match=r"after augmentation.*\(4, 8, 8, 1\)"):
        classifier(10).fit(cropped())
    with pytest.raises(DataError, match="has 2 at row 5"):
        classifier(8).fit(cropped(labels=np.array([0, 1, 0, 1, 0, 2])))
    holed = IMAGES.astype(float)
    holed[3, 0, 0] = np.nan
    with pytest.raises(DataError, match=r"row 3, position \(0, 0, 0\)"):
        classifier(8).fit(cropped(holed))


def test_a_custom_step_gets_the_cropped_batch_and_the_layers_losses():
    x = nn.Input("x", (None, 8, 8, 1)) >> nn.Flatten()
    model = nn.Model(nn.GaussianSample(name="z")(x, 0 * x))

    def step(weights, batch, key):
        _, _, losses = model.forward(weights, batch.x * 0 + 1, key, losses=True)
        return weights, {"kl": losses["z"]}

    run = train.CustomTrainer(step).fit(cropped(), state=model.init(), progress=False)
    assert run.history["kl"] == [64 / 2]  # That of N(1, 1) from N(0, 1), for each of 64 values.
    assert len(model.forward(model.init(), IMAGES[:, :8, :8], jax.random.key(0))) == 2


def first_logs(graph, loss, metrics, dataset):
    trainer = train.Trainer(nn.Model(graph), loss, optax.sgd(0.0), metrics)
    return {k: v[0] for k, v in trainer.fit(dataset.batch(20), progress=False).history.items()}


def test_the_loss_says_whether_a_target_is_pixels_or_a_class():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 1), np.uint8)
    copies = data.from_arrays(pixels, pixels).augment(data.random_resized_crop())
    assert first_logs(nn.Input("x", (None, 4, 4, 1)) >> nn.Bias(), "mse", [], copies)["loss"] == 0
    one_hot = data.from_arrays(pixels[..., 0], np.eye(4)[[0] * 20]).augment(data.random_flip(0))
    graph = nn.Input("x", (None, 4, 4)) >> nn.Flatten() >> nn.Dense(4)
    logs = first_logs(graph, "cross_entropy", ["confusion_matrix"], one_hot)
    assert np.sum(logs["confusion_matrix"], 1).tolist() == [20, 0, 0, 0]


def test_a_crops_padding_is_no_class():
    masks = data.from_arrays(np.ones((20, 4, 4, 1)), np.ones((20, 4, 4), int))
    graph, padded = nn.Input("x", (None, 4, 4, 1)) >> nn.Dense(3), data.random_crop(padding=2)
    logs = first_logs(graph, "cross_entropy", ["confusion_matrix"], masks.augment(padded))
    absent, present, _ = np.sum(logs["confusion_matrix"], 1)
    assert absent == 0 < present < 320
