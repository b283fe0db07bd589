"""Validation within an epoch."""

import dataclasses

from axonal.core.errors import ConfigError
from axonal.core.options import whole
from axonal.train.events.event import Event
from axonal.train.events.handler import Handler, Stage


@dataclasses.dataclass(frozen=True)
class Validate(Handler):
    """Evaluates the `validation` data of `fit` every so many steps, as well as after each epoch.

    The `val_` logs reach the other handlers of that step, and `history.by_step`.
    """

    every_steps: int = dataclasses.field()
    _stage = Stage.VALIDATES

    def __post_init__(self) -> None:
        whole("every_steps", self.every_steps)

    def on_run_start(self, event: Event) -> None:
        if not event.setup.has_validation:
            raise ConfigError("Validate needs validation data. Pass validation= to fit.")

    def on_step(self, event: Event) -> None:
        event.validate()
