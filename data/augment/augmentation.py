"""The two kinds of augmentation, of an example and of a batch, and flips and crops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from axonal.codecs.encoding import Encoding, at_size
from axonal.core.errors import ConfigError, ShapeError, lookup
from axonal.core.options import is_number, whole
from axonal.data.batch import Batch

Augmentation = Callable[[Any, Any, Any], tuple[Any, Any]]


def random_flip(
    axis: int = 1, probability: float = 0.5, *, input: str | None = None, target: bool = False
) -> Augmentation:
    """Mirror an example at random.

    Args:
        axis: An axis of one example. For `(height, width, channels)`, 1 flips left to right.
        probability: The chance of a flip.
        input: The input to change, where there are several.
        target: Whether to flip the target alike, as for a segmentation mask.
    """
    return _Flip(input, target, whole("axis", axis, 0), chance(probability))


def random_crop(
    size: int | Sequence[int] | None = None,
    padding: int = 0,
    *,
    input: str | None = None,
    target: bool = False,
) -> Augmentation:
    """Pad an example with zeros, then cut out a random part.

    Args:
        size: The extent of the part along the example's leading axes; one number means a square.
            By default the height and width stay, so that the image is shifted.
        padding: The zeros to add at both ends of each of those axes.
        input: The input to change, where there are several.
        target: Whether to crop the target alike, as for a segmentation mask.
    """
    if size is None and not padding:
        raise ConfigError("random_crop needs a size or a padding, as in random_crop(padding=4).")
    sizes: Any = (size, size) if isinstance(size, Integral | float) else size
    extent = None if sizes is None else tuple(whole("a crop's size", n) for n in sizes)
    return _Crop(input, target, extent, whole("padding", padding, 0))


def chance(probability: float) -> float:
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
    """Changes one input, and the target if asked, with the same random draw."""

    input: str | None
    target: bool

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError

    def change_target(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        return self.change(key, array, shape)

    def encoded(self, encoding: Encoding) -> Encoding:
        """An encoding of images, for those of the size that this gives."""
        return encoding

    def __call__(self, key: Any, x: Any, y: Any) -> tuple[Any, Any]:
        if (name := chosen_input(x, self.input)) is not None:
            changed, y = self(key, x[name], y)
            return {**x, name: changed}, y
        if self.target and isinstance(y, Mapping):
            y = {name: self.change_target(key, array, x.shape) for name, array in y.items()}
        elif self.target and y is not None:
            y = self.change_target(key, y, x.shape)
        return self.change(key, x, x.shape), y


def need_axes(what: str, axes: int, array: Any, shape: tuple[int, ...]) -> None:
    if len(shape) < axes:
        raise ShapeError(f"{what} needs examples of at least {axes} axes, got shape {shape}.")
    if array.shape[:axes] != shape[:axes]:
        raise ShapeError(
            f"{what} with target=True needs a target that starts with the input's axes "
            f"{shape[:axes]}, got {array.shape}.\nFor class labels, leave target=False."
        )


@dataclass(frozen=True)
class _Flip(Spatial):
    axis: int
    probability: float

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        need_axes(f"random_flip(axis={self.axis})", self.axis + 1, array, shape)
        # Explicit dtypes draw the same bits whether or not 64-bit mode is on.
        flip = jax.random.uniform(key, dtype=jnp.float32) < self.probability
        return jnp.where(flip, jnp.flip(array, self.axis), array)


@dataclass(frozen=True)
class _Crop(Spatial):
    size: tuple[int, ...] | None
    padding: int

    def encoded(self, encoding: Encoding) -> Encoding:
        if not self.size:
            return encoding
        size = (*self.size, encoding["images"]["size"][1])[:2]
        return at_size(encoding, size, crop=True)

    def change(self, key: Any, array: Any, shape: tuple[int, ...]) -> Any:
        import jax
        import jax.numpy as jnp

        axes = 2 if self.size is None else len(self.size)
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
