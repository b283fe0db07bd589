"""Going on from a checkpoint, a state or weights, under options that may have changed."""

from axonal.core.errors import DataError, listing, warn
from axonal.data.dataset import pipeline
from axonal.train import provenance
from axonal.train.devices.hosts import Hosts
from axonal.train.loop.feed import Feed
from axonal.train.progress import Progress
from axonal.train.provenance import Hyperparameters, Provenance
from axonal.train.state import TrainState


def check_order(before: Provenance, feed: Feed, position: Progress, hosts: Hosts) -> None:
    """Refuse to go on within an epoch of a loader that now gives its batches in another order."""
    if not (before.order and feed.log) or pipeline(feed.dataset).source.is_iid:
        return
    if position.batch == feed.dataset.steps:
        return
    if not hosts.all(before.order.matches(feed.log.skip(position.epoch, position.batch))):
        feed.log.close()
        raise DataError(
            f"this state stopped after {position.batch} batches of an epoch, and the data now "
            "gives its batches in another order.\nGoing on would train some rows twice and others "
            "never.\nTo begin that epoch again, pass state=state.replace(batch=np.int32(0))."
        )


def check_state(before: Provenance) -> None:
    """Warn if a handler replaced the weights that go with the optimizer's state."""
    if before.replaced_by:
        warn(
            f"{before.replaced_by} replaced the last weights of this state, so they do not belong "
            "with its optimizer's state.\nPass weights=run.weights to start a new run from them. "
            "To go on as if unbroken, use resume=, which keeps the last weights."
        )


def retuned(state: TrainState, before: Hyperparameters | None, now: Hyperparameters) -> TrainState:
    """Put into the state each injected hyperparameter that differs between `before` and `now`.

    The others keep the state's value, which a handler may have changed.
    """
    if before is not None:
        changed = {name: value for name, value in now.items() if before.get(name, value) != value}
        return provenance.with_values(state, changed) if changed else state
    held = provenance.as_numbers(provenance.injected(state))
    if kept := [f"{n.split('.')[-1]}={held[n]}" for n in now if held.get(n, now[n]) != now[n]]:
        warn(
            f"The run goes on with the checkpoint's {listing(kept)}, and not with the optimizer's "
            "new value.\nTo change it, set it in a handler, through event.replace_state."
        )
    return state
