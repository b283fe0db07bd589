"""Augmentations of images against Pillow and NumPy."""

import colorsys

import jax
import numpy as np
import pytest
from PIL import Image

from axonal import ConfigError, ShapeError, data
from axonal.data.augment.images import random_box

IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
KEY = jax.random.key(1)


def once(augmentation, *arguments):
    return jax.device_get(jax.jit(augmentation)(KEY, *arguments))


def test_a_resized_crop_is_pillows_of_the_same_box_and_a_mask_keeps_its_labels():
    plane, ranges = IMAGE[..., 0].astype(np.float32), ((0.5, 0.9), (0.75, 1.33))
    (top, left), (height, width) = jax.jit(lambda key: random_box(key, plane.shape, *ranges))(KEY)
    box = tuple(map(float, (left, top, left + width, top + height)))
    x, y = once(data.random_resized_crop((5, 20), *ranges, target=True), plane, IMAGE[..., 1])
    np.testing.assert_allclose(x, Image.fromarray(plane).resize((20, 5), 2, box), atol=0.01)
    nearest = np.asarray(Image.fromarray(IMAGE[..., 1]).resize((20, 5), 0, box))
    np.testing.assert_array_equal(y, nearest, strict=True)


@pytest.mark.slow
def test_erasing_fills_a_box_of_the_given_area_and_shape_at_the_given_rate():
    image = np.arange(1600, dtype=np.float32).reshape(40, 40, 1)
    erase = data.random_erasing(0.7, (0.2, 0.3), (2, 3))
    x = np.asarray(jax.jit(jax.vmap(lambda k: erase(k, image, 0)[0]))(jax.random.split(KEY, 200)))
    assert set(x[x != image]) == {image.mean()}
    boxes = (x != image)[..., 0][(x != image).any((1, 2, 3))]
    height, width = boxes.any(2).sum(1), boxes.any(1).sum(1)
    assert 120 < len(boxes) < 160
    assert (height * width == boxes.sum((1, 2))).all()
    assert boxes.mean() == pytest.approx(0.25, abs=0.01)
    assert (width / height).mean() == pytest.approx(2.47, abs=0.1)


@pytest.mark.parametrize("top", [255, 1])
def test_jitter_follows_its_formulas_on_either_scale(top):
    jitter = data.color_jitter((1.3, 1.3), (0.8, 0.8), (1.5, 1.5), (-0.2, -0.2))
    luma = [0.299, 0.587, 0.114]
    x = (IMAGE / 255 * 1.3).clip(0, 1)
    x = 0.8 * x + 0.2 * (x @ luma).mean()
    x = (1.5 * x - 0.5 * (x @ luma)[..., None]).clip(0, 1)
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in x.reshape(-1, 3))
    x = np.reshape([colorsys.hsv_to_rgb((h - 0.2) % 1, s, v) for h, s, v in hsv], x.shape)
    given = IMAGE if top == 255 else (IMAGE / 255).astype(np.float32)
    found, _ = once(jitter, given, 0)
    assert found.dtype == given.dtype
    np.testing.assert_allclose(found, x * top, atol=0.501 if top == 255 else 1e-5)


@pytest.mark.parametrize("mix", [data.mixup, data.cutmix])
def test_a_target_has_the_shares_of_its_image_and_each_keeps_its_weight(mix):
    labels, weight = np.arange(6), np.array([1, 3, 0, 1, 2, 1], np.float32)
    images = np.tile(np.eye(6, dtype=np.float32)[:, None, None], (1, 8, 10, 1))
    batch = once(mix(2.0, classes=6), data.Batch(images, labels, weight))
    shares = batch.x.mean((1, 2))
    assert (shares > 0).sum() > 9
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(batch.y * batch.weight[:, None], shares * weight, atol=1e-5)


def test_shares_have_the_moments_of_the_beta_distribution():
    x = (np.arange(40_000) % 2).astype(np.float32)
    shares = once(data.mixup(0.4, probability=0.5), data.Batch(x)).x[1::2]
    assert shares.mean() == pytest.approx((1 + 0.5) / 2, abs=0.01)
    assert (shares * (1 - shares)).mean() == pytest.approx(0.4 / (4 * 0.4 + 2) / 2, abs=0.002)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: data.random_resized_crop(scale=(0.5, 2)), ConfigError, "scale must be a range"),
        (lambda: data.color_jitter(hue=0.6), ConfigError, "hue"),
        (lambda: data.color_jitter(-0.1), ConfigError, "brightness"),
        (lambda: data.random_erasing(2), ConfigError, "probability"),
        (lambda: data.mixup(0), ConfigError, "alpha"),
        (lambda: once(data.color_jitter(), IMAGE.T, 0), ShapeError, "1 or 3 channels"),
        (lambda: once(data.cutmix(), data.Batch(IMAGE, np.arange(12))), ConfigError, "classes="),
        (lambda: once(data.cutmix(), data.Batch(IMAGE, IMAGE)), ShapeError, "each position"),
    ],
)
def test_a_mistake_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()
