"""cuDNN's fused attention, which keeps no scores in memory."""

from typing import Literal

import jax
from jax import Array

from axonal.nn.kernels.gpu import cards
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.attention import Attention
from axonal.nn.scope import Scope

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"
_WIDEST_HEAD = 128


def _accepts(site: Site[Attention]) -> bool:
    """Half precision, and heads of a size that cuDNN has.

    Not with masks, which it takes only as a quadratic array, nor with a bias or a sliding window.
    Nor with dropout, for which it would draw other bits than the plain definition.
    """
    layer, scope, (query, key, value, *pairs) = site.layer, site.scope, site.inputs
    size, masked = query.shape[-1] // layer.heads, any(scope.mask(n) is not None for n in (1, 2))
    fits = size <= _WIDEST_HEAD and size % 8 == 0 and key.shape == value.shape and key.shape[1] > 1
    plain = not (
        masked or pairs or layer.slides(key.shape[1]) or (scope.training and layer.dropout)
    )
    return scope.dtype.itemsize == 2 and fits and plain and cards.are_ampere_or_later()


def _run(site: Site[Attention]) -> Array:
    def attend(scope: Scope, query: Array, key: Array, value: Array, *unused: object) -> Array:
        return jax.nn.dot_product_attention(
            jax.lax.collapse(query, 2, 4),
            key,
            value,
            scale=1.0,
            is_causal=site.layer.causal,
            implementation=IMPLEMENTATION,
        )

    return site.layer.run(site.scope, *site.inputs, attend=attend)


KERNEL = Kernel(
    "cudnn_attention", Chain(Attention), _run, _accepts, by_device=True, tried=True, repeats=False
)
