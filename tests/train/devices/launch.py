"""Starting the processes of these tests, which talk over loopback and nothing else."""

import ipaddress
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def environment(devices):
    # A proxy setting could send the coordinator's traffic off the machine.
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    kept = {k: v for k, v in kept.items() if not k.startswith(("JAX_", "XLA_", "PYTEST_"))}
    return kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def require_loopback():
    """Gloo listens on the address of the host's name, and JAX has no setting for another."""
    name = socket.gethostname()
    hosts = Path("/etc/hosts").read_text() if Path("/etc/hosts").exists() else ""
    lines = (line.partition("#")[0].split() for line in hosts.splitlines())
    addresses = [ipaddress.ip_address(words[0]) for words in lines if name in words[1:]]
    if not addresses or not all(address.is_loopback for address in addresses):
        pytest.skip("gloo would leave loopback: /etc/hosts does not map this host's name to it")


@contextmanager
def two_hosts(job, folder):
    """Two processes of two devices each that run `job` of `host.py`, and end with the block."""
    require_loopback()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        processes = []
        for host in range(2):
            command = [sys.executable, HERE / "host.py", job, str(host), str(port), folder]
            log = stack.enter_context((folder / f"{job}-{host}.log").open("w"))
            process = subprocess.Popen(command, env=environment(2), stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        yield processes
