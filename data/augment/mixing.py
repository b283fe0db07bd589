"""Mixup and CutMix: augmentations of a batch that blend each example with its neighbour."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from axonal.core.errors import ConfigError, DataError, ShapeError
from axonal.core.options import number, whole
from axonal.data.augment.augmentation import OverBatch, checked_probability, chosen_input
from axonal.data.augment.images import as_floats, box_mask, cast_like
from axonal.data.batch import Batch

VALUES = 0  # In place of a number of classes: the target is mixed as it is.
_SHARES = 1024  # The quantiles of the Beta distribution among which a share is drawn.


def mixup(
    alpha: float = 0.2,
    probability: float = 1.0,
    *,
    classes: int | None = None,
    input: str | None = None,
) -> OverBatch:
    """Blend each example of a batch with another: `share * own + (1 - share) * other`.

    Targets are blended alike, labels as rows of probabilities.

    Args:
        alpha: Each example's share is drawn from `Beta(alpha, alpha)`.
        probability: The chance that an example is mixed.
        classes: The number of classes, where the trainer's loss does not tell it.
        input: The input to change, where there are several.

    References:
        Zhang et al., 2017: <https://arxiv.org/abs/1710.09412>
    """
    return _Mixup(*_checked(alpha, probability, classes), input)


def cutmix(
    alpha: float = 1.0,
    probability: float = 1.0,
    *,
    classes: int | None = None,
    input: str | None = None,
) -> OverBatch:
    """Paste a random box of another image of the batch into each, and blend the targets by area.

    Args:
        alpha: The box's share of the area is drawn from `Beta(alpha, alpha)`, and is less where
            it reaches over an edge.
        probability: The chance that an example is mixed.
        classes: The number of classes, where the trainer's loss does not tell it.
        input: The input to change, where there are several.

    References:
        Yun et al., 2019: <https://arxiv.org/abs/1905.04899>
    """
    return _CutMix(*_checked(alpha, probability, classes), input)


def _checked(
    alpha: float, probability: float, classes: int | None
) -> tuple[float, float, tuple[tuple[str | None, int], ...]]:
    alpha = number("alpha", alpha, 0)
    known = () if classes is None else ((None, whole("classes", classes, 2)),)
    return alpha, checked_probability(probability), known


@dataclass(frozen=True)
class Mix(OverBatch):
    """Mixes each row with the one before it.

    Attributes:
        classes: For each target by name, or under None for any, its classes or `VALUES`.
    """

    alpha: float
    probability: float
    classes: tuple[tuple[str | None, int], ...]
    input: str | None

    name: ClassVar[str]

    def blend(self, x: Any, share: Any, places: Any) -> tuple[Any, Any]:
        """The mixed inputs, and the share of itself that each row really kept.

        Args:
            x: `(batch, ...)`.
            share: `(batch,)`, how much of itself each row should keep.
            places: `(batch, 2)`, a random point of the unit square for each row.
        """
        raise NotImplementedError

    def __call__(self, key: Any, batch: Batch) -> Batch:
        import jax
        import jax.numpy as jnp
        from scipy.special import betaincinv

        name = chosen_input(batch.x, self.input)
        x = batch.x if name is None else batch.x[name]
        draws = jax.random.uniform(key, (len(x), 4), jnp.float32)
        # JAX's own sampler has loops, which take seconds to compile and stall an accelerator.
        quantiles = betaincinv(self.alpha, self.alpha, (np.arange(_SHARES) + 0.5) / _SHARES)
        share = jnp.array(quantiles, jnp.float32)[(draws[:, 0] * _SHARES).astype(jnp.int32)]
        x, share = self.blend(x, jnp.where(draws[:, 1] < self.probability, share, 1), draws[:, 2:])

        def target(key: str | None, y: Any) -> Any:
            weight = batch.weight.get(key) if isinstance(batch.weight, Mapping) else batch.weight
            return self._target(key, y, share, weight)

        if isinstance(batch.y, Mapping):
            y: Any = {key: target(key, part) for key, part in batch.y.items()}
        else:
            only = next(iter(batch.weight)) if isinstance(batch.weight, Mapping) else None
            y = None if batch.y is None else target(only, batch.y)
        weight = jax.tree.map(lambda w: _blended(as_floats(w), share), batch.weight)
        return Batch(x if name is None else {**batch.x, name: x}, y, weight)

    def label_count(self, name: str | None, y: Any) -> int:
        """The number of classes, if a target holds a label for each row; or else `VALUES`."""
        known = dict(self.classes)
        classes = known.get(name, known.get(None))
        if y.ndim > 2 or (classes and math.prod(y.shape[1:]) not in (1, classes)):
            raise ShapeError(
                f"{self.name} needs a label or a row of values for each example, but the target "
                f"has shape {y.shape}.\nFor a target at each position, write your own augmentation."
            )
        if classes is None and y.dtype.kind in "iu":
            raise ConfigError(
                f"{self.name} cannot tell from this loss whether the whole numbers of the target "
                "are labels.\nPass classes= if they are, or else make the target floats."
            )
        return classes if classes and math.prod(y.shape[1:]) == 1 else VALUES

    def _target(self, name: str | None, y: Any, share: Any, weight: Any) -> Any:
        import jax
        import jax.numpy as jnp

        if classes := self.label_count(name, y):
            labels = y.reshape(-1, 1).astype(jnp.int32)
            y = jax.nn.one_hot(labels[:, 0], classes, dtype=jnp.float32)
            y = jnp.where((labels >= 0) & (labels < classes), y, jnp.nan)
        y = as_floats(y)
        if weight is None:
            return _blended(y, share)
        if weight.size != len(y):
            raise ShapeError(f"{self.name} needs one weight for each example, got {weight.shape}.")
        # Each of the two targets keeps its own weight. One of weight 0 may hold anything.
        weight = weight.astype(y.dtype).reshape(-1, *[1] * (y.ndim - 1))
        total = _blended(weight, share)
        weighted = _blended(jnp.where(weight > 0, weight * y, 0), share)
        return weighted / jnp.where(total > 0, total, 1)


def _blended(array: Any, share: Any) -> Any:
    import jax.numpy as jnp

    share = share.astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1))
    return share * array + (1 - share) * jnp.roll(array, 1, 0)


@dataclass(frozen=True)
class _Mixup(Mix):
    name = "mixup"

    def blend(self, x: Any, share: Any, places: Any) -> tuple[Any, Any]:
        if x.dtype.kind in "biu" and x.dtype != "uint8":
            raise DataError(f"mixup cannot blend {x.dtype} ids. Choose another input, with input=.")
        return cast_like(_blended(as_floats(x), share), x), share


@dataclass(frozen=True)
class _CutMix(Mix):
    name = "cutmix"

    def blend(self, x: Any, share: Any, places: Any) -> tuple[Any, Any]:
        import jax
        import jax.numpy as jnp

        if x.ndim < 3:
            raise ShapeError(f"cutmix needs images (height, width, ...), got {x.shape[1:]}.")
        full = jnp.array([x.shape[1:3]], jnp.float32)
        extents = jnp.sqrt(1 - share)[:, None] * full
        corners = places * full - extents / 2
        boxes = jax.vmap(lambda *box: box_mask(x.shape[1:], *box))(corners, extents)
        pasted = jnp.where(boxes.reshape(boxes.shape + (1,) * (x.ndim - 3)), jnp.roll(x, 1, 0), x)
        return pasted, 1 - boxes.mean((1, 2), jnp.float32)
