"""Optimizers by name, and the few of Optax's that need more than gradients."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from axonal.errors import ConfigError, lookup
from axonal.nn.weights import Tree

# The default learning rate of each name.
_RATES = dict.fromkeys(
    ("adam", "adamw", "adamax", "adabelief", "nadam", "radam", "lamb", "rmsprop", "yogi"), 1e-3
) | {"sgd": 1e-2, "adagrad": 1e-2, "adadelta": 1.0, "adafactor": 1e-2, "lion": 1e-4}


def resolve(optimizer: str | optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The transformation that a name stands for, able to take the loss as extra arguments."""
    if isinstance(optimizer, str):
        rate = lookup("optimizer", optimizer, _RATES)
        optimizer = getattr(optax, optimizer)(rate)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        name = getattr(optimizer, "__name__", None)
        fix = f"Call it: optax.{name}(1e-3)." if name else "For example, optax.adam(1e-3)."
        raise ConfigError(
            f"optimizer is a name or an Optax transformation, not {optimizer!r}. {fix}"
        )
    if getattr(optimizer.init, "__qualname__", "").startswith("lookahead."):
        return _with_slow_weights(optimizer)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    return optax.GradientTransformationExtraArgs(optimizer.init, _offering(optimizer.update))


def _offering(update: Callable[..., Any]) -> Callable[..., Any]:
    """`update`, given only those extra arguments that it takes.

    A wrapper such as `optax.chain` hides its parts' signatures, so the only way to know is to try.
    This happens while tracing, and costs a step nothing.
    """

    def offered(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        try:
            return update(grads, state, params, **extra)
        except TypeError as error:
            refused = extra.keys() & re.findall(r"'(\w+)'", str(error))
            if not refused or "unexpected keyword" not in str(error).lower():
                raise
        extra = {name: value for name, value in extra.items() if name not in refused}
        return offered(grads, state, params, **extra)

    return offered


class _Lookahead(NamedTuple):
    inner: Any
    slow: Tree


def _with_slow_weights(lookahead: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` wants a pair of parameter trees. The slow one goes into the state."""

    def init(params: Tree) -> _Lookahead:
        slow = jax.tree.map(jnp.copy, params)
        return _Lookahead(lookahead.init(optax.LookaheadParams(params, slow)), slow)

    def update(grads: Tree, state: _Lookahead, params: Tree, **_: Any) -> tuple[Tree, _Lookahead]:
        pair = optax.LookaheadParams(params, state.slow)
        updates, inner = lookahead.update(grads, state.inner, pair)
        return updates.fast, _Lookahead(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def parts(opt_state: Any, name: str) -> list[Any]:
    """The outermost parts of an optimizer's state whose class has this name."""

    def matches(part: Any) -> bool:
        return type(part).__name__ == name

    return list(filter(matches, jax.tree.leaves(opt_state, is_leaf=matches)))


def schedule_free(params: Tree, opt_state: Any, *, to_average: bool) -> Tree:
    """Go between a schedule-free optimizer's average `x` and its `y = b1 x + (1 - b1) z`.

    It takes gradients at `y`, but `x` is the one to evaluate, so a model's weights hold `x`. With
    any other optimizer the parameters come back as they are.
    """
    for part in parts(opt_state, "ScheduleFreeState"):
        held = dict(jax.tree.leaves_with_path(part.z))

        def convert(path: Any, param: Any, b1: Any = part.b1, held: Any = held) -> Any:
            if path not in held:
                return param
            z = (1 - b1) * held[path]
            return ((param - z) / b1 if to_average else b1 * param + z).astype(param.dtype)

        params = jax.tree.map_with_path(convert, params)
    return params
