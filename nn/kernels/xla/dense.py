"""`Dense` as plain matrix products, forward and backward."""

import jax
from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.kernels.xla.barriers import transposed
from axonal.nn.layers.linear import Dense

_SMALL = 1 << 13


def stays_on_one_core(x: Array, kernel: Array) -> bool:
    """Whether the product and its gradients are too small for XLA to wake a thread."""
    return x.size <= _SMALL and x.size * kernel.shape[-1] < 64 * _SMALL


def _accepts(site: Site[Dense]) -> bool:
    """More than one row. With one, XLA fuses the weights' gradient into their update."""
    (x,) = site.inputs
    return x.size > x.shape[-1]


def _run(site: Site[Dense]) -> Array:
    """The leading axes are joined, so that no gradient needs a transpose."""
    layer, scope, (x,) = site.layer, site.scope, site.inputs
    y = _product(x.reshape(-1, x.shape[-1]), layer.kernel(scope, x))
    return layer.add_bias(scope, y).reshape(*x.shape[:-1], layer.units)


KERNEL = Kernel("dense", Chain(Dense), _run, _accepts, by_device=True)


def transposed_product(a: Array, b: Array) -> Array:
    """`a.T @ b`.

    XLA gives a product with a transposed left side to a library that wakes its threads even for
    small work, so a small `a` is transposed first. That library is also up to twice as fast with
    the narrower matrix on the left, so a long sum is computed as `(b.T @ a).T` if `b` is narrower.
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
