"""The compiled routines: loading them, and calling one from a traced program."""

import ctypes
import functools
from collections.abc import Mapping
from importlib import util
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

_TARGET = "axonal"
INSTRUCTION_SETS = ("avx512", "avx2", "portable")

Shape = tuple[int, ...]
_Option = int | float | tuple[int, ...]


@functools.cache
def _load() -> ctypes.CDLL:
    spec = util.find_spec(f"{__package__}._routines")
    if spec is None or spec.origin is None:
        raise OSError("they were not built when Axonal was installed")
    library = ctypes.CDLL(spec.origin)
    library.axonal_choose.restype = ctypes.c_bool
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.axonal_handler), platform="cpu")
    return library


def choose(instruction_set: str) -> bool:
    """Run all programs in this instruction set from now on, if the processor has it."""
    return bool(_load().axonal_choose(instruction_set.encode()))


@functools.cache
def start() -> str:
    """Load the routines, and return the best instruction set. An `OSError` says why not."""
    return next(filter(choose, INSTRUCTION_SETS))


@functools.cache
def available() -> bool:
    """Whether the routines can run."""
    try:
        return bool(start())
    except OSError:
        return False


def is_call(equation: JaxprEqn) -> bool:
    """Whether an operation of a traced program runs a routine."""
    return equation.primitive.name == "ffi_call" and equation.params["target_name"] == _TARGET


def call(
    routine: str,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Shape | jax.ShapeDtypeStruct],
    flops: int,
    **options: _Option | None,
) -> dict[str, Array]:
    """Run a routine of `native/kernels/routines.h`, which takes its arrays and options by name.

    Args:
        outputs: The results to compute. A bare shape is float32.
        flops: The floating-point operations of the plain definition, for the training summary.
    """
    specs = [
        jax.ShapeDtypeStruct(spec, np.float32) if isinstance(spec, tuple) else spec
        for spec in outputs.values()
    ]
    positions = {name: position for position, name in enumerate([*inputs, *outputs])}
    given = {"flops": flops, **positions, **options}
    attributes = {name: _attribute(value) for name, value in given.items() if value is not None}
    run = jax.ffi.ffi_call(_TARGET, specs, vmap_method="sequential")
    results = run(*inputs.values(), routine=routine, **attributes)
    return dict(zip(outputs, results, strict=True))


def _attribute(value: _Option) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.int32)
    return np.int64(value) if isinstance(value, int) else np.float32(value)
