"""The whole command, with settings and plugins that really break JAX."""

import json
import os
import subprocess
import sys

import pytest


def doctor(*options, **environment):
    command = [sys.executable, "-P", "-m", "axonal", "doctor", "--json", *options]
    environment = os.environ | {"JAX_PLATFORMS": "", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stderr == ""
    report = json.loads(result.stdout)
    assert report["status"] == result.returncode
    return report, {finding["code"]: finding["problem"] for finding in report["findings"]}


def plugin(folder, body):
    """Install a plugin whose `initialize` has this body, and return the path that finds it."""
    (folder / "staged_plugin.py").write_text(f"def initialize():\n    {body}\n")
    info = folder / "staged_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: staged-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nstaged = staged_plugin\n")
    return str(folder)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; os.kill(os.getpid(), 9)", "killed"),
        ("raise ImportError('jaxlib is too old')", "jaxlib is too old"),
    ],
)
def test_the_doctor_outlives_a_jax_that_cannot_be_imported(tmp_path, source, expected):
    (tmp_path / "jax.py").write_text(source)
    report, findings = doctor(PYTHONPATH=str(tmp_path))
    assert "importing JAX" in findings["jax-crashed"]
    assert expected in findings["jax-crashed"]
    assert report["status"] == 3
    assert "jaxlib" in report["versions"]


def test_the_doctor_outlives_a_jax_that_hangs(tmp_path):
    (tmp_path / "jax.py").write_text("import time; time.sleep(300)")
    report, findings = doctor("--timeout", "1", PYTHONPATH=str(tmp_path))
    assert "jax-hung" in findings
    assert report["status"] == 3


@pytest.mark.slow
def test_a_sound_install_trains_on_each_device():
    report, _ = doctor(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert [(d["name"], d["error"]) for d in report["devices"]] == [("cpu:0", ""), ("cpu:1", "")]
    assert report["status"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_no_such_flag", "Unknown flag"),
        ("--xla_cpu_enable_fast_math=maybe", "interpret value maybe"),
        ("xla_without_dashes", "did not start with"),
    ],
)
def test_flags_that_abort_xla(flags, expected):
    report, findings = doctor(XLA_FLAGS=flags)
    assert expected in findings["xla-flags"]
    assert report["status"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("platforms", "status"), [("gpu", 3), ("cuda", 3), ("cuda,cpu", 1)])
def test_platforms_that_are_not_there(platforms, status):
    report, findings = doctor(JAX_PLATFORMS=platforms)
    if report["vendors"]:
        pytest.skip("needs a machine without a GPU")
    assert list(findings) == ["platform-missing"]
    assert "rocm" not in json.dumps(report).lower()
    assert report["status"] == status


@pytest.mark.slow
def test_a_plugin_that_fails_to_load_while_the_cpu_still_trains(tmp_path):
    path = plugin(tmp_path, "import ctypes; ctypes.CDLL('libstaged.so.9')")
    report, findings = doctor(PYTHONPATH=path)
    assert "staged_plugin" in findings["plugin-failed"]
    assert "libstaged.so.9" in findings["plugin-failed"]
    assert report["plugins"]["staged-plugin"] == "1.0"
    assert report["status"] == 1


@pytest.mark.slow
def test_a_plugin_that_crashes_the_process(tmp_path):
    _, findings = doctor(PYTHONPATH=plugin(tmp_path, "import os; os.kill(os.getpid(), 9)"))
    assert "starting JAX's backends" in findings["jax-crashed"]
