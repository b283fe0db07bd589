"""Compare training and prediction in Axonal, Keras, PyTorch and hand-written JAX.

Each measurement has a process of its own. Configurations take turns, so that a machine whose speed
drifts treats them alike. The exit status is 1 if a run fails or the runs do not train the same
model to a like loss. A missed target is only reported.

`--device gpu` compares training with PyTorch, and adds three large models. On a machine without a
GPU it runs only with `--quick`, at tiny sizes on the CPU.
"""

import argparse
import compileall
import contextlib
import dataclasses
import json
import os
import platform
import pty
import re
import subprocess
import sys
import tempfile
import termios
import time
from importlib import metadata, util
from pathlib import Path

import numpy as np
import verdicts
from workloads import LARGE, TORCH_ONLY, WORKLOADS, named

# glibc hands large freed blocks back to the kernel, and PyTorch then faults them in on every step.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31)}
# Name: framework, options of its `fit`, environment.
CONFIGS = {
    "axonal": ("axonal", {}, {}),
    "baseline": ("axonal", {}, {}),  # Another checkout of Axonal; see --baseline.
    "keras": ("keras", {}, {}),
    "keras-best": ("keras", {"best": True}, ALLOCATOR),
    "torch": ("torch", {}, {}),
    "torch-best": ("torch", {"best": True}, ALLOCATOR),
    "torch-compile": ("torch", {"best": True, "compiled": True}, ALLOCATOR),
    "jax-scan": ("jax", {"scan": True}, {}),
    "jax-step": ("jax", {"scan": False}, {}),
}


GPU_MINUTES, GPU_STEPS = 10, 200


def default_configs(name, quick, suite):
    """Every configuration but those that cannot win or that only repeat another."""
    if suite == "gpu" or name in (*LARGE, *TORCH_ONLY):
        return ["axonal", "torch-best", *["torch-compile"] * (not quick or name == "forecast")]
    if name == "forecast-short":
        return ["axonal", "keras", "torch", "torch-best", "jax-scan"]
    skipped = {"baseline", "jax-scan" if WORKLOADS[name].convolutional else "jax-step"}
    if quick and name != "forecast":
        skipped.add("torch-compile")
    return [config for config in CONFIGS if config not in skipped]


def launch(job, folder, environment):
    """Run a job in a new process, on a terminal so that progress bars are really drawn."""
    output = folder / "result.json"
    output.unlink(missing_ok=True)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    job = job | {"output": str(output), "started": time.monotonic()}
    on_cpu = {} if job["on_gpu"] else {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    child = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("worker.py"), json.dumps(job)],
        env=os.environ | {"KERAS_BACKEND": "jax"} | on_cpu | environment,
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    tail = b""
    with contextlib.suppress(OSError):  # How Linux reports that the terminal was closed.
        while chunk := os.read(ours, 65536):
            tail = (tail + chunk)[-3000:]
    os.close(ours)
    if child.wait() or not output.exists():
        return {"error": f"exit status {child.returncode}\n{tail.decode(errors='replace')}"}
    return json.loads(output.read_text())


def measure(options, common, folder):
    """Yield the runs, with each workload's configurations in a new order on each repeat."""
    for repeat in range(options.repeats):
        for name in options.workloads:
            if time.monotonic() > options.deadline:
                print(f"Out of time before {name}. Run it with --workloads.", file=sys.stderr)
                continue
            workload = named(name, options.quick)
            if common["on_gpu"] and name not in LARGE:  # Or an epoch would be too short to time.
                workload = dataclasses.replace(workload, steps=max(workload.steps, GPU_STEPS))
            if options.quick:
                workload = dataclasses.replace(workload, steps=2)
            if repeat == 0:
                for part, array in zip("xy", workload.data(), strict=True):
                    np.save(folder / f"{name}-{part}.npy", array)
            configs = options.configs or default_configs(name, options.quick, options.device)
            if name in TORCH_ONLY:
                configs = [c for c in configs if CONFIGS[c][0] in ("axonal", "torch")]
            if options.baseline and "baseline" not in configs:
                configs = [*configs, "baseline"]
            turn = repeat * len(configs) // options.repeats
            for config in configs[turn:] + configs[:turn]:
                framework, settings, environment = CONFIGS[config]
                if config == "baseline":
                    environment = {"PYTHONPATH": str(options.baseline.resolve())}
                job = {"workload": name, "steps": workload.steps, **common}
                job |= {"framework": framework, "options": settings}
                run = {"workload": name, "config": config, **launch(job, folder, environment)}
                outcome = run.get("error") or f"{run['step'] * 1e6:,.0f} us per step"
                print(
                    f"[{repeat + 1}/{options.repeats}] {name}, {config}: {outcome}", file=sys.stderr
                )
                yield run


def describe_machine():
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = [f"{processor}, {cores} cores", f"Python {platform.python_version()}"]
    for package in ("axonal", "jax", "keras", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return "; ".join(facts)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS | LARGE)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--configs", nargs="+", choices=CONFIGS, help="default: all that can win")
    parser.add_argument("--repeats", type=int, help="default: 3, or 1 if quick or on a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    parser.add_argument("--quick", action="store_true", help="two steps an epoch, as a smoke test")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="also run this checkout")
    options = parser.parse_args()
    if (options.baseline or "baseline" in (options.configs or ())) and not (
        options.baseline and (options.baseline / "axonal" / "__init__.py").is_file()
    ):
        parser.error("--baseline must name a checkout of Axonal")
    others = any(config.startswith(("keras", "jax")) for config in options.configs or ())
    if others and options.device == "gpu":
        parser.error("on a GPU, only Axonal and PyTorch are compared")
    if options.repeats is None:
        options.repeats = 1 if options.quick or options.device == "gpu" else 3
    # No small workload starts in the last minute and a half of the time that a GPU is given.
    timed = options.device == "gpu" and not options.workloads and options.repeats == 1
    options.deadline = time.monotonic() + (60 * GPU_MINUTES - 90 if timed else float("inf"))
    on_gpu = [*LARGE, *(name for name in WORKLOADS if name not in ("forecast-short", *TORCH_ONLY))]
    options.workloads = options.workloads or (
        on_gpu if options.device == "gpu" else list(WORKLOADS)
    )
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main():
    options = parse()
    # pip byte-compiles the peers when it installs them, but not an editable Axonal.
    own = Path(util.find_spec("axonal").origin).parent
    for root in [own, options.baseline / "axonal"] if options.baseline else [own]:
        for folder in (root, root / "nn", root / "data", root / "train"):
            compileall.compile_dir(folder, quiet=1)
    common = {"quick": options.quick, "suite": options.device, "on_gpu": options.device == "gpu"}
    results = {"machine": describe_machine(), **common, "runs": []}
    with tempfile.TemporaryDirectory() as name:
        peak = launch(common, Path(name), {})
        if "error" in peak:
            sys.exit(f"Measuring the matrix product failed: {peak['error']}")
        if common["on_gpu"] and not (peak["gpu"] or options.quick):
            sys.exit(
                "JAX finds no GPU; `axonal doctor` says why. --quick runs tiny sizes on the CPU."
            )
        results |= peak
        common["on_gpu"] = results["on_gpu"] = bool(peak["gpu"])
        try:
            for run in measure(options, common, Path(name)):
                results["runs"].append(run)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
        except KeyboardInterrupt:
            print("Interrupted. These are the runs so far.", file=sys.stderr)
    print(verdicts.report(results))
    return 1 if verdicts.problems(results) else 0


if __name__ == "__main__":
    sys.exit(main())
