"""How far two computations of the same values may differ by rounding alone."""

import jax
import numpy as np

from axonal.nn.precision import DType, Precision

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}
"""How far two runs' outputs may differ, as `difference` measures it, by compute dtype."""

GRADIENT_FACTOR = 4
"""Gradients pass through each layer twice and add up over rows, so they get this much more."""


def rounding(precision: Precision, platform: str) -> DType:
    """The dtype whose digits a policy keeps on a platform. TensorFloat-32 has those of float16."""
    rough = precision.tensorfloat32 and platform != "cpu"
    return np.dtype(np.float16) if rough else precision.compute


def tolerance(dtype: DType, *, gradients: bool = False) -> float:
    """The `difference` that rounding explains between two runs in this compute dtype."""
    return TOLERANCES[dtype.name] * (GRADIENT_FACTOR if gradients else 1)


def difference(actual: object, expected: object, floor: float = 0.0) -> float:
    """The largest difference between two pytrees, relative to the largest expected magnitude.

    It is infinite where they differ in shape or in which values are not finite. `floor` is the
    least magnitude to divide by, for values that are mere rounding noise around zero.
    """
    gap, scale = 0.0, floor
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        finite = np.isfinite(b)
        if a.shape != b.shape or not np.isfinite(a[finite]).all():
            return np.inf
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return np.inf
        gap = max(gap, np.abs(a[finite] - b[finite]).max(initial=0))
        scale = max(scale, np.abs(b[finite]).max(initial=0))
    return float(gap / scale) if scale else np.inf if gap else 0.0
