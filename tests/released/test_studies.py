"""The members that 19dfc43 wrote are found by their contents, and never taken for others."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import studies

from axonal import AxonalWarning
from axonal.train.studies.schedule import Schedule

FILES = Path(__file__).parent / "19dfc43" / "studies"


@pytest.fixture
def trained(monkeypatch):
    """The trials that a search trains."""
    trials, train = [], Schedule.train

    def spy(self, given, until):
        trials.extend(trial for trial in given if trial.epochs_ahead(until) > 0)
        train(self, given, until)

    monkeypatch.setattr(Schedule, "train", spy)
    return trials


@pytest.mark.parametrize("name", studies.RULES)
def test_the_same_search_gets_its_members_without_training(name, trained, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    expected = json.loads((folder / "histories.json").read_text())
    for _ in range(2):  # The second time from the newest format.
        members = studies.search(name, folder, stop_on="validation").members
        assert [dict(member.run.history) for member in members] == expected
    assert trained == []
    assert all((folder / p.name).read_bytes() == p.read_bytes() for p in (FILES / name).iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("plain", {"average": "macro"}),
        ("plain", {"rate": 0.11}),
        ("plain", {"y": studies.Y + (np.arange(48) == 1)}),
        ("plain", {"y": np.where(np.arange(48) == 47, 2 - studies.Y // 2 * 2, studies.Y)}),
        ("plain", {"epochs": 2}),
        ("plain", {"epochs": 4}),
        ("patience", {"patience": 2, "stop_on": "validation"}),
        ("patience", {}),
        ("halving", {"halving": None}),
    ],
)
def test_another_search_trains_members_of_its_own(name, change, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    fresh = studies.search(name, None, **change).members
    if name == "halving":  # The two that went through all rounds are members of this one too.
        members = studies.search(name, folder, **change).members
    else:
        with pytest.warns(AxonalWarning, match="another study"):
            members = studies.search(name, folder, **change).members
    for member, expected in zip(members, fresh, strict=True):
        for log, values in expected.run.history.items():
            assert member.run.history[log] == pytest.approx(values, rel=1e-5)


@pytest.mark.slow
def test_a_schedule_that_only_begins_alike_trains_members_of_its_own(tmp_path):
    folder = shutil.copytree(FILES / "plain", tmp_path / "plain")
    falling = optax.piecewise_constant_schedule(0.1, {4: 0.01})  # An epoch has three steps.
    with pytest.warns(AxonalWarning, match="another study"):
        members = studies.search("plain", folder, rate=falling).members
    for member, expected in zip(
        members, studies.search("plain", None, rate=falling).members, strict=True
    ):
        assert member.run.history["loss"] == pytest.approx(expected.run.history["loss"], rel=1e-5)
