"""Turn `device=` into JAX devices, or say why that cannot be done."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from axonal.core.errors import AxonalWarning, DeviceError, listing, unknown, warn
from axonal.core.hardware.findings import (
    GPU_PLATFORMS,
    PLATFORMS,
    Diagnosis,
    builds,
    diagnose,
    install_command,
)
from axonal.core.hardware.machine import Machine, gpu_vendors, inspect

Device: TypeAlias = Any  # jax.Device comes from a compiled module that has no stubs.
DeviceSpec: TypeAlias = str | Device | Sequence[str | Device] | None
_EXAMPLES = '"cpu", "gpu", "tpu", "gpu:1", "all", a JAX device or a list of devices'


def resolve(spec: DeviceSpec) -> tuple[Device, ...]:
    """Find the devices that `spec` names. It never gives another device in their place.

    Args:
        spec: `None` is the best local device, or the one set by `jax.default_device`. `"gpu"` is
            this host's first GPU and `"gpu:1"` its second. `"all"` is every device of the best
            platform, across hosts. A list holds distinct devices of one platform.

    Raises:
        DeviceError: With what was asked, what exists, the cause and the fix.
    """
    if spec is None:
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        return (_best()[0] if chosen is None else _one(chosen),)
    if isinstance(spec, str) and spec == "all":
        return tuple(jax.devices(_best()[0].platform))
    if isinstance(spec, str | bytes) or not isinstance(spec, Sequence):
        return (_one(spec),)
    devices = tuple(map(_one, spec))
    if not devices:
        raise DeviceError(f"device= is an empty list. Pass {_EXAMPLES}.")
    names = listing(map(_name, devices))
    if len(set(devices)) < len(devices):
        raise DeviceError(f"device= names a device twice: {names}. List each once.")
    if len({device.platform for device in devices}) > 1:
        raise DeviceError(f"device= mixes platforms: {names}. List devices of one platform.")
    return devices


def default() -> Device:
    """The device on which JAX runs what is not placed. Unlike `resolve`, it never warns."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices()[0] if chosen is None else _one(chosen)


def describe(devices: Sequence[Device]) -> str:
    """Name devices in a few words: `cpu`, `gpu:0 (NAME)` or `4 x cpu`."""
    first = devices[0]
    name = _name(first) if len(devices) == 1 else f"{len(devices)} x {first.platform}"
    if first.platform != "cpu":
        name += f" ({first.device_kind})"
    hosts = len({device.process_index for device in devices})
    return f"{name} on {hosts} hosts" if hosts > 1 else name.replace("cpu:0", "cpu")


def _one(spec: object) -> Device:
    if isinstance(spec, jax.Device):
        return spec
    match = re.fullmatch(r"(\w+)(?::(\d+))?", spec) if isinstance(spec, str) else None
    if match is None:
        raise DeviceError(f"cannot read device={spec!r:.80}. Pass {_EXAMPLES}.")
    platform, index = match[1], int(match[2] or 0)
    if platform == "all":
        raise DeviceError('"all" stands alone, as device="all": it takes no index and no list.')
    devices = _local(platform)
    if not devices:
        if platform not in PLATFORMS:
            raise DeviceError(unknown("device", spec, [*PLATFORMS[:3], "all"]))
        raise DeviceError(_explain(f"device={spec!r} is not available.", platform))
    if index >= len(devices):
        fix = f'Devices count from 0, so the last is "{platform}:{len(devices) - 1}".'
        if platform == "cpu":
            fix += f"\nFor more virtual CPU devices, run with JAX_NUM_CPU_DEVICES={index + 1}."
        raise DeviceError(f"device={spec!r} is not available. {_found()}\n{fix}")
    return devices[index]


def _local(platform: str | None) -> list[Device]:
    try:
        return list(jax.local_devices(backend=platform))
    except (RuntimeError, AssertionError):  # JAX asserts when it skips every platform it was given.
        return []


def _best() -> list[Device]:
    devices = _local(None)
    if not devices:
        raise DeviceError(_explain("JAX could not start.", None))
    if devices[0].platform == "cpu":
        _warn_of_unused_gpu()
    return devices


@functools.cache
def _warn_of_unused_gpu() -> None:
    """Warn, once, unless the CPU is all there is or is what the user put first."""
    wanted = _platform_setting()
    if not wanted.startswith("cpu") and (wanted or gpu_vendors()):
        message = _explain("Axonal is falling back to the CPU.", "gpu")
        warn(message, DeviceRuntimeWarning)


class DeviceRuntimeWarning(AxonalWarning, RuntimeWarning):
    """A filter on `RuntimeWarning` catches this too."""


def _explain(headline: str, platform: str | None) -> str:
    """Give the causes in our own words, since JAX's name vendors that nobody mentioned."""
    machine = inspect()
    if setting := _platform_setting():  # It may have come from jax.config.
        environment = machine.environment | {"JAX_PLATFORMS": setting}
        machine = dataclasses.replace(machine, environment=environment)
    findings = diagnose(machine, [name for name in PLATFORMS if _local(name)])
    if platform in ("cpu", "tpu"):
        findings = [finding for finding in findings if finding.code == "platform-missing"]
    if not any(finding.severity == "problem" or machine.vendors for finding in findings):
        findings = [_absence(machine, platform), *findings]
    causes = [f"{finding.problem}\n  {finding.fix}" for finding in findings[:4]]
    return "\n".join([f"{headline} {_found()}", *causes, "`axonal doctor` gives a full report."])


def _absence(machine: Machine, platform: str | None) -> Diagnosis:
    """The plain reason why a platform is missing from a setup in which nothing is broken."""
    setting = _platform_setting()
    vendor = GPU_PLATFORMS.get(platform or "")
    is_gpu = platform == "gpu" or vendor is not None
    if is_gpu and not (vendor in machine.vendors if vendor else machine.vendors):
        problem = f"This machine shows no {f'{vendor} ' if vendor else ''}GPU."
        fix = 'Pass device="cpu", or leave device= out to take the best there is.'
    elif platform == "tpu" and "libtpu" not in machine.plugins:
        problem = "The installed JAX has no TPU support."
        fix = f'On a TPU machine run `{install_command(machine, "tpu")}`; else pass device="cpu".'
    elif setting and platform and platform not in setting.split(","):
        problem = f"JAX_PLATFORMS={setting!r} leaves {platform} out."
        fix = "Run `unset JAX_PLATFORMS`, so that JAX chooses."
    else:
        plugins = listing(builds(machine) or machine.plugins)
        problem = f"JAX's plugin ({plugins}) gave no device." if plugins else "Its backend failed."
        fix = "Run `axonal doctor` to see the error."
    return Diagnosis("absent", problem, fix)


def _platform_setting() -> str:
    return str(jax.config.jax_platforms or "")  # type: ignore[attr-defined]


def _found() -> str:
    devices = dict.fromkeys([*_local(None), *_local("cpu")])
    return f"Devices found: {listing(map(_name, devices)) or 'none'}."


def _name(device: Device) -> str:
    """The string that `resolve` reads as this device, if it is on this host."""
    local = _local(device.platform)
    return f"{device.platform}:{local.index(device) if device in local else device.id}"
