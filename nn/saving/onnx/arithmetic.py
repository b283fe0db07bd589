"""Rules for what is computed element by element, and for reductions along axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from axonal.nn.saving.onnx.builder import Value
from axonal.nn.saving.onnx.translator import Rule, Translator, Unsupported

_SAME_NAME = """abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log mul neg
    pow sign sin sinh sqrt tan tanh"""
_COMPARISONS = {"eq": "Equal", "lt": "Less", "gt": "Greater"}
_COMPARISONS |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}
# ONNX Runtime has no float64 kernel for these, and would not open the file.
_ONLY_FLOAT32 = "Acos Acosh Asin Asinh Atan Atanh Cosh Erf Sinh Tan Conv ConvTranspose AveragePool"


def require_kernel(op: str, x: Value) -> None:
    if x.dtype == np.float64 and op in _ONLY_FLOAT32.split():
        raise Unsupported(f"{op} in float64")


def _plain(op: str, **attributes: Any) -> Rule:
    def rule(t: Translator, equation: JaxprEqn, *inputs: Value) -> str:
        require_kernel(op, inputs[0])
        result = equation.outvars[0]
        if equation.params.get("out_dtype"):
            raise Unsupported("a product into another type")
        return t.narrow(t.op(op, *map(t.wide, inputs), **attributes), result)

    return rule


def _compare(op: str) -> Rule:
    return lambda t, equation, a, b: t.op(op, t.wide(a), t.wide(b))


def _logic(op: str) -> Rule:
    return lambda t, equation, *xs: t.op(op if xs[0].dtype == bool else f"Bitwise{op}", *xs)


def _decomposed(function: Callable[..., Any]) -> Rule:
    """A rule that rewrites a primitive in simpler ones. `function` also gets its parameters."""
    return lambda t, equation, *xs: t.call(functools.partial(function, **equation.params), *xs)


def _sub(t: Translator, equation: JaxprEqn, a: Value, b: Value) -> Any:
    if b.fixed and not a.fixed and a.dtype.kind == "f":
        # Runtimes fold a sum into the convolution before it, but no difference.
        return t.call(lambda a, b: lax.add(a, -b), a, b)
    return _plain("Sub")(t, equation, a, b)


def _max(t: Translator, equation: JaxprEqn, a: Value, b: Value) -> Any:
    if a.dtype == np.float32 and 0 in (a.scalar, b.scalar):
        return t.op("Relu", a if b.scalar == 0 else b)
    return _plain("Max")(t, equation, a, b)


def _select(t: Translator, equation: JaxprEqn, selector: Value, *cases: Value) -> str:
    result = t.wide(cases[0]).name
    for i, case in enumerate(cases[1:], 1):
        number = np.array(i, np.int32)
        chosen = selector if selector.dtype == bool else t.op("Equal", t.wide(selector), number)
        result = t.op("Where", chosen, t.wide(case), result)
    return t.narrow(result, cases[0])


def _convert(t: Translator, equation: JaxprEqn, x: Value) -> Value:
    dtype = np.dtype(equation.params["new_dtype"])
    return x._replace(name=t.cast(x, dtype), dtype=dtype, scalar=0 if x.scalar == 0 else None)


def _round(t: Translator, equation: JaxprEqn, x: Value) -> Any:
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _plain("Round")(t, equation, x)
    return t.call(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    """By Veltkamp's splitting, which may round a tie the other way."""
    info = jnp.finfo(x.dtype)
    if exponent_bits < info.nexp:
        raise Unsupported("reduce_precision to fewer exponent bits")
    scaled: Array = x * (2.0 ** max(info.nmant - mantissa_bits, 0) + 1)
    return x if mantissa_bits >= info.nmant else scaled - (scaled - x)


def _integer_pow(x: Array, y: int) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return power if y >= 0 else 1 / power


def _log1p(x: Array, **_: Any) -> Array:
    return jnp.where(jnp.abs(x) < _series_bound(x), x - x * x * (1 / 2 - x / 3), jnp.log(1 + x))


def _expm1(x: Array, **_: Any) -> Array:
    return jnp.where(jnp.abs(x) < _series_bound(x), x + x * x * (1 / 2 + x / 6), jnp.exp(x) - 1)


