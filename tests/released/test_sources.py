"""The checkpoints of 19dfc43 resume on each kind of data, with the checks that they allow."""

import shutil
from pathlib import Path

import pytest
import sources

from axonal import CheckpointError

FILES = Path(__file__).parent / "19dfc43" / "sources"


@pytest.mark.parametrize("name", sources.SOURCES)
def test_it_resumes_on_the_same_data_and_loss_alone(name, tmp_path):
    checkpoints = shutil.copytree(FILES / name, tmp_path / "checkpoints")
    with pytest.raises(CheckpointError, match=r"data +\w{8} +\w{8}"):
        sources.fit(name, checkpoints, tmp_path, 2, sign=-1)
    with pytest.raises(CheckpointError, match=r"pinball\(0.25\) +pinball\(0.75\)"):
        sources.fit(name, checkpoints, tmp_path, 2, quantile=0.75)
    unbroken = sources.fit(name, None, tmp_path, 2).history["loss"]
    for _ in range(2):  # The second time from the newest format.
        resumed = sources.fit(name, checkpoints, tmp_path, 2)
        assert resumed.history["loss"] == pytest.approx(unbroken, rel=1e-5)
    assert sorted(path.name for path in checkpoints.iterdir()) == ["000001-step-2", "000002-step-4"]
