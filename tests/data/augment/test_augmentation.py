import jax
import numpy as np
import pytest

from axonal import ConfigError, ShapeError, data
from axonal.train.step.augmentation import augment

IMAGE = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)


def draws(augmentation, x, y):
    def run():
        keys = jax.random.split(jax.random.key(0), 200)
        return jax.vmap(lambda key: augmentation(key, x, y))(keys)

    return jax.device_get(jax.jit(run)())


def test_a_flip_mirrors_the_image_and_its_mask_together_at_the_given_rate():
    flip = data.random_flip(probability=0.25, input="image", target=True)
    x, y = draws(flip, {"image": IMAGE, "age": np.ones(2)}, IMAGE[..., 0])
    flipped = (x["image"] == IMAGE[:, ::-1]).all((1, 2, 3))
    assert 30 < flipped.sum() < 70
    assert (x["image"][~flipped] == IMAGE).all()
    np.testing.assert_array_equal(y, x["image"][..., 0], strict=True)


def test_a_crop_reaches_every_position_of_the_padded_image():
    x, y = draws(data.random_crop(padding=1), IMAGE, np.int32(7))
    padded = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)])
    expected = {padded[i : i + 3, j : j + 4].tobytes() for i in range(3) for j in range(3)}
    assert {image.tobytes() for image in x} == expected
    assert (y == 7).all()


def test_augmentations_are_equal_by_value_and_leave_host_batches_alone():
    assert {data.random_crop(2), data.random_flip()} == {
        data.random_crop((2, 2)),
        data.random_flip(),
    }
    dataset = data.from_arrays(IMAGE[None]).augment(data.random_flip(probability=1)).batch(1)
    assert (next(iter(dataset)).x == IMAGE).all()


@pytest.mark.parametrize(
    ("augmentation", "x", "error", "message"),
    [
        (data.random_crop(5), IMAGE, ShapeError, "more padding"),
        (data.random_flip(), np.ones(3), ShapeError, "at least 2 axes"),
        (data.random_flip(target=True), IMAGE, ShapeError, "leave out target="),
        (data.random_flip(), {"a": IMAGE, "b": IMAGE}, ConfigError, "input="),
    ],
)
def test_a_mistake_names_its_cause(augmentation, x, error, message):
    with pytest.raises(error, match=message):
        draws(augmentation, x, np.int32(0))


@pytest.mark.parametrize(
    "change", [data.random_flip(input="image"), data.random_crop(padding=1, input="image")]
)
def test_all_that_has_the_images_axes_moves_with_it_by_default(change):
    plane = IMAGE[..., 0]
    x = {"image": IMAGE, "depth": plane / 2, "age": np.arange(3.0)}
    batch = data.Batch(x, {"mask": plane, "class": np.eye(3)[0]}, {"mask": plane / 4})
    many = jax.tree.map(lambda array: np.stack([array] * 20), batch)
    x, y, weight = jax.device_get(augment(jax.random.key(0), many, [change]))
    assert (x["image"] != IMAGE).any()
    for moved in (x["depth"] * 2, y["mask"], weight["mask"] * 4):
        np.testing.assert_array_equal(moved, x["image"][..., 0])
    assert (x["age"] == [0, 1, 2]).all()
    assert (y["class"] == [1, 0, 0]).all()


def test_a_target_on_another_grid_is_refused_unless_it_is_to_stay():
    image, coarse = np.ones((16, 16, 3)), np.arange(64).reshape(8, 8)
    with pytest.raises(ShapeError, match="cannot move with"):
        draws(data.random_flip(), image, coarse)
    assert (draws(data.random_flip(target=False), image, coarse)[1] == coarse).all()
