"""A save that is killed leaves the old file, and nothing that the next save does not remove."""

import os
import signal
import subprocess
import sys

from axonal.core.atomic import replacing

KILLED = """
import os, signal
from axonal.core.atomic import replacing

with replacing("model") as temporary:
    temporary.with_name(".tmpWriter").write_text("half")  # As safetensors does.
    os.kill(os.getpid(), signal.SIGTERM)
"""


def save(path, text):
    with replacing(path) as temporary:
        temporary.write_text(text)


def test_the_next_save_in_the_folder_removes_what_a_killed_one_left(tmp_path):
    save(tmp_path / "model", "old")
    killed = subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path)
    assert killed.returncode == -signal.SIGTERM
    (leftover,) = set(os.listdir(tmp_path)) - {"model"}
    assert leftover.startswith(".model.")
    save(tmp_path / "other", "new")
    assert sorted(os.listdir(tmp_path)) == ["model", "other"]
    assert (tmp_path / "model").read_text() == "old"


def test_a_save_that_is_under_way_is_left_alone(tmp_path):
    with replacing(tmp_path / "model") as temporary:
        temporary.write_text("slow")
        save(tmp_path / "model", "quick")
    assert os.listdir(tmp_path) == ["model"]
    assert (tmp_path / "model").read_text() == "slow"
