"""Try JAX in a subprocess, which may crash or hang without taking the doctor along.

The child appends a line of JSON to a file at each stage, so the parent knows how far it got.
"""

import json
import logging
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from axonal.core.errors import brief
from axonal.core.hardware.findings import PLATFORMS

STARTING, LOADING = "starting JAX's backends", "loading the native kernels"


@dataclass(frozen=True)
class JaxProbe:
    """What happened when JAX was tried.

    Attributes:
        stage: What the child was doing last, or `done`.
        failure: Why it stopped there, if it did not finish.
        hung: Whether it was stopped for taking too long.
        platforms: The platforms that started, empty if JAX refused, `None` if it never answered.
        devices: For each device its `name`, its `kind`, and the `error` of its training step.
        plugin_errors: The failures of plugins, which JAX only logs.
        instruction_set: The one in which the native kernels run, if they do.
        native_error: Why they do not.
        stderr: What the child wrote, by line.
    """

    stage: str = "starting Python"
    failure: str = ""
    hung: bool = False
    platforms: list[str] | None = None
    devices: list[dict[str, str]] = field(default_factory=list)
    plugin_errors: list[str] = field(default_factory=list)
    instruction_set: str = ""
    native_error: str = ""
    stderr: list[str] = field(default_factory=list)


def run(timeout: float) -> JaxProbe:
    """Start JAX and train on each local device, within `timeout` seconds."""
    facts: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        events, log = Path(folder, "events"), Path(folder, "stderr")
        events.touch()
        # A file, not a pipe: a process that a hung driver left behind would hold a pipe open.
        with log.open("wb") as stderr:
            command = [sys.executable, "-P", "-m", "axonal.doctor.probe", str(events)]
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=stderr
            )
            try:
                status = child.wait(timeout)
            except subprocess.TimeoutExpired:
                facts.update(hung=True, failure=f"no answer within {timeout:g} seconds")
            else:
                facts["failure"] = _ending(status)
            finally:
                child.kill()  # With no wait, since a process stuck in a driver may never go.
        for line in events.read_text().split("\n")[:-1]:
            facts.update(json.loads(line))
        lines = [line[:400] for line in log.read_text(errors="replace").split("\n") if line.strip()]
    if facts.get("stage") == "done":  # A crash in a library's exit handlers harms no training.
        facts.update(failure="", hung=False)
    return JaxProbe(**facts, stderr=lines)


def _ending(status: int) -> str:
    if status < 0:
        return f"the process was killed ({signal.strsignal(-status) or -status})"
    return f"the process exited with status {status}"


class _PluginLog(logging.Handler):
    """Passes on what JAX logs when it gives up on a plugin."""

    def __init__(self, tell: Callable[..., None]) -> None:
        super().__init__(logging.WARNING)
        self.tell = tell
        self.errors: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "plugin configuration error" in message or "failed to initialize" in message:
            cause = record.exc_info[1] if record.exc_info else None
            message = message.rpartition("configuration error: ")[2][:300]
            self.errors.append(f"{message}: {brief(cause)}" if cause else message)
            self.tell(plugin_errors=self.errors)


def _child(events: Path) -> None:
    def tell(**facts: object) -> None:
        with events.open("a") as file:
            file.write(json.dumps(facts) + "\n")

    try:
        _examine(tell)
    except Exception as error:
        tell(failure=brief(error))


def _examine(tell: Callable[..., None]) -> None:
    tell(stage="importing JAX")
    logging.getLogger("jax").addHandler(_PluginLog(tell))
    import jax

    def local(platform: str) -> list[Any]:
        try:
            return list(jax.local_devices(backend=platform))
        except RuntimeError:
            return []

    tell(stage=STARTING)
    try:
        best = jax.default_backend()
    except (RuntimeError, AssertionError):
        tell(platforms=[])
        raise
    platforms = [name for name in dict.fromkeys([best, *PLATFORMS]) if local(name)]
    tell(platforms=platforms)

    tell(stage="importing Axonal")
    from axonal.nn.kernels.native import library

    tell(stage=LOADING)
    try:
        tell(instruction_set=library.start())
    except OSError as error:
        tell(native_error=str(error))

    results = []
    for platform in dict.fromkeys(local(name)[0].platform for name in platforms):
        for index, device in enumerate(local(platform)):
            name = f"{platform}:{index}"
            tell(stage=f"training on {name}")
            try:
                _train(device)
                outcome = ""
            except Exception as error:
                outcome = brief(error)
            results.append({"name": name, "kind": device.device_kind, "error": outcome})
            tell(devices=results)
    tell(stage="done")


def _train(device: Any) -> None:
    """Take one step of gradient descent on the device, and check it against NumPy."""
    import numpy as np
    import optax

    from axonal import data, nn, train

    x = np.linspace(-1, 2, 32).reshape(8, 4)
    y = x.sum(axis=1, keepdims=True)
    model = nn.Model(nn.Input("x", (None, 4)) >> nn.Dense(1, use_bias=False, name="line"))
    weights = model.init()
    before = np.asarray(weights.params["line"]["kernel"])
    trainer = train.Trainer(model, loss="mse", optimizer=optax.sgd(0.1), device=device)
    run = trainer.fit(data.from_arrays(x, y).batch(8), weights=weights, progress=False)
    expected = before - 0.1 * 2 * x.T @ (x @ before - y) / len(x)
    # Loose, because accelerators multiply float32 matrices in fewer bits by default.
    if not np.allclose(run.weights.params["line"]["kernel"], expected, atol=0.05):
        raise ArithmeticError("the updated weights differ from NumPy's")


if __name__ == "__main__":
    _child(Path(sys.argv[1]))
