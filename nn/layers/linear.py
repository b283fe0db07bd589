"""Linear maps and lookup tables."""

from jax import Array

from axonal.nn.initializers import Init
from axonal.nn.layer import Layer, Pointwise
from axonal.nn.scope import Scope


class Dense(Layer):
    """An affine map of the last axis: `(..., n) -> (..., units)`."""

    units: int
    use_bias: bool = True
    kernel_init: Init = "glorot_uniform"
    bias_init: Init = "zeros"

    floats_only = True
    mixes_rows = False
    mixed_axes = (-1,)

    def check(self) -> None:
        self.require_positive("units")

    def forward(self, scope: Scope, x: Array) -> Array:
        y = x @ scope.param("kernel", (x.shape[-1], self.units), self.kernel_init)
        return y + scope.param("bias", (self.units,), self.bias_init) if self.use_bias else y


class Embedding(Pointwise):
    """A vector for each id: `(...) -> (..., features)`, for ids from 0 to `vocabulary - 1`."""

    vocabulary: int
    features: int
    embedding_init: Init = "uniform"

    # Rows are read before they are rounded, so that the gradients of a frequent id add up in
    # full precision and the table is never cast whole.
    computes_in = "full"

    def check(self) -> None:
        self.require_positive("vocabulary", "features")

    def forward(self, scope: Scope, ids: Array) -> Array:
        table = scope.param("embedding", (self.vocabulary, self.features), self.embedding_init)
        return table.at[scope.index(ids, self.vocabulary)].get(mode="promise_in_bounds")
