"""A large `Dense` or `TiedProjection` that reads its weights as they are stored.

On a few rows, as in generating, the time is that of reading them, so int8 and bfloat16 are faster.
"""

import dataclasses
import math
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation, has_native_dtype, native_kernel
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.dense import transposed_product
from axonal.nn.layers.linear import Dense, TiedProjection
from axonal.nn.scope import as_stored
from axonal.nn.storage import StoredMatrix

_SMALL_WEIGHTS, _FEW_ROWS, _MANY_ROWS = 1 << 16, 32, 256
_STORED_DTYPES = jnp.float32, jnp.bfloat16, jnp.int8

_Site = Site[Dense | TiedProjection]


@dataclasses.dataclass(frozen=True)
class _Product(Operation):
    """Gives `(x * x_scale) @ kernel * scale + bias`. Only a packed kernel has either scale.

    Attributes:
        transposed: Whether `kernel` is `(outputs, inputs)`.
    """

    transposed: bool

    read_as_stored = ("kernel",)

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        x, kernel = given["x"], given["kernel"]
        shape = *x.shape[:-1], kernel.shape[not self.transposed]
        flops = 2 * math.prod(shape) * x.shape[-1]
        return library.call("stored_product", given, {"y": shape}, flops, **vars(self)), {}

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        grad, names = grads["y"], {"kernel": "kernel", "scale": "x_scale", "x_scale": "scale"}
        operands = {"x": grad} | {new: given[old] for old, new in names.items() if old in given}
        back = _Product(not self.transposed).forward(operands, False)
        x, rows = (array.reshape(-1, array.shape[-1]) for array in (given["x"], grad))
        kernel = transposed_product(rows, x) if self.transposed else transposed_product(x, rows)
        # The compiler drops those that are not wanted.
        return {"x": back[0]["y"], "kernel": kernel, "bias": rows.sum(0)}

    def plain(self, given: Named) -> Named:
        kernel = given["kernel"].astype(jnp.float32)
        y = (given["x"] * given.get("x_scale", 1)) @ (kernel.T if self.transposed else kernel)
        return {"y": y * given.get("scale", 1) + given.get("bias", 0)}


def _matrix(site: _Site) -> StoredMatrix:
    layer, scope, (x,) = site.layer, site.scope, site.inputs
    if isinstance(layer, Dense):
        layer.kernel(scope, x)
    else:
        layer.embedding.table(scope)
    return as_stored(scope, "kernel" if isinstance(layer, Dense) else "embedding")


def _accepts(site: _Site) -> bool:
    """A large matrix. One in float32 needs many rows in training, and few in inference."""
    if not has_native_dtype(site):
        return False
    values = _matrix(site).values
    is_large = values.size > _SMALL_WEIGHTS and values.dtype in _STORED_DTYPES
    beats_xla = _rows(site) > _MANY_ROWS if site.scope.training else _rows(site) <= _FEW_ROWS
    return is_large and (beats_xla or values.dtype != jnp.float32)


def beats_fusing(site: _Site) -> bool:
    """Whether reading the matrix in place saves more than fusing the next layers would."""
    if site.scope.training:  # A widened copy would be kept for the gradient.
        return _accepts(site) and _matrix(site).values.dtype != jnp.float32
    return _accepts(site) and _rows(site) <= _MANY_ROWS


def _rows(site: _Site) -> int:
    return math.prod(site.inputs[0].shape[:-1])


def _run(site: _Site) -> Array:
    layer, (x,), (values, scale) = site.layer, site.inputs, _matrix(site)
    is_tied = isinstance(layer, TiedProjection)
    bias = layer.read_bias(site.scope) if isinstance(layer, Dense) else None
    scales = {}
    if scale is not None:  # A narrow table scales its features, which here are the inputs.
        scales["x_scale" if is_tied and scale.ndim == 1 else "scale"] = scale.ravel()
    return _Product(is_tied)(False, x=x, kernel=values, bias=bias, **scales)["y"]


KERNEL = native_kernel("native_stored_product", Chain((Dense, TiedProjection)), _run, _accepts)
