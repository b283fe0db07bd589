"""What a model's outputs mean, as its losses say, in the form that a file keeps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from axonal.core.errors import CheckpointError

VERSION = 2
Kind = Literal["values", "quantiles", "classes", "binary", "signs", "unknown", "raw"]
DECISIONS = ("classes", "binary", "signs")
Form = Literal["plain", "log", "logits", "margins"]


@dataclasses.dataclass(frozen=True)
class Output:
    """The meaning of one output.

    Attributes:
        name: None for a model's only, unnamed output.
        kind: "signs" is "binary" where a no may have been written as -1. "unknown" was trained
            by a loss that does not say what it is, and "raw" resembles no target.
        form: "plain" for values or probabilities, "log" for their logarithms, or else "logits",
            or "margins" that give no probability.
        levels: The quantiles, in the order of the output's last axis if they are a tuple.
        members: For an ensemble, how many such outputs lie along the axis after the batch.
        spread: Whether an ensemble's answers come with their members' standard deviation.
    """

    name: str | None
    kind: Kind
    form: Form = "plain"
    levels: float | tuple[float, ...] = ()
    members: int = 0
    spread: bool = False

    @property
    def has_own_axis(self) -> bool:
        """Whether the last axis is one of classes or of quantiles."""
        return self.kind == "classes" or (
            self.kind == "quantiles" and isinstance(self.levels, tuple)
        )


def to_json(outputs: Sequence[Output]) -> dict[str, Any]:
    return {"version": VERSION, "outputs": list(map(dataclasses.asdict, outputs))}


def from_json(value: Mapping[str, Any]) -> tuple[Output, ...]:
    if value["version"] not in (1, VERSION):
        raise CheckpointError(
            f"its predictor has version {value['version']!r:.20}, and this Axonal reads up to "
            f"{VERSION}.\nUpgrade Axonal."
        )
    outputs = []
    for entry in value["outputs"]:
        levels = entry["levels"]
        levels = tuple(map(float, levels)) if isinstance(levels, list) else float(levels)
        if entry["kind"] not in get_args(Kind) or entry["form"] not in get_args(Form):
            raise CheckpointError("it has an output of an unknown kind.")
        # Version 1 had no ensembles.
        ensemble = int(entry.get("members", 0)), bool(entry.get("spread"))
        outputs.append(Output(entry["name"], entry["kind"], entry["form"], levels, *ensemble))
    return tuple(outputs)
