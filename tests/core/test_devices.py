import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import pytest

from axonal import DeviceError
from axonal.core.hardware import devices
from axonal.core.hardware.machine import Machine

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU-only JAX")
VERSIONS = {"jax": "0.10.2", "jaxlib": "0.10.2"}


@pytest.fixture
def stage(monkeypatch):
    """Show `devices` another machine, and let it warn afresh."""

    def stage(platforms="", **facts):
        machine = Machine(versions=VERSIONS, **facts)
        monkeypatch.setattr(devices, "inspect", lambda: machine)
        monkeypatch.setattr(devices, "gpu_vendors", lambda: set(machine.vendors))
        monkeypatch.setattr(devices, "_platform_setting", lambda: platforms)
        devices._warn_of_unused_gpu.cache_clear()

    return stage


def refusal(spec):
    with pytest.raises(DeviceError) as caught:
        devices.resolve(spec)
    assert len(str(caught.value).splitlines()) < 25
    return str(caught.value)


def run(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_every_spelling_of_the_cpu_gives_the_same_device():
    cpu = jax.local_devices(backend="cpu")[0]
    for spec in ("cpu", "cpu:0", cpu, [cpu], ("cpu",)):
        assert devices.resolve(spec) == (cpu,)


def test_the_default_is_the_best_device_and_all_is_its_platform():
    assert devices.resolve(None) == (jax.local_devices()[0],)
    assert devices.resolve("all") == tuple(jax.devices())


@cpu_only
def test_a_missing_gpu_is_an_error_that_names_no_vendor(stage):
    stage()
    message = refusal("gpu")
    for part in ("device='gpu'", "cpu:0", "no GPU", 'device="cpu"', "axonal doctor"):
        assert part in message
    assert not any(word in message.lower() for word in ("cuda", "rocm", "nvidia", "amd"))


@cpu_only
@pytest.mark.parametrize(
    ("vendor", "extra", "other"), [("NVIDIA", "cuda12", "rocm"), ("AMD", "rocm7-local", "cuda")]
)
def test_a_gpu_without_a_plugin_gets_its_own_install_command(stage, vendor, extra, other):
    stage(vendors=(vendor,), drivers={vendor: "550.54"})
    message = refusal("gpu:1")
    assert f'pip install "jax[{extra}]==0.10.2"' in message
    assert other not in message.lower()


@cpu_only
def test_a_gpu_that_the_platform_setting_excludes_blames_the_setting(stage):
    plugins = {"jax-cuda12-plugin": "0.10.2"}
    stage("cpu", vendors=("NVIDIA",), drivers={"NVIDIA": "550.54"}, plugins=plugins)
    assert "unset JAX_PLATFORMS" in refusal("gpu")


@cpu_only
def test_a_missing_tpu_says_nothing_of_the_gpu(stage):
    stage(vendors=("NVIDIA",), drivers={"NVIDIA": "550.54"})
    message = refusal("tpu")
    assert "jax[tpu]" in message
    assert "NVIDIA" not in message


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("gpus", "Did you mean 'gpu'"),
        ("CPU", "Did you mean 'cpu'"),
        ("cpu:99", "JAX_NUM_CPU_DEVICES=100"),
        ("cpu:-1", "cannot read"),
        ("", "cannot read"),
        (0, "cannot read"),
        ([None], "cannot read"),
        ([], "empty"),
        (["all"], "stands alone"),
        (["cpu", "cpu:0"], "twice"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, expected):
    assert expected in refusal(spec)


@cpu_only
def test_falling_back_from_a_gpu_warns_once_with_the_cause(stage):
    stage(vendors=("NVIDIA",), drivers={"NVIDIA": "590.1"})
    with pytest.warns(RuntimeWarning, match=r"(?s)CPU-only build.*jax\[cuda13\]") as caught:
        chosen = [devices.resolve(None), devices.resolve("all"), devices.resolve(None)]
    assert len(caught) == 1
    assert chosen[0][0].platform == "cpu"


@pytest.mark.parametrize(
    ("spec", "platforms", "vendors"),
    [(None, "", ()), (None, "cpu", ("NVIDIA",)), ("cpu", "", ("NVIDIA",))],
)
def test_a_cpu_that_was_chosen_or_is_all_there_is_gives_no_warning(stage, spec, platforms, vendors):
    stage(platforms, vendors=vendors)
    with warnings.catch_warnings(action="error"):
        assert devices.resolve(spec)


def test_devices_are_described_in_a_few_words():
    def gpu(index, host=0):
        return SimpleNamespace(platform="gpu", id=index, device_kind="K80", process_index=host)

    assert devices.describe(devices.resolve("cpu")) == "cpu"
    assert devices.describe([gpu(1)]) == "gpu:1 (K80)"
    assert devices.describe([gpu(0), gpu(1)]) == "2 x gpu (K80)"
    assert devices.describe([gpu(0), gpu(1, host=1)]) == "2 x gpu (K80) on 2 hosts"


@pytest.mark.slow
def test_several_devices_can_be_picked_listed_and_made_the_default():
    program = """
import jax
from axonal.core.hardware.devices import describe, resolve
cpus = jax.devices()
assert resolve(["cpu:3", cpus[1]]) == (cpus[3], cpus[1])
with jax.default_device(cpus[2]):
    print(describe(resolve(None)))
print(describe(resolve(None)))
print(describe(resolve("all")))
"""
    result = run(program, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert result.stdout.splitlines() == ["cpu:2", "cpu", "4 x cpu"], result.stderr


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platforms", "spec"), [("gpu", None), ("cuda", None), ("cuda,cpu", "gpu"), ("cuda,cpu", None)]
)
def test_a_real_platform_setting_that_names_a_missing_gpu_is_never_silent(platforms, spec):
    program = f"from axonal.core.hardware.devices import resolve; resolve({spec!r})"
    result = run(program, JAX_PLATFORMS=platforms)
    falls_back = (platforms, spec) == ("cuda,cpu", None)
    assert ("RuntimeWarning" if falls_back else "DeviceError") in result.stderr
    assert f"JAX_PLATFORMS={platforms!r}" in result.stderr
    assert "rocm" not in result.stderr
    assert "AssertionError" not in result.stderr
