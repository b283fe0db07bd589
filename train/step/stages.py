"""Going on from a state in which other parameters were frozen."""

import dataclasses
from typing import Any

import jax

from axonal.core.errors import ConfigError, listing, warn
from axonal.train.selection import Frozen
from axonal.train.state import TrainState
from axonal.train.step.dtype_proof import first_opt_state, named_leaves
from axonal.train.step.step import Step
from axonal.train.step.update import Update


def carried_over(step: Step, before: Frozen, state: TrainState, fresh: TrainState) -> TrainState:
    """`state` for this step: the optimizer keeps what it has, and takes the rest from `fresh`."""
    earlier = Update(step.update.optimizer, step.update.precision, before)
    old, new = named_leaves(state.opt_state), named_leaves(fresh.opt_state)
    if _forms(named_leaves(first_opt_state(earlier, state.weights))) != _forms(old):
        raise _refusal("it comes from another kind of optimizer")
    if joint := [path for path in new if path in old and old[path].shape != new[path].shape]:
        raise _refusal(f"it holds all parameters in one array ({listing(joint)})")
    _warn_of_late_moments(old, new)
    if state.accumulator and state.accumulator.batches:
        state = dataclasses.replace(step, update=earlier).flush(state)
        old = named_leaves(state.opt_state)
    leaves = (old.get(path, leaf) for path, leaf in new.items())
    opt_state = jax.tree.unflatten(jax.tree.structure(fresh.opt_state), leaves)
    return state.replace(opt_state=opt_state, accumulator=fresh.accumulator)


def _forms(leaves: dict[str, Any]) -> dict[str, object]:
    return {path: (leaf.shape, leaf.dtype) for path, leaf in leaves.items()}


def _refusal(reason: str) -> ConfigError:
    return ConfigError(
        f"this state trained other parameters, and its optimizer's state cannot be kept: {reason}."
        "\nPass weights=run.weights to go on with a fresh optimizer."
    )


def _warn_of_late_moments(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Adam corrects for moments that start at 0 by one count, which is now far on."""
    late = [
        name
        for owner, found, name in (f".{path}".partition(".nu.") for path in new if path not in old)
        if found and f"{owner}.count"[1:] in old
    ]
    if late:
        warn(
            f"{listing(late)} begin to train under a step count that others have advanced. Their "
            "moments get no correction for starting at 0, so Adam's first updates are up to six "
            "times too large.\nGive them a group of their own with train.by_layer, in every stage."
        )
