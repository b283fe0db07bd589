"""A large `Dense` or `TiedProjection` on a few rows, as in generating, with every core reading."""

import math

from jax import Array

from axonal.nn.kernels.kernel import Kernel, Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import in_float32
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.linear import Dense, TiedProjection

_MOST_ROWS, _SMALL_WEIGHTS = 8, 1 << 16

_Site = Site[Dense | TiedProjection]


def _matrix(site: _Site) -> Array:
    layer, scope, (x,) = site.layer, site.scope, site.inputs
    return layer.kernel(scope, x) if isinstance(layer, Dense) else layer.embedding.table(scope)


def _accepts(site: _Site) -> bool:
    few = in_float32(site) and math.prod(site.inputs[0].shape[:-1]) <= _MOST_ROWS
    return few and _matrix(site).size > _SMALL_WEIGHTS


def _run(site: _Site) -> Array:
    layer, (x,), kernel = site.layer, site.inputs, _matrix(site)
    routine = "few_rows" if isinstance(layer, Dense) else "few_rows_transposed"
    shape = *x.shape[:-1], kernel.size // x.shape[-1]
    flops = 2 * math.prod(shape) * x.shape[-1]
    y = library.call(routine, {"x": x, "kernel": kernel}, {"y": shape}, flops)["y"]
    return layer.add_bias(site.scope, y) if isinstance(layer, Dense) else y


KERNEL = Kernel(
    "native_few_rows",
    Chain((Dense, TiedProjection)),
    _run,
    _accepts,
    modes=("inference",),
    by_device=True,
    present=library.available,
)
