"""Reading a traced step: which layer each operation belongs to, and what it does."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from axonal.nn.execution import marks
from axonal.nn.kernels.native import library
from axonal.nn.precision import DType, is_float

LOSS, OPTIMIZER = "(loss)", "(optimizer)"
"""The owners of the operations outside the layers. Metrics count with the loss."""

CAST = "convert_element_type"
PRODUCTS = frozenset(("dot_general", "conv_general_dilated", "ragged_dot_general"))
# These only move values, so they neither round nor count as FLOPs.
MOVES = frozenset(
    (
        *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "copy"),
        *("concatenate", "stack", "unstack", "split", "slice", "dynamic_slice", "gather"),
        *("dynamic_update_slice", "scatter", "select_n", "stop_gradient", "empty", "empty2"),
        *("sharding_constraint", "device_put", "optimization_barrier", "name", "sort"),
    )
)


class OpSite(NamedTuple):
    """Where an operation runs: in a layer, `LOSS` or `OPTIMIZER`, and forward or backward.

    Attributes:
        others: The further layers whose work it does, in a kernel that covers several.
    """

    owner: str = LOSS
    backward: bool = False
    others: tuple[str, ...] = ()

    def of(self, equation: JaxprEqn, layers: Collection[str]) -> "OpSite":
        """The site of an equation in a jaxpr that runs at this site."""
        outside = marks.outside_layers(equation)
        site = self._replace(backward=self.backward or "transpose" in outside)
        if self.owner in layers:
            return site
        if named := [name for name in marks.read(equation).layers if name in layers]:
            return site._replace(owner=named[0], others=tuple(named[1:]))
        if "objective" in outside:
            return site._replace(owner=LOSS)
        return site._replace(owner=OPTIMIZER) if "optimizer" in outside else site

    def by_layer(self) -> list["OpSite"]:
        """A site for each layer that has a share in this one."""
        return [OpSite(owner, self.backward) for owner in (self.owner, *self.others)]


def sub_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs that an equation calls: a loop's body, a branch, a jitted function."""
    return list(core.jaxprs_in_params(equation.params))


def spec(variable: Var | Literal) -> ShapedArray:
    """The shape and dtype of a variable that is an array."""
    assert isinstance(variable.aval, ShapedArray)
    return variable.aval


def float_dtypes(variables: Iterable[Var | Literal]) -> list[DType]:
    """The dtypes of those variables that are floating."""
    dtypes = (getattr(variable.aval, "dtype", None) for variable in variables)
    return [dtype for dtype in dtypes if dtype is not None and is_float(dtype)]


def flops(
    jaxpr: Jaxpr,
    layers: Collection[str],
    outer: OpSite = OpSite(),  # noqa: B008
) -> Iterator[tuple[OpSite, int]]:
    """The floating-point operations of each equation.

    A scan's body counts once for each iteration, which the compiler's own estimate omits. Every
    branch of a condition counts, and a `while` loop counts once.
    """
    for equation in jaxpr.eqns:
        site, name = outer.of(equation, layers), equation.primitive.name
        if name.startswith(("scatter", "reduce", "select_and")) or not sub_jaxprs(equation):
            if name not in MOVES and name != CAST and float_dtypes(equation.outvars):
                yield site, _count(equation)
            continue
        iterations = equation.params["length"] if name == "scan" else 1
        for body in sub_jaxprs(equation):
            for inner_site, count in flops(body, layers, site):
                yield inner_site, iterations * count


def _count(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    shapes = [spec(variable).shape for variable in equation.invars]
    size: int = math.prod(spec(equation.outvars[0]).shape)
    if library.is_call(equation):
        return int(dict(params["attributes"])["flops"])
    if name == "dot_general":
        return int(2 * size * math.prod(shapes[0][a] for a in params["dimension_numbers"][0][0]))
    if name == "conv_general_dilated":
        taps = math.prod(shapes[1]) // shapes[1][params["dimension_numbers"].rhs_spec[0]]
        # The zeros between dilated inputs take no work.
        return int(2 * size * taps // math.prod(params["lhs_dilation"]))
    if name.startswith("reduce_window"):
        return int(size * math.prod(params["window_dimensions"]))
    if name.startswith("scatter"):
        return int(math.prod(shapes[-1]))
    return max([size, *map(math.prod, shapes)])
