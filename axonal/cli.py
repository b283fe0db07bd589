"""The `axonal` command. It imports JAX only for a subcommand that cannot do without it."""

import argparse
import math
import sys
from collections.abc import Sequence

from axonal import __version__
from axonal.doctor import machine, probe
from axonal.doctor.report import Report
from axonal.errors import AxonalError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="axonal", description="Neural-network training on JAX.")
    parser.add_argument("--version", action="version", version=f"axonal {__version__}")
    commands = parser.add_subparsers(required=True, title="commands")

    doctor = commands.add_parser(
        "doctor",
        help="find out which devices work, and why the others do not",
        description="Report versions, devices, plugins and settings, and train on each device.",
        epilog="Exit status: 0 if all is well, 1 if there is a problem, 3 if no device trains.",
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=120,
        metavar="SECONDS",
        help="how long to wait for JAX (default: %(default)s)",
    )
    doctor.set_defaults(run=_doctor)

    summary = commands.add_parser("summary", help="print the layers of a saved model")
    summary.add_argument("file", help="a file written by nn.save")
    summary.set_defaults(run=_summary)

    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except AxonalError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _doctor(options: argparse.Namespace) -> int:
    report = Report(machine.inspect(), probe.run(options.timeout))
    print(report.to_json() if options.json else report)
    return report.status


def _summary(options: argparse.Namespace) -> int:
    from axonal import nn

    model, _ = nn.load(options.file)
    print(model.summary())
    return 0


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
