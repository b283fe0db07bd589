"""The precision policy: the one place that decides every floating dtype."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from axonal.core.errors import ConfigError, PrecisionError, lookup
from axonal.core.hardware import forking

DType = np.dtype[Any]
T = TypeVar("T")

_FLOATS: dict[str, DType] = {
    name: jnp.dtype(name) for name in ("float16", "bfloat16", "float32", "float64")
}
_ROLES = ("params", "compute", "output", "optimizer")
_OPTIONS = ("pinned", "tensorfloat32", "widened")
_PRESETS = {
    "float32": ("float32", "float32", "float32", "float32"),
    "tensorfloat32": ("float32", "float32", "float32", "float32"),
    "float64": ("float64", "float64", "float64", "float64"),
    "mixed_bfloat16": ("float32", "bfloat16", "float32", "float32"),
    "mixed_float16": ("float32", "float16", "float32", "float32"),
    "bfloat16": ("bfloat16", "bfloat16", "float32", "float32"),
}


def is_float(dtype: DTypeLike) -> bool:
    """Whether a dtype is floating, bfloat16 included."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _float(role: str, value: DTypeLike) -> DType:
    try:
        name = value if isinstance(value, str) else jnp.dtype(value).name
    except TypeError:
        name = repr(value)
    return lookup(f"{role} dtype", None if value is None else name, _FLOATS)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Precision:
    """The dtypes of a model and of its training.

    Attributes:
        params: The dtype in which parameters are stored. Updates to half-precision
            parameters are rounded stochastically.
        compute: The dtype in which layers compute. float16 turns on dynamic loss scaling.
        output: The dtype of the model's outputs.
        optimizer: The dtype of the optimizer's per-parameter state.
        pinned: Names or glob patterns of layers and blocks that compute in the `full` dtype.
        tensorfloat32: Whether layers' float32 products may round their operands to 10 bits on a
            GPU, which is much faster. Otherwise they are float32 on every device.
        widened: Names or glob patterns of layers and blocks whose parameters are stored in the
            `full` dtype, such as those that train beside a frozen base in bfloat16.
    """

    params: DType
    compute: DType
    output: DType
    optimizer: DType
    pinned: tuple[str, ...]
    tensorfloat32: bool
    widened: tuple[str, ...]

    def __init__(
        self,
        params: DTypeLike,
        compute: DTypeLike,
        output: DTypeLike,
        optimizer: DTypeLike,
        *,
        pinned: str | Iterable[str] = (),
        tensorfloat32: bool = False,
        widened: str | Iterable[str] = (),
    ) -> None:
        for role, value in zip(_ROLES, (params, compute, output, optimizer), strict=True):
            object.__setattr__(self, role, _float(role, value))
        for option, layers in ("pinned", pinned), ("widened", widened):
            object.__setattr__(self, option, (layers,) if isinstance(layers, str) else (*layers,))
        object.__setattr__(self, "tensorfloat32", bool(tensorfloat32))
        if tensorfloat32 and self.compute != np.float32:
            raise ConfigError(f"tensorfloat32 needs compute='float32', not {self.compute.name!r}.")

    @staticmethod
    def of(policy: "str | Precision") -> "Precision":
        """The preset of that name, or the policy itself."""
        if isinstance(policy, Precision):
            return policy
        if not isinstance(policy, str):
            raise ConfigError(
                f"precision is a preset's name, such as 'float32', or an nn.Precision; "
                f"got {policy!r}."
            )
        dtypes = lookup("precision", policy, _PRESETS)
        return Precision(*dtypes, tensorfloat32=policy == "tensorfloat32")

    def pin(self, *layers: str) -> "Precision":
        """The same policy with these layers or blocks computing in the `full` dtype."""
        return dataclasses.replace(self, pinned=self.pinned + layers)

    def widen(self, *layers: str) -> "Precision":
        """The same policy with these layers' or blocks' parameters stored in the `full` dtype."""
        return dataclasses.replace(self, widened=self.widened + layers)

    @cached_property
    def name(self) -> str:
        """The preset's name, or the four dtypes of a custom policy."""
        dtypes = tuple(getattr(self, role).name for role in _ROLES)
        name = next((name for name, of in _PRESETS.items() if of == dtypes), "/".join(dtypes))
        if not self.tensorfloat32:
            return name
        return "tensorfloat32" if name == "float32" else f"{name} with tensorfloat32"

    @cached_property
    def full(self) -> DType:
        """The dtype of inputs, losses and statistics: float64 if any role is, else float32."""
        wide = any(getattr(self, role).itemsize == 8 for role in _ROLES)
        return _FLOATS["float64" if wide else "float32"]

    def scope(self) -> AbstractContextManager[object]:
        """JAX's 64-bit mode as this policy needs it, for the current thread.

        Wrap your own `jit`, `grad` or `vmap` of a model in `with model.precision.scope():`.
        """
        forking.refuse_in_forked_child()  # Everything that computes enters this scope first.
        wide = self.full.itemsize == 8
        return contextlib.nullcontext() if _x64() == wide else jax.enable_x64(wide)

    def products(self, dtype: DType | None = None) -> AbstractContextManager[object]:
        """The precision of the products that are traced meanwhile, whatever JAX's own setting.

        Args:
            dtype: That of a layer which is not pinned. Without it, products are exact.
        """
        rough = self.tensorfloat32 and dtype == np.float32
        half = dtype is not None and dtype.itemsize == 2  # Its products lose nothing more.
        setting = "default" if half else "high" if rough else "highest"
        context: AbstractContextManager[object] = jax.default_matmul_precision(setting)
        return context

    def __repr__(self) -> str:
        given = {role: getattr(self, role).name for role in _ROLES}
        given |= {name: value for name in _OPTIONS if (value := getattr(self, name))}
        return f"Precision({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def with_layers(policy: Precision, change: Callable[[tuple[str, ...]], Iterable[str]]) -> Precision:
    """A policy with `change` made to its pinned layers, and to its widened ones."""
    pinned, widened = tuple(change(policy.pinned)), tuple(change(policy.widened))
    return dataclasses.replace(policy, pinned=pinned, widened=widened)


def _x64() -> bool:
    return bool(jax.enable_x64.value)


def is_traced(tree: object) -> bool:
    """Whether a pytree holds values that a JAX transformation is tracing."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_compiling() -> bool:
    """Whether this runs inside a `jit`, `scan` or the like, even if on concrete arguments."""
    return isinstance(jax.lax.full((), 0), jax.core.Tracer)


def entering(precision: Precision, arguments: object) -> AbstractContextManager[object]:
    """The scope for a pure function that users may call from their own transformations.

    64-bit mode cannot be switched safely once a trace has begun, and by then JAX has already
    narrowed the arguments, so a float64 policy refuses instead.
    """
    if not is_traced(arguments):
        return precision.scope()
    if precision.full.itemsize == 8 and not _x64():
        raise PrecisionError(
            f"a {precision.name} model was traced with JAX's 64-bit mode off, which would "
            "compute it in float32.\n"
            "Call your jit, grad or vmap inside `with model.precision.scope():`."
        )
    return contextlib.nullcontext()


def cast_floats(tree: T, dtype: DType) -> T:
    """Cast the floating leaves of a pytree and leave the others."""
    cast: T = jax.tree.map(lambda x: x.astype(dtype) if is_float(x.dtype) else x, tree)
    return cast


def short_name(dtype: DType) -> str:
    """`f32`, `bf16`, `i32`, `u8` or `bool`."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
