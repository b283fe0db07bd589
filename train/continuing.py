"""Going on from a checkpoint, a state or weights, under options that may have changed."""

from collections.abc import Mapping
from pathlib import Path

from axonal.data import Dataset
from axonal.errors import CheckpointError, listing, warn
from axonal.train import provenance
from axonal.train.checkpoints import description
from axonal.train.provenance import Hyperparameters, Provenance
from axonal.train.state import TrainState
from axonal.train.step.program import Program

_VALIDATION = "validation data"


def purpose(program: Program, dataset: Dataset, validation: Dataset | None) -> dict[str, object]:
    """What a run is trained on and for. Data that cannot be known before it is read is left out."""
    checksums = {"data": dataset.checksum(), _VALIDATION: validation and validation.checksum()}
    facts = program.purpose()
    functions = {f"function for the {name}": description.functions(f) for name, f in facts.items()}
    return {name: value for name, value in (checksums | functions).items() if value} | facts


def check_purpose(
    directory: Path, saved: Mapping[str, str], ours: Mapping[str, object], *, complete: bool
) -> None:
    """Tell of a resumed run that has other data or another loss. A `complete` one is refused."""
    shared = [name for name in ours if name in saved]
    found = description.differences(*({name: s[name] for name in shared} for s in (saved, ours)))  # type: ignore[arg-type]
    if not found:
        return
    changes = listing(
        f"other {name}" if name.endswith("data") else f"the {name} {old} (now {new})"
        for name, old, new in found
    )
    fix = (
        "For a new run, choose another directory. To start it from these weights, pass "
        f"weights=train.checkpoint_weights({str(directory)!r})."
    )
    if complete and any(name != _VALIDATION for name, _, _ in found):
        raise CheckpointError(
            f"{directory} holds a finished run, which was trained with {changes}.\n{fix}"
        )
    warn(
        f"The run in {directory} was trained with {changes}. It goes on, but its history and its "
        f"handlers' best values are from before the change.\n{fix}"
    )


def check_state(before: Provenance) -> None:
    """Tell of a state whose weights are not those that its optimizer left."""
    if before.replaced_by:
        warn(
            f"{before.replaced_by} replaced the last weights of this state, so they do not belong "
            "with its optimizer's state.\nPass weights=run.weights to start a new run from them. "
            "To go on as if unbroken, use resume=, which keeps the last weights."
        )


def retuned(state: TrainState, before: Hyperparameters | None, now: Hyperparameters) -> TrainState:
    """The state with those injected hyperparameters that the optimizer was now given anew.

    One that was given as before keeps its value, which a handler may have changed.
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