def _series_bound(x: Array) -> float:
    """Below this, three terms of the Taylor series are more exact than the direct formula."""
    return float(jnp.finfo(x.dtype).eps ** 0.25)


def _atan2(y: Array, x: Array) -> Array:
    half_turn = jnp.where(y < 0, -np.pi, np.pi)
    angle = jnp.arctan(y / jnp.where(x == 0, 1, x)) + jnp.where(x < 0, half_turn, 0)
    return jnp.where(x == 0, jnp.sign(y) * (np.pi / 2), angle)


def _reduce(op: str) -> Rule:
    def rule(t: Translator, equation: JaxprEqn, x: Value) -> str | Value:
        if not (axes := equation.params["axes"]):
            return x
        if equation.primitive.name in ("reduce_and", "reduce_or") and x.dtype != bool:
            raise Unsupported("a bitwise reduction")
        return t.narrow(t.op(op, t.wide(x), t.sizes(axes), keepdims=0), x)

    return rule


def _arg_reduce(op: str) -> Rule:
    def rule(t: Translator, equation: JaxprEqn, x: Value) -> str:
        index = t.op(op, t.wide(x), axis=int(equation.params["axes"][0]), keepdims=0)
        return t.cast(index, equation.params["index_dtype"])

    return rule


def _cumsum(t: Translator, equation: JaxprEqn, x: Value) -> str:
    axis, reverse = np.array(equation.params["axis"], np.int64), int(equation.params["reverse"])
    return t.narrow(t.op("CumSum", t.wide(x), axis, reverse=reverse), x)


def _cumulative(combine: Callable[[Array, Array], Array]) -> Rule:
    def running(x: Array, axis: int, reverse: bool) -> Array:
        def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
            total = jnp.where(carry[0], combine(carry[1], row), row)
            return (jnp.array(True), total), total

        rows = jnp.moveaxis(x, axis, 0)
        start = jnp.array(False), jnp.zeros(rows.shape[1:], x.dtype)
        return jnp.moveaxis(lax.scan(step, start, rows, reverse=reverse)[1], 0, axis)

    return _decomposed(running)


RULES: dict[str, Rule] = {
    **{name: _plain(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _compare(op) for name, op in _COMPARISONS.items()},
    **{name: _logic(name.capitalize()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{n}": _reduce(f"Reduce{n.capitalize()}") for n in ("sum", "max", "min", "prod")},
    "reduce_and": _reduce("ReduceMin"),
    "reduce_or": _reduce("ReduceMax"),
    "argmax": _arg_reduce("ArgMax"),
    "argmin": _arg_reduce("ArgMin"),
    "cumsum": _cumsum,
    "cumprod": _cumulative(jnp.multiply),
    "cummax": _cumulative(jnp.maximum),
    "cummin": _cumulative(jnp.minimum),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "add_any": _plain("Add"),
    "sub": _sub,
    "max": _max,
    "min": _plain("Min"),
    "rem": _plain("Mod", fmod=1),
    "logistic": _plain("Sigmoid"),
    "select_n": _select,
    "convert_element_type": _convert,
    "round": _round,
    "reduce_precision": _decomposed(_reduce_precision),
    "ne": _decomposed(lambda a, b: ~lax.eq(a, b)),
    # These put NaN last, as in sorting.
    "lt_to": _decomposed(lambda a, b: (a < b) | ((a == a) & (b != b))),
    "le_to": _decomposed(lambda a, b: (a <= b) | (b != b)),
    "is_finite": _decomposed(lambda x: jnp.abs(x) < np.inf),
    "clamp": _decomposed(lambda low, x, high: jnp.minimum(jnp.maximum(low, x), high)),
    "square": _decomposed(lambda x: x * x),
    "integer_pow": _decomposed(_integer_pow),
    "rsqrt": _decomposed(lambda x, **_: 1 / jnp.sqrt(x)),
    "cbrt": _decomposed(lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3)),
    "exp2": _decomposed(lambda x, **_: jnp.exp(x * float(np.log(2)))),
    "erfc": _decomposed(lambda x, **_: 1 - lax.erf(x)),
    "log1p": _decomposed(_log1p),
    "expm1": _decomposed(_expm1),
    "atan2": _decomposed(_atan2),
}
