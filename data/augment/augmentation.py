"""The two kinds of augmentation, of an example and of a batch, and flips and crops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from axonal.codecs.image import ImageCodec
from axonal.core.errors import ConfigError, ShapeError, lookup
from axonal.core.options import is_number, whole
from axonal.data.batch import Batch, each

Augmentation = Callable[[Any, Any, Any], tuple[Any, Any]]
_MOST_CHANNELS = 4  # Or the corners of a box.


def random_flip(
    axis: int = 1, probability: float = 0.5, *, input: str | None = None, target: bool | None = None
) -> Augmentation:
    """Mirror an example at random.

    Args:
        axis: An axis of one example. For `(height, width, channels)`, 1 flips left to right.
        probability: The chance of a flip.
        input: The input to change, where there are several.
        target: Whether to flip the target alike. By default, all that has the input's axes is
            flipped with it: a segmentation mask, a weight for each pixel, or another input.
    """
    return _Flip(input, target, whole("axis", axis, 0), checked_probability(probability))


def random_crop(
    size: int | Sequence[int] | None = None,
    padding: int = 0,
    *,
    input: str | None = None,
    target: bool | None = None,
) -> Augmentation:
    """Pad an example with zeros, then cut out a random part.

    Args:
        size: The extent of the part along the example's leading axes; one number means a square.
            By default the height and width stay, so that the image is shifted.
        padding: The zeros to add at both ends of each of those axes.
        input: The input to change, where there are several.
        target: As for `random_flip`.
    """
    if size is None and not padding:
        raise ConfigError("random_crop needs a size or a padding, as in random_crop(padding=4).")
    sizes: Any = (size, size) if isinstance(size, Integral | float) else size
    extent = None if sizes is None else tuple(whole("a crop's size", n) for n in sizes)
    return _Crop(input, target, extent, whole("padding", padding, 0))


def checked_probability(probability: float) -> float:
    """A checked probability."""
    if not is_number(probability, 0, 1):
        raise ConfigError(f"probability must lie between 0 and 1, got {probability!r}.")
    return float(probability)


def chosen_input(x: Any, name: str | None) -> str | None:
    """The key of the input to change, or None if the inputs are one array."""
    if not isinstance(x, Mapping):
        return None
    if name is None and len(x) > 1:
        raise ConfigError(f"say which of the inputs {list(x)} to augment, with input=.")
    lookup("input", name := name or next(iter(x)), x)
    return name


class OverBatch:
    """An augmentation `(key, batch) -> batch`, which may mix rows."""

    def __call__(self, key: Any, batch: Batch) -> Batch:
        raise NotImplementedError


@dataclass(frozen=True)
class Batched(OverBatch):
    """A user's function of a batch."""

    function: Callable[[Any, Batch], Batch]

    def __call__(self, key: Any, batch: Batch) -> Batch:
        return self.function(key, batch)


