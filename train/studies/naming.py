"""Describing each member of a study, and the part of its file's name that finds it again."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from axonal.data import Dataset
from axonal.data.row_hashes import RowHashes
from axonal.identity.digests import digest
from axonal.identity.facts import Fact, Facts, as_text, describe
from axonal.identity.host_code import describe_host_code
from axonal.train.experiment import Experiment, describe_data
from axonal.train.state import for_program
from axonal.train.studies.trial import Trial
from axonal.train.trainer import program_of


class MemberIdentity(NamedTuple):
    """A member's experiment, and a stem that is the same under any versions of the libraries.

    Members of different experiments may share a stem, so a file is compared before it is used.
    """

    experiment: Experiment
    stem: str


def describe_trials(trials: Sequence[Trial], rungs: Sequence[int]) -> dict[Trial, MemberIdentity]:
    """All that decides each trial. Their stems all differ."""
    data = {fold: _data_facts(t) for fold, t in {t.fold: t for t in trials}.items()}
    # Under halving, how far a member trains depends on all the others.
    rivals = [rungs, [_place(trial, data[trial.fold]) for trial in trials]] if rungs[1:] else None
    rivals_digest = digest(rivals)
    programs: dict[Hashable, Experiment] = {}
    identities = {}
    repeats = Counter[str]()
    for trial in trials:
        program = id(trial.trainer), trial.setting, *map(id, trial.training.augmentations)
        if program not in programs:
            programs[program] = _program_experiment(trial)
        options = trial.options
        monitor = (options.patience or rivals) and options.monitor.first_memory()["monitor"]
        limits = options.batch_size, options.epochs, options.patience, monitor, rivals_digest
        place = digest(_place(trial, data[trial.fold]), limits)
        repeats[place] += 1  # A setting may be listed twice.
        facts = data[trial.fold] | {"data shuffle_seed": describe(trial.seed)}
        stem = digest(place, repeats[place])[1:25]
        identities[trial] = MemberIdentity(programs[program].with_facts(facts), stem)
    return identities


def params_text(trial: Trial) -> dict[str, str]:
    """A trial's setting as text."""
    return {
        name: getattr(value, "__name__", None) or as_text(value)[:1000]
        for name, value in trial.params.items()
    }


def _place(trial: Trial, data: Facts) -> list[object]:
    """A trial's place in the study: its setting, its fold's examples and its seed."""
    setting = sorted(params_text(trial).items())
    return [setting, data["data"].text, data["validation data"].text, trial.seed]


def _program_experiment(trial: Trial) -> Experiment:
    """The same for each fold and seed: the first weights are those of the seed 0."""
    trial.remake()
    program = program_of(trial.trainer)
    with program.precision.scope():
        state, data = trial.trainer.init(0, trial.first_weights), (trial.training, trial.validation)
        return Experiment.of(program, for_program(state), *data, is_drawn=not trial.first_weights)


def _data_facts(trial: Trial) -> Facts:
    parts = {"training": trial.training.shuffle(None), "validation": trial.validation}
    mapped = {f"mapped {name} rows": _mapped_rows(d) for name, d in parts.items() if d.maps}
    return describe_data(trial.training, trial.validation) | mapped


def _mapped_rows(dataset: Dataset) -> Fact:
    """What `map` makes of all the rows or, if that is random, its code."""
    first, second = (RowHashes.of(dataset).total for _ in range(2))
    return Fact(digest(first if first == second else describe_host_code(dataset.maps)))
