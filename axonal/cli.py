"""The `axonal` command. It imports JAX only for a subcommand that cannot do without it."""

import argparse
import math
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from axonal import __version__
from axonal.core import extras
from axonal.core.errors import AxonalError
from axonal.core.hardware import machine
from axonal.doctor import probe
from axonal.doctor.report import DoctorReport

_READING = dict.fromkeys(("charset", "date_format", "decimal", "delimiter", "sheet"), str) | {
    "skip": int,
    "skip_footer": int,
}
# As "owner/model". A mistyped file, which has such an ending, is not looked for on the hub.
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)")
_LISTS = ("names", "missing_values")
_PASSED = (
    "missing",
    "unseen",
    "quiet",
    "duplicates",
    "gaps",
    "column",
    "root",
    "steps",
    "temperature",
    "seed",
    "quotes",
    *_READING,
    *_LISTS,
)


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

    predict = commands.add_parser(
        "predict",
        help="write a saved predictor's answers for a table, for images or for texts",
        description="Write a row of answers for each row or, for a model of windows, its forecast.",
    )
    predict.add_argument(
        "model", help="a file written by Predictor.save, or a published model's folder or name"
    )
    predict.add_argument("rows", nargs="+", help="files, folders or globs")
    predict.add_argument("-o", "--output", required=True, help="a .csv or .parquet file")
    predict.add_argument("--keep", nargs="+", default=[], metavar="COLUMN", help="columns to copy")
    predict.add_argument("--future", metavar="FILE", help="the times and columns to come")
    predict.add_argument("--missing", choices=("raise", "drop"), help="drop leaves answers empty")
    predict.add_argument("--unseen", choices=("warn", "keep"), help="keep gives no warning")
    predict.add_argument("--quiet", action="store_true", help="do not tell of filled values")
    predict.add_argument("--duplicates", help="for a repeated time: first or last")
    predict.add_argument("--gaps", help="for missing rows: raise, warn, keep, drop or fill")
    predict.add_argument(
        "--column", nargs="+", help="the column of paths or of texts, or two for pairs of texts"
    )
    predict.add_argument("--root", metavar="FOLDER", help="where those paths start")
    writing = predict.add_argument_group("generating", "as the options of Predictor.generate")
    for name, kind in {"steps": int, "temperature": float, "seed": int}.items():
        writing.add_argument(f"--{name}", type=kind)
    reading = predict.add_argument_group("reading", "as the options of data.read_table")
    for name, kind in _READING.items():
        reading.add_argument(f"--{name.replace('_', '-')}", type=kind)
    reading.add_argument("--quotes", action=argparse.BooleanOptionalAction)
    for name in _LISTS:
        reading.add_argument(f"--{name.replace('_', '-')}", nargs="+")
    predict.set_defaults(run=_predict)

    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except AxonalError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _doctor(options: argparse.Namespace) -> int:
    report = DoctorReport(machine.inspect(), probe.run(options.timeout))
    print(report.to_json() if options.json else report)
    return report.status


def _summary(options: argparse.Namespace) -> int:
    from axonal import nn

    model, _ = nn.load(options.file)
    print(model.summary())
    return 0


def _predict(options: argparse.Namespace) -> int:
    extras.require("pyarrow", "tables")
    from axonal.core.report import printable
    from axonal.predictor import writing
    from axonal.predictor.predictor import Predictor

    given = {name: value for name in _PASSED if (value := getattr(options, name)) is not None}
    if options.column and not options.column[1:]:
        given["column"] = options.column[0]
    # As an exception, the signal lets the unfinished file be removed.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(
                f"Warning: {_with_flags(text)}", file=sys.stderr
            )
            path, model = options.output, Path(options.model).expanduser()
            is_published = model.is_dir() or (
                not model.exists() and _HUB_NAME.fullmatch(options.model)
            )
            predictor = (Predictor.pretrained if is_published else Predictor.load)(options.model)
            rows = writing.write(
                predictor, options.rows, path, options.keep, options.future, **given
            )
    except AxonalError as error:
        raise type(error)(_with_flags(error)) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(printable(f"Wrote {rows:,} rows to {path}"))
    return 0


def _with_flags(message: object) -> str:
    """A message with the command's flags in place of Python's options."""
    option = rf"\b({'|'.join((*_PASSED, 'future'))})=(?:True|\[(.*?)\]|([\"'].*?[\"']|\d+))?"
    message = str(message).replace("quotes=False", "--no-quotes")
    return re.sub(
        option, lambda m: f"--{m[1].replace('_', '-')} {m[2] or m[3] or ''}".strip(), str(message)
    )


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
