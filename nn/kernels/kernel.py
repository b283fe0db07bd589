"""What a kernel is: a faster way to compute one or more layers."""

import dataclasses
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.patterns import Pattern
from axonal.nn.layer import Layer
from axonal.nn.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from axonal.nn.scope import Scope

Mode = Literal["training", "inference"]
Arrays = Array | tuple[Array, ...]
L = TypeVar("L", bound=Layer, covariant=True)


@dataclasses.dataclass(frozen=True)
class Site(Generic[L]):
    """One layer call, as a kernel sees it.

    Attributes:
        inputs: Those that come from outside the kernel's layers, in the scope's dtype
            unless the kernel `widens` them.
    """

    layer: L
    scope: Scope
    inputs: tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A replacement for the `forward` of the layers that a pattern matches.

    Both functions take a `Site` for each matched call, in the pattern's order.

    Attributes:
        name: What traces and summaries call it.
        run: Gives the outputs that the layers' own definitions would, within rounding, except
            those that only another of these layers reads.
        accepts: Whether `run` covers these options, shapes and dtypes, and pays off for them.
        modes: The passes in which it is used.
        by_device: Whether each of several devices must be handed its own rows, since XLA cannot
            divide the kernel. It may get rows of zeros. Layers that mix rows, draw or update
            state then go without it.
        widens: Whether it takes and gives float32 in place of bfloat16. Its result is rounded
            only for a layer that reads bfloat16, and so not for the next such kernel or the loss.
        tried: Whether it is compared with the plain definition on first use.
        repeats: Whether it gives the same bits every time.
        present: Whether this installation has it.
    """

    name: str
    pattern: Pattern
    run: Callable[..., Arrays]
    accepts: Callable[..., bool] = lambda *sites: True
    modes: tuple[Mode, ...] = ("training", "inference")
    by_device: bool = False
    widens: bool = False
    tried: bool = False
    repeats: bool = True
    present: Callable[[], bool] = lambda: True


def scale_and_bias(
    site: Site[BatchNorm | LayerNorm | RMSNorm], channels: int
) -> tuple[Array, Array]:
    """A norm's parameters, with ones and zeros for those that it lacks."""
    layer, scope, shape = site.layer, site.scope, (channels,)
    scale = scope.param("scale", shape, "ones") if layer.use_scale else jnp.ones(shape, scope.dtype)
    bias = scope.param("bias", shape, "zeros") if layer.use_bias else jnp.zeros(shape, scope.dtype)
    return scale, bias
