"""The layers by which a published model masks its padding id."""

from jax import Array

from axonal.nn.layer import Pointwise
from axonal.nn.scope import Scope


class IsNotPadding(Pointwise):
    """From ids and their mask, the mask that also leaves out the padding id."""

    padding_id: int

    def forward(self, scope: Scope, ids: Array, mask: Array) -> Array:
        return mask & (ids != self.padding_id)


class ApplyMask(Pointwise):
    """A sequence as it is, with its second input as its mask from here on."""

    gives_mask = True

    def forward(self, scope: Scope, x: Array, mask: Array) -> Array:
        return x
