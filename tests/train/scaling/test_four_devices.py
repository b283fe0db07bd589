"""JAX fixes its devices at start-up, so the tests of four run in another process."""

import subprocess
import sys

from launch import HERE, environment


def test_four_devices_give_the_results_of_one(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, f"--basetemp={tmp_path / 'inner'}", HERE / "four_devices.py"],
        env=environment(4),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
