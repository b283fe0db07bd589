"""Connectionist temporal classification: label sequences with no alignment to the steps."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from axonal.core.errors import ShapeError
from axonal.core.options import is_number
from axonal.nn.host_arrays import HostArray
from axonal.train.scores import SOFTMAX, BuiltIn, Loss, Refusal, array_module
from axonal.train.targets import Dims, Target


class CTC(BuiltIn, Loss):
    """The negative log-likelihood of labels `(batch, length)` given `(batch, time, classes)`.

    It gives one value per row. Pad the labels with -1 or with the blank, and mask padded steps.

    Attributes:
        blank: The class that stands for no label.
    """

    blank: int = 0

    reads_mask = True
    undoes = SOFTMAX

    def check(self) -> None:
        self.require("blank", is_number(self.blank, whole=True), "a class, from 0 on")

    def target(self, prediction: Dims, given: Dims) -> Target:
        if len(prediction) != 3 or len(given) != 2 or given[0] != prediction[0] or not given[1]:
            raise ShapeError(
                "it needs logits of (batch, time, classes) and labels of (batch, length), but got "
                f"{prediction} and {given}."
            )
        classes = prediction[-1]
        self.require("blank", self.blank < classes, f"one of the {classes} classes")
        return Target(given, True, -1, classes - 1, fill=self.blank)

    def refusal(
        self, prediction: Dims, target: HostArray, mask: HostArray | None
    ) -> Refusal | None:
        needed = self._pack(target.astype("int32"))[2]
        short = needed > (prediction[1] if mask is None else mask.sum((1, 2)))
        if not short.any():
            return None
        row = int(short.argmax())
        return row, (
            f"its labels need {needed[row]} steps, with a blank between repeats, and the "
            "prediction has fewer.\nDrop the row, or downsample the time axis less."
        )

    def __call__(self, prediction: Array, target: Array, mask: Array | None = None) -> Array:
        labels, padded, needed = self._pack(target)
        real = jnp.ones(prediction.shape[:2], bool) if mask is None else mask[..., 0]
        step_pads = (~real).astype(prediction.dtype)
        label_pads = padded.astype(prediction.dtype)
        logits = jnp.where(real[..., None], prediction, 0)
        values = optax.ctc_loss(logits, step_pads, labels, label_pads, blank_id=int(self.blank))
        # Optax answers an impossible alignment with a large, finite number.
        return jnp.where(needed > real.sum(1), jnp.inf, values)

    def _pack(self, target: Any) -> tuple[Any, Any, Any]:
        """The labels with their padding last, that padding, and the steps that each row needs."""
        xp = array_module(target)
        target = xp.where(target < 0, self.blank, target)
        order = xp.argsort(target == self.blank, axis=1, stable=True)
        labels = xp.take_along_axis(target, order, 1)
        real = labels != self.blank
        repeats = real[:, 1:] & (labels[:, 1:] == labels[:, :-1])
        return labels, ~real, real.sum(1) + repeats.sum(1)
