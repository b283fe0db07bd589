"""Optimizers by name, and the few of Optax's that need more than gradients."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from axonal.core.errors import ConfigError, lookup
from axonal.nn.weights import Tree

Part = TypeVar("Part")

# The default learning rate of each name.
_RATES = dict.fromkeys(
    ("adam", "adamw", "adamax", "adabelief", "nadam", "radam", "lamb", "rmsprop", "yogi"), 1e-3
) | {"sgd": 1e-2, "adagrad": 1e-2, "adadelta": 1.0, "adafactor": 1e-2, "lion": 1e-4}
# Those of Optax's transformations that refuse other extra arguments than these, by their state.
# A wrapper such as `optax.chain` hands them all that it gets.
_STRICT: dict[type, tuple[str, ...]] = {
    optax.contrib.SAMState: ("grad_fn",),
    optax.ScaleByZoomLinesearchState: ("value", "grad", "value_fn"),
    optax.ScaleByBacktrackingLinesearchState: ("value", "grad", "value_fn"),
}


def default_rate(optimizer: object) -> float | None:
    """The learning rate of an optimizer that is given by name."""
    return lookup("optimizer", optimizer, _RATES) if isinstance(optimizer, str) else None


def transformation(optimizer: str | optax.GradientTransformation) -> optax.GradientTransformation:
    """The transformation that a name stands for, or the one that is given."""
    if isinstance(optimizer, str):
        rate = default_rate(optimizer)
        optimizer = getattr(optax, optimizer)(rate)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        name = getattr(optimizer, "__name__", None)
        fix = f"Call it: optax.{name}(1e-3)." if name else "For example, optax.adam(1e-3)."
        raise ConfigError(
            f"optimizer is a name or an Optax transformation, not {optimizer!r}. {fix}"
        )
    return optimizer


def resolve(given: str | optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """A trainer's optimizer, able to take the loss as extra arguments."""
    optimizer = transformation(given)
    if getattr(optimizer.init, "__annotations__", {}).get("return") is optax.LookaheadState:
        return _with_slow_weights(optimizer)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    return optax.GradientTransformationExtraArgs(optimizer.init, _offering(optimizer.update))


def _offering(update: Callable[..., Any]) -> Callable[..., Any]:
    """`update`, given only those extra arguments that it takes."""
    parameters = inspect.signature(update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def offered(grads: Tree, state: object, params: Tree, **extra: object) -> object:
        for kind, accepted in _STRICT.items():
            if parts(state, kind):
                extra = {name: value for name, value in extra.items() if name in accepted}
        taken = {name: value for name, value in extra.items() if takes_all or name in parameters}
        return update(grads, state, params, **taken)

    return offered


class _Lookahead(NamedTuple):
    inner: optax.LookaheadState
    slow: Tree


def _with_slow_weights(
    lookahead: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` wants a pair of parameter trees. The slow one goes into the state."""

    def init(params: Tree) -> _Lookahead:
        slow = jax.tree.map(jnp.copy, params)
        return _Lookahead(lookahead.init(optax.LookaheadParams(params, slow)), slow)

    def update(
        grads: Tree, state: _Lookahead, params: Tree, *, lr_scale: jax.Array, **unused: object
    ) -> tuple[Tree, _Lookahead]:
        pair = optax.LookaheadParams(params, state.slow)
        updates, inner = lookahead.update(grads, state.inner, pair)
        # With both copies equal, what moves them is the inner optimizer's step alone.
        inner_step, _ = lookahead.update(grads, state.inner, optax.LookaheadParams(params, params))
        updates = jax.tree.map(
            lambda u, step: u + ((lr_scale - 1) * step).astype(u.dtype), updates, inner_step
        )
        return updates.fast, _Lookahead(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def own_arguments(opt_state: object, lr_scale: jax.Array) -> dict[str, jax.Array]:
    """What Axonal's own wrapper of an optimizer needs, besides what Optax's take."""
    return {"lr_scale": lr_scale} if isinstance(opt_state, _Lookahead) else {}


def parts(opt_state: object, kind: type[Part]) -> list[Part]:
    """The outermost parts of an optimizer's state that are of this class."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in nodes if isinstance(part, kind)]


def has_inner_lookahead(opt_state: object) -> bool:
    """Whether `optax.lookahead` is inside another transformation, where it cannot work."""
    inner = opt_state.inner.fast_state if isinstance(opt_state, _Lookahead) else opt_state
    return bool(parts(inner, optax.LookaheadState))


def scaled(updates: Tree, old: object, new: object, scale: jax.Array) -> tuple[Tree, object]:
    """An optimizer's updates and next state, as if its rate had been multiplied by `scale`.

    Most optimizers need only their updates scaled. Those that move a copy of the parameters in
    their state must move that less too, or the copy runs away from the parameters.
    """

    def less(before: Any, after: Any) -> Any:
        """The change to `after` that leaves `scale` of the way from `before`. At 1 it is 0."""
        return ((scale - 1) * (after - before)).astype(after.dtype)

    if isinstance(new, _Lookahead):  # It has been given the scale.
        return updates, new
    result: Tree = jax.tree.map(lambda update: scale * update, updates)
    kind = optax.contrib.ScheduleFreeState
    remaining = iter(parts(old, kind))

    def rescale(after: Any) -> Any:
        nonlocal result
        if not isinstance(after, kind):
            return after
        before = next(remaining)
        change = jax.tree.map(less, before.z, after.z)
        # The average weighs each z by the square of its rate, so it too comes to rest.
        weight = scale**2 * (after.weight_sum - before.weight_sum)
        total = jnp.where(scale == 1, after.weight_sum, before.weight_sum + weight)
        newest = jnp.nan_to_num(weight / total)
        ratio = jnp.where(total > 0, scale**2 * after.weight_sum / total, 1)
        z, b1 = jax.tree.map(jnp.add, after.z, change), after.b1
        moves, changes = (
            dict(jax.tree.leaves_with_path(tree))
            for tree in (jax.tree.map(jnp.subtract, after.z, before.z), change)
        )

        def update_of(path: Any, update: Any, other: Any) -> Any:
            """y moves by b1 times the average's move, and by the rest times that of z."""
            if path not in moves:
                return other
            averaged = (ratio - 1) * (update - (1 - b1) * moves[path])
            return update + (averaged + (b1 * newest + 1 - b1) * changes[path]).astype(update.dtype)

        result = jax.tree.map_with_path(update_of, updates, result)
        return after._replace(z=z, weight_sum=total.astype(after.weight_sum.dtype))

    new = jax.tree.map(rescale, new, is_leaf=lambda part: isinstance(part, kind))
    return result, new


def schedule_free(params: Tree, opt_state: object, *, to_average: bool) -> Tree:
    """Go between a schedule-free optimizer's average `x` and its `y = b1 x + (1 - b1) z`.

    It takes gradients at `y`, but `x` is the one to evaluate, so a model's weights hold `x`. With
    any other optimizer the parameters come back as they are.
    """
    for part in parts(opt_state, optax.contrib.ScheduleFreeState):
        held = dict(jax.tree.leaves_with_path(part.z))

        def convert(path: Any, param: Any, b1: Any = part.b1, held: Any = held) -> Any:
            if path not in held:
                return param
            z = (1 - b1) * held[path]
            return ((param - z) / b1 if to_average else b1 * param + z).astype(param.dtype)

        params = jax.tree.map_with_path(convert, params)
    return params
