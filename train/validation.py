"""The proof that a state follows the policy, by abstract evaluation, before compiling."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from axonal.errors import AxonalError, ConfigError, PrecisionError, ShapeError, brief, columns
from axonal.nn.precision import is_float
from axonal.train.state import TrainState
from axonal.train.step import Step, no_line_search
from axonal.train.update import Update

# Known leaks: a part of the leaf's path, and the cause with its fix.
_HINTS = {
    "acc_grads": "optax.MultiSteps accumulates in float32 by default.\n"
    "Pass accumulator_dtype=jnp.{dtype}, or use Trainer(accumulate=...).",
    "ema": "This optimizer keeps its average in a dtype of its own.\n"
    "Pass accumulator_dtype=jnp.{dtype} (dtype_momentum= for Adafactor).",
}
_GENERAL = (
    "The optimizer keeps these in a dtype of its own, or the state comes from another policy.\n"
    "Leave its dtype option (such as mu_dtype) out or set it to jnp.{dtype}, and make the state "
    "with this trainer's init."
)


def named_leaves(tree: Any) -> dict[str, Any]:
    """Leaves by their dotted path, such as `0.mu.dense_0.kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def abstract(tree: Any) -> Any:
    """The shapes and dtypes of a tree's leaves, with no change of dtype by JAX's 64-bit mode."""

    def spec(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map(spec, tree)


def first_opt_state(update: Update, weights: Any) -> Any:
    """The abstract state that the optimizer starts with."""
    try:
        return jax.eval_shape(update.init, weights)
    except Exception as error:
        raise _refusal(error, "init") from error


def check_optimizer(update: Update, state: TrainState) -> None:
    """Every floating leaf that holds per-parameter values has the policy's optimizer dtype."""
    policy, leaves = update.precision, named_leaves(state.opt_state)
    trained = {k: v for k, v in state.weights.params.items() if k not in update.frozen}
    params = named_leaves(trained)
    total = sum(math.prod(leaf.shape) for leaf in params.values())
    held = {
        path: leaf
        for path, leaf in leaves.items()
        if is_float(leaf.dtype) and _per_parameter(path, leaf, params, total)
    }
    if held and policy.optimizer.itemsize == 2:
        reason = "squared gradients and epsilon underflow to 0, which gives NaN"
        if policy.optimizer == jnp.bfloat16:
            reason = "a decay such as 0.999 rounds to 1, and small terms vanish from averages"
        raise PrecisionError(
            f"the optimizer's state ({next(iter(held))}, ...) cannot be {policy.optimizer}: "
            f"{reason}.\nUse optimizer='float32' in the Precision, or plain SGD, which keeps none."
        )
    if wrong := [
        (p, policy.optimizer, x.dtype) for p, x in held.items() if x.dtype != policy.optimizer
    ]:
        hint = next((h for key, h in _HINTS.items() if key in wrong[0][0].split(".")), _GENERAL)
        raise PrecisionError(
            f"the optimizer state does not follow the {policy.name} policy "
            f"({len(wrong)} of {len(leaves)} leaves)\n\n"
            f"{columns([('leaf', 'policy', 'found'), *wrong])}\n\n"
            + hint.format(dtype=policy.optimizer)
        )


def _per_parameter(path: str, leaf: Any, params: Collection[str], total: int) -> bool:
    parts = path.split(".")
    spans = (".".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 2, len(parts) + 1))
    # optax.flatten keeps all the parameters' values in one vector.
    return any(span in params for span in spans) or leaf.shape[-1:] == (total,)


def check_update(step: Step, state: TrainState) -> None:
    """An update leaves the structure, shape and dtype of every leaf as they were."""
    full = step.update.precision.full

    def loss(params: Any) -> jax.Array:
        return sum((jnp.sum(p, dtype=full) for p in jax.tree.leaves(params)), jnp.zeros((), full))

    def once(state: TrainState) -> TrainState:
        grads = step.update.trained(state.weights, full)
        return step.update(state, grads, loss(grads), no_line_search if state.accumulator else loss)

    try:
        after = jax.eval_shape(once, state)
    except AxonalError:
        raise
    except Exception as error:
        raise _refusal(error, "update") from error
    check_fixed_point(state, after)


def check_fixed_point(before: Any, after: Any) -> None:
    """The state that leaves a step has the structure, shapes and dtypes of the one that entered."""
    check_same(
        before,
        after,
        "a step changes the state",
        ("before", "after"),
        "A compiled loop needs each leaf to leave a step as it entered. Cast the new value\n"
        "with .astype(old.dtype), or create the leaf in the form that the update gives it.",
    )


def check_same(expected: Any, found: Any, problem: str, sides: tuple[str, str], fix: str) -> None:
    """Raise a `ShapeError` or `PrecisionError` with the leaves in which two trees differ."""
    trees = named_leaves(expected), named_leaves(found)
    paths = trees[0] | trees[1]
    for error, attribute in ((ShapeError, "shape"), (PrecisionError, "dtype")):
        rows = [
            (p, *(getattr(t[p], attribute) if p in t else "absent" for t in trees)) for p in paths
        ]
        if wrong := [row for row in rows if str(row[1]) != str(row[2])]:
            raise error(
                f"{problem}: the {attribute} differs in {len(wrong)} of {len(paths)} leaves\n\n"
                f"{columns([('leaf', *sides), *wrong])}\n\n{fix}"
            )
    if len({jax.tree.structure(expected), jax.tree.structure(found)}) > 1:
        raise ShapeError(f"{problem}: the same leaves are in other containers.\n{fix}")


def _refusal(error: Exception, method: str) -> ConfigError:
    return ConfigError(
        f"the optimizer's {method} failed on this model ({brief(error)}).\n"
        "It gets parameters as {layer: {name: array}}, without frozen layers, and its update gets "
        "the extra arguments value, grad and value_fn."
    )