@dataclass(frozen=True)
class Spatial:
    """Changes one input, and with the same random draw the other arrays that have its axes.

    Attributes:
        target: False to change the input alone, and True if the target must have those axes.
    """

    input: str | None
    target: bool | None

    @property
    def axes(self) -> int:
        """The number of an example's leading axes that it works on."""
        return 2

    @property
    def pads(self) -> bool:
        """Whether it adds zeros round an example."""
        return False

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        """Transform one example's `array`. `shape` is the input's, also when this is the target."""
        raise NotImplementedError

    def change_labels(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        """The same for labels or weights, which must not be blended."""
        return self.change(key, array, shape)

    def resized(self, images: ImageCodec) -> ImageCodec:
        """The codec of the images that this gives."""
        return images

    def __call__(self, key: Any, x: Any, y: Any) -> tuple[Any, Any]:
        return self.apply(key, Batch(x, y))[:2]

    def apply(self, key: Any, example: Batch) -> Batch:
        """One example with its weights."""
        name = chosen_input(example.x, self.input)
        image = example.x if name is None else example.x[name]
        # An image's height alone could be the number of classes.
        leading = image.shape[: max(self.axes, 2 if image.ndim > 2 else 1)]

        def follows(array: Any) -> bool:
            return self.target is not False and array.shape[: len(leading)] == leading

        def moved(array: Any) -> Any:
            change = self.change_labels if array.dtype.kind in "biu" else self.change
            return change(key, array, image.shape)

        def target(array: Any) -> Any:
            if self.target is None and not follows(array):
                _refuse_other_grid(array.shape, image.shape)
            return moved(array) if self.target or follows(array) else array

        def weight(array: Any) -> Any:
            return self.change_labels(key, array, image.shape) if follows(array) else array

        x = self.change(key, image, image.shape)
        if name is not None:
            others = {k: moved(v) for k, v in example.x.items() if k != name and follows(v)}
            x = {**example.x, **others, name: x}
        weights = each(weight, Batch(example.weight)).x
        if self.pads:
            weights = _without_padding(example.y, weights, follows, moved, self.axes)
        return Batch(x, each(target, Batch(example.y)).x, weights)


def _without_padding(
    y: Any, weight: Any, follows: Callable[[Any], bool], moved: Callable[[Any], Any], axes: int
) -> Any:
    """An example's weights, with 0 at the labels that padding has made up."""
    import jax.numpy as jnp

    if isinstance(y, Mapping):
        given = weight if isinstance(weight, Mapping) else dict.fromkeys(y, weight)
        parts = {n: _without_padding(y[n], given.get(n), follows, moved, axes) for n in y}
        return {name: part for name, part in parts.items() if part is not None} or None
    if (
        y is None
        or y.dtype.kind not in "biu"
        or not follows(y)
        or getattr(weight, "ndim", 0) >= axes
    ):
        return weight
    inside = moved(jnp.ones(y.shape[:axes], jnp.float32))
    return inside if weight is None else inside * weight


def _refuse_other_grid(target: tuple[int, ...], image: tuple[int, ...]) -> None:
    """Raise for a target that may have positions, but at another size or on other axes."""
    if sum(size > _MOST_CHANNELS for size in target) > 1:
        raise ShapeError(
            f"a target of shape {target} cannot move with an input of shape {image}.\n"
            "Give it the input's leading axes or, if it has no positions, pass target=False."
        )


def need_axes(what: str, axes: int, array: Any, shape: tuple[int, ...]) -> None:
    if len(shape) < axes:
        raise ShapeError(f"{what} needs examples of at least {axes} axes, got shape {shape}.")
    if array.shape[:axes] != shape[:axes]:
        raise ShapeError(
            f"{what} with target=True needs a target that starts with the input's axes "
            f"{shape[:axes]}, got {array.shape}.\nFor class labels, leave out target=."
        )


@dataclass(frozen=True)
class _Flip(Spatial):
    axis: int
    probability: float

    @property
    def axes(self) -> int:
        return self.axis + 1

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        need_axes(f"random_flip(axis={self.axis})", self.axes, array, shape)
        # Explicit dtypes draw the same bits whether or not 64-bit mode is on.
        flip = jax.random.uniform(key, dtype=jnp.float32) < self.probability
        return jnp.where(flip, jnp.flip(array, self.axis), array)


@dataclass(frozen=True)
class _Crop(Spatial):
    size: tuple[int, ...] | None
    padding: int

    @property
    def axes(self) -> int:
        return 2 if self.size is None else len(self.size)

    @property
    def pads(self) -> bool:
        return self.padding > 0

    def resized(self, images: ImageCodec) -> ImageCodec:
        return images.at_size((*self.size, images.size[1])[:2], crop=True) if self.size else images

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        axes = self.axes
        need_axes("random_crop", axes, array, shape)
        size = self.size or shape[:axes]
        room = [n + 2 * self.padding - s for n, s in zip(shape, size, strict=False)]
        if min(room) < 0:
            raise ShapeError(
                f"random_crop cannot cut {size} from examples of shape {shape} with padding "
                f"{self.padding}.\nUse a smaller size, or more padding."
            )
        starts = jax.random.randint(key, (axes,), 0, jnp.array(room, jnp.int32) + 1, jnp.int32)
        array = jnp.pad(array, [(self.padding,) * 2] * axes + [(0, 0)] * (array.ndim - axes))
        corner = [*starts, *[jnp.int32(0)] * (array.ndim - axes)]
        return jax.lax.dynamic_slice(array, corner, (*size, *array.shape[axes:]))
