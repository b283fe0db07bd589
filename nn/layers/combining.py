"""Layers that combine nodes, that need none, or that run a function of the user's."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from axonal.core.errors import ConfigError, PrecisionError, ShapeError, brief
from axonal.nn.initializers import Init
from axonal.nn.layer import Axis, Layer, Pointwise
from axonal.nn.layers.arithmetic import check_broadcast
from axonal.nn.layers.shape import Pad, Rearrange, as_tuple
from axonal.nn.node import Node, aliases
from axonal.nn.precision import is_float
from axonal.nn.scope import Scope


def in_one_dtype(scope: Scope, *inputs: Array) -> list[Array]:
    """The inputs in the floating dtype if any is floating, else in one that holds them all."""
    if any(is_float(x.dtype) for x in inputs):
        return [x.astype(scope.dtype) for x in inputs]
    dtype = np.result_type(*(x.dtype for x in inputs))
    if dtype.itemsize == 8 and dtype not in [x.dtype for x in inputs]:
        raise ShapeError("wide signed and unsigned integers do not mix. Give them one dtype.")
    return [x.astype(dtype) for x in inputs]


class Concatenate(Rearrange):
    """Joins nodes of equal rank along an axis.

    A constant or parameter is repeated along its other axes of size 1, so that
    `Parameter((1, 1, width))` puts one learned token before every sequence. On an axis with a
    mask, positions of a fixed number that are added at either end count as real.
    """

    axis: Axis = -1

    @property
    def mixed_axes(self) -> Sequence[Axis]:
        return (self.axis,)

    def __call__(self, *inputs: Node) -> Node:
        if type(self) is Concatenate and (mask := _extended_mask(inputs, self.axis)):
            return ConcatenateMasked(self.axis, name=self.name)(*inputs, mask)
        return super().__call__(*inputs)

    def forward(self, scope: Scope, first: Array, second: Array, *rest: Array) -> Array:
        inputs = in_one_dtype(scope, first, second, *rest)
        lead = next((n for n in range(len(inputs)) if scope.batched(n)), 0)
        axis = scope.axis(self.axis, lead)
        parts = []
        for position, x in enumerate(inputs):
            shape = list(inputs[lead].shape)
            if x.ndim != len(shape):
                raise ShapeError("the inputs need equal rank. Add axes of size 1 with nn.Reshape.")
            shape[axis] = x.shape[axis]
            repeats = scope.batched(lead) and not scope.batched(position)
            if not all(a == b or (repeats and a == 1) for a, b in zip(x.shape, shape, strict=True)):
                raise ShapeError(f"the sizes must be equal on every axis but {self.axis!r}.")
            parts.append(jnp.broadcast_to(x, shape))
        return jnp.concatenate(parts, axis)


class ConcatenateMasked(Concatenate):
    """`Concatenate` along an axis with a mask. Its last input is the mask of the result."""

    gives_mask = True

    def forward(self, scope: Scope, first: Array, second: Array, *rest: Array) -> Array:
        return super().forward(scope, first, second, *rest[:-1])


def _extended_mask(inputs: Sequence[Node], axis: Axis) -> Node | None:
    """The result's mask if one masked node is joined to others of fixed sizes, or else None."""
    masked = [node for node in inputs if isinstance(node, Node) and node.masks]
    ranks = {len(node.shape) if isinstance(node, Node) else None for node in inputs}
    if len(masked) != 1 or len(ranks) > 1 or len(inputs) < 2:
        return None
    (node,) = masked
    for name, mask in node.masks.items():
        if axis in aliases(node, name):
            sizes: list[Any] = [other.shape[node.axis(name)] for other in inputs]
            before, after = sizes[: inputs.index(node)], sizes[inputs.index(node) + 1 :]
            if all(isinstance(size, int) for size in before + after):
                return mask >> Pad((sum(before), sum(after)), axis=1, value=1)
    return None


