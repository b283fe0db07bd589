"""What `fit` does before its first step, for any program."""

from collections.abc import Callable
from typing import Any

from axonal.data.batch import whole
from axonal.data.sources import as_dataset
from axonal.errors import ConfigError, DataError, ShapeError, lookup
from axonal.train.events import as_handlers
from axonal.train.feed import Feed
from axonal.train.loop import Loop
from axonal.train.program import Program
from axonal.train.run import Run
from axonal.train.state import TrainState


def fit(
    program: Program,
    first_state: Callable[[Feed], TrainState],
    dataset: Any,
    epochs: int,
    *,
    validation: Any,
    handlers: Any,
    resume: Any,
    progress: bool,
    mode: str,
) -> Run:
    """Check the data and the options, then run the loop. `Trainer.fit` documents the arguments."""
    eager = lookup("mode", mode, {"compiled": False, "eager": True})
    epochs, handlers = whole("epochs", epochs), as_handlers(handlers)
    with program.precision.scope(), program.layout.together():
        feed = Feed(as_dataset(dataset), program, trains=True)
        held_out = None
        if validation is not None:
            held_out = validation_feed(validation, program)
        loop = Loop(program, feed, held_out, handlers, epochs, eager, progress)
        state = first_state(feed)
        if int(state.epoch) >= epochs:
            raise ConfigError(
                f"this state has completed {int(state.epoch)} epochs, and epochs={epochs} is the "
                f"total.\nPass epochs={int(state.epoch) + epochs} to train for {epochs} more."
            )
        loop.start_from(state)
        del state
        return loop.run()


def validation_feed(dataset: Any, program: Program) -> Feed:
    """A feed for evaluation, checked now, with errors that say which data is at fault."""
    try:
        feed = Feed(as_dataset(dataset), program, trains=False)
        feed.check_first()
    except (DataError, ShapeError) as error:
        raise type(error)(f"in the validation data: {error}") from None
    return feed
