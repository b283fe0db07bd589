"""One member of a study as a file: a model file without a graph, and with its history."""

from pathlib import Path
from typing import Any

import jax

from axonal.core.errors import CheckpointError, DivergenceError, brief, warn
from axonal.core.hardware.mesh import is_key
from axonal.nn.saving import container, files
from axonal.train.experiment import Experiment
from axonal.train.state import for_program
from axonal.train.step.dtype_proof import named_leaves
from axonal.train.studies.naming import params_text
from axonal.train.studies.trial import Trial

VERSION = 2


def write(path: Path, trial: Trial, experiment: Experiment) -> None:
    """Keep a trial that is over, or that waits for the others of its rung."""
    member = trial.member
    tensors: dict[str, Any] = {}
    facts = {"version": VERSION, "experiment": experiment.to_json(), "history": trial.history}
    weights = member.run.weights if member and member.run else trial.best
    if member and member.error:
        facts["error"] = [str(member.error), member.error.step, member.error.layer]
    elif member and member.run:
        facts["steps"] = int(member.run.state.step)
    else:
        for name, leaf in named_leaves(trial.state).items():
            tensors[f"options/{name}"] = jax.random.key_data(leaf) if is_key(leaf) else leaf
    tensors |= files.flatten(weights) if weights else {}
    about = {"params": params_text(trial), "fold": trial.fold, "seed": trial.seed}
    document = {"member": facts, "metadata": about, "encoding": trial.data[0].encoding}
    container.write(path, document, tensors)


def read_document(path: Path) -> dict[str, Any] | None:
    """A file's document, or None if it is missing or damaged."""
    try:
        with container.reading(path) as file:
            document = container.read_document(file)
            version = document["member"]["version"]
    except CheckpointError:
        return None
    if version not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has version {version!r:.20}, and this Axonal reads up to {VERSION}.\n"
            "Upgrade Axonal."
        )
    return document


def load(path: Path, trial: Trial) -> bool:
    """Give a trial what its file holds, unless that is damaged."""
    try:
        with container.reading(path) as file:
            document = container.read_document(file)
            tensors, facts = container.read_tensors(file, document), document["member"]
    except CheckpointError as error:
        warn(f"A member is trained again, as its file is damaged ({brief(error)}).")
        return False
    weights, history = files.nest(tensors), facts["history"]
    for row in zip(*history.values(), strict=True):
        trial.record(dict(zip(history, row, strict=True)), lambda: weights)
    if "error" in facts:
        message, step, layer = facts["error"]
        trial.fail(DivergenceError(message, step=step, layer=layer))
    elif "steps" in facts:
        trial.conclude(weights, facts["steps"])
    else:
        like = for_program(trial.trainer.init(0, trial.first_weights))
        leaves = (
            _restored(tensors[f"options/{n}"], leaf) for n, leaf in named_leaves(like).items()
        )
        trial.pause(jax.tree.unflatten(jax.tree.structure(like), leaves))
    return True


def _restored(array: Any, like: Any) -> Any:
    if is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array