class StopGradient(Pointwise):
    """Passes values on, and no gradient back."""

    computes_in = "input"
    keeps_values = True

    def forward(self, scope: Scope, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


class Where(Pointwise):
    """A conditional: `Where()(condition, a, b)` is `a` where a bool node is true, else `b`.

    The three have equal rank, and axes of size 1 broadcast. Both branches are computed.
    """

    computes_in = "input"

    def forward(self, scope: Scope, condition: Array, if_true: Array, if_false: Array) -> Array:
        if condition.dtype != jnp.bool_:
            raise ShapeError(
                "the condition comes first and must be bool. Declare it as Input(name, shape, "
                "bool), or compute it, as with nn.Lambda(lambda x: x > 0)."
            )
        check_broadcast(condition, if_true, if_false)
        if_true, if_false = in_one_dtype(scope, if_true, if_false)
        return jnp.where(condition, if_true, if_false)


class ConstantLayer(Pointwise):
    """The layer behind `Constant`."""

    value: NDArray[Any]

    computes_in = "full"
    op = "constant"

    def check(self) -> None:
        value = self.value
        if not (value.dtype.kind in "biu" or is_float(value.dtype)):
            raise ConfigError(f"a constant holds numbers, but got {value.dtype} values.")
        if np.isnan(value).any():
            raise ConfigError("a constant holds a NaN. Replace it with a number.")
        if value.dtype.kind in "iu" and value.itemsize == 8 and (value != value.astype("i4")).any():
            raise ConfigError("a constant's integers must fit in 32 bits. Pass them as floats.")

    def forward(self, scope: Scope) -> Array:
        value = self.value
        if not is_float(value.dtype):
            return jnp.asarray(value.astype(np.int32) if value.itemsize == 8 else value)
        with np.errstate(over="ignore"):
            rounded = value.astype(scope.dtype)
        if (np.isinf(rounded) != np.isinf(value)).any():
            message = f"it holds values too large for {scope.dtype}. Use precision='float64'."
            scope.require(jnp.asarray(False), message, PrecisionError)
        return jnp.asarray(rounded)


class ParameterLayer(Pointwise):
    """The layer behind `Parameter`."""

    shape: int | tuple[int, ...]
    init: Init = "uniform"

    # As in `Embedding`, rows are read before they are rounded.
    computes_in = "full"
    op = "parameter"

    def check(self) -> None:
        self.require("shape", None not in as_tuple(self.shape), "given without the batch axis")
        self.require_positive("shape")

    def forward(self, scope: Scope) -> Array:
        return scope.param("value", as_tuple(self.shape), self.init)


def Constant(value: ArrayLike, *, name: str | None = None) -> Node:
    """A node that holds a fixed array, which is saved with the graph.

    It has no batch axis: for arithmetic with a batch, start its shape with 1. Floating values
    enter in the policy's full dtype; integers and bools keep their kind.
    """
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a constant holds numbers in one array ({brief(error)})") from None
    return ConstantLayer(array, name=name)()


def Parameter(
    shape: int | tuple[int, ...], init: Init = "uniform", *, name: str | None = None
) -> Node:
    """A node that holds a trainable array, stored as `value`. Like a constant, it has no batch."""
    return ParameterLayer(shape, init, name=name)()


class Lambda(Layer):
    """Applies a JAX function to whole batches. A graph that holds one cannot be saved.

    The options state the facts of `Layer`, and their defaults are safe. For an elementwise
    function, pass `mixes_rows=False, mixed_axes=()` to allow tiling and masks.

    Attributes:
        fn: Takes an array for each input, and returns an array or a tuple of them.
    """

    fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    mixes_rows: bool = True
    mixed_axes: tuple[Axis, ...] | None = None
    keeps_values: bool = False  # type: ignore[misc]
    computes_in: Literal["compute", "full", "input"] = "input"  # type: ignore[misc]

    def check(self) -> None:
        is_function = callable(self.fn) and not isinstance(self.fn, Layer)
        self.require("fn", is_function, "a function of arrays")
        self.require("mixed_axes", isinstance(self.mixed_axes, tuple | None), "a tuple of axes")

    def forward(self, scope: Scope, first: Array, *rest: Array) -> Any:
        return self.fn(first, *rest)


class GaussianSample(Layer):
    """The latent step of a VAE: `GaussianSample()(mean, log_variance)`.

    Training draws `mean + exp(log_variance / 2) * noise`, and inference gives the mean. Each
    row's KL divergence from a standard normal, summed over its real positions, joins the loss.

    Attributes:
        kl_weight: The factor of that term.
    """

    kl_weight: float = 1.0

    computes_in = "full"
    floats_only = True
    mixes_rows = False

    def check(self) -> None:
        self.require("kl_weight", 0 <= self.kl_weight < math.inf, "at least 0")

    def forward(self, scope: Scope, mean: Array, log_variance: Array) -> Array:
        if mean.shape != log_variance.shape:
            raise ShapeError("the mean and the log variance need the same shape.")
        # Zeros have no divergence, and cannot overflow in exp as padding might.
        for mask in (scope.mask(0), scope.mask(1)):
            if mask is not None:
                mean, log_variance = jnp.where(mask, mean, 0), jnp.where(mask, log_variance, 0)
        divergence = (jnp.square(mean) + jnp.expm1(log_variance) - log_variance) / 2
        scope.add_loss(self.kl_weight * divergence.sum(tuple(range(1, mean.ndim))))
        if not scope.training:
            return mean
        return mean + jnp.exp(log_variance / 2) * scope.random(jax.random.normal, mean.shape)


def is_built_in(layer: Layer) -> bool:
    """Whether a layer runs none of the user's code."""
    return type(layer).__module__.startswith("axonal.") and not isinstance(layer, Lambda)
