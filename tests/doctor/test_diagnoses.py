"""Each diagnosis, on a machine staged as files: /dev, /proc, /sys, packages and nvidia-smi."""

import json
import sys

import pytest

from axonal.core.hardware import machine
from axonal.doctor.probe import LOADING, JaxProbe
from axonal.doctor.report import DoctorReport

CPU = {"name": "cpu:0", "kind": "cpu", "error": ""}
ON_CPU = JaxProbe(stage="done", platforms=["cpu"], devices=[CPU])
ON_GPU = JaxProbe(
    stage="done",
    platforms=["gpu", "cpu", "cuda"],
    devices=[{"name": "gpu:0", "kind": "Staged GPU", "error": ""}, CPU],
)
CUDA12 = {"jax_cuda12_plugin": "0.10.2", "jax_cuda12_pjrt": "0.10.2"}
CUDA13 = {"jax_cuda13_plugin": "0.10.2", "jax_cuda13_pjrt": "0.10.2"}


def nvidia(driver="590.10", capability="9.0"):
    answer = f"case $1 in *compute_cap) n={capability};; *) n={driver};; esac; echo Staged GPU, $n"
    return {"dev/nvidiactl": "", "bin/nvidia-smi": f"#!/bin/sh\n{answer}"}


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": vendor, "sys/bus/pci/devices/0/class": kind}


def amd(memory):
    card = {"sys/bus/pci/devices/0/mem_info_vram_total": str(memory), "dev/kfd": ""}
    return pci("0x1002", "0x030000") | card


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def examine(files=(), packages=(), probe=ON_CPU, **environment):
        files = dict(files)
        for name, version in {"jax": "0.10.2", "jaxlib": "0.10.2", **dict(packages)}.items():
            files[f"site/{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
            (tmp_path / name).chmod(0o755)
        with monkeypatch.context() as patch:
            for name in machine.VARIABLES:
                patch.delenv(name, raising=False)
            for name, value in {"PATH": str(tmp_path / "bin"), **environment}.items():
                patch.setenv(name, value)
            patch.setattr(sys, "path", [str(tmp_path / "site")])
            return DoctorReport(machine.inspect(tmp_path), probe)

    machine.inspect(tmp_path)  # Its lazy imports must happen while sys.path is whole.
    return examine


def only(report, code):
    assert [finding.code for finding in report.findings] == [code]
    return f"{report.findings[0].problem} {report.findings[0].fix}"


def test_a_machine_without_a_gpu_is_healthy_and_hears_of_no_vendor(examine):
    report = examine(pci("0x10de", "0x040300"))  # A sound card.
    assert (report.findings, report.status) == ([], 0)
    assert not any(word in str(report).lower() for word in ("cuda", "rocm", "nvidia", "amd"))


def test_a_working_gpu_is_reported_in_full(examine):
    report = examine(nvidia(), CUDA13, ON_GPU, CUDA_VISIBLE_DEVICES="0", JAX_SECRET="hush")
    assert (report.findings, report.status) == ([], 0)
    for part in ("jaxlib 0.10.2", "jax-cuda13-pjrt 0.10.2", "NVIDIA 590.10", "gpu:0 (Staged GPU)"):
        assert part in str(report)
    assert json.loads(report.to_json())["environment"] == {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        (nvidia("590.10"), "cuda13"),
        (nvidia("550.54.15"), "cuda12"),
        (nvidia("580.65", "7.0"), "cuda12"),
        (amd(24 << 30), "rocm7-local"),
        (amd(512 << 20) | {"opt/rocm/version": ""}, "rocm7-local"),
        ({"dev/kfd": ""}, "rocm7-local"),
    ],
)
def test_a_gpu_with_a_cpu_only_install_gets_the_build_that_suits_it(examine, files, extra):
    report = examine(files)
    assert f'pip install "jax[{extra}]==0.10.2"' in only(report, "cpu-only-install")
    assert report.status == 1


def test_a_v100_with_the_cuda13_build_is_told_to_change_it(examine):
    text = only(examine(nvidia("580.65", "7.0"), CUDA13), "gpu-too-old")
    assert "7.5" in text
    assert "jax[cuda12]" in text


def test_the_graphics_of_a_ryzen_laptop_are_no_gpu_to_train_on(examine):
    assert examine(amd(512 << 20)).findings == []


def test_a_plugin_for_the_other_vendor_does_not_count(examine):
    assert "built for cuda12" in only(examine({"dev/kfd": ""}, CUDA12), "cpu-only-install")


@pytest.mark.parametrize(
    ("files", "packages"),
    [
        (nvidia(), CUDA12 | {"jax_cuda12_pjrt": "0.10.1"}),
        ({"dev/kfd": ""}, {"jax_rocm7_plugin": "0.10.1"}),
    ],
)
def test_a_plugin_of_another_version_than_jaxlib(examine, files, packages):
    text = only(examine(files, packages), "plugin-mismatch")
    assert "0.10.1" in text
    assert '==0.10.2"' in text


