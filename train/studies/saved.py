"""A study's members on disk, one file each, so that a study that was killed goes on."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from axonal.core.errors import warn
from axonal.identity.differences import differences, weakly_compared
from axonal.train.experiment import Experiment
from axonal.train.studies import member_file
from axonal.train.studies.naming import describe_trials
from axonal.train.studies.released import ReleasedMembers
from axonal.train.studies.trial import Trial


class StudyFiles:
    """The files of these trials in a directory. Those of other studies stay as they are."""

    def __init__(self, directory: Path, trials: Sequence[Trial], rungs: Sequence[int]) -> None:
        self._directory, self._rungs = directory, rungs
        self._identities = describe_trials(trials, rungs)
        # Under halving the members depend on each other, so either all are the saved ones or none.
        self._groups = [trials] if rungs[1:] else [[trial] for trial in trials]
        self._paths = {
            t: path for group in self._groups for t, path in self._paths_for(group).items()
        }
        self._finished: set[Trial] = set()

    def read_all(self) -> int:
        """Give each trial what its file holds, and count those that have one."""
        has_files = any(self._directory.glob("member-*.safetensors"))
        released = ReleasedMembers(self._directory, self._rungs)
        loaded = 0
        for group in self._groups:
            paths = {trial: path for trial in group if (path := self._paths[trial]).exists()}
            for trial, path in (paths or released.find(group)).items():
                if member_file.load(path, trial):
                    loaded += 1
                    if not paths:  # From now on it is found by its description.
                        self.write(trial)
        self._finished = {trial for trial in self._paths if trial.member}
        if has_files and not any(map(Path.exists, self._paths.values())):
            warn(
                f"{self._directory} holds members of another study, with other models, data or "
                "options, so this one starts afresh. Their files stay.\n"
                "If you meant to go on, undo the change. Otherwise choose another directory."
            )
        return loaded

    def write(self, trial: Trial) -> None:
        """Keep a trial that is over, or that waits for the others of its rung."""
        member_file.write(self._paths[trial], trial, self._identities[trial].experiment)
        if trial.member:
            self._finished.add(trial)

    def write_finished(self) -> None:
        """Keep those that were over when an interrupt came, and had not yet been written."""
        for trial in self._paths.keys() - self._finished:
            if trial.member:
                self.write(trial)

    def _paths_for(self, group: Sequence[Trial]) -> dict[Trial, Path]:
        """The trials' paths, with the lowest common number at which no other member is kept."""
        for number in itertools.count(1):
            names = {t: f"member-{self._identities[t].stem}-{number}.safetensors" for t in group}
            paths = {trial: self._directory / name for trial, name in names.items()}
            if not any(self._holds_another(path, trial) for trial, path in paths.items()):
                break
        return paths

    def _holds_another(self, path: Path, trial: Trial) -> bool:
        if (document := member_file.read_document(path)) is None:
            return False
        saved = Experiment.from_json(document["member"]["experiment"])
        current = self._identities[trial].experiment
        rows = current.differences(saved) + differences(saved.rate, current.rate)
        return bool(rows or weakly_compared(saved.facts, current.facts))
