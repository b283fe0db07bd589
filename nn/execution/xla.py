"""What XLA is told about a traced program. Every compiled pass gets the same options."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
from jax.extend.core import Jaxpr

from axonal.nn.execution import marks
from axonal.nn.kernels.cpu import direct_convolution

State = TypeVar("State")
Data = TypeVar("Data")
Output = TypeVar("Output")
Options = dict[str, Any]

# Up to this size, waking a second core for an elementwise loop costs more than it saves.
_ONE_CORE_VALUES = 1 << 15


def repeating(platform: str) -> Options:
    """The options under which a platform's programs give the same bits every time."""
    # A GPU's atomic sums come in any order, and autotuning chooses among kernels by their times.
    options = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
    return options if platform == "gpu" else {}


def compiler_options(jaxpr: Jaxpr, platform: str, deterministic: bool = False) -> Options:
    """The options for this program. A CPU's affect speed only, and XLA ignores an unknown pass."""
    if platform != "cpu":
        return repeating(platform) if deterministic else {}
    # The first pass would remove the kernels' barriers before fusion, in JAX 0.10. The second
    # then fails on a tiny loop that holds a barrier.
    passes = ["cse_barrier_expander", "small-while-loop-hoisting"]
    results = (v.aval for equation in marks.equations(jaxpr) for v in equation.outvars)
    if all(math.prod(getattr(value, "shape", ())) <= _ONE_CORE_VALUES for value in results):
        passes.append("cpu-parallel-task-assigner")
    # The width is an upper bound: a processor without such vectors uses its widest.
    return {"xla_disable_hlo_passes": ",".join(passes), "xla_cpu_prefer_vector_width": 512}


def slow_in_loops(jaxpr: Jaxpr) -> bool:
    """Whether a program holds a plain convolution, whose gradient a CPU runs slowly in a loop."""
    found = (e for e in marks.equations(jaxpr) if e.primitive.name == "conv_general_dilated")
    return any(direct_convolution.SCOPE not in marks.scopes(equation) for equation in found)


class Compiled(Generic[State, Data, Output]):
    """`jax.jit` of `function(state, data)`, with the compiler options for the data's shapes.

    Attributes:
        inline: The same without options, to trace it or to call it within another trace.
    """

    def __init__(
        self, function: Callable[[State, Data], Output], platform: str, deterministic: bool = False
    ) -> None:
        self.inline = jax.jit(function, inline=True)
        self._target = platform, deterministic
        self._by_form: dict[Hashable, jax.stages.Wrapped] = {}
        self._by_options = functools.cache(
            lambda options: jax.jit(self.inline, compiler_options=dict(options))
        )

    def __call__(self, state: State, data: Data) -> Output:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            result: Output = self.inline(state, data)
            return result
        result = self._jitted(state, data)(state, data)
        return result

    def executable(self, state: State, data: Data) -> Callable[[State, Data], Output]:
        """The program compiled under this thread's JAX settings, for other threads to call."""
        compiled: Callable[[State, Data], Output] = (
            self._jitted(state, data).lower(state, data).compile()
        )
        return compiled

    def _jitted(self, state: State, data: Data) -> jax.stages.Wrapped:
        leaves, structure = jax.tree.flatten(data)
        form = structure, *(leaf.shape for leaf in leaves)
        if form not in self._by_form:
            options = compiler_options(self.inline.trace(state, data).jaxpr.jaxpr, *self._target)
            self._by_form[form] = self._by_options(tuple(options.items()))
        return self._by_form[form]
