"""The doctor's report: the machine, the trial run and the diagnoses, as text or JSON."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from axonal import __version__
from axonal.core.hardware.findings import Diagnosis, diagnose
from axonal.core.hardware.machine import Machine
from axonal.core.report import printable
from axonal.doctor.probe import LOADING, STARTING, JaxProbe

HEALTHY, IMPAIRED, BROKEN = 0, 1, 3  # argparse uses 2 for a wrong command line.
_REBUILD = (
    "Run `pip install --force-reinstall --no-deps --no-cache-dir -v .` in a clone of Axonal, and "
    "look for errors in its output. It needs a C++17 compiler: `apt install g++`, or "
    "`xcode-select --install` on macOS."
)


@dataclass(frozen=True)
class DoctorReport:
    """The facts about a machine and the result of trying JAX on it."""

    machine: Machine
    probe: JaxProbe

    @property
    def findings(self) -> list[Diagnosis]:
        """The diagnoses, problems before notes."""
        known = diagnose(self.machine, self.probe.platforms)
        diagnoses = [*known, *_trial_findings(self.machine, self.probe, known)]
        return sorted(diagnoses, key=lambda finding: finding.severity == "note")

    @property
    def status(self) -> int:
        """The exit status: 0 if all is well, 1 if there is a problem, 3 if no device trains."""
        if all(device["error"] for device in self.probe.devices):
            return BROKEN
        return IMPAIRED if any(f.severity == "problem" for f in self.findings) else HEALTHY

    def to_json(self) -> str:
        """The whole report, for scripts."""
        report = {
            "axonal": __version__,
            "status": self.status,
            **asdict(self.machine),
            "devices": self.probe.devices,
            "native_kernels": self.probe.instruction_set or None,
            "findings": [asdict(finding) for finding in self.findings],
        }
        return json.dumps(report, indent=2)

    def __str__(self) -> str:
        machine, native = self.machine, self.probe.instruction_set
        sections = {
            "System": [machine.system + (f", WSL {machine.wsl}" if machine.wsl else "")],
            "Versions": _pairs({"axonal": __version__, **machine.versions}),
            "Plugins": _pairs(machine.plugins),
            "GPUs": list(machine.gpus or machine.vendors),
            "Drivers": _pairs(machine.drivers),
            "Environment": [f"{name}={value!r}" for name, value in machine.environment.items()],
            "Native code": [native] if native else [],
            "Devices": [
                f"{d['name']} ({d['kind']}): {'FAILED' if d['error'] else 'training step passed'}"
                for d in self.probe.devices
            ],
        }
        lines = [
            f"{'' if row else title:13}{entry}"
            for title, entries in sections.items()
            for row, entry in enumerate(entries or ["none"])
        ]
        for finding in self.findings:
            problem = f"{finding.severity.capitalize()}: {finding.problem}"
            lines += ["", *textwrap.wrap(problem, 100, subsequent_indent="  ")]
            lines.append(f"  Fix: {finding.fix}")  # On one line, so that a command can be copied.
        verdict = {
            HEALTHY: "No problems found.",
            IMPAIRED: "Axonal can train here, but see the problems above.",
            BROKEN: "Axonal cannot train here.",
        }
        return printable("\n".join([*lines, "", verdict[self.status]]))


def _trial_findings(
    machine: Machine, probe: JaxProbe, known: list[Diagnosis]
) -> Iterator[Diagnosis]:
    """Diagnose from what JAX did, leaving out failures that `known` already explains."""
    codes = {finding.code for finding in known}
    for error in probe.plugin_errors:
        yield _plugin_failure(error)
    if probe.native_error:
        yield Diagnosis(
            "no-native-kernels",
            f"The native CPU kernels cannot run: {probe.native_error}. Everything works without "
            "them, but on a CPU it takes up to three times as long.",
            _REBUILD,
            "note",
        )
    for device in probe.devices:
        if device["error"]:
            yield Diagnosis(
                "step-failed",
                f"A training step failed on {device['name']}: {device['error']}",
                "If it is out of memory, stop the other programs on it, or run `export "
                "XLA_PYTHON_CLIENT_PREALLOCATE=false`. Otherwise run `pip check` and reinstall "
                "what it names.",
            )
    if probe.failure:
        if not (probe.platforms == [] and "platform-missing" in codes):
            yield _stop(machine, probe)
        return
    unexplained = codes <= {"wsl"} and not probe.plugin_errors
    if unexplained and machine.vendors and "gpu" not in (probe.platforms or ()):
        yield Diagnosis(
            "gpu-unused",
            "This machine has a GPU and JAX has a plugin for it, but JAX found no GPU.",
            "Check that this user may open the GPU's files in /dev. To see the plugin's own log, "
            'run `TF_CPP_MIN_LOG_LEVEL=0 python -c "import jax; jax.devices()"`.',
        )


def _stop(machine: Machine, probe: JaxProbe) -> Diagnosis:
    """Diagnose a trial that did not finish."""
    if probe.hung:
        return Diagnosis(
            "jax-hung",
            f"JAX hung while {probe.stage}: {probe.failure}.",
            "Stop other programs that hold the device, or reboot. On a slow machine, raise "
            "--timeout. `export JAX_PLATFORMS=cpu` avoids the device meanwhile.",
        )
    if probe.stage == LOADING:
        problem = f"The library of native CPU kernels is damaged: {probe.failure}."
        return Diagnosis("native-kernels-crashed", problem, _REBUILD)
    flags = machine.environment.get("XLA_FLAGS")
    # The first line of XLA's log that speaks of a flag. A list of all flags may follow it.
    if flags and (said := re.search(r"(?i)\.cc:\d+\] (.*flag.*)", "\n".join(probe.stderr))):
        return Diagnosis(
            "xla-flags",
            f"XLA stops at XLA_FLAGS={flags!r}: {said[1]}",
            "Correct or remove that flag, or run `unset XLA_FLAGS`. Flags come and go between "
            "versions of jaxlib.",
        )
    if probe.stage == STARTING and probe.platforms == [] and machine.plugins:
        return _plugin_failure(probe.failure)
    last_words = f" Its last output: {probe.stderr[-1]}" if probe.stderr else ""
    return Diagnosis(
        "jax-crashed",
        f"JAX failed while {probe.stage}: {probe.failure.rstrip('.')}.{last_words}",
        "Run `pip install --force-reinstall jax jaxlib`, and uninstall any plugin that you do not "
        "use. If `JAX_PLATFORMS=cpu axonal doctor` passes, the fault is in a plugin or a driver.",
    )


def _plugin_failure(error: str) -> Diagnosis:
    return Diagnosis(
        "plugin-failed",
        f"A JAX plugin failed to load: {error}",
        "Fix any other problem listed here first. Then try `unset LD_LIBRARY_PATH`, which can "
        "shadow the plugin's libraries, and reinstall the plugin, or `pip uninstall` it if unused.",
    )


def _pairs(versions: dict[str, str]) -> list[str]:
    return [f"{name} {version}".strip() for name, version in versions.items()]