def test_a_patch_release_of_the_rocm_plugin_matches(examine):
    assert examine({"dev/kfd": ""}, {"jax_rocm7_plugin": "0.10.2.1"}, ON_GPU).findings == []


def test_of_two_plugins_the_one_for_this_machine_stays(examine):
    text = only(examine(nvidia(), CUDA12 | {"jax_rocm7_plugin": "0.10.2"}), "two-plugins")
    assert "pip uninstall jax-cuda12-pjrt jax-cuda12-plugin jax-rocm7-plugin" in text
    assert "jax[cuda12]" in text


@pytest.mark.parametrize(("driver", "older_build_works"), [("550.54", True), ("470.82", False)])
def test_a_driver_too_old_for_the_plugin(examine, driver, older_build_works):
    text = only(examine(nvidia(driver), CUDA13), "driver-too-old")
    assert driver in text
    assert "580" in text
    assert ("jax[cuda12]" in text) == older_build_works


def test_the_driver_version_is_found_without_nvidia_smi(examine):
    line = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01  Wed Oct 27 2021"
    assert "470.82.01" in only(
        examine({"proc/driver/nvidia/version": line}, CUDA12), "driver-too-old"
    )


def test_a_gpu_without_its_driver(examine):
    assert "--gpus all" in only(examine(pci("0x10de", "0x030200"), CUDA13), "driver-missing")


def test_a_driver_that_does_not_answer(examine):
    broken = "#!/bin/sh\necho 'Failed to initialize NVML: version mismatch'\nexit 18"
    report = examine(nvidia() | {"bin/nvidia-smi": broken}, CUDA13)
    assert "version mismatch" in only(report, "driver-broken")


@pytest.mark.parametrize("value", ["", "-1", "none", "1", "-1,0"])
def test_a_mask_that_hides_every_gpu(examine, value):
    report = examine(nvidia(), CUDA13, CUDA_VISIBLE_DEVICES=value)
    assert "unset CUDA_VISIBLE_DEVICES" in only(report, "gpus-hidden")
    assert report.status == 1


@pytest.mark.parametrize("value", ["0", "0,-1", "GPU-8932f937"])
def test_a_mask_that_leaves_a_gpu(examine, value):
    assert examine(nvidia(), CUDA13, ON_GPU, CUDA_VISIBLE_DEVICES=value).findings == []


def test_a_platform_setting_is_blamed_only_for_what_is_missing(examine):
    refused = JaxProbe(stage="starting JAX's backends", platforms=[], failure="RuntimeError: rocm")
    report = examine(probe=refused, JAX_PLATFORMS="gpus,cpu")
    assert "Did you mean 'gpu'" in only(report, "platform-missing")
    assert report.status == 3


def test_choosing_the_cpu_on_a_machine_with_a_gpu_is_only_a_note(examine):
    report = examine(nvidia(), CUDA13, JAX_PLATFORMS="cpu")
    assert "unset JAX_PLATFORMS" in only(report, "cpu-forced")
    assert report.status == 0


@pytest.mark.parametrize(
    ("kernel", "fix"),
    [("4.4.0-19041-Microsoft", "--set-version"), ("5.15.1-microsoft-standard-WSL2", "in Windows")],
)
def test_wsl_is_recognised(examine, kernel, fix):
    assert fix in only(examine({"proc/sys/kernel/osrelease": kernel}), "wsl")


def test_under_wsl_the_gpu_is_found_through_the_windows_driver(examine):
    files = {
        "proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2",
        "usr/lib/wsl/lib/nvidia-smi": nvidia("560.94")["bin/nvidia-smi"],
    }
    report = examine(files, CUDA13)
    assert [finding.code for finding in report.findings] == ["driver-too-old", "wsl"]
    assert "Update the driver in Windows" in report.findings[0].fix


def test_a_gpu_that_is_unused_for_no_known_reason_is_still_a_problem(examine):
    assert "found no GPU" in only(examine(nvidia(), CUDA13), "gpu-unused")


def test_a_crash_in_the_native_library_is_not_blamed_on_jax(examine):
    report = examine(
        probe=JaxProbe(LOADING, "the process was killed (Bus error)", platforms=["cpu"])
    )
    (finding,) = report.findings
    assert (finding.code, report.status) == ("native-kernels-crashed", 3)
    assert "clone of Axonal" in finding.fix


def test_a_failed_step_names_its_device_and_cannot_control_the_terminal(examine):
    gpu = {"name": "gpu:0", "kind": "Staged GPU", "error": "out of memory \x1b[2J"}
    report = examine(nvidia(), CUDA13, JaxProbe("done", platforms=["gpu"], devices=[gpu, CPU]))
    assert "gpu:0: out of memory" in only(report, "step-failed")
    assert report.status == 1
    assert "\x1b" not in str(report)
