"""Augmentations of one image `(height, width, channels)`. Each keeps its dtype and its scale."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

from axonal.codecs.image import ImageCodec
from axonal.core.errors import ConfigError, ShapeError
from axonal.core.options import is_number, pair
from axonal.data.augment.augmentation import Augmentation, Spatial, checked_probability, need_axes

Range: TypeAlias = tuple[float, float]
_ATTEMPTS = 10
_LUMA = 0.299, 0.587, 0.114


def random_resized_crop(
    size: int | tuple[int, int] | None = None,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    *,
    input: str | None = None,
    target: bool | None = None,
) -> Augmentation:
    """Cut out a random box, and resize it bilinearly.

    Args:
        size: The result's height and width; one number means a square. By default, the image's.
        scale: The range of the box's share of the image's area.
        ratio: The range of its width over its height.
        input: The input to change, where there are several.
        target: As for `random_flip`. Labels and weights are taken from the nearest pixel.
    """
    sides = None if size is None else pair("size", size)
    return _ResizedCrop(input, target, sides, *_box_ranges(scale, ratio))


def color_jitter(
    brightness: float | Range = 0.4,
    contrast: float | Range = 0.4,
    saturation: float | Range = 0.4,
    hue: float | Range = 0.0,
    *,
    input: str | None = None,
) -> Augmentation:
    """Change an image's brightness, contrast, saturation and hue at random, in that order.

    Pixels stay from 0 to 255, or from 0 to 1 if they were.

    Args:
        brightness: A factor is drawn from `1 - brightness` to `1 + brightness`, or from a range.
        contrast: Likewise.
        saturation: Likewise.
        hue: The largest turn round the colour circle, up to 0.5, or a range from -0.5 to 0.5.
        input: The input to change, where there are several.
    """
    factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    ranges = [_range(name, value, 0, math.inf, middle=1) for name, value in factors.items()]
    return _Jitter(input, False, (*ranges, _range("hue", hue, -0.5, 0.5, middle=0)))


def random_erasing(
    probability: float = 0.5,
    scale: Range = (0.02, 0.33),
    ratio: Range = (0.3, 3.3),
    value: float | None = None,
    *,
    input: str | None = None,
) -> Augmentation:
    """Fill a random box of an image with one colour.

    Args:
        probability: The chance that an image gets a box.
        scale: The range of the box's share of the image's area.
        ratio: The range of its width over its height.
        value: What fills it. By default, the image's mean colour.
        input: The input to change, where there are several.

    References:
        Zhong et al., 2017: <https://arxiv.org/abs/1708.04896>
    """
    if value is not None and not is_number(value, -math.inf):
        raise ConfigError(f"value must be a number or None, got {value!r:.60}.")
    fill = None if value is None else float(value)
    probability = checked_probability(probability)
    return _Erasing(input, False, probability, *_box_ranges(scale, ratio), fill)


def _range(name: str, value: Any, low: float, high: float, middle: float | None = None) -> Range:
    """A checked `(least, most)`. With `middle`, one number is the distance from that."""
    ends = value
    if middle is not None and isinstance(value, int | float):
        ends = max(low, middle - value), middle + value
    numbers = isinstance(ends, tuple | list) and all(isinstance(end, Real) for end in ends)
    if not (numbers and len(ends) == 2 and low <= ends[0] <= ends[1] <= min(high, 1e30)):
        kind = "a range" if middle is None else f"a distance from {middle} or a range"
        raise ConfigError(
            f"{name} must be {kind} (least, most) within {low:g} to {high:g}, got {value!r:.60}."
        )
    return float(ends[0]), float(ends[1])


def _box_ranges(scale: Range, ratio: Range) -> tuple[Range, Range]:
    return _range("scale", scale, 1e-6, 1), _range("ratio", ratio, 1e-6, math.inf)


def random_box(key: Any, shape: tuple[int, ...], scale: Range, ratio: Range) -> tuple[Any, Any]:
    """A box's corner and extent in pixels: the first of a few draws that fits, or one cut down."""
    import jax
    import jax.numpy as jnp

    # One draw serves for all, since each takes long to compile.
    areas, ratios, offset = jax.random.uniform(key, (3, _ATTEMPTS), jnp.float32)
    full = jnp.array(shape[:2], jnp.float32)
    area = (scale[0] + (scale[1] - scale[0]) * areas) * full.prod()
    aspect = ratio[0] * jnp.exp(math.log(ratio[1] / ratio[0]) * ratios)
    extents = jnp.sqrt(jnp.stack([area / aspect, area * aspect], -1))
    extent = extents[(extents <= full[None]).all(-1).argmax()]
    extent = extent * jnp.minimum(1, (full / extent).min())
    return offset[:2] * (full - extent), extent


