"""Softmax with the cross-entropy against labels, in one pass over each row of logits."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation


@dataclasses.dataclass(frozen=True)
class _CrossEntropyOperation(Operation):
    """Takes `logits` and their `labels`, and gives each label's `loss`."""

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        outputs = dict.fromkeys(("loss", "peak", "sum"), given["labels"].shape)
        results = library.call("cross_entropy", given, outputs, 4 * given["logits"].size)
        return {"loss": results.pop("loss")}, results

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        inputs, logits = given | saved | {"by_loss": grads["loss"]}, given["logits"]
        outputs = {"by_logits": logits.shape}
        results = library.call("cross_entropy_backward", inputs, outputs, 3 * logits.size)
        return {"logits": results["by_logits"]}

    def plain(self, given: Named) -> Named:
        logs = jax.nn.log_softmax(given["logits"])
        return {"loss": -jnp.take_along_axis(logs, given["labels"][..., None], -1)[..., 0]}


def cross_entropy(logits: Array, labels: Array) -> Array:
    """`-log_softmax(logits)[label]`, for float32 logits `(..., classes)` and labels `(...)`."""
    return _CrossEntropyOperation()(logits=logits, labels=labels.astype(jnp.int32))["loss"]
