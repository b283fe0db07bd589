"""The projections of attention that read the same sequence, as one matrix product."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from axonal.nn.kernels.cpu import dense
from axonal.nn.kernels.cpu.barriers import barrier
from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.patterns import Fork
from axonal.nn.layers.attention import Attention, RotaryPositions
from axonal.nn.layers.linear import Dense


def _accepts(*sites: Site[Dense]) -> bool:
    """Layers of one dtype that all train or are all frozen, so that no gradient is wasted."""
    first, (x,) = sites[0], sites[0].inputs
    alike = len({(site.scope.dtype, site.frozen) for site in sites}) == 1
    return alike and dense.repays_copy(first.layer.kernel(first.scope, x), math.prod(x.shape[:-1]))


def _run(*sites: Site[Dense]) -> tuple[Array, ...]:
    (x,) = sites[0].inputs
    joined = jnp.concatenate([site.layer.kernel(site.scope, x) for site in sites], 1)
    ends = np.cumsum([site.layer.units for site in sites])
    parts = jnp.split(dense.affine(x, barrier(joined), None), ends[:-1], -1)
    return tuple(site.layer.add_bias(site.scope, y) for site, y in zip(sites, parts, strict=True))


KERNEL = Kernel(
    "query_key_value",
    Fork(Dense, into=Attention, through=RotaryPositions),
    _run,
    _accepts,
    by_device=True,
)
