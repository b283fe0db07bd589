"""`Dense` as plain matrix products, forward and backward."""

import jax
from jax import Array

from axonal.nn.kernels.cpu.barriers import transposed
from axonal.nn.layers.linear import Dense
from axonal.nn.scope import Scope

_SMALL = 1 << 13


def dense(layer: Dense, scope: Scope, x: Array) -> Array | None:
    """`Dense.forward`, with the leading axes joined so that no gradient needs a large transpose."""
    if x.size == x.shape[-1]:
        return None  # With one row, XLA folds the kernel's gradient into the update.
    y = _product(x.reshape(-1, x.shape[-1]), layer.kernel(scope, x))
    return layer.add_bias(scope, y).reshape(*x.shape[:-1], layer.units)


def transposed_product(a: Array, b: Array) -> Array:
    """`a.T @ b`.

    XLA hands a transposed left side to a library that wakes threads even for a small product, so
    a small matrix is transposed first. That library is also up to twice as fast with the narrower
    matrix on the left, which repays transposing the result of a long sum.
    """
    if a.size <= _SMALL and min(a.shape[1], b.shape[1]) > 1:
        return transposed(a) @ b
    if len(a) > a.shape[1] > b.shape[1]:
        return transposed(transposed_product(b, a))
    return jax.lax.dot_general(a, b, (((0,), (0,)), ((), ())))


@jax.custom_vjp
def _product(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return grad @ kernel.T, transposed_product(x, grad)


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