def box_mask(shape: tuple[int, ...], corner: Any, extent: Any) -> Any:
    """Which pixels of `(height, width)` have their centre in a box."""
    import jax.numpy as jnp

    down, across = (jnp.arange(shape[i], dtype=jnp.float32) + 0.5 - corner[i] for i in (0, 1))
    rows = (down >= 0) & (down < extent[0])
    columns = (across >= 0) & (across < extent[1])
    return rows[:, None] & columns[None]


def as_floats(array: Any) -> Any:
    """An array in float32 or, if it is, in float64."""
    return array if array.dtype == "float64" else array.astype("float32")


def cast_like(values: Any, like: Any) -> Any:
    """Floats in the dtype of the array that they came from."""
    return (values.round() if like.dtype.kind in "biu" else values).astype(like.dtype)


@dataclass(frozen=True)
class _ResizedCrop(Spatial):
    size: tuple[int, int] | None
    scale: Range
    ratio: Range

    def resized(self, images: ImageCodec) -> ImageCodec:
        return images.at_size(self.size) if self.size else images

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        need_axes("random_resized_crop", 2, array, shape)
        size, pixels = self.size or shape[:2], as_floats(array)
        corner, extent = random_box(key, shape, self.scale, self.ratio)
        zoom = jnp.array(size, jnp.float32) / extent
        result = jax.image.scale_and_translate(
            pixels,
            (*size, *array.shape[2:]),
            (0, 1),
            zoom.astype(pixels.dtype),
            (-corner * zoom).astype(pixels.dtype),
            "linear",
        )
        # Rounding must not take a mask above 1.
        return cast_like(result.clip(pixels.min(), pixels.max()), array)

    def change_labels(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax.numpy as jnp

        need_axes("random_resized_crop", 2, array, shape)
        corner, extent = random_box(key, shape, self.scale, self.ratio)
        for axis, count in enumerate(self.size or shape[:2]):
            centres = (jnp.arange(count, dtype=jnp.float32) + 0.5) * extent[axis] / count
            array = array.take((corner[axis] + centres).astype(jnp.int32), axis, mode="clip")
        return array


@dataclass(frozen=True)
class _Jitter(Spatial):
    ranges: tuple[Range, ...]

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        if len(shape) != 3 or shape[-1] not in (1, 3):
            raise ShapeError(
                f"color_jitter needs images (height, width, 1 or 3 channels), got shape {shape}."
            )
        low, high = (jnp.array(ends, jnp.float32) for ends in zip(*self.ranges, strict=True))
        x = as_floats(array)
        draws = jax.random.uniform(key, (4,), jnp.float32, low, high).astype(x.dtype)
        # An image with negative values has been normalised, and has no known limits.
        is_unbounded = x.min() < 0
        top = jnp.where(x.max() <= 1, 1, jnp.maximum(x.max(), 255))
        least = jnp.where(is_unbounded, -jnp.inf, 0 * top)
        most = jnp.where(is_unbounded, jnp.inf, top)

        def grey(x: Any) -> Any:
            luma = jnp.array([[_LUMA if shape[-1] == 3 else (1,)]], x.dtype)
            return (x * luma).sum(-1, keepdims=True)

        for step, base in enumerate((lambda x: 0, lambda x: grey(x).mean(), grey)):
            if self.ranges[step] != (1, 1):
                x = (draws[step] * x + (1 - draws[step]) * base(x)).clip(least, most)
        if shape[-1] == 3 and self.ranges[3] != (0, 0):
            x = _shift_hue(x, draws[3])
        return cast_like(x, array)


def _shift_hue(x: Any, turn: Any) -> Any:
    """Colours with `turn` added to their hue, and their saturation and value kept."""
    import jax.numpy as jnp

    red, green, blue = (x[..., i : i + 1] for i in range(3))
    value = x.max(-1, keepdims=True)
    chroma = value - x.min(-1, keepdims=True)
    safe = jnp.where(chroma > 0, chroma, 1)
    # Not `value == red`: XLA may compute the pixels twice, and round them differently.
    sixths = jnp.select(
        [(red >= green) & (red >= blue), green >= blue],
        [(green - blue) / safe, (blue - red) / safe + 2],
        (red - green) / safe + 4,
    )
    place = (jnp.array([[[5, 3, 1]]], x.dtype) + sixths + 6 * turn) % 6
    return value - chroma * jnp.minimum(place, 4 - place).clip(0, 1)


@dataclass(frozen=True)
class _Erasing(Spatial):
    probability: float
    scale: Range
    ratio: Range
    value: float | None

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        need_axes("random_erasing", 2, array, shape)
        chance_key, box_key = jax.random.split(key)
        box = box_mask(shape, *random_box(box_key, shape, self.scale, self.ratio))
        box &= jax.random.uniform(chance_key, dtype=jnp.float32) < self.probability
        mean = as_floats(array).mean((0, 1), keepdims=True)
        fill = mean if self.value is None else jnp.full_like(mean, self.value)
        return jnp.where(
            box.reshape(box.shape + (1,) * (array.ndim - 2)), cast_like(fill, array), array
        )
