"""An LSTM or a GRU over the whole sequence, in which each core keeps its own rows."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from axonal.nn.kernels.kernel import Arrays, Kernel, Site
from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.linear import Linear
from axonal.nn.kernels.native.operation import Named, Operation, has_native_dtype
from axonal.nn.kernels.patterns import Chain
from axonal.nn.layers.recurrent import GRU, LSTM, Carry
from axonal.nn.scope import Scope

# A layer's routine, and the values that it keeps for each unit and step.
_CELLS = {LSTM: ("lstm", 6), GRU: ("gru", 4)}


@dataclasses.dataclass(frozen=True)
class _Recur(Operation):
    """Takes `x`, the layer's parameters, `h`, `c` and perhaps `real`, all with the batch first.

    It gives `last_h`, `last_c` and, if the layer returns sequences, `y`. A GRU ignores `c`,
    and its `recurrent_bias` starts with zeros for the two gates that have none.
    """

    layer: LSTM | GRU

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        (routine, kept), units = _CELLS[type(self.layer)], self.layer.units
        steps = given["x"].shape[:2]
        outputs = dict.fromkeys(("last_h", "last_c"), given["h"].shape)
        outputs |= {"y": (*steps, units)} if self.layer.return_sequences else {}
        extras = {"old_h": (*steps, units), "kept": (*steps, kept, units)} if saves else {}
        flops = self._flops(given, given["kernel"].size)
        results = library.call(routine, given, outputs | extras, flops, reverse=self.layer.reverse)
        return {name: results[name] for name in outputs}, {name: results[name] for name in extras}

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        routine, gates = _CELLS[type(self.layer)][0], given["kernel"].shape[1]
        shares = ("by_input", "by_state") if isinstance(self.layer, GRU) else ("by_input",)
        outputs = dict.fromkeys(shares, (*given["x"].shape[:2], gates))
        outputs |= dict.fromkeys(("by_h", "by_c"), given["h"].shape)
        inputs = given | saved | {f"by_{name}": grad for name, grad in grads.items()}
        results = library.call(
            f"{routine}_backward", inputs, outputs, self._flops(given), reverse=self.layer.reverse
        )
        arrays, names = given | saved, ("old_h", "recurrent_kernel", "recurrent_bias")
        return (
            {"h": results["by_h"], "c": results["by_c"]}
            | _through_product(arrays, ("x", "kernel", "bias"), results["by_input"], wanted)
            | _through_product(arrays, names, results[shares[-1]], wanted)
        )

    def plain(self, given: Named) -> Named:
        layer, names = self.layer, self.layer.state_names
        weights = [given[name] for name in ("recurrent_kernel", "recurrent_bias") if name in given]
        gates = layer.project(given["x"].swapaxes(0, 1), given["kernel"])
        gates = gates + given["bias"][None, None] if "bias" in given else gates
        mask = given["real"].T[..., None] > 0 if "real" in given else None
        weights[1:] = [bias[None, -layer.units :] for bias in weights[1:]]
        carry, y = layer.loop(gates, tuple(given[name] for name in names), mask, weights)
        outputs = {"last_h": carry[0], "last_c": carry[1] if "c" in names else 0 * given["c"]}
        return outputs | ({"y": y.swapaxes(0, 1)} if layer.return_sequences else {})

    def _flops(self, given: Named, weights: int = 0) -> int:
        recurrent = given["recurrent_kernel"]
        each = 2 * (weights + recurrent.size) + 6 * recurrent.shape[1]
        return math.prod(given["x"].shape[:2]) * each


def _through_product(
    arrays: Named, names: tuple[str, str, str], grad: Array, wanted: Collection[str]
) -> Named:
    """The wanted gradients of the input, kernel and bias that have these names."""
    roles = {
        role: name
        for role, name in zip(("x", "kernel", "shift"), names, strict=True)
        if name in arrays
    }
    given = {role: arrays[name] for role, name in roles.items()}
    asked = [role for role, name in roles.items() if name in wanted]
    results = Linear().backward(given, {}, {"y": grad}, asked)
    return {roles[role]: results[role] for role in asked}


def _run(site: Site[LSTM | GRU]) -> Arrays:
    layer = site.layer

    def recur(scope: Scope, x: Array, carry: Carry, mask: Array | None) -> tuple[Carry, Array]:
        (kernel, bias), (recurrent, *rest) = (
            layer.input_weights(scope, x),
            layer.cell_weights(scope, 3),
        )
        real = None if mask is None else jnp.broadcast_to(mask[..., 0], x.shape[:2])
        results = _Recur(layer)(
            x=x.swapaxes(0, 1),
            real=None if real is None else real.T.astype(x.dtype),
            kernel=kernel,
            bias=bias,
            recurrent_kernel=recurrent,
            recurrent_bias=jnp.pad(rest[0][0], (2 * layer.units, 0)) if rest else None,
            h=carry[0],
            c=carry[1] if len(carry) > 1 else jax.lax.full_like(carry[0], 0),
        )
        results = {name: y.astype(x.dtype) for name, y in results.items()}
        last = (results["last_h"], results["last_c"])[: len(carry)]
        return last, results["y"].swapaxes(0, 1) if layer.return_sequences else last[0]

    return layer.run(site.scope, site.inputs[0], site.inputs[1:], recur)


KERNEL = Kernel(
    "native_recurrence",
    Chain(tuple(_CELLS)),
    _run,
    has_native_dtype,
    by_device=True,
    present=library.available,
)
