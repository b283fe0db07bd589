"""What a state knows of the run that it came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from axonal.codecs.encoding import Encoding, as_encoding
from axonal.train.selection import Frozen

T = TypeVar("T")
Hyperparameters = dict[str, Any]
"""Numbers or lists of them, by their path in the state."""
_MULTIPLIER = 0x9E3779B97F4A7C15  # Odd, with well-mixed bits.


class BatchOrder(NamedTuple):
    """The order in which a loader has given an epoch's batches so far.

    Attributes:
        inputs: A hash of the series of their inputs.
        targets: The same for their targets.
        last_targets: A hash of the last batch's targets.
        targets_vary: Whether any two batches had different targets. Equal ones show no order.
    """

    inputs: int = 0
    targets: int = 0
    last_targets: int | None = None
    targets_vary: bool = False

    def then(self, inputs: int, targets: int) -> "BatchOrder":
        """The order after one more batch, whose arrays have these hashes."""
        return BatchOrder(
            (self.inputs * _MULTIPLIER + inputs) % 2**64,
            (self.targets * _MULTIPLIER + targets) % 2**64,
            targets,
            self.targets_vary or self.last_targets not in (None, targets),
        )

    def matches(self, other: "BatchOrder | None") -> bool:
        """Whether it is the same order. A loader may add noise to its inputs or to its targets."""
        if other is None:
            return False
        return self.inputs == other.inputs or (self.targets_vary and self.targets == other.targets)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a checkpoint or a returned state knows of its run, besides arrays.

    Attributes:
        encoding: That of the training data.
        hyperparameters: The values that `optax.inject_hyperparams` was given; None if unknown.
        replaced_by: The handler that replaced the last weights with others, if one did.
        of_study: Whether the run is a member of a study, which keeps no optimizer's state.
        frozen: What the run did not train; None if unknown.
        run_id: Tells the run from others.
        order: For a state within an epoch of a loader, the order of its batches so far.
    """

    encoding: Encoding | None = None
    hyperparameters: Hyperparameters | None = None
    replaced_by: str | None = None
    of_study: bool = False
    frozen: Frozen | None = None
    run_id: str | None = None
    order: BatchOrder | None = None

    def to_json(self) -> dict[str, Any]:
        """The keys that a checkpoint's manifest has for it."""
        return {name: getattr(self, name) for name in ("encoding", "hyperparameters")}

    @classmethod
    def from_json(cls, manifest: Mapping[str, Any]) -> "Provenance":
        """From a manifest. Those of the first release have none of the keys."""
        encoding = as_encoding(manifest.get("encoding"))
        return cls(encoding, manifest.get("hyperparameters"))


def injected(tree: object) -> dict[str, Any]:
    """The leaves that `optax.inject_hyperparams` keeps, less those that follow a schedule."""
    leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    scheduled = {
        f"{owner}.hyperparams.{rest.split('.')[0]}"
        for owner, separator, rest in (name.partition(".hyperparams_states.") for name in leaves)
        if separator
    }
    return {
        name: leaf
        for name, leaf in leaves.items()
        if name.split(".")[-2:-1] == ["hyperparams"] and name not in scheduled
    }


def as_numbers(leaves: Mapping[str, Any]) -> Hyperparameters:
    """Arrays as floats or lists of them, which JSON can hold."""
    return {name: np.asarray(leaf, np.float64).tolist() for name, leaf in leaves.items()}


def with_values(tree: T, values: Hyperparameters) -> T:
    """A tree with the leaves of these names replaced."""

    def leaf(path: Any, old: Any) -> Any:
        return np.asarray(values[_name(path)], old.dtype) if _name(path) in values else old

    return cast(T, jax.tree.map_with_path(leaf, tree))


def _name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="."))
