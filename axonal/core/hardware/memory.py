"""How much memory a device has, and a short error when it runs out."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from axonal.core.errors import AxonalError, DeviceError
from axonal.core.hardware import devices

_ROOT = Path("/")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # Of versions 2 and 1.


class _NoRoom(MemoryError):
    """A program that needs more memory than its device has."""


def capacity(device: devices.Device) -> int | None:
    """The bytes that JAX may use on a device, if that is known."""
    if device.platform == "cpu":
        if not hasattr(os, "sysconf"):
            return None
        return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits()])
    limit: int | None = (device.memory_stats() or {}).get("bytes_limit")
    return limit


def _container_limits() -> Iterator[int]:
    """The memory limits of this process's control group and those above it, on Linux."""
    groups = _ROOT / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if name := _LIMIT_FILES.get(controllers):
            for folder in (Path(group), *Path(group).parents):
                file = _ROOT / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdecimal():
                    yield int(limit)


def needed(compiled: jax.stages.Compiled) -> int:
    """The bytes on one device of a program's arguments, results and temporary buffers."""
    if (sizes := compiled.memory_analysis()) is None:
        return 0
    buffers = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(buffers + sizes.temp_size_in_bytes)


def require_room(compiled: jax.stages.Compiled, device: devices.Device) -> None:
    """Fail as a call would on a device that cannot swap, but before it consumes its arguments."""
    if device.platform != "cpu" and (limit := capacity(device)) and needed(compiled) > limit:
        raise _NoRoom


def amount(count: float) -> str:
    """A number of bytes, to three digits."""
    unit = min(4, max(1, (int(count * 1.025).bit_length() - 1) // 10))
    return f"{count / 1024**unit:.3g} {' KMGT'[unit]}iB"


@contextlib.contextmanager
def explaining(where: devices.DeviceSpec, advice: Callable[[], str]) -> Iterator[None]:
    """Turn the device's lack of memory into a `DeviceError` that goes on with this advice."""
    try:
        yield
    except (_NoRoom, jax.errors.JaxRuntimeError, ValueError) as error:
        if not (isinstance(error, _NoRoom) or _is_xla_out_of_memory(error)):
            raise
        device = devices.resolve(where)[0]
        has = f", of which it has {amount(limit)}" if (limit := capacity(device)) else ""
        name = devices.describe([device])
        raise DeviceError(f"{name} is out of memory{has}.\n{advice()}") from None


def _is_xla_out_of_memory(error: Exception) -> bool:
    """XLA has no class for this error, so only its text tells."""
    signs = ("RESOURCE_EXHAUSTED", "Out of memory")
    return not isinstance(error, AxonalError) and any(sign in str(error) for sign in signs)
