"""A convolution on up to two axes with all that follows it, as one operation.

`y = pool(activation(normalise(convolve(x, kernel)) * scale + shift + residual))`, where all but
the convolution are optional. A dense layer is a convolution on no axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from axonal.nn.kernels.native import library
from axonal.nn.kernels.native.library import Shape
from axonal.nn.kernels.native.operation import Named, Operation
from axonal.nn.layers.convolution import convolve
from axonal.nn.layers.geometry import Geometry
from axonal.nn.layers.normalization import moments
from axonal.nn.layers.pooling import over_windows

# In the order of `Activation` in activations.h.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "tanh_gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}
_OUTPUT_SUFFICES = ("none", "relu", "relu6")


class SlidingWindows(NamedTuple):
    """A geometry on an input of some spatial sizes, and how many of its windows are computed."""

    geometry: Geometry
    sizes: Shape
    outputs: Shape

    @classmethod
    def all(cls, geometry: Geometry, sizes: Shape) -> "SlidingWindows":
        return cls(geometry, sizes, geometry.outputs(sizes))

    @property
    def numbers(self) -> tuple[int, ...]:
        """As `Plane::read` takes them. A missing axis is one pixel long."""
        window, strides, dilations, padding, _ = self.geometry
        before = (pads[0] for pads in padding)
        axes = zip(self.sizes, window, strides, dilations, before, self.outputs, strict=True)
        return sum(axes, ()) + (1, 1, 1, 1, 0, 1) * (2 - len(window))


POINT = SlidingWindows.all(Geometry((), (), (), (), 1), ())


@dataclasses.dataclass(frozen=True)
class Linear(Operation):
    """Takes `x`, `kernel` and perhaps `scale`, `shift` and `residual`, and gives `y`.

    Attributes:
        windows: With one group, or one for each channel and filter. Any axes of `x` before theirs
            count as images.
        epsilon: Asks for batch norm, which also gives `mean` and `variance`, without gradients.
    """

    windows: SlidingWindows = POINT
    activation: str = "none"
    epsilon: float | None = None
    pool: SlidingWindows | None = None

    def forward(self, given: Named, saves: bool) -> tuple[Named, Named]:
        z, y = self._shape(given, self.windows), self._shape(given, self.pool or self.windows)
        normalises = self.epsilon is not None
        outputs = {"y": y} | dict.fromkeys(["mean", "variance"] * normalises, y[-1:])
        extras: dict[str, Any] = {}
        if normalises or (saves and "scale" in given):
            extras["z"] = z
        elif saves and self.activation not in _OUTPUT_SUFFICES:
            extras["derivative"] = z  # The activation's, which shares most of its work.
        if normalises:
            extras["mean_remainder"] = y[-1:]
        if saves and self.pool:
            extras["choices"] = jax.ShapeDtypeStruct(y, np.uint8)
        results = self._call("linear", given, outputs | extras, 1)
        needs_y = self.activation != "none" and not {"z", "derivative"} & extras.keys()
        unused = [] if needs_y else ["y"]
        saved = {name: x for name, x in results.items() if saves and name not in unused}
        return {name: results[name] for name in outputs}, saved

    def backward(self, given: Named, saved: Named, grads: Named, wanted: Collection[str]) -> Named:
        passed = {"residual": grads["y"]} if self.activation == "none" and not self.pool else {}
        outputs = {f"by_{name}": given[name].shape for name in wanted if name not in passed}
        if not outputs:
            return passed
        inputs = given | saved | {"by_y": grads["y"]}
        products = ("x" in wanted) + ("kernel" in wanted)
        results = self._call("linear_backward", inputs, outputs, products)
        return passed | {name.removeprefix("by_"): grad for name, grad in results.items()}

    def plain(self, given: Named) -> Named:
        x, kernel, geometry = given["x"], given["kernel"], self.windows.geometry
        if self.windows == POINT:
            y = x @ kernel.reshape(kernel.shape[-2:])
        else:
            y = convolve(x, kernel.reshape(*geometry.window, *kernel.shape[-2:]), geometry)
            y = y[:, *map(slice, self.windows.outputs)]
        statistics: Named = {}
        if self.epsilon is not None:
            _, mean, variance = moments(y, tuple(range(y.ndim - 1)), None)
            y = (y - mean) * jax.lax.rsqrt(variance + self.epsilon)
            statistics = {"mean": mean.ravel(), "variance": variance.ravel()}
        for name, combine in ("scale", jax.lax.mul), ("shift", jax.lax.add):
            y = combine(y, jax.lax.broadcast_to_rank(given[name], y.ndim)) if name in given else y
        y = ACTIVATIONS[self.activation](y + given.get("residual", 0))
        y = over_windows(self.pool.geometry, -np.inf, jax.lax.max, y) if self.pool else y
        return {"y": y, **jax.lax.stop_gradient(statistics)}

    @staticmethod
    def _shape(given: Named, windows: SlidingWindows) -> Shape:
        images = given["x"].shape[: -1 - len(windows.sizes)]
        return *images, *windows.outputs, given["kernel"].shape[-1]

    def _call(self, routine: str, inputs: Named, outputs: dict[str, Any], products: int) -> Named:
        kernel, pixels = inputs["kernel"], math.prod(self._shape(inputs, self.windows)[:-1])
        steps = sum(name in inputs for name in ("scale", "shift", "residual"))
        steps += (self.activation != "none") + bool(self.pool) + 5 * (self.epsilon is not None)
        return library.call(
            routine,
            inputs,
            outputs,
            pixels * (2 * products * kernel.size + steps * kernel.shape[-1]),
            windows=self.windows.numbers,
            depthwise=self.windows.geometry.groups > 1,
            activation=list(ACTIVATIONS).index(self.activation),
            epsilon=self.epsilon,
            pool=self.pool.numbers if self.pool else None,
        )
