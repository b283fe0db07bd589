"""The logs of a single step that a trainer gives on request: its loss, gradient and rate."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import optax
from jax import Array

from axonal.core.errors import ConfigError, lookup
from axonal.nn.weights import Tree
from axonal.train.state import TrainState
from axonal.train.totals import LATEST, Statistics

LOSS, NORM, RATE = KINDS = "step_loss", "gradient_norm", "learning_rate"


@dataclasses.dataclass(frozen=True)
class StepLogs:
    """The step logs that a trainer was asked for.

    Attributes:
        rate: The learning rate of an optimizer that was given by name.
    """

    kinds: tuple[str, ...] = ()
    rate: float | None = None

    @classmethod
    def of(cls, option: str | Sequence[str], rate: float | None) -> "StepLogs":
        """From the option `logs` of a trainer."""
        listed = option if isinstance(option, list | tuple) else [option]
        kinds = tuple(dict.fromkeys(lookup("log", k, {k: k for k in KINDS}) for k in listed))
        return cls(kinds, rate if RATE in kinds else None)

    def names(self, opt_state: object) -> list[str]:
        """The keys in the logs, given the form of the optimizer's state."""
        return [n for k in self.kinds for n in (self._rates(opt_state) if k == RATE else [k])]

    def statistics(self, new: TrainState, loss: Array, grads: Tree) -> Statistics:
        """The values of a step that has ended in the state `new`."""
        values = {LOSS: loss} if LOSS in self.kinds else {}
        if NORM in self.kinds:
            values[NORM] = optax.tree.norm(grads)
        if RATE in self.kinds:
            values |= {name: new.lr_scale * r for name, r in self._rates(new.opt_state).items()}
        return {name: {LATEST: value} for name, value in values.items()}

    def _rates(self, opt_state: object) -> dict[str, Array | float]:
        """Each rate that the state holds, named after its group if the optimizer has groups."""
        if self.rate is not None:
            return {RATE: self.rate}
        rates = []
        for path, leaf in jax.tree.leaves_with_path(opt_state):
            keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
            if keys[-2:] == ["hyperparams", RATE]:
                groups = (b for a, b in itertools.pairwise(keys) if a == "inner_states")
                rates.append(("/".join([RATE, *groups]), leaf))
        if not rates:
            raise ConfigError(
                "the learning rate cannot be logged, as a built optimizer hides it.\n"
                "Build it with optax.inject_hyperparams(optax.adam)(rate_or_schedule)."
            )
        if len(dict(rates)) < len(rates):
            raise ConfigError(
                "the learning rate cannot be logged, as the optimizer chains several.\n"
                "Use optax.inject_hyperparams for only one of them."
            )
        return dict(rates)
