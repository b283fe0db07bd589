"""What `fit` does before its first step, for any program."""

import secrets
from collections.abc import Callable
from typing import Any

from axonal.data.batch import whole
from axonal.data.sources import as_dataset
from axonal.errors import ConfigError, DataError, ShapeError, lookup
from axonal.train.checkpoints import reading, store
from axonal.train.events import as_handlers
from axonal.train.handlers.checkpoint import Checkpoint, PacedCheckpoint
from axonal.train.loop.feed import Feed
from axonal.train.loop.host_loop import Loop, Progress
from axonal.train.run import Run
from axonal.train.state import TrainState
from axonal.train.step.program import Program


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
    directory = None if resume is None else store.as_directory("resume", resume)
    if directory and not any(isinstance(handler, Checkpoint) for handler in handlers.values()):
        handlers["Checkpoint"] = PacedCheckpoint(directory)
    with program.precision.scope(), program.placement.together():
        feed = Feed(as_dataset(dataset), program, trains=True)
        state = first_state(feed)
        held_out = None if validation is None else validation_feed(validation, program)
        loop = Loop(program, feed, held_out, handlers, epochs, eager, progress)
        if not (directory and reading.resume(loop, directory, state)):
            if int(state.epoch) >= epochs:
                raise ConfigError(
                    f"this state has completed {int(state.epoch)} epochs, and epochs={epochs} is "
                    f"the total.\nPass epochs={int(state.epoch) + epochs} to train for {epochs} "
                    "more."
                )
            loop.run_id = secrets.token_hex(8)
            loop.start_from(state, Progress())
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
