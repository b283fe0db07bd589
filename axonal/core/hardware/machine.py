"""What can be learnt about a machine without importing JAX."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
# Named one by one, because a report gets pasted in public and a prefix could catch a secret.
VARIABLES = (
    "JAX_PLATFORMS",
    "JAX_PLATFORM_NAME",
    "JAX_NUM_CPU_DEVICES",
    "JAX_ENABLE_X64",
    "JAX_DISABLE_JIT",
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "PJRT_NAMES_AND_LIBRARY_PATHS",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
)
GPU_PLUGIN = re.compile(r"jax-((cuda|rocm)\d+)-(?:plugin|pjrt)")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_DEVICE_FILES = {"dev/nvidiactl": "NVIDIA", "dev/kfd": "AMD"}
_WSL_LIBRARIES = "usr/lib/wsl/lib"


@dataclass(frozen=True)
class Machine:
    """Hardware, packages and settings.

    Attributes:
        system: The operating system, such as `Linux x86_64`.
        wsl: The version of the Windows Subsystem for Linux, or 0 outside it.
        versions: The version of Python and of each package that matters.
        plugins: The version of each installed JAX plugin, by distribution name.
        vendors: Makers of the GPUs that are present, whether or not they work.
        drivers: The vendors whose driver is loaded, each with its version if that is known.
        gpus: The GPUs that `nvidia-smi` lists.
        capability: The lowest compute capability among them, if it tells.
        driver_error: What `nvidia-smi` said, if it failed.
        environment: The variables that affect JAX's choice of devices.
    """

    system: str = ""
    wsl: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)
    vendors: tuple[str, ...] = ()
    drivers: dict[str, str] = field(default_factory=dict)
    gpus: tuple[str, ...] = ()
    capability: float | None = None
    driver_error: str = ""
    environment: dict[str, str] = field(default_factory=dict)


def inspect(root: Path = Path("/")) -> Machine:
    """Look at the machine whose `/dev`, `/proc` and `/sys` lie under `root`."""
    vendors = gpu_vendors(root)
    drivers = {
        v: "" for path, v in _DEVICE_FILES.items() if v in vendors and (root / path).exists()
    }
    rows, error = _ask_nvidia_smi(root, "driver_version")
    gpus, version = tuple(name for name, _ in rows), rows[0][1] if rows else ""
    # A query of its own, which drivers before 510 refuse.
    capabilities = _ask_nvidia_smi(root, "compute_cap")[0] if rows else []
    if loaded := re.search(r"\b\d{3}\.[\d.]+", _read(root / "proc/driver/nvidia/version")):
        version = version or loaded[0]
    if version:
        drivers["NVIDIA"] = version
    if "AMD" in drivers:
        drivers["AMD"] = _read(root / "sys/module/amdgpu/version")
    versions, plugins = _installed()
    kernel = _read(root / "proc/sys/kernel/osrelease")
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        wsl=1 if "Microsoft" in kernel else 2 if "microsoft" in kernel else 0,
        versions={"python": platform.python_version(), **versions},
        plugins=plugins,
        vendors=tuple(sorted({*vendors, *drivers})),
        drivers=drivers,
        gpus=gpus,
        capability=min((float(c) for _, c in capabilities if c.count(".") == 1), default=None),
        driver_error=error,
        environment={name: os.environ[name] for name in VARIABLES if name in os.environ},
    )


def gpu_vendors(root: Path = Path("/")) -> set[str]:
    """The makers of this machine's GPUs, from a few small files, so cheap enough for any run."""
    vendors = {vendor for path, vendor in _DEVICE_FILES.items() if (root / path).exists()}
    if (root / _WSL_LIBRARIES / "libcuda.so.1").exists():
        vendors.add("NVIDIA")
    amd = []
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor = _PCI_VENDORS.get(_read(device / "vendor"))
        # Display controllers and processing accelerators, but not a chipset or a sound card.
        if vendor and _read(device / "class").startswith(("0x03", "0x12")):
            vendors.add(vendor)
            amd += [device] * (vendor == "AMD")
    # The graphics within a Ryzen have a driver too, but nobody expects to train on them.
    if amd and not any(map(_computes, amd)) and not (root / "opt/rocm").exists():
        vendors.remove("AMD")
    return vendors


def _computes(device: Path) -> bool:
    """Whether an AMD device is an accelerator, or has memory enough to be a card of its own."""
    memory = _read(device / "mem_info_vram_total")
    return _read(device / "class").startswith("0x12") or (memory.isdecimal() and int(memory) > 7e9)


def _ask_nvidia_smi(root: Path, number: str) -> tuple[list[tuple[str, str]], str]:
    """Return each GPU's name with one of its numbers, and the complaint if there was one."""
    tool = shutil.which("nvidia-smi") or shutil.which(root / _WSL_LIBRARIES / "nvidia-smi")
    if tool is None:
        return [], ""
    query = [tool, f"--query-gpu=name,{number}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi did not answer ({type(error).__name__})"
    rows = re.findall(r"^(.+), (\d[\d.]*)\s*$", answer.stdout, re.MULTILINE)
    if answer.returncode or not rows:
        return [], (answer.stdout + answer.stderr).strip().partition("\n")[0][:200]
    return rows, ""


def _installed() -> tuple[dict[str, str], dict[str, str]]:
    """Return the versions of `PACKAGES` and of JAX's plugins. The first on the path counts."""
    installed: dict[str, str] = {}
    plugins: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[_.]+", "-", distribution.name or "").lower()
        if name in PACKAGES:
            installed.setdefault(name, distribution.version)
        elif (
            GPU_PLUGIN.fullmatch(name)
            or name == "libtpu"
            or distribution.entry_points.select(group="jax_plugins")
        ):
            plugins.setdefault(name, distribution.version)
    return {name: installed[name] for name in PACKAGES if name in installed}, dict(
        sorted(plugins.items())
    )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
