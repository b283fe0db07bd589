"""Diagnoses from a machine's facts. None names a vendor unless the machine or the user has."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from axonal.core.errors import listing, unknown
from axonal.core.hardware.machine import GPU_PLUGIN, Machine

GPU_PLATFORMS = {"cuda": "NVIDIA", "rocm": "AMD"}
PLATFORMS = ("cpu", "gpu", "tpu", *GPU_PLATFORMS)
_OLDEST_DRIVER = {"cuda12": 525, "cuda13": 580}
_LEAST_CAPABILITY = {"cuda13": 7.5}
_MASKS = {
    "CUDA_VISIBLE_DEVICES": ("NVIDIA", "AMD"),
    "HIP_VISIBLE_DEVICES": ("AMD",),
    "ROCR_VISIBLE_DEVICES": ("AMD",),
}


@dataclass(frozen=True)
class Diagnosis:
    """One thing that is wrong, and its fix. `code` is stable, for scripts."""

    code: str
    problem: str
    fix: str
    severity: Literal["problem", "note"] = "problem"


def diagnose(machine: Machine, platforms: Collection[str] | None) -> list[Diagnosis]:
    """Find what keeps JAX from a device.

    Args:
        machine: The facts.
        platforms: The platforms that JAX started, aliases included. It is empty if JAX refused
            to start, and `None` if it crashed or hung, which says nothing about any platform.
    """
    return [
        *_platform_setting(machine, platforms),
        *_hidden_gpus(machine),
        *_wsl(machine, platforms or ()),
        *_drivers(machine, platforms or ()),
        *_plugins(machine, platforms or ()),
    ]


def install_command(machine: Machine, platform: str) -> str:
    """The command that installs the build of the installed JAX for a platform or a plugin."""
    if platform == "cuda":
        old = _too_old(machine, "cuda13") or _card_too_old(machine, "cuda13")
        platform = "cuda12" if old else "cuda13"
    if platform in ("rocm", "rocm60", "rocm7"):
        platform = "rocm7-local"  # The one ROCm extra that every supported JAX has.
    pin = f"=={machine.versions['jax']}" if "jax" in machine.versions else ""
    return f'pip install "jax[{platform}]{pin}"'


def builds(machine: Machine) -> dict[str, list[str]]:
    """The installed GPU builds, such as `cuda12`, each with its distributions."""
    by_build: dict[str, list[str]] = {}
    for name in machine.plugins:
        if match := GPU_PLUGIN.fullmatch(name):
            by_build.setdefault(match[1], []).append(name)
    return by_build


def _platform_setting(machine: Machine, platforms: Collection[str] | None) -> Iterator[Diagnosis]:
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        value = machine.environment.get(variable, "")
        if not value:
            continue
        setting, fix = f"{variable}={value!r}", f"Run `unset {variable}`, so that JAX chooses."
        names = value.split(",")
        if set(names) == {"cpu"} and machine.vendors:
            yield Diagnosis("cpu-forced", f"{setting} keeps JAX off the GPU.", fix, "note")
        if platforms is None:
            continue
        for name in names:
            # If JAX refused to start, a platform that may well work is not the one to blame.
            if name in platforms or (not platforms and _plausible(machine, name)):
                continue
            if name in PLATFORMS:
                problem = f"{setting} names {name!r}, which JAX cannot start here."
            else:
                problem = f"{setting} has an {unknown('platform', name, PLATFORMS[:3])}"
            yield Diagnosis("platform-missing", problem, fix)


def _plausible(machine: Machine, platform: str) -> bool:
    if platform in GPU_PLATFORMS:
        return GPU_PLATFORMS[platform] in machine.drivers and _has_build(machine, platform)
    return platform == "cpu"


def _has_build(machine: Machine, platform: str) -> bool:
    return any(build.startswith(platform) for build in builds(machine))


def _hidden_gpus(machine: Machine) -> Iterator[Diagnosis]:
    for variable, vendors in _MASKS.items():
        value = machine.environment.get(variable)
        if value is None:
            continue
        # The list ends at its first invalid entry, so the first decides whether any GPU shows.
        first = value.split(",")[0].strip()
        in_range = first.isdecimal() and (not machine.gpus or int(first) < len(machine.gpus))
        if in_range or first.startswith(("GPU-", "MIG-")):
            continue
        count = f" This machine has {len(machine.gpus)}, counted from 0." if machine.gpus else ""
        yield Diagnosis(
            "gpus-hidden",
            f"{variable}={value!r} hides every GPU.{count}",
            f"Run `unset {variable}`, or `export {variable}=0` for the first GPU.",
            "problem" if set(vendors) & set(machine.vendors) else "note",
        )


def _wsl(machine: Machine, platforms: Collection[str]) -> Iterator[Diagnosis]:
    if machine.wsl == 1:
        yield Diagnosis(
            "wsl",
            "This is WSL 1, which cannot reach a GPU.",
            "In Windows, run `wsl --set-version DISTRIBUTION 2`.",
            "note",
        )
    elif machine.wsl and "gpu" not in platforms:
        yield Diagnosis(
            "wsl",
            "This is WSL 2, where the GPU's driver comes from Windows, and JAX's support for "
            "GPUs is experimental.",
            "Install or update the driver in Windows, never inside WSL, then run `wsl --shutdown`. "
            "/usr/lib/wsl/lib must come before any other copy of it on the library path.",
            "note",
        )
    elif machine.system.startswith("Windows") and machine.vendors:
        yield Diagnosis(
            "wsl",
            "JAX has no GPU build for native Windows.",
            "Run `wsl --install`, and install Axonal inside WSL 2.",
        )


def _drivers(machine: Machine, platforms: Collection[str]) -> Iterator[Diagnosis]:
    if "gpu" in platforms or machine.wsl:
        return
    if machine.driver_error and "NVIDIA" in machine.vendors:
        yield Diagnosis(
            "driver-broken",
            f"The NVIDIA driver does not answer: {machine.driver_error}",
            "Reboot if it was just updated. Otherwise reinstall it, until `nvidia-smi` works.",
        )
        return
    for vendor in sorted(set(machine.vendors) - set(machine.drivers)):
        flag = "--gpus all" if vendor == "NVIDIA" else "--device /dev/kfd --device /dev/dri"
        yield Diagnosis(
            "driver-missing",
            f"This machine has an {vendor} GPU, but its driver is not loaded here.",
            f"Install the {vendor} driver and reboot. In a container, use `docker run {flag}`.",
        )


def _plugins(machine: Machine, platforms: Collection[str]) -> Iterator[Diagnosis]:
    installed = builds(machine)
    for platform, vendor in GPU_PLATFORMS.items():
        if machine.system.startswith("Windows") or "gpu" in platforms:
            break
        if vendor in machine.vendors and not _has_build(machine, platform):
            build = f"built for {listing(installed)}" if installed else "the CPU-only build"
            first = "Install ROCm 7, then run" if platform == "rocm" else "Run"
            yield Diagnosis(
                "cpu-only-install",
                f"This machine has an {vendor} GPU, but the installed JAX is {build}.",
                f"{first} `{install_command(machine, platform)}`.",
            )
    if len(installed) > 1:
        keep = max(installed, key=lambda build: (_suits(machine, build), build))
        names = " ".join(name for build in installed for name in installed[build])
        yield Diagnosis(
            "two-plugins",
            f"JAX has several GPU plugins, which compete: {listing(installed)}.",
            f"Run `pip uninstall {names}`, then `{install_command(machine, keep)}`.",
        )
    jaxlib = machine.versions.get("jaxlib", "")
    for build, distributions in installed.items():
        # A CUDA plugin must match exactly. ROCm's have patch releases of their own.
        digits = 3 if build.startswith("rocm") else None
        wrong = [
            f"{name} {machine.plugins[name]}"
            for name in distributions
            if _release(machine.plugins[name])[:digits] != _release(jaxlib)[:digits]
        ]
        if jaxlib and wrong:
            yield Diagnosis(
                "plugin-mismatch",
                f"The {build} plugin does not match jaxlib {jaxlib}: {listing(wrong)}.",
                f"Run `{install_command(machine, build)}`.",
            )
        if _card_too_old(machine, build):
            yield Diagnosis(
                "gpu-too-old",
                f"JAX's {build} build needs compute capability {_LEAST_CAPABILITY[build]}, and a "
                f"GPU here has {machine.capability}.",
                f"Run `pip uninstall {' '.join(distributions)}`, then "
                f"`{install_command(machine, 'cuda12')}`.",
            )
        elif _too_old(machine, build):
            fix = f"Update the driver{' in Windows' if machine.wsl else ''}"
            if not _too_old(machine, "cuda12"):
                remove = f"pip uninstall {' '.join(distributions)}"
                fix += f", or run `{remove}`, then `{install_command(machine, 'cuda12')}`"
            yield Diagnosis(
                "driver-too-old",
                f"The NVIDIA driver is {machine.drivers['NVIDIA']}, and JAX's {build} build needs "
                f"{_OLDEST_DRIVER[build]} or later.",
                fix + ".",
            )


def _too_old(machine: Machine, build: str) -> bool:
    driver = _release(machine.drivers.get("NVIDIA", ""))
    return bool(driver) and driver[0] < _OLDEST_DRIVER.get(build, 0)


def _card_too_old(machine: Machine, build: str) -> bool:
    return machine.capability is not None and machine.capability < _LEAST_CAPABILITY.get(build, 0)


def _suits(machine: Machine, build: str) -> bool:
    old = _too_old(machine, build) or _card_too_old(machine, build)
    return GPU_PLATFORMS[build[:4]] in machine.vendors and not old


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: `0.10.2.post1` gives `(0, 10, 2)`."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()
