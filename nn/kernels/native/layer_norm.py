"""Layer norm and RMS norm over the last axis."""

import dataclasses
from collections.abc import Collection

import jax
from jax import Array

from axonal.nn.kernels.kernel import Site, scale_and_bias
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.operation import Named, Operation, has_native_dtype, native_kernel
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.normalization import LayerNorm, RMSNorm, normalize


@dataclasses.dataclass(frozen=True)
class _RowNorm(Operation):
    """Takes `x`, `scale` and `shift`, and gives `y`."""

    epsilon: float
    centres: bool

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        x = given["x"]
        rows = (x.size // x.shape[-1],)
        outputs = {"y": x.shape, "mean": rows, "mean_remainder": rows, "inverse_deviation": rows}
        results = library.call("layer_norm", given, outputs, 7 * x.size, **vars(self))
        return {"y": results.pop("y")}, results

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        inputs, flops = given | saved | {"by_y": grads["y"]}, 12 * given["x"].size
        outputs = {f"by_{name}": given[name].shape for name in wanted}
        results = library.call("layer_norm_backward", inputs, outputs, flops, **vars(self))
        return dict(zip(wanted, results.values(), strict=True))

    def plain(self, given: Named) -> Named:
        unit = normalize(given["x"], (given["x"].ndim - 1,), None, self.epsilon, self.centres)
        scale, shift = (jax.lax.broadcast_to_rank(given[n], unit.ndim) for n in ("scale", "shift"))
        return {"y": unit * scale + shift}


def _accepts(site: Site[LayerNorm | RMSNorm]) -> bool:
    """The last axis, without a mask on it."""
    mask = site.scope.mask()
    return (
        has_native_dtype(site) and site.layer.axis == -1 and (mask is None or mask.shape[-1] == 1)
    )


def _run(site: Site[LayerNorm | RMSNorm]) -> Array:
    (x,), operation = site.inputs, _RowNorm(float(site.layer.epsilon), site.layer.centres)
    scale, shift = scale_and_bias(site, x.shape[-1])
    return operation(x=x, scale=scale, shift=shift)["y"]


KERNEL = native_kernel("native_layer_norm", Chain((LayerNorm, RMSNorm)), _run, _accepts)
